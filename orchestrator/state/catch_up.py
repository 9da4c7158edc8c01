"""Observes the stored runs that no log accounts for: a new run, an import, another tool's rows, an older format's."""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from orchestrator.groups import batched, grouped
from orchestrator.judge.run import EverSlow, JudgedRun, judge_run
from orchestrator.judge.stored_checks import observe_checks
from orchestrator.model import UNCOUNTED, Observation
from orchestrator.plan.overrides import Overrides
from orchestrator.state.memory import Memory
from orchestrator.store import layout
from orchestrator.store.database import Database
from orchestrator.store.dataset import DataFile, Vanished
from orchestrator.store.records import run_id_of
from orchestrator.store.runs import Catalog, Run
from orchestrator.topology import layers

T = TypeVar("T")

_PRUNE_EVERY = 10  # runs, so that a long history never fills the memory
_FILES_AT_ONCE = 2000  # of checks
_QUICK = 3  # steps, which get no progress bar


class Observer:
    """Keeps the last run that it judged, which is mostly the one that its command goes on to show."""

    def __init__(self, memory: Memory, catalog: Catalog | None = None, live_since: float | None = None) -> None:
        """A run's command says `live_since` when it has been measuring."""
        self.memory, self._catalog, self._live_since = memory, catalog, live_since
        self.last: tuple[JudgedRun, list[Observation]] | None = None
        self._ever_slow: EverSlow | None = None

    @property
    def catalog(self) -> Catalog:
        self._catalog = self._catalog or Catalog(self.memory.dataset)
        return self._catalog

    def judge(self, run: Run, overrides: Overrides) -> tuple[JudgedRun, list[Observation]]:
        if self._ever_slow is None:
            # Runs are judged from the oldest on, and each must again end what it or a later one has ended.
            began_at, self._ever_slow = run.started_at.timestamp(), EverSlow()
            for each in self.memory.fleet().incidents():
                if not each.ended or each.has_left or each.ended.at >= began_at or each.ended.run_id == run.run_id:
                    self._ever_slow.add(held.finding for held in each.findings)
        judged = judge_run(self.catalog, run, overrides, self.memory.acceptances)
        observations = judged.observations(self._ever_slow)
        self._ever_slow.add(finding for each in observations for finding in each.findings)
        return judged, observations

    def catch_up(self, but_runs: Collection[str] = ()) -> bool:
        """Brings the memory up to date with the dataset's files, and says whether it could also be stored."""
        files, gone = self.memory.unobserved(), self.memory.vanished_damage()
        if files or gone:
            self._observe_files(files, gone, but_runs)
        self.memory.forget_absent_files()
        return self.memory.save()

    def _observe_files(self, files: Sequence[DataFile], gone: Sequence[str], but_runs: Collection[str]) -> None:
        memory = self.memory
        if any(map(layout.is_archive, files)):
            self._catalog = Catalog(memory.dataset, with_checks=True)
        files = [file for file in files if (run_id_of(file) or layout.run_of(file.name)) not in but_runs]
        runs = {run: hosts for run, hosts in self._runs_in(files, gone).items() if run.run_id not in but_runs}
        batches, db = self._batches_of_checks(files), Database()
        try:
            for batch in with_progress(batches, "Reading stored checks"):
                known = {each.run_id for file in batch for each in memory.log_of(file.host).observations}
                memory.add(each for each in observe_checks(db, self.catalog, batch) if each.run_id not in known)
        except Vanished:  # `compact` is at work, and the next command finds them in their archive
            files = [file for file in files if not any(file in batch for batch in batches)]
        self.observe(runs)
        unreadable = self.catalog.records.damaged | self.catalog.reader.damaged
        memory.account(files, unreadable)

    def observe(self, runs: dict[Run, set[str] | None]) -> None:
        """Each on those hosts, or on all."""
        for number, (run, hosts) in enumerate(with_progress(list(runs.items()), "Judging stored runs"), 1):
            self.last = None  # a large fleet has no room for two
            self.last = _, observations = self.judge(run, Overrides())
            files = grouped(self.catalog.files_of(run), lambda file: file.host)
            chosen = [each for each in observations if hosts is None or each.host in hosts]
            news = [each for each in chosen if self._is_news(each, files.get(each.host, ()))]
            self.memory.add(news, self._live_since_of(run))
            if number % _PRUNE_EVERY == 0:
                self.memory.prune()

    def _is_news(self, seen: Observation, files: Sequence[DataFile]) -> bool:
        """What was seen in a file before it was damaged stays. A pass that was pruned does not arrive a second time."""
        log = self.memory.log_of(seen.host)
        if any(each.run_id == seen.run_id for each in log.observations):
            closed = (file.host for file in self.memory.closed_folders)
            return seen.host not in closed and not any(file.path in self.catalog.reader.damaged for file in files)
        return bool(seen.findings) or not files or any(log.files.get(file.path) != file.size for file in files)

    def _live_since_of(self, run: Run) -> float | None:
        """A run stores its rows as it measures. So those of an unfinished one that no earlier command has met are newer
        than all that those commands knew, whatever its driver's clock says."""
        if run.is_unfinished and any(log.documents for log in self.memory.logs.values()):
            return 0
        return self._live_since if run.manifest else None

    def glance(self, run_ids: Collection[str], host: str) -> list[Observation]:
        """What runs that are going on have found on one host. Without its peers, nothing is said of its speed."""
        runs = [run for run in self.catalog.runs if run.run_id in run_ids] if run_ids else []
        seen = [
            each
            for run in runs
            for each in judge_run(self.catalog, run, Overrides(), (), host).observations(EverSlow())
        ]
        return [
            replace(
                each,
                findings=tuple(finding for finding in each.findings if finding.kind not in ("slow", "sensor")),
                inventory=each.inventory._replace(withheld=UNCOUNTED),
                looked={},
                loaded=frozenset(),
            )
            for each in seen
        ]

    def _runs_in(self, files: Sequence[DataFile], gone: Sequence[str]) -> dict[Run, set[str] | None]:
        """The oldest first. A run that has arrived late is part of the latest one's past, so that is judged again.
        So it is under a new topology."""
        paths, runs = {file.path for file in files}, dict[Run, set[str] | None]()
        named = {*map(run_id_of, files), *(layout.run_of(path.rpartition("/")[2]) for path in gone)}
        for run in self.catalog.runs:
            new = [file for file in self.catalog.files_of(run) if file.path in paths]
            if run.run_id in named or not all(map(layout.is_archive, new)):
                runs[run] = None
            elif new:
                runs[run] = {file.host or "" for file in new}
        has_news = any(hosts is None and not run.is_scan for run, hosts in runs.items())
        if self.catalog.runs and (gone or has_news or any(map(layers.is_layer, files))):
            runs[self.catalog.find(None)] = None
        return {run: runs[run] for run in self.catalog.runs if run in runs}

    def _batches_of_checks(self, files: Sequence[DataFile]) -> list[Sequence[DataFile]]:
        if len(self.catalog.runs) == len(self.catalog.everything):
            return []
        of_runs = {run.run_id for run in self.catalog.runs if run.manifest}
        others = (file for file in files if file.is_data and layout.run_of(file.name) not in of_runs)
        return [
            some for own in grouped(others, lambda file: file.host).values() for some in batched(own, _FILES_AT_ONCE)
        ]


def with_progress(steps: Sequence[T], description: str) -> Iterator[T]:
    """On standard error. In a file or a pipe, the bar is printed once, at the end."""
    if len(steps) <= _QUICK or not (sys.stderr.isatty() or len(steps) > 10 * _QUICK):
        yield from steps
        return
    from rich.console import Console
    from rich.progress import track

    yield from track(steps, description, console=Console(stderr=True))
