"""The dataset at one moment: its runs, and which files hold the rows of each.

Rows are read only where no record tells of them. Such a run gets a record, with no preset, from its rows.
"""

import contextlib
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from orchestrator.groups import grouped
from orchestrator.model import CABLING, HEALTH
from orchestrator.store import layout, records
from orchestrator.store.database import Database
from orchestrator.store.dataset import MALFORMED, DataFile, Vanished, closed_folders
from orchestrator.store.file_query import PATH
from orchestrator.store.manifest import CHECK_PRESET, Manifest, record_path
from orchestrator.store.reader import Reader, checked
from orchestrator.store.schema import PARTITION_COLUMNS, REQUIRED_COLUMNS, Row, parse_pairs

IMPORT_TAG = ("source", "import")
_INDEXED = (*PARTITION_COLUMNS, *REQUIRED_COLUMNS, "tags")


@dataclass(frozen=True, eq=False, slots=True)
class Run:
    run_id: str
    started_at: datetime
    ordered_at: datetime
    hosts: Mapping[str, str]  # by device id
    families: Sequence[str]
    tags: Mapping[str, str]
    record: Manifest
    manifest: Manifest | None  # the record, if it is a plan. An import has none, nor has a run that another tool stored

    @property
    def plan(self) -> Mapping[str, Any]:
        return self.record.plan if self.manifest else {}

    @property
    def origin(self) -> str:
        if IMPORT_TAG in self.tags.items():
            return "import"
        is_check = self.plan["preset"] == CHECK_PRESET if self.manifest else list(self.families) == [HEALTH]
        return "check" if is_check else "run"

    @property
    def is_scan(self) -> bool:
        """Of a fabric. It is an import that measures nothing."""
        return self.origin == "import" and list(self.families) == [CABLING]

    @property
    def is_unfinished(self) -> bool:
        return bool(self.manifest and not self.manifest.finished)

    @property
    def is_narrowed(self) -> bool:
        """To some of the fleet."""
        return any(self.plan.get(key) for key in ("hosts", "accelerators", "devices"))

    @property
    def knows_its_place(self) -> bool:
        """Among the dataset's runs, whatever the clock said."""
        return bool(self.record.ordered_at)

    def summary(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "started_at": self.started_at,
            "hosts": len(set(self.hosts.values())),
            "devices": len(self.hosts),
            "families": self.families,
            "preset": self.plan.get("preset"),
            "tags": self.tags,
            "finished": self.record.finished if self.manifest else None,
        }


class Listing:
    """Raises Vanished if it meets a merge. Checks that have been compacted are sure to be there only `with_checks`."""

    def __init__(self, reader: Reader, with_checks: bool, files: Sequence[DataFile]) -> None:
        dataset = reader.dataset
        self.files, self.closed_folders = list(files), closed_folders(files)
        if f"{records.FOLDER}/" not in self.closed_folders:
            self.files += set(dataset.files(records.FOLDER)).difference(files)  # of a run that has just begun
        data = [file for file in self.files if file.is_data]
        archives = [file for file in data if layout.is_archive(file)]

        of_runs = [file for file in self.files if records.run_id_of(file) or records.is_merged(file, "runs")]
        of_checks = [file for file in self.files if records.is_merged(file, "checks")]
        self.records = records.load(dataset, of_runs + of_checks if with_checks else of_runs)
        unlisted = [file for file in archives if file.path not in self.records.archives]
        if unlisted and of_checks and not with_checks:  # or their checks would pass for runs without a record
            self.records = records.load(dataset, of_runs + of_checks)
        self.lacks_checks = bool(of_checks) and not (with_checks or unlisted)

        self.runs: dict[str, Run] = {}
        self._hosts: dict[int, dict[str, str]] = {}  # most records share their devices, as one object
        for run_id, manifest in self.records.manifests.items():
            try:
                self._add_run(manifest)
            except MALFORMED:
                self.records.damaged[record_path(run_id)] = records.NOT_A_RECORD

        self._archives = grouped(archives, layout.quarter_held)
        self._named = grouped((f for f in data if not layout.is_archive(f)), lambda file: layout.run_of(file.name))
        self._indexed: dict[str, set[DataFile]] = {}  # by run: the files that only their rows tell of
        self._unlisted = grouped(unlisted, layout.quarter_held)
        unrecorded = [file for run_id, own in self._named.items() if run_id not in self.runs for file in own]
        if unrecorded or unlisted:
            reader.learn_schemas(unrecorded)
            self._index(reader, unrecorded, unlisted)

    def is_ours(self, run: Run) -> bool:
        """An archive holds only our own runs, though the record of one may be lost."""
        has_record = run.run_id in self.records.manifests
        return has_record or run.origin == "import" or any(map(layout.is_archive, self._indexed.get(run.run_id, ())))

    def files_of(self, run: Run) -> list[DataFile]:
        """Those that may hold its rows."""
        by_quarter = self._archives if run.run_id in self.records.archived else self._unlisted
        archives = by_quarter.get(layout.quarter_of(run.ordered_at), [])
        if not run.manifest and run.origin != "import":  # its lost record told the quarter, and its rows may not
            archives = [file for own in by_quarter.values() for file in own]
        if run.origin == "check":
            hosts = set(run.hosts.values())
            archives = [file for file in archives if file.host in hosts]
        return list({*self._named.get(run.run_id, ()), *archives, *self._indexed.get(run.run_id, ())})

    def overlapping_folders(self) -> set[str]:
        of_runs = (self.files_of(self.runs[run_id]) for run_id in self._named if run_id in self.runs)
        return {folder for files in (*self._archives.values(), *of_runs) for folder in overlapping_folders(files)}

    def _add_run(self, record: Manifest) -> None:
        if id(record.devices) not in self._hosts:
            self._hosts[id(record.devices)] = {name: device["host"] for name, device in record.devices.items()}
        self.runs[record.run_id] = Run(
            run_id=record.run_id,
            started_at=datetime.fromisoformat(record.started_at),
            ordered_at=datetime.fromisoformat(record.ordered_at or record.started_at),
            hosts=self._hosts[id(record.devices)],
            families=[planned["family"]["name"] for planned in record.plan["families"]],
            tags=dict(record.plan["tags"]),
            record=record,
            manifest=record if record.plan["preset"] else None,
        )

    def _index(self, reader: Reader, unrecorded: Sequence[DataFile], archives: Sequence[DataFile]) -> None:
        """Finds out from their rows which runs, hosts and devices are in these files."""
        db, found = Database(), []

        def summed_up(rows: str) -> list[dict[str, Any]]:
            # The counts only read their columns, so that a file with a faulty one is noticed now.
            return db.rows(f"""
                select run_id, {PATH} as path, host, accelerator, min(measured_at) as began,
                    list(distinct device_id) as devices, list(distinct family) as families, list(distinct tags) as tags,
                    count(case_name), count(status), count(value)
                from (select {checked(_INDEXED)}, {PATH} from ({rows})) group by all""")

        if unrecorded:
            found += reader.read(db, unrecorded, (), summed_up, (*_INDEXED, PATH))
        if archives:
            db.add("recorded", ({"run_id": run_id} for run_id in self.runs), {"run_id": "varchar"})
            unknown = "from ({}) anti join recorded using (run_id)".format
            found += reader.read(db, archives, (), lambda rows: summed_up(unknown(rows)), (*_INDEXED, PATH))
        by_path = {file.path: file for file in (*unrecorded, *archives)}
        for run_id, own in grouped(found, lambda each: each["run_id"]).items():
            self._indexed[run_id] = {by_path[each["path"]] for each in own}
            if run_id not in self.runs:
                self._add_run(_record_of(own))


def settled_listing(reader: Reader, with_checks: bool, files: Sequence[DataFile] = ()) -> Listing:
    while True:
        with contextlib.suppress(Vanished):
            return Listing(reader, with_checks, files or reader.dataset.files())
        files = ()


def overlapping_folders(files: Iterable[DataFile]) -> set[str]:
    """Of one run's or one quarter's files: the folders in which a merged file may hold what another does."""
    folders = grouped(files, lambda file: file.folder)
    return {folder for folder, own in folders.items() if len(own) > 1 and any(map(layout.is_merged, own))}


def _record_of(found: Sequence[Row]) -> Manifest:
    places = sorted({(name, each["host"], each["accelerator"]) for each in found for name in each["devices"]})
    # Another tool may number each host's devices from 0.
    is_numbered = len({place[:2] for place in places}) > len({place[0] for place in places})
    devices = {
        f"{host}/{name}" if is_numbered else name: {"host": host, "accelerator": model} for name, host, model in places
    }
    # Each host may have gone by its own clock.
    starts = [min(each["began"] for each in own) for own in grouped(found, lambda each: each["host"]).values()]
    families = sorted({family for each in found for family in each["families"]})
    texts = sorted({text for each in found for text in each["tags"] if text})
    tags = {key: value for text in texts for key, value in parse_pairs(text).items()}
    plan = {"preset": None, "families": [{"family": {"name": name}} for name in families], "tags": tags}
    started_at = statistics.median_high(starts).astimezone(UTC).isoformat()
    return Manifest(found[0]["run_id"], started_at, plan, finished=True, devices=devices)
