"""Runs one of this folder's scripts beside TRL and reasoning-gym: `make bench-checkable`."""

import os
import subprocess
import sys

from benchmarks.compare_trl import ROOT, interpreter
from fastppo.memory import KEEP_ALL_MEMORY

if __name__ == "__main__":
    script, *arguments = sys.argv[1:]
    command = [interpreter("checkable"), "-m", f"benchmarks.checkable.{script}", *arguments]
    sys.exit(subprocess.run(command, cwd=ROOT, env=os.environ | KEEP_ALL_MEMORY).returncode)
