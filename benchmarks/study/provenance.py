"""Which code made a result."""

import subprocess

from benchmarks.study.plan import HERE

_WHAT_RUNS = "fastppo", "csrc", "kernels", "benchmarks/study/*.py"


def code_version(*also):
    """The commit, with a mark if the code that runs has changed since."""

    def git(*words):
        return subprocess.check_output(["git", *words], cwd=HERE.parents[1], text=True).strip()

    changed = git("status", "--porcelain", "--", *_WHAT_RUNS, *also)
    return git("rev-parse", "--short", "HEAD") + " with uncommitted changes" * bool(changed)
