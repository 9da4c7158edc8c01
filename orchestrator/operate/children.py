"""Child processes, for all that can hang or crash. Their parent never waits for one."""

import contextlib
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from orchestrator.errors import UsageError


class Child:
    """Runs one piece of work at a time. `on_answer` gets each thing that the work yields, and `on_failure` a reason."""

    def __init__(self, limit_s: float, on_answer: Callable[[Any], None], on_failure: Callable[[str], None]) -> None:
        """The limit is on the time between two answers."""
        self._limit_s, self._on_answer, self._on_failure = limit_s, on_answer, on_failure
        self.pipe: Connection | None = None  # while it runs
        self.groups: list[int] = []  # of processes that have not ended, the latest last
        self._deadline = 0.0

    def start(self, work: Callable[[], Iterable[object]]) -> None:
        ours, theirs = Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            ours.close()
            _run(work, theirs)
        with contextlib.suppress(OSError):  # whichever of the two comes first does it
            os.setpgid(pid, pid)
        theirs.close()
        self.pipe, self._deadline = ours, time.monotonic() + self._limit_s
        self.groups.append(pid)

    def attend(self) -> None:
        """Takes what has come, and ends work that is overdue."""
        while self.pipe and self.pipe.poll():
            try:
                kind, content = self.pipe.recv()
            except (EOFError, OSError):
                kind, content = "failure", "its process crashed"
            if kind == "answer":
                self._deadline = time.monotonic() + self._limit_s
                self._on_answer(content)
                continue
            self.stop()
            if kind == "failure":
                self._on_failure(content)
        if self.pipe and time.monotonic() > self._deadline:
            self.stop()
            self._on_failure(f"no answer within {self._limit_s:g} s")
        running = self.groups[-1:] if self.pipe else []
        self.groups = [group for group in self.groups if group in running or _is_alive(group)]

    def stop(self) -> None:
        if self.pipe:
            self.pipe.close()
            self.pipe = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.groups[-1], signal.SIGKILL)

    @property
    def is_gone(self) -> bool:
        """A process that is stuck in the kernel outlives being killed. Another would only join it."""
        return not self.groups


def _run(work: Callable[[], Iterable[object]], pipe: Connection) -> None:
    try:
        os.setpgid(0, 0)
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for output in (1, 2):  # whoever reads our output would wait for a stuck child to close it
            os.dup2(nowhere, output)
        try:
            for answer in work():
                pipe.send(("answer", answer))
            pipe.send(("done", None))
        except UsageError as error:
            pipe.send(("failure", str(error)))
        except Exception:
            pipe.send(("failure", traceback.format_exc()))
    finally:
        os._exit(0)


def _is_alive(group: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
