"""The hosts that live runs hold. A run may load a drained node, where no scheduler shows it as a job."""

import contextlib
import threading
import time
from collections.abc import Iterable

from orchestrator.errors import UsageError
from orchestrator.store.dataset import Dataset, Vanished

FOLDER = "_holds"
EVERY_HOST = "*"  # for a run whose hosts are not known yet
RENEW_S, LASTS_S = 60, 300  # so the hold of a run that was killed lapses by itself


def path_of(run_id: str) -> str:
    return f"{FOLDER}/_{run_id}.txt"


class Hold:
    """One run's, for the length of a `with` block."""

    def __init__(self, dataset: Dataset, run_id: str) -> None:
        self.run_id, self._dataset, self._content = run_id, dataset, b""
        self._writing, self._has_ended = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Hold":
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._renewer.join()
        with contextlib.suppress(UsageError):
            self._dataset.delete(path_of(self.run_id))

    def cover(self, hosts: Iterable[str]) -> None:
        """These take the place of any that it held before."""
        self._content = "\n".join(hosts).encode(errors="replace")
        self._write()

    def _renew(self) -> None:
        while not self._has_ended.wait(RENEW_S):
            with contextlib.suppress(UsageError):  # the dataset may be back in time
                self._write()

    def _write(self) -> None:
        with self._writing:
            self._dataset.write(path_of(self.run_id), self._content, is_durable=False)


def store_time(dataset: Dataset, folder: str) -> float:
    """By the store's clock, for a process that has just written to the folder. Its host's clock may be wrong."""
    return max((file.modified_ns / 1e9 for file in dataset.files(folder) if file.modified_ns), default=time.time())


def held_hosts(dataset: Dataset, now: float) -> set[str]:
    """`now` is by the store's clock."""
    hosts: set[str] = set()
    for file in dataset.files(FOLDER):
        if now - (file.modified_ns or 0) / 1e9 < LASTS_S:
            with contextlib.suppress(Vanished):
                hosts.update(dataset.read(file.path).decode(errors="replace").splitlines())
    return hosts
