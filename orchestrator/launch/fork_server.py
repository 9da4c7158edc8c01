"""Has torch imported while a run is planned and an embedded Ray starts, and only once for all of the run's families."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator

from orchestrator.worker.bytecode import bytecode_variables
from orchestrator.worker.forks import SERVER_VARIABLE
from orchestrator.worker.processes import MARK_VARIABLE, Process


class ForkServer:
    def __init__(self) -> None:
        self._running = contextlib.ExitStack()
        self._env: dict[str, str | None] = {}

    def start(self) -> None:
        """The first case waits for the import, so a command starts it before it knows whether there is use for it."""
        if self._env:
            return
        self._env = _variables_of_a_run()
        # Only we may enter the folder. A socket's path may have 107 bytes at most, so TMPDIR will not do.
        with contextlib.suppress(OSError):  # the driver needs the same place, and names what is wrong with it
            folder = tempfile.TemporaryDirectory(prefix="fleetmark-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
            path = os.path.join(self._running.enter_context(folder), "forks")
            server = Process("orchestrator.worker.forks_program", path, {**self._env, "OMP_NUM_THREADS": None})
            self._running.callback(server.end)
            self._env[SERVER_VARIABLE] = path

    def end(self) -> None:
        self._running.close()
        self._env = {}

    @contextlib.contextmanager
    def for_run(self, has_use: bool) -> Iterator[dict[str, str | None]]:
        """Yields the variables for the run's processes, which lead to the server if there is one."""
        self.start() if has_use else self.end()
        try:
            yield self._env or _variables_of_a_run()
        finally:
            self.end()


def _variables_of_a_run() -> dict[str, str | None]:
    return {**bytecode_variables(), MARK_VARIABLE: secrets.token_hex(8)}


_early: list[ForkServer] = []


@contextlib.contextmanager
def started_early() -> Iterator[None]:
    """For the next run of this program to take over."""
    _early.append(server := ForkServer())
    try:
        server.start()
        yield
    finally:
        _early.clear()
        server.end()


def fork_server() -> ForkServer:
    return _early.pop() if _early else ForkServer()
