"""Made-up rows with the required columns alone, unless a test adds more."""

import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.judge.grading import to_retest
from orchestrator.plan.expect import Expected
from orchestrator.plan.overrides import Overrides
from orchestrator.state.memory import Memory
from orchestrator.state.review import review_run
from orchestrator.store.dataset import Dataset

BURST = "bf16-8192x8192x8192-burst"
UNRATED = "Prototype-9"  # no table knows it, so only peers and the past can judge it


def row(device, value, run=99, per_host=8, **more):
    return {
        "run_id": f"r{run}",
        "measured_at": datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=run),
        "host": f"gpu-{device // per_host}",
        "accelerator": "H100-SXM",
        "device_id": f"GPU-{device}",
        "family": "gemm",
        "case_name": BURST,
        "status": "ok",
        "value": value,
        "unit": "TFLOP/s",
    } | more


def fleet(values, **more):
    return [row(device, value, **more) for device, value in enumerate(values)]


def rail(a, b, value, port="mlx5_0", **more):
    link = {"family": "rails", "case_name": "ring", "unit": "GB/s", "subject": "link", "bound_by": "fabric"}
    link |= {"port": port, "peer_port": port, "spread": 0.02} | more
    return [row(near, value, per_host=1, peer_host=f"gpu-{far}", **link) for near, far in ((a, b), (b, a))]


def healthy(devices, rate=790, spread=0.008, seed=0):
    return list(rate * np.random.default_rng(seed).normal(1, spread, devices))


def runs_of(values, device=0, **more):
    return [row(device, value, run, **more) for run, value in enumerate(values)]


def review(rows, history=(), expect=(), judge_history=True, **thresholds):
    """Of the rows' run. It is quicker not to `judge_history`, which then opens no incident and shows no inventory."""
    overrides = Overrides(thresholds, [Expected(**entry) for entry in expect] or None)
    with tempfile.TemporaryDirectory() as folder:
        if history:
            pd.DataFrame(history).to_parquet(Path(folder, "history.parquet"))
        if not judge_history:
            memory = Memory(Dataset(folder))
            memory.account(memory.files, {})
            memory.save()
        pd.DataFrame(rows).to_parquet(Path(folder, "rows.parquet"))
        return review_run(Dataset(folder), rows[0]["run_id"], overrides)


def audit(*arguments, **options):
    return review(*arguments, **options).audit


def retests(rows):
    return to_retest(review(rows).judged.db)


def flagged(*arguments, **options):
    return {d.device_id: d.verdict for d in audit(*arguments, **options).devices if d.verdict != "pass"}


def store(folder, rows):
    """As another tool would."""
    pd.DataFrame(rows).to_parquet(folder, partition_cols=["host", "accelerator"])
