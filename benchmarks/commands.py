"""How long the commands that measure nothing take to answer, beside Python's own start.

python benchmarks/commands.py
"""

import statistics
import subprocess
import sys
import time

from product import PROJECT

REPEATS = 9
COMMANDS = ("--help", "peaks", "runs --results tests/data/format-1", "run --dry-run")


def seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=PROJECT, capture_output=True, check=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    for arguments in ("-c pass", *(f"-m orchestrator {command}" for command in COMMANDS)):
        times = [seconds(*arguments.split()) for _ in range(REPEATS)]
        print(f"median {statistics.median(times):.2f} s, longest {max(times):.2f} s: python {arguments}")
