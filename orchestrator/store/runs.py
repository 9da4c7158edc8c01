"""The stored runs in their order, and the way to their rows."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from orchestrator.errors import UsageError
from orchestrator.store.database import Database, one_of
from orchestrator.store.dataset import DataFile, Dataset, Vanished, no_runs
from orchestrator.store.layout import NOT_RESULTS, strays_note
from orchestrator.store.listing import Run, overlapping_folders, settled_listing
from orchestrator.store.manifest import Manifest, new_manifest
from orchestrator.store.reader import Reader, checked
from orchestrator.store.records import Records
from orchestrator.store.schema import COLUMNS
from orchestrator.words import some_of

T = TypeVar("T")
Selection = Mapping[Run, Collection[str] | None]  # each run on those hosts, or on all

CLOCKS_DIFFER_BY = timedelta(days=1)  # another tool may store local time


class Catalog:
    """Checks that have been compacted are in `everything` only `with_checks`, or after `include_checks`."""

    def __init__(self, dataset: Dataset, with_checks: bool = False, files: Sequence[DataFile] = ()) -> None:
        """`files` is a listing of the dataset, if one has just been made."""
        self.dataset, self.reader = dataset, Reader(dataset)
        self._open(with_checks, files)

    def _open(self, with_checks: bool, files: Sequence[DataFile] = ()) -> None:
        self.listing = settled_listing(self.reader, with_checks, files)
        # A run from the future would pass for the latest until its day came, so it is taken for the oldest.
        stored = self.listing.runs.values()
        self.everything = sorted(stored, key=lambda run: (not _is_ahead(run), run.ordered_at, run.run_id))
        self.runs = [run for run in self.everything if run.origin != "check"]

    def include_checks(self) -> None:
        if self.listing.lacks_checks:
            self._open(with_checks=True)
            vars(self).pop("_checks", None)

    @property
    def files(self) -> list[DataFile]:
        return self.listing.files

    @property
    def records(self) -> Records:
        return self.listing.records

    @property
    def damaged(self) -> dict[str, str]:
        """The files that have been found so."""
        found = self.records.damaged | self.reader.damaged | self.listing.closed_folders
        return {path: cause for path, cause in sorted(found.items()) if cause != NOT_RESULTS}

    def notes(self) -> Iterator[str]:
        """What the reader had to decide."""
        if ahead := [run.run_id for run in self.runs[:-1] if _is_ahead(run)]:
            yield f"A clock is wrong: {some_of(ahead)} began in the future, and is judged only if `--run` names it"
        elif misdated := [run.run_id for run in self.runs if _belies_its_id(run)]:
            yield f"A clock was wrong when {some_of(misdated)} began, so the runs may be out of order"
        elif self.runs and self.runs[-1].started_at > datetime.now(UTC) + CLOCKS_DIFFER_BY:
            yield f"A clock is wrong, here or where it was made: {self.runs[-1].run_id} began in the future"
        yield from strays_note(self.reader.damaged)

    def find(self, run_id: str | None) -> Run:
        """By default the latest that has measured, and a check or a scan only where there is nothing else."""
        is_latest = run_id in (None, "latest")
        if is_latest and (measured := [run for run in self.runs if not run.is_scan]):
            return measured[-1]
        if run_id not in self.listing.runs:
            self.include_checks()
        if not self.everything:
            raise no_runs(self.dataset, self.damaged)
        for run in reversed(self.everything):
            if is_latest or run.run_id == run_id:
                return run
        raise UsageError(f"{self.dataset.location} has no run {run_id!r}: `runs` lists what it has")

    def select(self, name: str) -> list[Run]:
        """The run of that id, or the runs that have a tag: KEY=VALUE, or its value alone."""
        tagged = [run for run in self.runs if any(name in (f"{key}={value}", value) for key, value in run.tags.items())]
        if tagged and name not in ("latest", *self.listing.runs):
            return tagged
        with contextlib.suppress(UsageError):
            return [self.find(name)]
        self.find(None)  # which says so if there is no run at all
        raise UsageError(f"{self.dataset.location} has no run or tag {name!r}: `runs` lists what it has")

    def checks_of(self, host: str | None) -> Sequence[Run]:
        """With no host, all."""
        return self._checks.get(host, ())

    @functools.cached_property
    def _checks(self) -> dict[str | None, list[Run]]:
        checks = defaultdict(list)
        for run in (run for run in self.everything if run.origin == "check"):
            for host in {None, *run.hosts.values()}:
                checks[host].append(run)
        return checks

    def files_of(self, run: Run) -> list[DataFile]:
        return self.listing.files_of(run)

    def read(
        self,
        db: Database,
        runs: Selection | None,
        use: Callable[..., T],
        columns: Sequence[str] | None = None,
        files_at_once: int = sys.maxsize,
    ) -> T:
        """Calls `use` with a query that gives the rows of these runs, or all rows; or with one for each
        `files_at_once`. It is called again if a query meets a damaged file or a merge."""
        where = "true" if runs is None else self._filter_for(runs)
        columns = columns and list(dict.fromkeys([*columns, "run_id", "host"]))

        def use_chosen(*queries: str) -> T:
            return use(*(f"from ({rows}) where {where}" for rows in queries))

        while True:
            try:
                return self.reader.read(db, *self._files_for(runs), use_chosen, columns, files_at_once)
            except Vanished:
                self.listing = settled_listing(self.reader, with_checks=not self.listing.lacks_checks)

    def rows(self, runs: Iterable[Run], columns: Sequence[str] = tuple(COLUMNS)) -> list[dict[str, Any]]:
        db, select = Database(), f"select {checked(columns)} from"
        return self.read(db, dict.fromkeys(runs), lambda rows: db.rows(f"{select} ({rows})"), columns)

    def _filter_for(self, runs: Selection) -> str:
        """An archive holds more than was asked for, and must give what its parts did. Another tool's file that holds
        several hosts gives them all, since they cost nothing more."""
        run_ids = defaultdict(list)  # by the test of their hosts
        for run, hosts in runs.items():
            is_narrowed = hosts is not None and self.listing.is_ours(run) and not {*run.hosts.values()} <= {*hosts}
            run_ids[f"host in {one_of(sorted(hosts or ()))}" if is_narrowed else "true"].append(run.run_id)
        return " or ".join(f"(run_id in {one_of(own)} and {test})" for test, own in run_ids.items()) or "false"

    def _files_for(self, runs: Selection | None) -> tuple[list[DataFile], set[str]]:
        """With the folders in which they overlap."""
        if runs is None:
            return [file for file in self.files if file.is_data], self.listing.overlapping_folders()
        chosen, overlapping = set[DataFile](), set[str]()
        for run, hosts in runs.items():
            files = [file for file in self.files_of(run) if hosts is None or file.host is None or file.host in hosts]
            chosen.update(files)
            overlapping |= overlapping_folders(files)
        return sorted(chosen, key=lambda file: file.path), overlapping


def new_run(dataset: Dataset, run_id: str, plan: dict[str, Any]) -> Manifest:
    """The record of a run that comes after all that are stored."""
    stored = [run for run in Catalog(dataset).runs if not _is_ahead(run)]
    return new_manifest(run_id, plan, after=stored[-1].ordered_at if stored else None)


def own_rows(dataset: Dataset, run_id: str, columns: Sequence[str]) -> list[dict[str, Any]]:
    """What a run has stored so far."""
    catalog = Catalog(dataset)
    return catalog.rows([run for run in catalog.runs if run.run_id == run_id], columns)


def _is_ahead(run: Run) -> bool:
    return not run.knows_its_place and run.ordered_at > datetime.now(UTC) + CLOCKS_DIFFER_BY


def _belies_its_id(run: Run) -> bool:
    with contextlib.suppress(ValueError):  # another tool's ids need hold no time
        named = datetime.strptime(f"{run.run_id[:15]}Z", "%Y%m%d-%H%M%S%z")
        return not run.knows_its_place and abs(named - run.started_at) > CLOCKS_DIFFER_BY
    return False
