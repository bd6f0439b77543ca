import json
import re

import pytest
import torch

from fastppo import BackendError
from fastppo.bench import CASES, ceilings, measure, workload
from fastppo.bench.presets import PRESETS
from fastppo.bench.workload import EAGER, OURS, Skip, Workload
from fastppo.cli import main

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _malloc_stays(monkeypatch):
    """Or the tests that follow in this process would never give memory back."""
    monkeypatch.setattr("fastppo.commands.bench.keep_all_memory", lambda: None)


def giving(value):
    return lambda: lambda: torch.full((3,), value)


def test_every_case_runs_and_is_written_drawn_and_compared(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "_ROUNDS", (2, 2))
    monkeypatch.setattr(ceilings, "_PRODUCT", (64, 64, 64))
    monkeypatch.setattr(ceilings, "_STREAM_BYTES", 1 << 20)
    monkeypatch.setattr(workload, "_CACHE_BYTES", 1)
    path, plot = str(tmp_path / "out.json"), tmp_path / "out.svg"
    options = ["--preset", "tiny", "--no-compile", "--tokens", "16"]
    assert main(["bench", *options, "--json", path, "--plot", str(plot)]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {row["case"] for row in rows} == set(CASES)
    assert all(
        len(row["timings"]) > 1 for row in rows if row["case"] not in ("iteration", "group-step")
    )
    assert not [why for row in rows for why in row["skipped"].values() if "it fails" in why]
    assert "Liger" in capsys.readouterr().out.partition("Peers that were skipped")[2]
    assert "multi-lora-linear" in plot.read_text()

    assert main(["bench", "gae", *options, "--compare", path]) == 0
    assert "Changes in the 1 of 1 rows" in capsys.readouterr().out


def test_only_peers_that_agree_are_timed():
    def absent():
        raise Skip("it is not installed")

    peers = {"same": giving(1.0), "wrong": giving(1.1), "absent": absent}
    row = measure.measure("case", Workload("", {OURS: giving(1.0), **peers}), CPU, 0)
    assert list(row.timings) == [OURS, "same"]
    assert row.skipped == {
        "wrong": "its result differs from ours by 0.1",
        "absent": "it is not installed",
    }


@pytest.mark.parametrize("value", [1.1, torch.nan])
def test_a_difference_from_plain_pytorch_stops_the_run(value):
    with pytest.raises(BackendError, match="differs"):
        measure.prepare(Workload("", {OURS: giving(value), EAGER: giving(1.0)}), CPU)


@pytest.mark.parametrize(
    ("line", "message"),
    [("gea", "no case 'gea'"), ("--plot x.txt", "must end in"), ("--compare no.json", "no.json")],
)
def test_bad_flags_fail_before_any_timing(capsys, line, message):
    assert main(["bench", *line.split()]) == 1
    printed = capsys.readouterr()
    assert (message in printed.err, printed.out) == (True, "")


def test_the_help_names_every_case_and_preset(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    shown = re.sub(r"[\s│]", "", capsys.readouterr().out)
    assert [name for name in (*CASES, *PRESETS) if name not in shown] == []
