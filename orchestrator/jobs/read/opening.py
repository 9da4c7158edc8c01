"""Opens other users' files, and loads their dumps in processes that a harmful one cannot take us down with."""

import gc
import os
import resource
import stat
from collections import deque
from collections.abc import Iterator, Mapping
from multiprocessing.connection import wait
from typing import BinaryIO

import psutil

from orchestrator.jobs.read.dumps import BadDumpError, Dump, read_dump
from orchestrator.operate.children import Child

MOST_BYTES = 64 * 2**20  # of any file but a log
_MOST_MEMORY, _LIMIT_S = 2**30, 20  # to load one dump
_MOST_CHILDREN = 8


def open_regular(path: str) -> BinaryIO:
    """A pipe or a device could keep us waiting, or never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(0, "it is not a regular file")
    return open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb")


def read_whole(path: str) -> bytes:
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MOST_BYTES:
            raise OSError(0, f"it is larger than {MOST_BYTES >> 20} MiB")
        return file.read(size)


def load_dumps(ranks: Mapping[str, int]) -> dict[str, Dump | str]:
    """By path, the dump or why it cannot be read."""
    loaded: dict[str, Dump | str] = {}

    def loader(paths: deque[str]) -> tuple[Child, deque[str]]:
        def take(answer: Dump | str) -> None:
            loaded[paths.popleft()] = answer

        def give_up(_: object) -> None:
            if paths:
                take("it takes too much time or memory to load")

        return Child(_LIMIT_S, take, give_up), paths

    def load(paths: deque[str]) -> Iterator[Dump | str]:
        most = psutil.Process().memory_info().vms + _MOST_MEMORY
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
        gc.set_threshold(1_000_000)
        for path in paths:
            try:
                yield read_dump(path, ranks[path], read_whole(path))
            except (BadDumpError, OSError) as error:
                yield getattr(error, "strerror", None) or str(error)

    children = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)
    loaders = [loader(deque(list(ranks)[first::children])) for first in range(children)]
    try:
        while len(loaded) < len(ranks):
            for child, paths in loaders:
                if paths and not child.pipe:
                    child.start(lambda: load(paths))  # noqa: B023
            wait([child.pipe for child, _ in loaders if child.pipe], 1)
            for child, _ in loaders:
                child.attend()
    finally:
        for child, _ in loaders:
            child.stop()
    return loaded
