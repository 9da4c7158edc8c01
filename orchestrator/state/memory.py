"""The hosts' logs and people's decisions, as one command reads and adds to them."""

import contextlib
import time
from collections.abc import Collection, Iterable, Mapping

from orchestrator.errors import UsageError
from orchestrator.groups import grouped
from orchestrator.incidents import order
from orchestrator.incidents.fleet import Fleet, FoldSettings, fold
from orchestrator.incidents.pruning import worth_keeping
from orchestrator.model import Decision, Observation
from orchestrator.store import layout, logs
from orchestrator.store.dataset import DataFile, Dataset, Vanished, closed_folders
from orchestrator.store.decisions import load_decisions
from orchestrator.store.logs import NO_HOST, Log
from orchestrator.store.records import run_id_of
from orchestrator.topology import layers
from orchestrator.topology.wiring import Topology


class Memory:
    def __init__(self, dataset: Dataset, now: float | None = None) -> None:
        self.dataset, self.now = dataset, now or time.time()
        self.files = dataset.files()
        self.logs = logs.load_all(dataset, self.files)
        self.decisions, self._damaged_decisions = load_decisions(dataset, self.files)
        stored, self._damaged_layers = layers.load(dataset, self.files)
        self.topology = Topology(stored)
        self.closed_folders = [file for file in self.files if file.is_closed_folder]
        self._changed: set[str] = set()  # hosts
        self._fleet: Fleet | None = None

    @property
    def observations(self) -> dict[str, list[Observation]]:
        return {host: log.observations for host, log in self.logs.items() if host != NO_HOST}

    @property
    def acceptances(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.type == "accept"]

    @property
    def unreadable(self) -> dict[str, str]:
        """Why, by path. Some of them are only someone's own tables."""
        of_rows = {path: cause for log in self.logs.values() for path, (cause, _) in log.unreadable.items()}
        of_logs = {
            path: f"{cause}: `compact` rebuilds it" for log in self.logs.values() for path, cause in log.damaged.items()
        }
        others = self._damaged_decisions | self._damaged_layers | closed_folders(self.closed_folders)
        return dict(sorted((of_rows | of_logs | others).items()))

    @property
    def unread_hosts(self) -> dict[str, str]:
        """Those whose history cannot be read whole, each with the cure."""
        of_logs = {host: logs.REBUILD for host, log in self.logs.items() if log.damaged and host != NO_HOST}
        return of_logs | {file.host: f"let this user list {file.path}" for file in self.closed_folders if file.host}

    @property
    def damaged(self) -> dict[str, str]:
        return {path: cause for path, cause in self.unreadable.items() if cause != layout.NOT_RESULTS}

    def fleet(self) -> Fleet:
        """Under the settings that each observation was made with."""
        self._fleet = self._fleet or fold(
            self.observations, self.decisions, self.now, FoldSettings(topology=self.topology)
        )
        return self._fleet

    def log_of(self, host: str | None) -> Log:
        return self.logs.setdefault(host or NO_HOST, Log(host or NO_HOST))

    def add(self, observations: Iterable[Observation], live_since: float | None = None) -> None:
        for host, own in grouped(observations, lambda each: each.host).items():
            log = self.log_of(host)
            log.observations = order.added(log.observations, own, max(self.now, time.time()), live_since)
            self._changed.add(host)
        self._fleet = None

    def decide(self, decision: Decision) -> None:
        self.decisions, self._fleet = [*self.decisions, decision], None

    def unobserved(self) -> list[DataFile]:
        """The files of rows, records and topologies that are new or changed. An unread host has none, since only a
        slow pass over all of its runs could rebuild its log."""
        sizes = {path: size for log in self.logs.values() for path, size in log.files.items()}
        unreadable = {path: at for log in self.logs.values() for path, (_, at) in log.unreadable.items()}
        mended = {f.path for f in self.files if f.path in unreadable and unreadable[f.path] != self._version_of(f)}
        unread = self.unread_hosts
        new = [
            file
            for file in self.files
            if (sizes.get(file.path) != file.size or file.path in mended)
            and (file.is_data or run_id_of(file) or layers.is_layer(file))
            and file.host not in unread
        ]
        known = self.dataset.each(lambda file: self._is_known(file, sizes), new)
        return [file for file, is_known in zip(new, known, strict=True) if not is_known]

    def _version_of(self, file: DataFile) -> int | None:
        """An unreadable file is tried again when it has changed, and by a user who has the right to read it."""
        return file.modified_ns if self.dataset.may_read(file.path) else None

    def _is_known(self, file: DataFile, sizes: Mapping[str, int]) -> bool:
        """Accounts for one that was merged from known files, and for a known one that has been damaged since."""
        if not (file.is_data and (file.path in sizes or (layout.is_merged(file) and self.log_of(file.host).files))):
            return False
        unreadable = {}
        try:
            is_known = layout.is_made_of(self.dataset, file, sizes)
        except Vanished:
            return False
        except UsageError as error:
            is_known, unreadable = file.path in sizes, {file.path: str(error)}
        if is_known:
            self.account([file], unreadable)
        return is_known

    def vanished_damage(self) -> list[str]:
        """The paths of unreadable files that someone has deleted."""
        listed = {file.path for file in self.files}
        return [path for log in self.logs.values() for path in log.unreadable if path not in listed]

    def account(self, files: Iterable[DataFile], unreadable: Mapping[str, str]) -> None:
        for file in files:
            log = self.log_of(file.host)
            log.files[file.path] = file.size
            log.unreadable.pop(file.path, None)
            if file.path in unreadable:
                log.unreadable[file.path] = unreadable[file.path], self._version_of(file)
            self._changed.add(log.host)

    def forget_absent_files(self) -> None:
        listed = {file.path for file in self.files}
        for log in self.logs.values():
            if not log.damaged and not log.files.keys() <= listed:
                log.files = {path: size for path, size in log.files.items() if path in listed}
                log.unreadable = {path: why for path, why in log.unreadable.items() if path in listed}
                self._changed.add(log.host)

    def prune(self) -> None:
        """Drops the observations that make no difference."""
        for host, kept in pruned(self.fleet(), self._changed).items():
            self.logs[host].observations = kept

    def save(self) -> bool:
        """Says whether it could. A read-only dataset does without, and its next reader does the same work again."""
        if not self._changed:
            return True
        if any(file.path.startswith("_") and not file.host for file in self.closed_folders):
            return False  # it has judged by too little
        self.prune()
        for host, history in self.fleet().hosts.items():
            self.logs[host].open_causes = {each.cause for each in history.open_incidents}
        whole = self._changed.difference(file.host for file in self.closed_folders)
        changed, self._changed = [self.logs[host] for host in sorted(whole)], set()
        with contextlib.suppress(UsageError):
            # A first log can be made again from the rows, so it need not wait for the disk.
            # The one that accounts for the runs' records comes last, so that a save which is cut short is done again.
            for some in ([log for log in changed if log.host], [log for log in changed if log.host == NO_HOST]):
                self.dataset.each(lambda log: logs.save(self.dataset, log, log.observations, is_durable=False), some)
            return True
        return False


def pruned(fleet: Fleet, hosts: Collection[str]) -> dict[str, list[Observation]]:
    histories = [each for each in fleet.all_hosts if any(seen.host in hosts for seen in each.log)]
    kept = grouped((each for history in histories for each in worth_keeping(history)), lambda each: each.host)
    return {host: sorted(own, key=lambda each: each.order) for host, own in kept.items() if host in hosts}
