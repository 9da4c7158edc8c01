"""Reads a run from the dataset and audits it."""

import pandas as pd

from orchestrator.audit.verdicts import Audit, judge
from orchestrator.results import manifest as manifests
from orchestrator.results.dataset import Dataset
from orchestrator.results.read import missing_rows, read_run


def audit_run(dataset: Dataset, run_id: str) -> tuple[Audit, pd.DataFrame]:
    """The audit and the run's rows, in which a planned case that has no stored row is `unavailable`."""
    rows, damaged = read_run(dataset, run_id)
    if run_id in manifests.recorded_run_ids(dataset):
        stored = zip(rows.device_id, rows.family, rows.case_name, strict=True)
        message = f"the run did not get this far: finish it with `run --resume {run_id}`"
        if missing := missing_rows(manifests.load(dataset, run_id), stored, message):
            rows = pd.concat([rows, pd.DataFrame(missing)], ignore_index=True)
    return Audit(run_id, judge(rows), damaged), rows
