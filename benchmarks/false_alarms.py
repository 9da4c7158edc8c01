"""How often a healthy lone device is flagged, if its rates move by 1 or 2% between runs, beside a fixed 2% rule.

python benchmarks/false_alarms.py [AUDITS]
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.judge import earlier_runs
from orchestrator.judge.run import judge_run
from orchestrator.plan.overrides import Overrides
from orchestrator.store.dataset import Dataset
from orchestrator.store.runs import Catalog

EARLIER_RUNS = (1, 2, 3, 5, 10)
KINDS = {"1 case": (1, False), "30 cases, each by itself": (30, False), "30 cases together": (30, True)}


def flagged(audits: int, cases: int, together: bool, spread: float, earlier: int) -> tuple[float, float]:
    """Each device is a model of its own, so that it has no peer and all can be judged at once."""
    random = np.random.default_rng(earlier)
    shape = (audits, earlier + 1, cases)
    moves = random.normal(0, spread, (*shape[:2], 1 if together else cases))
    rates = 100 * (1 + moves + random.normal(0, 0.002 * together, shape))
    device, run, case = (index.astype(str) for index in np.indices(shape).reshape(3, -1))
    rows = pd.DataFrame({"run_id": run, "host": device, "accelerator": device, "device_id": device, "case_name": case})
    rows = rows.assign(measured_at=pd.to_datetime(run.astype(int), unit="D", utc=True), value=rates.ravel())
    rows = rows.assign(family="steady", status="ok", unit="GB/s", bound_by="device", spread=0.004)
    with tempfile.TemporaryDirectory() as folder:
        rows.to_parquet(Path(folder, "rows.parquet"))
        catalog = Catalog(Dataset(folder))
        slow = judge_run(catalog, catalog.runs[-1], Overrides(), ()).measurements("host", "grade > 0")
    by_fixed_rule = (rates[:, -1] < 0.98 * np.median(rates[:, :-1], axis=1)).any(axis=1)
    return slow.host.nunique() / audits, by_fixed_rule.mean()


if __name__ == "__main__":
    earlier_runs.READ_BUDGET = sys.maxsize  # each is to have as many earlier runs as a lone device gets
    audits = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print(f"Share of {audits} audits that warn (and by the fixed rule), after {EARLIER_RUNS} earlier runs")
    for (title, kind), spread in itertools.product(KINDS.items(), (0.01, 0.02)):
        shares = (flagged(audits, *kind, spread, earlier) for earlier in EARLIER_RUNS)
        print(f"{title:<26}{spread:.0%}", *(f"{ours:7.2%} ({fixed:4.0%})" for ours, fixed in shares), flush=True)
