"""Observes this host's runs that no command has judged yet, so that a check knows what they found."""

import json
import time
from dataclasses import dataclass, field

from orchestrator.errors import UsageError
from orchestrator.model import Observation
from orchestrator.state.memory import Memory
from orchestrator.store import layout, logs
from orchestrator.store.dataset import DataFile, Dataset, host_folder
from orchestrator.store.logs import Log
from orchestrator.store.manifest import CHECK_PRESET, record_path

# More than this is left to `status`, since a prolog cannot wait for it.
_MOST_RUNS, _MOST_FILES, _MOST_BYTES = 10, 500, 2**25
NOT_CAUGHT_UP = "The dataset has results that no command has read yet: run `status` once, with the right to write."
_ABANDONED_S = 600  # a run that has stored nothing for so long is not going on


@dataclass
class CaughtUp:
    unstored: list[Observation] = field(default_factory=list)  # such as what a run that is going on has found so far
    notes: list[str] = field(default_factory=list)


def catch_up(dataset: Dataset, host: str) -> CaughtUp:
    """It takes DuckDB, if there are any."""
    log = logs.load(dataset, host)
    files = [f for f in dataset.files(host_folder(host)) if f.is_data and log.files.get(f.path) != f.size]
    files = [] if log.damaged else [file for file in files if not _is_merged_from(dataset, file, log)]
    if not files:
        return CaughtUp()
    if len(files) > _MOST_FILES or sum(file.size for file in files) > _MOST_BYTES:
        return CaughtUp(notes=[NOT_CAUGHT_UP])
    files.sort(key=lambda file: file.modified_ns or 0)
    stored_at = {layout.run_of(file.name) or file.name: (file.modified_ns or 0) / 1e9 for file in files}
    records = {run_id: _record_of(dataset, run_id) for run_id in stored_at}
    if sum(record.get("plan", {}).get("preset") != CHECK_PRESET for record in records.values()) > _MOST_RUNS:
        return CaughtUp(notes=[NOT_CAUGHT_UP])
    unfinished = (run_id for run_id, record in records.items() if record.get("finished") is False)
    going_on = {run_id for run_id in unfinished if time.time() - stored_at[run_id] < _ABANDONED_S}

    from orchestrator.state.catch_up import Observer

    observer, caught_up = Observer(memory := Memory(dataset)), CaughtUp()
    if records.keys() - going_on and not observer.catch_up(but_runs=going_on):  # the dataset is read-only
        caught_up.unstored += memory.log_of(host).observations
    caught_up.unstored += observer.glance(going_on, host)
    return caught_up


def _is_merged_from(dataset: Dataset, file: DataFile, log: Log) -> bool:
    try:
        return layout.is_merged(file) and layout.is_made_of(dataset, file, log.files)
    except UsageError:  # `status` names it
        return True


def _record_of(dataset: Dataset, run_id: str) -> dict:
    try:
        return dict(json.loads(dataset.read(record_path(run_id))))
    except (UsageError, ValueError, TypeError):  # an import has none
        return {}
