"""How the group step's cost follows its shape, and where its time goes: `make bench-groups`.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import json
import statistics
import subprocess
import sys
from dataclasses import replace

import tyro

import fastppo
from fastppo.bench.group_step import GroupTask, trainer_for
from fastppo.cli.terminal import Terminal
from fastppo.model.families import NetworkChoice
from fastppo.train.jobs.profile import profiled_step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAIL = GroupTask(shortest=8, longest=512)
MEAN = round(statistics.fmean(TAIL.lengths))
LONG = GroupTask(prompts=1, group=4, system_tokens=0, own_tokens=2560)
TASKS = {
    "reference": GroupTask(),
    "even": GroupTask(shortest=MEAN, longest=MEAN),
    "tail": TAIL,
    "long-4": LONG,
    "long-16": replace(LONG, group=16),
}


def run(name, profile, network, source):
    model = fastppo.MultiAdapterModel.from_pretrained(source, device="cpu", network=network)
    trainer = trainer_for(model, TASKS[name])
    for warm in (False, True):  # the first step also pays for the pages of what it keeps
        prompts = TASKS[name].draw_prompts(model.vocab_size)
        if profile and warm:
            row, _ = profiled_step(trainer, prompts, Terminal())
        else:
            row = trainer.step(trainer.rollout(prompts))
    assert row["ppo/policy/first_ratio_error"] <= (0 if model.decodes_as_it_scores else 1e-3)
    print(json.dumps({key: x for key, x in row.items() if key.startswith(("time/", "memory/"))}))


def main(
    cases: tuple[str, ...] = tuple(TASKS),
    profile: bool = False,
    network: NetworkChoice = "auto",
    model: str = MODEL,
) -> None:
    if len(cases) == 1:
        return run(cases[0], profile, network, model)
    for name in cases:
        command = [
            sys.executable,
            __file__,
            "--cases",
            name,
            "--network",
            network,
            "--model",
            model,
        ]
        row = json.loads(subprocess.check_output(command))
        phases = ", ".join(f"{x} {row[f'time/{x}']:.1f}" for x in ("generate", "score", "optimize"))
        rate, peak = row["time/tokens_per_second"], row["memory/peak_bytes"] / 1e9
        print(
            f"{TASKS[name].label:32} {row['time/step']:5.1f} s ({phases}), "
            f"{rate:.0f} tokens/s, {peak:.2f} GB",
            flush=True,
        )
    return None


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
