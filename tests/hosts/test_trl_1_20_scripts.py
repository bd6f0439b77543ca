"""Scripts that were written for TRL run unchanged under `fastppo run --engine`."""

import copy
import doctest
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import engine_kit as kit
import pytest
import trl
from datasets import Dataset
from test_trl_1_20_jobs import ANSWER, CALL, Counter, reciting

import fastppo.trl
from fastppo.patches import engine
from fastppo.patches.launch import run_script

ONE_ROUND = {"max_tool_calling_iterations": 1}
QUESTION = [{"role": "user", "content": "Is it"}]


def fastppo_run(*arguments, cwd):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "fastppo", "run", "--engine", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 1200}
    return subprocess.run(command, cwd=cwd, env=os.environ | loopback, **options)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_the_quick_start(tmp_path, name):
    """TRL's docs open with the example in its trainer's docstring."""
    text = engine.original(name).__doc__.replace("```", "")
    script = "".join(x.source for x in doctest.DocTestParser().get_examples(text))
    (data := tmp_path / "data").mkdir()
    rows = [{"prompt": QUESTION, "solution": x} for x in ("$0.5$", "$3$") * 2]
    (data / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = reciting(tmp_path / "tiny", ANSWER)
    script, changes = re.subn(
        r'"(trl-lib|Qwen)/.*?"', lambda x: repr(model if x[1] == "Qwen" else str(data)), script
    )
    assert changes == 2
    (tmp_path / "quick.py").write_text(script)
    done = fastppo_run("quick.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (last,) = tmp_path.glob(f"tiny-{name}/checkpoint-*")
    assert last.name == {"GRPO": "checkpoint-12", "RLOO": "checkpoint-3"}[name]
    assert {"fastppo.json", "model.safetensors"} <= {x.name for x in last.iterdir()}
    assert "'completions/mean_length': '2'" in done.stdout  # the answer, and its end
    assert "'rewards/accuracy_reward/mean'" in done.stdout  # its grader gives up on a busy machine


def test_trls_own_command_line(tmp_path):
    (data := tmp_path / "data").mkdir()
    kit.prompts().to_json(data / "train.jsonl")
    flags = f"""
        --model_name_or_path {kit.saved_model(tmp_path / "model")} --dataset_name {data}
        --reward_funcs rules.size --use_peft --max_steps 2 --max_completion_length 8
        --output_dir out --use_cpu
    """
    (tmp_path / "rules.py").write_text("size = lambda completions, **_: [*map(len, completions)]")
    done = fastppo_run("--base=bfloat16", "-m", "trl.scripts.grpo", *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out" / "fastppo.json").read_text())["base"] == "bfloat16"


def test_two_ranks_under_accelerate_launch_match_trls(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu"
    meeting = "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"
    script = Path(__file__).with_name("two_ranks.py"), kit.saved_model(tmp_path / "model"), "out"
    done = fastppo_run(*launcher, *meeting, *script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    print(reports := re.findall(r"rank (\d) of 2: (.*)", done.stdout))
    assert sorted(rank for rank, _ in reports) == ["0"] * 3 + ["1"] * 3


def test_every_name_of_the_class_is_ours_for_as_long_as_the_script_runs(tmp_path, capsys):
    own = trl.GRPOTrainer
    (script := tmp_path / "names.py").write_text(
        "import os, trl, fastppo.trl\n"
        "from trl.trainer.grpo_trainer import GRPOTrainer\n"
        "assert GRPOTrainer is trl.GRPOTrainer is trl.trainer.GRPOTrainer\n"
        "assert GRPOTrainer is fastppo.trl.GRPOTrainer\n"
        "assert trl.RLOOTrainer is fastppo.trl.RLOOTrainer\n"
        "assert os.environ['FASTPPO_BASE'] == 'float32'\n"
    )
    assert run_script(["--engine", "--base", "float32", str(script)]) == 0
    assert "made none of GRPOTrainer" in capsys.readouterr().err
    assert trl.GRPOTrainer is own is engine.original("GRPO")
    assert trl.RLOOTrainer.__module__.startswith("trl.")
    assert not {"FASTPPO_BASE", "FASTPPO_ENGINE"} & os.environ.keys()


def shout(text: str) -> str:
    """Shouts.

    Args:
        text: What.
    """
    return text.upper()


async def add(amount: int) -> int:
    """Adds one.

    Args:
        amount: To what.
    """
    return amount + 1


def fail(amount: int) -> int:
    """Fails.

    Args:
        amount: How badly.
    """
    raise ValueError("no")


class Tally(Counter):
    def reset(self, **_):
        return super().reset(7)


@pytest.mark.parametrize(
    ("says", "parts", "options"),
    [
        (CALL, {"tools": [shout, add]}, {"max_tool_calling_iterations": 2}),
        (CALL.replace("add", "fail"), {"tools": [fail]}, ONE_ROUND),
        (CALL, {"tools": [shout], "environment_factory": Counter}, ONE_ROUND),
        (CALL, {"environment_factory": Tally, "train_dataset": None}, ONE_ROUND),
        (CALL, {"environment_factory": {"a": Counter, "b": Tally}}, ONE_ROUND),
        (ANSWER, {}, {"chat_template_kwargs": {"enable_thinking": True}}),
    ],
    ids=["tools", "a failure", "and an environment", "no data", "two environments", "no tools"],
)
def test_a_script_with_tools_sees_what_it_does_in_trl(tmp_path, says, parts, options):
    folder = reciting(tmp_path / "model", says)
    rows = [{"prompt": QUESTION, "start": 3, "environment": x} for x in "ab"]
    seen, logs = [], []

    def watch(prompts, completions, completion_ids, **others):
        seen.append(copy.deepcopy([prompts, completions, completion_ids, sorted(others)]))
        return [float(row % 3) for row in range(len(prompts))]

    for kind in (fastppo.trl.GRPOTrainer, trl.GRPOTrainer):
        args = kit.config(tmp_path, max_completion_length=300, max_steps=1, **options)
        given = {"train_dataset": Dataset.from_list(rows)} | parts
        (trainer := kind(folder, watch, args, **given)).train()
        logs.append(trainer.state.log_history[0])
    assert seen[0] == seen[1]
    for log in logs:
        del log["step_time"], log["entropy"]
    assert logs[0] == pytest.approx(logs[1], abs=1e-4)
    assert bool(logs[0].get("tools/call_frequency")) == bool(parts)
