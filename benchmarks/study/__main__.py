"""Makes the study's missing runs, and redraws its page: see README.md."""

import sys
from pathlib import Path

import tyro

from benchmarks.results import store
from benchmarks.study.runs import ARMS, HERE, SEEDS, run


def main(
    prompts: Path | None = None,
    held_out: Path | None = None,
    only: tuple[str, ...] = (),
    work: Path = Path("runs/study"),
) -> None:
    """Without prompts, it only draws.

    Args:
        prompts: The training prompts, as JSON Lines.
        held_out: The prompts that finished policies are judged on.
        only: Runs to make, such as int8-0. By default, all.
        work: For adapters, logs and sampled text.
    """
    if not (prompts or held_out):
        from benchmarks.study.page import publish

        return publish(HERE)
    if not (prompts and held_out):
        sys.exit("give both --prompts and --held-out, or neither to draw the stored results")
    runs = {f"{arm}-{seed}": (arm, seed) for arm in ARMS for seed in SEEDS}
    if unknown := set(only) - set(runs):
        sys.exit(f"there is no run {min(unknown)!r}; choose among {', '.join(runs)}")
    (work := work.resolve()).mkdir(parents=True, exist_ok=True)
    for name in only or runs:
        if not (path := HERE / "results" / f"{name}.json").exists():
            print(name, flush=True)
            store(path, run(work, *runs[name], prompts.resolve(), held_out.resolve()))
    return None


if __name__ == "__main__":
    tyro.cli(main)
