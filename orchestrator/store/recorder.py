"""Turns outcomes into rows and stores them. The driver's recorder is a run's only writer."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from orchestrator.hardware.found import Found
from orchestrator.model import INVENTORY, host_id
from orchestrator.store.dataset import Dataset
from orchestrator.store.manifest import Manifest
from orchestrator.store.outcome import Checked, Outcome
from orchestrator.store.schema import SCHEMA_VERSION, Row
from tasks.spec import Case


class Recorder:
    def __init__(
        self, dataset: Dataset | None, run_id: str, tags: Mapping[str, str], on_row: Callable[[Row], None]
    ) -> None:
        self._dataset = dataset
        self._shared = {"run_id": run_id, "tags": json.dumps(dict(tags)), "schema_version": SCHEMA_VERSION}
        self._on_row = on_row
        self.withheld: Mapping[str, int | None] = {}  # how many devices the run was not given, by host
        self._unstored: dict[str, tuple[float, list[Row]]] = {}  # by host, with the time of the first
        # Attempt, status and seconds of the latest row, by device id and family, then by case name.
        self._latest: dict[tuple[str, str], dict[str, tuple[int, str, float | None]]] = defaultdict(dict)

    def recall(self, rows: Iterable[Row]) -> None:
        """Takes note of rows that the run has already."""
        for row in sorted(rows, key=lambda row: row["attempt"] or 1):
            self._note(row)

    def status(self, device_id: str, family: str, case_name: str) -> str | None:
        latest = self._latest.get((device_id, family), {}).get(case_name)
        return latest[1] if latest else None

    def cases_with_rows(self) -> Iterable[tuple[str, str, str]]:
        return ((*key, name) for key, cases in self._latest.items() for name in cases)

    def add(self, host: str, found: Found, family: str, version: int | None, case: Case, outcome: Outcome) -> None:
        row = {**_device_columns(host, found), "family": family, "family_version": version, "case_name": case.name}
        if family != INVENTORY:
            row |= _case_columns(case)
        if outcome.links:  # each is a row of the same attempt
            attempt = self._next_attempt(row)
            for link in outcome.of_device(found.device.device_id):
                self._keep(own := row | link.columns(), attempt)
                self._on_row(own)
            return
        row |= outcome.columns()
        baseline = self._latest[row["device_id"], family].get(case.baseline or "")
        if baseline and baseline[2] and row.get("seconds"):
            row["speedup"] = baseline[2] / row["seconds"]
        self.add_row(row)

    def add_checked(self, host: str, devices: Sequence[Found], checked: Checked, version: int | None) -> None:
        """A row for each outcome, all of one attempt. `devices` are the host's."""
        if found := next((found for found in devices if found.device.device_id == checked.device_id), None):
            row = _device_columns(host, found) | {"subject": "device"}
        else:
            model = min(devices, key=lambda found: not found.is_identified).device.model
            row = {"host": host, "accelerator": model, "device_id": host_id(host), "subject": "host"}
        row |= {"family": checked.family, "family_version": version, "case_name": checked.case_name, **checked.columns}
        attempt = self._next_attempt(row)
        for outcome in checked.outcomes:
            self._keep(row | outcome.columns(), attempt)

    def add_row(self, row: dict[str, Any]) -> None:
        self._keep(row, self._next_attempt(row))
        self._on_row(row)

    def add_missing(self, manifest: Manifest, why: str) -> None:
        """An `unavailable` row for each planned case that has none."""
        for subject, worklist in manifest.subjects():
            for family, name in ((family, name) for family, names in worklist.items() for name in names):
                if self.status(subject["device_id"], family, name) is None:
                    self.add_row(
                        subject | {"family": family, "case_name": name, "status": "unavailable", "message": why}
                    )

    def _next_attempt(self, row: Row) -> int:
        earlier = self._latest[row["device_id"], row["family"]].get(row["case_name"])
        return earlier[0] + 1 if earlier else 1

    def _keep(self, row: dict[str, Any], attempt: int) -> None:
        # The driver's clock stamps every row, so that a node whose clock is off cannot reorder the runs.
        row |= self._shared | {"measured_at": datetime.now(UTC), "attempt": attempt}
        row["withheld_devices"] = self.withheld.get(row["host"])
        self._note(row)
        self._unstored.setdefault(row["host"], (time.monotonic(), []))[1].append(row)

    def store(self, host: str) -> None:
        from orchestrator.store.parquet import append  # a check that stores nothing needs no Arrow

        assert self._dataset
        append(self._dataset, self.take(host))

    def take(self, host: str) -> list[Row]:
        """The host's rows that have not been stored. They are then the caller's to store."""
        return self._unstored.pop(host, (0, []))[1]

    def store_older_than(self, age_s: float) -> None:
        for host in [host for host, (since, _) in self._unstored.items() if time.monotonic() - since >= age_s]:
            self.store(host)

    def _note(self, row: Row) -> None:
        latest = (row["attempt"] or 1, row["status"], row.get("seconds"))
        cases = self._latest[row["device_id"], row["family"]]
        if cases.get(row["case_name"], ())[:2] != (latest[0], "unavailable"):  # one link that is lacking is enough
            cases[row["case_name"]] = latest


def check_storable(cases: Sequence[Case], version: object) -> None:
    """Raises ValueError unless all that a family declares fits its column. Outcomes check themselves."""
    declared = [
        _case_columns(case)
        | {"case_name": case.name, "peak_gb_per_s": case.peak_gb_per_s, "message": case.skip or None}
        for case in cases
    ]
    if _why_unfit(rows := [*declared, {"family_version": version}]):
        for name, value in (item for row in rows for item in row.items()):
            if why := _why_unfit([{name: value}]):
                raise ValueError(f"what it gives for the column `{name}` does not fit ({why})")


def _why_unfit(rows: Sequence[Row]) -> str | None:
    from orchestrator.store.parquet import as_table

    try:
        as_table(rows)
    except (ValueError, TypeError) as error:
        return str(error)
    return None


def _device_columns(host: str, found: Found) -> dict[str, Any]:
    device = found.device
    columns = {"host": host, "accelerator": device.model, "device_id": device.device_id}
    if not found.is_identified:
        return columns
    return columns | {
        "device_index": device.index,
        "device_name": device.name,
        "device_kind": device.kind,
        "device_memory_bytes": device.memory_bytes,
        "max_pcie_generation": device.pcie_generation,
        "max_pcie_width": device.pcie_width,
        **found.identity(),
    }


def _case_columns(case: Case) -> dict[str, Any]:
    m, n, k = case.shape or (None, None, None)
    return vars(case.judging) | {
        "subject": case.subject,
        "unit": case.unit,
        "dtype": case.dtype,
        "implementation": case.implementation,
        "timing": type(case.timing).__name__.lower(),
        "baseline_case": case.baseline,
        "m": m,
        "n": n,
        "k": k,
    }
