"""Holds processes still. Several of our processes may want the same one stopped: it goes on when the last lets go."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterable, Iterator

import psutil


@contextlib.contextmanager
def stopped(pids: Iterable[int]) -> Iterator[None]:
    with contextlib.ExitStack() as holds:
        for pid in pids:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                process = psutil.Process(pid)
                hold = os.open(f"/proc/{pid}", os.O_RDONLY)  # each holder has a shared lock on it
                holds.callback(_let_go, process, hold)
                fcntl.flock(hold, fcntl.LOCK_SH)
                process.send_signal(signal.SIGSTOP)  # not its group, whose guard must stay awake to end it
        yield


def _let_go(process: psutil.Process, hold: int) -> None:
    try:
        with contextlib.suppress(BlockingIOError, psutil.NoSuchProcess):
            fcntl.flock(hold, fcntl.LOCK_UN)
            fcntl.flock(hold, fcntl.LOCK_EX | fcntl.LOCK_NB)
            process.send_signal(signal.SIGCONT)
    finally:
        os.close(hold)
