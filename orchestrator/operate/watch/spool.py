"""What waits for the dataset, and the host's counters, in a folder on the host's own disk."""

import contextlib
import fcntl
import json
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from orchestrator.checks.counters import Counters
from orchestrator.errors import UsageError
from orchestrator.host_check.mounted import state_path
from orchestrator.host_check.record import Record
from orchestrator.store import logs
from orchestrator.store.dataset import Dataset
from orchestrator.store.manifest import Manifest
from orchestrator.store.telemetry import Summary

T = TypeVar("T")

# What an entry is, in the order in which a full spool gives them up.
SIGN_OF_LIFE, SUMMARY, CHANGE, FAILURE = KINDS = ("life", "summary", "change", "failure")
MOST_BYTES = 32 * 2**20
_ENTRY = re.compile(rf"\d{{12}}\.({'|'.join(KINDS)})")
_COUNTERS = "counters.json"


def folder_for(host: str, dataset: str) -> Path:
    return state_path("watch", host, dataset)


def kind_of(name: str) -> str:
    return name.partition(".")[2]


class Spool:
    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("a")
        except OSError as error:
            cure = "set STATE_DIRECTORY to a folder on a local disk"
            raise UsageError(f"cannot keep a spool in {folder} ({error.strerror}): {cure}") from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, it is not held by a stuck child
        except OSError:
            raise UsageError("another `watch` is following this host for this dataset: stop it first") from None
        self._disk, self._most_bytes = Dataset(folder), most_bytes
        self.sizes = {file.name: file.size for file in self._disk.files() if _ENTRY.fullmatch(file.name)}  # in order
        self.dropped = 0
        self._number = max((int(name[:12]) for name in self.sizes), default=0)
        self._in_memory: dict[str, bytes] = {}

    def add(self, kind: str, content: bytes) -> None:
        """A sign of life takes the place of the one before. The disk may be the very part that has failed, and what
        it refuses is kept in memory."""
        for name in [name for name in self.sizes if kind_of(name) == kind == SIGN_OF_LIFE]:
            self.remove(name)
        self._number += 1
        name = f"{self._number:012}.{kind}"
        self.sizes[name], self._in_memory[name] = len(content), content
        if kind != SIGN_OF_LIFE:
            with contextlib.suppress(UsageError):
                self._disk.write(name, content)
                del self._in_memory[name]
        while sum(size for name, size in self.sizes.items() if kind_of(name) != SIGN_OF_LIFE) > self._most_bytes:
            lasting = (name for name in self.sizes if kind_of(name) != SIGN_OF_LIFE)
            self.remove(min(lasting, key=lambda name: KINDS.index(kind_of(name))))
            self.dropped += 1

    def remove(self, name: str) -> None:
        if self.sizes.pop(name, None) is not None and self._in_memory.pop(name, None) is None:
            with contextlib.suppress(UsageError):
                self._disk.delete(name)

    def record(self, name: str) -> Record | None:
        return self._read(name, _decoded)

    def summary(self, name: str) -> Summary | None:
        return self._read(name, lambda content: Summary(**json.loads(content)))

    def counters(self) -> Counters | None:
        return self._read(_COUNTERS, Counters.of)

    def keep_counters(self, counters: Counters) -> None:
        with contextlib.suppress(UsageError):
            self._disk.write(_COUNTERS, counters.as_bytes(), is_durable=False)

    def _read(self, name: str, decode: Callable[[bytes], T]) -> T | None:
        """None if it has gone or is damaged, so that it does not hold up the others."""
        try:
            return decode(self._in_memory.get(name) or self._disk.read(name))
        except (UsageError, ValueError, TypeError, LookupError, AttributeError):
            return None


def encoded(record: Record) -> bytes:
    content = {
        "host": record.seen.host,
        "rows": record.rows,
        "log": logs.as_document([record.seen]),
        "manifest": record.manifest.as_bytes().decode(),
        "counters": record.counters.as_bytes().decode() if record.counters else "",
    }
    return json.dumps(content, default=datetime.isoformat).encode()


def _decoded(content: bytes) -> Record:
    stored = json.loads(content)
    rows = [row | {"measured_at": datetime.fromisoformat(row["measured_at"])} for row in stored["rows"]]
    (seen,) = logs.observations_in(stored["host"], stored["log"], stored["log"]["observations"])
    return Record(rows, seen, Manifest(**json.loads(stored["manifest"])), Counters.of(stored["counters"].encode()))
