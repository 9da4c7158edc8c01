"""Whether the digests of `integrity` repeat on a healthy device: each run is a fresh process on this machine's first.

python benchmarks/digests.py [RUNS]

tests/tasks/test_digests.py flips a bit in each kind of kernel.
"""

import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from orchestrator.hardware import probe
from orchestrator.plan.build import build_plan
from orchestrator.worker import frameworks
from orchestrator.worker.harness import run_case
from tasks.spec import Sustained

AT_ONCE = min(os.cpu_count(), 12)  # each takes about 5 GB of a GPU


def one_run(_: int) -> list[tuple[str, str, str]]:
    device = min((found.device for found in probe.discover()), key=lambda each: each.kind == "cpu")
    device = replace(device, cores=1) if device.kind == "cpu" else replace(device, node_devices=AT_ONCE)
    (planned,) = build_plan(families=["integrity"], overrides=["integrity.kernels=all"]).families
    frameworks.open_device("torch", device)
    cases = [replace(c, timing=Sustained(steps=2)) for c in planned.cases(device) if c.name.startswith("digest")]
    rows = {case.name: run_case(planned.family, case, device, None).columns() for case in cases}
    return [(device.name, name, row.get("digest") or row["message"]) for name, row in rows.items()]


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    multiprocessing.set_forkserver_preload(["torch"])
    seen = Counter()
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for number, run in enumerate(pool.map(one_run, range(runs)), 1):
            seen.update(run)
            print(f"{number} runs: {len(seen)} digests for {len(run)} cases", *(run if number == 1 else ()), flush=True)
    for (device, name, digest), times in sorted(seen.items()):
        print(f"{device}  {name:22} {digest}  in {times} of {runs} runs")
