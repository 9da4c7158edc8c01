"""Keeps compiled code on disk, so that of all the processes of a host one compiles it."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

LOCK_WAIT_S = 20.0  # after which the process that compiles is taken to be stuck


def folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fleetmark", name).absolute()


def once(recipe: str, make: Callable[[], bytes]) -> bytes:
    """`recipe` holds all that decides what `make` returns. Whatever is wrong with the cache, `make` stands in."""
    path = folder("kernels") / hashlib.sha256(recipe.encode()).hexdigest()
    with alone(path) as file:
        if not file:
            return make()
        with contextlib.suppress(OSError):
            file.seek(0)
            digest, content = file.read(32), file.read()
            if digest == hashlib.sha256(content).digest():  # a damaged kernel would be blamed on the device
                return content
        content = make()
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(hashlib.sha256(content).digest() + content)
        return content


@contextlib.contextmanager
def alone(path: Path) -> Iterator[IO[bytes] | None]:
    """Waits its turn at that file, and yields it, or None if it cannot be written.

    The file belongs inside the cache that it guards: hosts that share only one of the two would wait in vain.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError:
        file = None
    with file or contextlib.nullcontext():
        if file:
            _lock(file)
        yield file


def _lock(file: IO[bytes]) -> None:
    deadline = time.monotonic() + LOCK_WAIT_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.02)
        except OSError:  # a network file system may have no locks
            return
