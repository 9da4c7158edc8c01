"""Starts processes as copies of one that has imported torch already, which spares each some seconds."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import send_handle

SERVER_VARIABLE = "FLEETMARK_FORK_SERVER"  # the path of its socket, where there is one
IMPORT_LIMIT_S = 60.0


@dataclass(frozen=True)
class Order:
    """Followed by three open files: standard input, the log, and the pipe for events."""

    module: str
    env: Mapping[str, str]
    folder: str


class Fork:
    """As much of `subprocess.Popen` as `Process` uses. The server is its parent, and tells us how it ends."""

    def __init__(self, server: Connection, pid: int, stdin: int) -> None:
        self._server, self.pid, self.stdin = server, pid, os.fdopen(stdin, "wb")
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and self._server.poll():
            try:
                self.returncode = self._server.recv()
            except (EOFError, OSError):  # the server was killed, and without it we cannot watch over the process
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self.returncode = -signal.SIGKILL
            self._server.close()
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if not self._server.poll(max(deadline - time.monotonic(), 0)):
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def fork(module: str, env: Mapping[str, str], log: int, events: int) -> Fork | None:
    """None if there is no server to do it."""
    if not (path := env.get(SERVER_VARIABLE)):
        return None
    reading, writing = os.pipe()
    try:
        server = Client(path)
        _place(server, Order(module, env, os.getcwd()), (reading, log, events))
        if server.poll(IMPORT_LIMIT_S):
            return Fork(server, server.recv(), writing)
        os.unlink(path)  # so that nobody waits for it again
    except (EOFError, OSError):
        pass
    finally:
        os.close(reading)
    os.close(writing)
    return None


def _place(server: Connection, order: Order, files: Sequence[int]) -> None:
    server.send(order)
    for file in files:
        send_handle(server, file, 0)
