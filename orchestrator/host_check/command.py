"""One `check` from end to end: recalls what is known of the host, examines it, and gives it its verdict."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from orchestrator.deadline import within
from orchestrator.errors import UsageError
from orchestrator.hardware.machine import read_machine
from orchestrator.host_check.examination import examine
from orchestrator.host_check.host_incidents import HostIncidents, Recalled, recall
from orchestrator.host_check.mounted import require_mounted
from orchestrator.host_check.record import record_of
from orchestrator.host_check.unjudged_runs import NOT_CAUGHT_UP, CaughtUp, catch_up
from orchestrator.incidents import views
from orchestrator.incidents.fleet import fold
from orchestrator.incidents.verdicts import Audit, by_source
from orchestrator.model import Ending
from orchestrator.store.dataset import Dataset, without_secrets
from orchestrator.topology import layers

T = TypeVar("T")

_FIRST_ANSWER_S, _LIMIT_S = 4, 10  # for the dataset
_FORGETS = (
    "Without --results, fleetmark counts a logged fault until the next boot. "
    "After a reset, `check --active` shows whether it has ended."
)


@dataclass(frozen=True)
class HostCheck:
    audit: Audit
    rows_by_status: dict[str, int]
    passed: list[str]  # the checks that looked and found nothing
    trouble: str  # why the config or the dataset could not be used


class _GuardedDataset:
    """The dataset may lie on the very mount that hangs. Once it has failed, it is not asked again."""

    def __init__(self, results: str | None) -> None:
        self._results = results
        self.trouble: str | None = None

    def use(self, limit_s: float, work: Callable[[Dataset], T], if_slow: T | None = None) -> T | None:
        """With `if_slow`, running out of time is no failure."""
        if (results := self._results) is None or self.trouble:
            return None
        try:
            return within(limit_s, lambda: work(Dataset(results)))
        except TimeoutError as error:
            if if_slow is None:
                self.trouble = f"cannot use the dataset at {without_secrets(results, results)}: {error}"
            return if_slow
        except UsageError as error:
            self.trouble = str(error)
            return None


def _keep_topology(dataset: Dataset, layer: layers.Layer) -> None:
    with contextlib.suppress(UsageError):  # a dataset that cannot be written to can still be read
        layers.save(dataset, layer)


def check_host(
    root: Path,
    kernel_log: Path | None = None,
    config: Path | None = None,
    devices: Sequence[str] = (),
    is_active: bool = False,
    results: str | None = None,
    is_unattended: bool = False,
) -> HostCheck:
    """Where the dataset or the config fails, the host's own findings still count."""
    host, guarded = read_machine(root).name, _GuardedDataset(results)
    if is_unattended:
        guarded.use(_FIRST_ANSWER_S, Dataset.require_folder)
    guarded.use(_FIRST_ANSWER_S, lambda dataset: require_mounted(dataset, host))
    recalled = guarded.use(_FIRST_ANSWER_S, lambda dataset: recall(dataset, host)) or Recalled()
    given = None
    if config:
        from orchestrator.host_check.config import read_config  # pydantic is slow to import

        given = read_config(config, host, recalled.expected)

    began_at = time.time()
    examined = examine(root, kernel_log, given, devices, is_active, recalled.counters)
    if given and not given.trouble:
        entries = layers.config_layer(given.plan.config_file, given.plan.topology)
        guarded.use(_LIMIT_S, lambda dataset: _keep_topology(dataset, entries))
    record = record_of(examined, began_at, given.plan.config_file if given else "")
    rows, seen = record.rows, record.seen
    caught_up = guarded.use(_LIMIT_S, lambda dataset: catch_up(dataset, host), CaughtUp(notes=[NOT_CAUGHT_UP]))
    unstored, notes = (caught_up.unstored, caught_up.notes) if caught_up else ([], [])
    remembered = guarded.use(_LIMIT_S, lambda dataset: HostIncidents(dataset, seen, recalled.follows, unstored))
    if remembered:
        guarded.use(_LIMIT_S, lambda _: remembered.store(rows, record.manifest, record.counters))
        guarded.use(_FIRST_ANSWER_S, lambda dataset: require_mounted(dataset, host))  # takes note of a new one
    fleet = remembered.fleet if remembered else fold({seen.host: [seen]}, (), seen.at)

    audit, notes = views.of_check(fleet, seen.host, seen.run_id), [*examined.notes, *notes]
    if results is None and any(f.ending is Ending.LOAD_TEST and f.occurrence for f in seen.findings) and not is_active:
        notes.append(_FORGETS)
    skipped = [
        (seen.host, row["family"], row["case_name"], row["message"] or "") for row in rows if row["status"] == "skipped"
    ]
    audit = replace(
        audit, notes=notes, skipped=by_source(skipped), damaged_files=remembered.damaged if remembered else {}
    )
    flagged = {row["case_name"] for row in rows if row["status"] != "ok" or row.get("severity")}
    passed = [name for name in dict.fromkeys(row["case_name"] for row in rows) if name not in flagged]
    troubles = "; ".join(filter(None, [given.trouble if given else None, guarded.trouble]))
    return HostCheck(audit, dict(sorted(Counter(row["status"] for row in rows).items())), passed, troubles)
