"""Each host's observations, kept in `_events/` so that no run need be judged twice.

A writer stores all that it has read, with what it adds, as one new file, and only then deletes the files that it read.
Readers join what they find. So writers need no lock, and two that meet lose nothing. Where two of them have judged a
run differently, as when one saw only half of it, neither counts as having read its rows, so it is judged again.
"""

import contextlib
import dataclasses
import functools
import json
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.groups import grouped
from orchestrator.model import Device, Ending, Finding, Headline, Inventory, Observation, Part, SharedPart
from orchestrator.store import layout
from orchestrator.store.dataset import MALFORMED, DataFile, Dataset, Vanished, host_folder
from orchestrator.store.pool import Pool

FOLDER = "_events"
NO_HOST = ""  # has the log that accounts for the files which are no one host's
REBUILD = "run `compact`"  # the cure for a damaged log
_SIGN_OF_LIFE = "_latest.json"
_POOLED = ("inventory", "looked", "loaded", "expected", "thresholds")


@dataclass
class Log:
    """The observations are parsed when they are first asked for."""

    host: str
    files: dict[str, int] = field(default_factory=dict)  # the size of each file whose rows it accounts for
    unreadable: dict[str, tuple[str, int | None]] = field(default_factory=dict)  # of those: the cause, and its time
    damaged: dict[str, str] = field(default_factory=dict)  # its own files
    open_causes: set[str] = field(default_factory=set)  # of its incidents, when it was written
    hints: dict[str, Any] = field(default_factory=dict)  # what a check would otherwise have to look for
    documents: dict[str, dict[str, Any]] = field(default_factory=dict)  # by path

    @functools.cached_property
    def observations(self) -> list[Observation]:
        """In their order. Of two versions of a run, the longer one counts, and then that of the newer file."""
        runs: dict[str, list[Observation]] = {}
        for path in sorted(self.documents, key=lambda path: self.documents[path]["generation"]):
            for run_id, own in grouped(self._observations_in(path), lambda each: each.run_id).items():
                if run_id not in runs or last_time(own) >= last_time(runs[run_id]):
                    runs[run_id] = own
        return sorted((each for own in runs.values() for each in own), key=lambda each: each.order)

    def _observations_in(self, path: str) -> list[Observation]:
        try:
            return observations_in(self.host, self.documents[path], self.documents[path]["observations"])
        except MALFORMED:
            self.damaged[path] = "it is not a host's log"
            return []

    @property
    def lasting_paths(self) -> list[str]:
        """Of its files but the sign of life. There are several only where writers have met."""
        return [path for path in self.documents if not path.endswith(_SIGN_OF_LIFE)]

    def disputed_runs(self) -> set[str]:
        first: dict[str, list[Observation]] = {}
        disputed = set()
        for path in self.lasting_paths:
            found = (dataclasses.replace(each, order=0, headlines=()) for each in self._observations_in(path))
            for run_id, own in grouped(found, lambda each: each.run_id).items():
                if first.setdefault(run_id, own) != own:
                    disputed.add(run_id)
        return disputed

    def forget_rows_of(self, run_ids: Collection[str]) -> None:
        """So that those runs are judged again."""
        if run_ids:
            self.files = {p: n for p, n in self.files.items() if layout.run_of(p.rpartition("/")[2]) not in run_ids}

    @property
    def stored_keys(self) -> set[tuple[str, float]]:
        """Of the observations that no later sign of life will overwrite."""
        lasting = (self.documents[path] for path in self.lasting_paths)
        return {(each["run_id"], each["began_at"]) for document in lasting for each in document["observations"]}

    def outline(self) -> list[Observation]:
        """Since when the host is known, and the last observation of each file, which is quick."""
        with contextlib.suppress(*MALFORMED):
            last = [o for d in self.documents.values() for o in observations_in(self.host, d, d["observations"][-1:])]
            last.sort(key=lambda each: each.order)
            since = min(each["at"] for document in self.documents.values() for each in document["observations"][:1])
            return [dataclasses.replace(last[0], findings=(), order=0, began_at=since, at=since), *last]
        return []

    def device_ids(self) -> set[str]:
        return {device_id for document in self.documents.values() for device_id in document["devices"]}


def last_time(observations: Iterable[Observation]) -> float:
    return max((each.at for each in observations), default=0)


def load_all(dataset: Dataset, files: Iterable[DataFile] | None = None) -> dict[str, Log]:
    """By host."""
    hosts = grouped(dataset.documents(FOLDER, files), lambda file: file.host or NO_HOST)
    return dict(zip(hosts, dataset.each(lambda host: load(dataset, host, hosts[host]), list(hosts)), strict=True))


def load(dataset: Dataset, host: str, files: Sequence[DataFile] | None = None) -> Log:
    log = Log(host)
    for file in dataset.documents(_folder(host)) if files is None else files:
        try:
            document = json.loads(dataset.read(file.path))
            log.files |= document["files"]
            log.unreadable |= {path: (cause, time) for path, (cause, time) in document["unreadable"].items()}
            log.open_causes.update(document["open_causes"])
            log.hints |= document["hints"]
            log.documents[file.path] = document | {"generation": int(document["generation"])}
        except Vanished:
            return load(dataset, host)
        except MALFORMED as error:
            if file.name != _SIGN_OF_LIFE:  # which the next check replaces
                log.damaged[file.path] = str(error) if isinstance(error, UsageError) else "it is not a host's log"
    if len(log.lasting_paths) > 1:
        log.forget_rows_of(log.disputed_runs())
    return log


def save(dataset: Dataset, log: Log, observations: Sequence[Observation], is_durable: bool = True) -> None:
    """Takes the place of the files that the log was read from, but for the sign of life and damaged ones."""
    replaced = [path for path in log.lasting_paths if path not in log.damaged]
    generation = 1 + max((document["generation"] for document in log.documents.values()), default=0)
    head = {
        "generation": generation,
        "files": log.files,
        "unreadable": log.unreadable,
        "open_causes": sorted(log.open_causes),
    }
    path, document = f"{_folder(log.host)}/_{secrets.token_hex(6)}.json", as_document(observations) | head
    dataset.write(path, json.dumps(document).encode(), is_durable or bool(replaced))
    for old in replaced:
        dataset.delete(old)
        del log.documents[old]
    log.documents[path] = document


def save_sign_of_life(dataset: Dataset, log: Log, observations: Sequence[Observation]) -> None:
    """For checks that found nothing new. Each overwrites the one before."""
    document = as_document(observations) | {"hints": log.hints}
    dataset.write(f"{_folder(log.host)}/{_SIGN_OF_LIFE}", json.dumps(document).encode())


def _folder(host: str) -> str:
    return f"{FOLDER}/{host_folder(host) if host else 'dataset'}"


def as_document(observations: Sequence[Observation]) -> dict[str, Any]:
    pool, listed = Pool(), []
    for each in observations:
        stored = _without_defaults(each, "host", "withdrawn")
        stored["looked"] = {device_id: pool.number_of(_in_order(own)) for device_id, own in each.looked.items()}
        stored["loaded"] = _in_order(each.loaded)
        stored["findings"] = [
            _without_defaults(finding) | {"sources": pool.number_of(_in_order(finding.sources))}
            for finding in each.findings
        ]
        listed.append(stored | {name: pool.number_of(stored[name]) for name in _POOLED if name in stored})
    devices = sorted({device.device_id for each in observations for device in each.inventory.devices})
    empty = {"generation": 0, "files": {}, "unreadable": {}, "open_causes": [], "hints": {}}
    return empty | {"devices": devices, "values": pool.values, "observations": listed}


@functools.lru_cache(maxsize=64)  # most devices of a fleet have the same sources
def _in_order(names: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(names))


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in dataclasses.fields(kind)}


def _without_defaults(record: Any, *left_out: str) -> dict[str, Any]:
    defaults = _defaults(type(record))  # type: ignore[arg-type]
    values = {name: getattr(record, name) for name in defaults if name not in left_out}
    return {name: value for name, value in values.items() if value != defaults[name]}


def observations_in(host: str, document: Mapping[str, Any], listed: Iterable[Mapping[str, Any]]) -> list[Observation]:
    values = document["values"]

    @functools.cache
    def pooled(name: str, number: int) -> Any:
        value = values[number]
        if name == "inventory":
            return Inventory._make([tuple(map(Device._make, value[0])), *value[1:5], tuple(value[5])])
        if name == "looked":
            return {device_id: pooled("sources", sources) for device_id, sources in value.items()}
        return frozenset(value) if name in ("sources", "loaded") else value

    def finding(stored: dict[str, Any]) -> Finding:
        typed: dict[str, Any] = {"part": Part(*stored["part"]), "ending": Ending(stored["ending"])}
        typed["concerns"] = tuple(stored.get("concerns", ()))
        typed["blames"] = tuple(SharedPart(*part) for part in stored.get("blames", ()))
        return Finding(**stored | typed | {"sources": pooled("sources", stored["sources"])})

    def observation(stored: Any) -> Observation:
        typed = {name: pooled(name, stored[name]) for name in _POOLED if name in stored}
        typed["findings"] = tuple(map(finding, stored["findings"]))
        typed["restarted"] = tuple(stored.get("restarted", ()))
        typed["headlines"] = tuple(Headline(*headline) for headline in stored.get("headlines", ()))
        return Observation(host=host, **stored | typed)

    return list(map(observation, listed))
