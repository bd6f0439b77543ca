"""The driver of `make gpu-check`, with small programs in place of its parts."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from fastppo.bench import CASES

driver = runpy.run_path(str(Path(__file__).with_name("check_card.py")))["main"].__globals__
main, Part = driver["main"], driver["Part"]


def python(*programs):
    return Part([[sys.executable, "-S", "-c", program, "{json}"] for program in programs])


@pytest.fixture
def check(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))

    def run(*arguments, **parts):
        fine = dict.fromkeys(driver["SHARES"], python("pass"))
        monkeypatch.setitem(driver, "parts", lambda rehearse: fine | parts)
        status = main([*arguments, "--out", str(tmp_path)])
        return status, json.loads((tmp_path / "gpu-check.json").read_text())

    return run


def test_without_a_card_the_file_says_what_did_not_run(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(driver, "script", lambda *_: python("pass").commands[0])
    assert main(["--out", str(tmp_path / "new")]) == 2
    report = json.loads((tmp_path / "new" / "gpu-check.json").read_text())
    statuses = {
        name: x["status"] for name, x in report["parts"].items() if x["status"] != "not run"
    }
    assert statuses == {"build": "passed"} | dict.fromkeys(
        ("step", "peers", "kernels"), "rehearsed"
    )
    assert "needs an NVIDIA card" in report["parts"]["choices"]["why"]
    assert not report["passed"]


def test_it_carries_on_past_a_failure(check):
    status, report = check(
        *driver["SHARES"],
        tests=python("pass", "raise SystemExit('a mismatch')"),
        sanitizer=Part([], "it is missing"),
        kernels=python("import sys; open(sys.argv[1], 'w').write('[7]')"),
    )
    parts = report["parts"]
    statuses = {name: x["status"] for name, x in parts.items() if x["status"] != "passed"}
    assert statuses == {"tests": "failed", "sanitizer": "not run"}
    assert parts["tests"]["commands"][1]["output"] == ["a mismatch"]
    assert (status, report["passed"], parts["kernels"]["commands"][0]["results"]) == (1, False, [7])


def test_every_call_builds_and_has_an_empty_cache_of_its_own(check, tmp_path):
    log = tmp_path / "caches"
    note = f"import os; print(os.environ['FASTPPO_CACHE'], file=open({str(log)!r}, 'a'))"
    assert check(build=python(note))[0] == 0
    assert len(set(log.read_text().split())) == 3
    assert all(sum(call.values()) <= driver["SECONDS"] < 600 for call in driver["CALLS"].values())


def test_a_missing_tool_is_advice(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(driver, "script", lambda *_: python("pass").commands[0])
    monkeypatch.setitem(sys.modules, "ninja", None)
    monkeypatch.setitem(sys.modules, "trl", None)
    assert main(["speed", "--out", str(tmp_path)]) == 2
    said = capsys.readouterr().out
    assert "build: not run (a package is missing; run: pip install ninja)" in said
    assert "for TRL's time too, run: pip install trl" in said


def test_a_part_that_hangs_is_stopped(check):
    status, report = check("tests", "--seconds=0.2", tests=python("import signal; signal.pause()"))
    assert (status, report["parts"]["tests"]["status"]) == (1, "timed out")


def test_parts_add_up_on_one_machine_only(check, monkeypatch):
    status, report = check("correctness")
    assert (status, report["passed"]) == (0, False)
    assert check("speed", "candidates")[1]["passed"]
    monkeypatch.setattr(torch, "__version__", "another")
    parts = check("tests")[1]["parts"]
    assert [name for name, x in parts.items() if x["status"] != "not run"] == ["tests"]


@pytest.mark.slow
def test_the_timings_run_at_tiny_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["step", "peers", "kernels", "--seconds=1e5", "--out", str(tmp_path)]) == 2
    parts = json.loads((tmp_path / "gpu-check.json").read_text())["parts"]
    ours, peft = (parts[name]["commands"][0]["results"] for name in ("step", "peers"))
    assert ours["reply_tokens"] == peft["reply_tokens"] == 2 * 4 * 6
    assert ours["updating"][0]["seconds"] > 0
    rows = parts["kernels"]["commands"][0]["results"]["rows"]
    assert {row["case"] for row in rows} == set(CASES) - {
        "one-pass",
        "generate",
        "iteration",
        "group-step",
    }
    assert all(row["timings"]["fastppo"]["median"] > 0 for row in rows)
