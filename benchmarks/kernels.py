"""Each of our kernels and cuBLAS in turn, with the same timer, inputs and rests.

python benchmarks/kernels.py [--variants hopper triton] [--sizes 4096 8192] [--modes burst] [--rounds 3]
"""

import argparse
import importlib.machinery
import importlib.util
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from kernels_timing import first_gpu, tflops

from fleet_kernels.variants import VARIANTS
from tasks import kernels
from tasks.spec import Burst, Device, Sustained


def compare(variants: list[str], size: int, mode: Burst | Sustained, rounds: int, device: Device) -> dict[str, float]:
    """Prints each kernel's median over the rounds, and returns its ratio to cuBLAS."""
    settings = kernels.Settings(variants=variants, m=size, n=size, k=size)
    cases = [case for case in kernels.cases(settings, device) if not case.skip]
    rates = defaultdict(list)
    for turn in range(rounds):
        for case in reversed(cases) if turn % 2 else cases:  # so that none always meets the cooler card
            rates[case.name].append(tflops(kernels.prepare(case, device), mode))
    ratios = {}
    for case in (case for case in cases if case.baseline):
        ours, theirs = statistics.median(rates[case.name]), statistics.median(rates[case.baseline])
        ratios[case.implementation] = ours / theirs
        label = f"{type(mode).__name__.lower():9} {size:5}³ {case.implementation:16} {case.types}"
        print(f"{label} {ours:6.1f} TFLOP/s, cuBLAS {theirs:6.1f}: {ours / theirs:.3f}×", flush=True)
    return ratios


def main() -> None:
    modes = {"burst": Burst(), "sustained": Sustained(settle_s=1, measure_s=1)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[2048, 4096, 8192, 16384])
    parser.add_argument("--modes", nargs="+", choices=modes, default=list(modes))
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    device = first_gpu()
    for mode in arguments.modes:
        by_size = [compare(arguments.variants, n, modes[mode], arguments.rounds, device) for n in arguments.sizes]
        for name in by_size[0]:
            mean = statistics.geometric_mean(ratios[name] for ratios in by_size if name in ratios)
            print(f"{mode:9} geometric mean over the sizes: {name:16} {mean:.3f}×")


def step_aside() -> None:
    """When another script of this folder imports transformers, this file hides the package `kernels` that it needs."""
    elsewhere = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
    spec = importlib.machinery.PathFinder.find_spec("kernels", elsewhere)
    if spec and spec.origin:
        sys.modules["kernels"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["kernels"])


if __name__ == "__main__":
    main()
else:
    step_aside()
