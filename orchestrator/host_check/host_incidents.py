"""Sets a check against what the dataset remembers of its host, and stores it if it has found anything new.

Many hosts do so at once, so a check reads only its own host's files, unless its verdict depends on the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from orchestrator.checks.counters import Counters
from orchestrator.errors import UsageError
from orchestrator.groups import grouped
from orchestrator.incidents import order
from orchestrator.incidents.fleet import Fleet, FoldSettings, fold
from orchestrator.incidents.history import History
from orchestrator.incidents.odd_hosts import SOLD_SIZES
from orchestrator.incidents.repeats import REPEAT
from orchestrator.incidents.shared_parts import trouble_in
from orchestrator.model import Expectations, Observation
from orchestrator.state.memory import pruned
from orchestrator.store import logs
from orchestrator.store.dataset import Dataset
from orchestrator.store.decisions import load_decisions
from orchestrator.store.logs import Log
from orchestrator.store.manifest import Manifest, record_path
from orchestrator.store.schema import Row
from orchestrator.topology.known import topology_of
from orchestrator.topology.wiring import Topology


@dataclass
class Recalled:
    """What was read before the host was looked at."""

    counters: Counters | None = None
    follows: float = 0
    expected: Expectations | None = None  # under which it was last looked at


def recall(dataset: Dataset, host: str) -> Recalled:
    log = logs.load(dataset, host).observations
    expected = next((each.expected for each in reversed(log) if each.expected is not None), None)
    return Recalled(previous_counters(dataset, host), order.last_order(log), expected)


class HostIncidents:
    """The incidents of a host, with a new check of it."""

    def __init__(
        self,
        dataset: Dataset,
        seen: Observation,
        follows: float,
        unstored: Sequence[Observation] = (),
        late_at: float = 0,
    ) -> None:
        """A check that had to wait for the dataset until `late_at` takes its place in the history by its own time."""
        self._now = max(seen.at, late_at)
        self._dataset, self._seen, self._log = dataset, seen, logs.load(dataset, seen.host)
        self._decisions, damaged = load_decisions(dataset)
        self.damaged = self._log.damaged | damaged
        own = {seen.host: self._placed(follows, _not_outdated(unstored, self._log), is_late=bool(late_at))}
        self._topology = Topology()
        related = {name: logs.load(dataset, name).observations for name in self._log.hints.get("related", ())}
        self.fleet = self._fold(related | own)
        if any(trouble_in(each) for each in self._history.open_incidents):
            self._topology = topology_of(dataset)
        cards = sorted({device.device_id for each in own[seen.host] for device in each.inventory.devices})
        if self._log.hints.get("cards") != cards or self._topology or _depends_on_others(self._history):
            self._fold_with_all_hosts(own, cards)

    def _placed(self, follows: float, unstored: Sequence[Observation], is_late: bool) -> list[Observation]:
        """The host's observations in their order, with the new one."""
        seen, log = self._seen, self._log
        log.forget_rows_of({each.run_id for each in unstored})  # which may take the place of their whole run
        self._unstored = {each.key for each in unstored}.difference(log.stored_keys)
        known = order.added(log.observations, unstored, seen.at, live_since=0)
        going_on_at = logs.last_time(unstored)
        placed = replace(seen, follows=follows, not_before=going_on_at if going_on_at > seen.at else 0)
        return order.added(known, [placed], self._now, None if is_late else seen.began_at)

    def _fold_with_all_hosts(self, own: dict[str, list[Observation]], cards: list[str]) -> None:
        """The log's hints keep what that showed, so that the next check need not read them all."""
        everyone, hints = logs.load_all(self._dataset), self._log.hints
        others = {name: log for name, log in everyone.items() if name not in (*own, logs.NO_HOST)}
        hints["cards"] = cards
        hints["related"] = sorted(name for name, log in others.items() if not log.device_ids().isdisjoint(cards))
        self.fleet = self._fold(self._as_far_as_needed(others) | own)
        hints["shared"] = [each.id for each in self._history.incidents if each.was_shared]

    @property
    def _history(self) -> History:
        return self.fleet.history_of(self._seen.host)

    def _fold(self, observations: Mapping[str, Sequence[Observation]]) -> Fleet:
        unread = {self._seen.host: logs.REBUILD} if self._log.damaged else {}
        settings = FoldSettings(was_shared=self._log.hints.get("shared", ()), unread=unread, topology=self._topology)
        return fold(observations, self._decisions, self._now, settings)

    def _as_far_as_needed(self, others: Mapping[str, Log]) -> dict[str, list[Observation]]:
        """All of a host that has had one of our cards, or has one of our faults. Of any other, what it has now."""
        standing = self._history.open_incidents
        causes = {each.cause for each in standing if each.failed or (self._topology and trouble_in(each))}
        related = self._log.hints["related"]
        return {
            name: log.observations if name in related or causes & {REPEAT.name, *log.open_causes} else log.outline()
            for name, log in others.items()
        }

    def store(self, rows: Sequence[Row], manifest: Manifest, counters: Counters | None) -> None:
        """The log comes first, so that a failure stands even if its rows cannot be stored. The record comes last: a
        run that another host's `audit` finds is then whole."""
        log, history, seen = self._log, self._history, self._seen
        kept = [each for each in pruned(self.fleet, [seen.host])[seen.host] if each.key not in self._unstored]
        lasting = log.stored_keys
        checked = {
            source
            for each in log.observations
            if each.origin == "check"
            for own in each.looked.values()
            for source in own
        }
        is_news = seen.key in history.eventful or not all(own <= checked for own in seen.looked.values()) or not lasting
        files: dict[str, bytes] = {}
        if is_news:
            from orchestrator.store.parquet import as_files

            files = as_files(rows) | {record_path(seen.run_id): manifest.as_bytes()}
            log.files |= {path: len(content) for path, content in files.items()}
        if is_news or any(each.key in history.eventful and each.key not in lasting for each in kept):
            log.open_causes = {each.cause for each in history.open_incidents}
            logs.save(self._dataset, log, kept)
            lasting = log.stored_keys
        for path, content in files.items():
            self._dataset.write(path, content)
        logs.save_sign_of_life(self._dataset, log, [each for each in kept if each.key not in lasting])
        if counters:
            self._dataset.write(_counters_path(seen.host), counters.as_bytes())


def _not_outdated(unstored: Sequence[Observation], log: Log) -> list[Observation]:
    """Another command may have logged more of a run since we looked at it."""
    logged = grouped(log.observations if unstored else (), lambda each: each.run_id)
    return [
        each
        for run_id, own in grouped(unstored, lambda each: each.run_id).items()
        if logs.last_time(own) >= logs.last_time(logged.get(run_id, ()))
        for each in own
    ]


def _depends_on_others(host: History) -> bool:
    """Whether most of the fleet may share its failure, or its like may have more cards or rails."""
    profile = host.profiles[-1][1] if host.profiles else None
    is_short = profile and (profile.rails_down or profile.has_gap or profile.size not in (None, *SOLD_SIZES))
    return bool(is_short) or any(each.failed and not each.ended and not each.acknowledged_by for each in host.incidents)


def previous_counters(dataset: Dataset, host: str) -> Counters | None:
    try:
        return Counters.of(dataset.read(_counters_path(host)))
    except UsageError:
        return None


def _counters_path(host: str) -> str:
    return f"_counters/_{quote(host, safe='')}.json"
