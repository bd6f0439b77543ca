import os
import subprocess
import sys
from pathlib import Path

import pytest

import fastppo
from fastppo.patches import report
from fastppo.patches.launch import run_script

TRAIN = """
import sys, torch
from dschat.rlhf.ppo_trainer import gather_log_probs
gather_log_probs(torch.randn(2, 3, 5), torch.zeros(2, 3, dtype=torch.int64))
print(__name__, sys.argv[1:])
"""
WORKER = """
import sys, sitecustomize
assert sitecustomize.OWN and "torch" not in sys.modules and "fastppo" not in sys.modules
from dschat.rlhf.user import renamed
assert renamed.__wrapped__ and not {"transformers", "triton"} & set(sys.modules)
print(sys.modules["fastppo.patches.session"]._in_force())
"""


@pytest.mark.parametrize("how", [["job.py"], ["--check", "-m", "job"]])
def test_an_unchanged_script_runs_patched(install, tmp_path, monkeypatch, capsys, how):
    install()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(TRAIN)
    before = sys.argv[:], sys.path[:]
    assert run_script([*how, "--check", "-m", "x"]) == 0
    out, err = capsys.readouterr()
    assert out == "__main__ ['--check', '-m', 'x']\n"
    assert "replaced dschat.rlhf.ppo_trainer.gather_log_probs [ours " in err
    assert (sys.argv, sys.path) == before
    assert not list(report())


@pytest.mark.parametrize(("code", "status"), [("", 0), ("3", 3), ("'broken'", 1)])
def test_the_scripts_exit_status_is_returned(tmp_path, code, status):
    (tmp_path / "stop.py").write_text(f"raise SystemExit({code})")
    assert run_script([str(tmp_path / "stop.py")]) == status


def test_the_scripts_exception_passes_through(tmp_path):
    (tmp_path / "fail.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        run_script([str(tmp_path / "fail.py")])
    assert not list(report())


def test_a_python_program_is_found_on_the_path(tmp_path, monkeypatch):
    for name, text in (("launcher", "#!/bin/python\nraise SystemExit(7)"), ("other", "#!/bin/sh")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run_script(["launcher"]) == 7
    with pytest.raises(fastppo.InputError, match="not a Python script"):
        run_script(["other"])


@pytest.mark.parametrize("argv", [[], ["-m"], ["absent.py"], ["-m", "absent.module"]])
def test_a_missing_script_is_an_error(argv):
    with pytest.raises(fastppo.InputError, match="usage: fastppo run"):
        run_script(argv)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fast"], "--fast is no flag"),
        (["--engine=yes"], "--engine is no flag"),
        (["--base", "float32"], "nothing without --engine"),
        (["--engine"], "pip install trl"),
    ],
)
def test_a_wrong_flag_is_named(flags, message, monkeypatch):
    monkeypatch.setattr("fastppo.patches.imports.exists", lambda name: False)
    with pytest.raises(fastppo.InputError, match=message):
        run_script([*flags, __file__])


def test_a_child_process_is_patched_once_it_imports_a_trainer(install, tmp_path, monkeypatch):
    install()
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    paths = os.pathsep.join([str(tmp_path), str(Path(fastppo.__file__).parents[1])])
    monkeypatch.setenv("PYTHONPATH", paths)
    with fastppo.patch("deepspeed-chat", check=True):
        out = subprocess.check_output([sys.executable, "-c", WORKER], text=True)
    assert out.startswith("{'deepspeed-chat': Options(check=True")
    assert os.environ["PYTHONPATH"] == paths
