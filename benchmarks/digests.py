"""Whether the digests of `integrity` repeat on a healthy device: each run is a fresh process on this machine's first.

python benchmarks/digests.py [RUNS]

tests/tasks/test_digests.py flips a bit in each kind of kernel.
"""

import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from orchestrator.hardware import probe
from orchestrator.plan.build import build_plan
from orchestrator.worker import frameworks
from orchestrator.worker.harness import run_case

AT_ONCE = min(max(os.cpu_count() // 2, 2), 8)


def one_run(_: int) -> list[tuple[str, str, str]]:
    device = min((found.device for found in probe.discover()), key=lambda each: each.kind == "cpu")
    (planned,) = build_plan(
        families=["integrity"], overrides=["integrity.kernels=all", "integrity.load_s=0.1"]
    ).families
    frameworks.open_device("torch", device)
    cases = [case for case in planned.cases(device) if case.name.startswith("digest")]
    rows = {case.name: run_case(planned.family, case, device, None).columns() for case in cases}
    return [(device.name, name, row.get("digest") or row["message"]) for name, row in rows.items()]


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        seen = Counter(each for run in pool.map(one_run, range(runs)) for each in run)
    for (device, name, digest), times in sorted(seen.items()):
        print(f"{device}  {name:22} {digest}  in {times} of {runs} runs")
