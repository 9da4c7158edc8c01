"""The processes that a run waits for: the driver, which imports Ray, and for an embedded Ray the fork server, which
imports torch once for all of the run's families. A command starts them before it knows that there is use for them."""

import contextlib
import os
import secrets
from collections.abc import Iterator

from orchestrator.errors import UsageError
from orchestrator.launch.running import running_rays
from orchestrator.worker.bytecode import bytecode_variables
from orchestrator.worker.fork_server import fork_server
from orchestrator.worker.forks import SERVER_VARIABLE
from orchestrator.worker.processes import MARK_VARIABLE, Process

_DRIVER = "orchestrator.launch.driver_program"


class HeadStart:
    def __init__(self) -> None:
        self._server = contextlib.ExitStack()
        self._driver: Process | None = None
        self._is_embedded = False

    def start(self, is_embedded: bool, forks: bool = True) -> Process:
        """Ray reads some of its settings as it is imported, so a driver is either for an embedded one or a cluster."""
        if is_embedded != self._is_embedded:
            self.end()
        if not self._driver:
            env = {**bytecode_variables(), MARK_VARIABLE: secrets.token_hex(8)}
            if is_embedded and forks:
                # The driver needs the same place as the server, and names what is wrong with it.
                with contextlib.suppress(UsageError, OSError):
                    env[SERVER_VARIABLE] = self._server.enter_context(fork_server(env))
            self._driver, self._is_embedded = Process(_DRIVER, is_embedded, env), is_embedded
        if not forks:
            self._server.close()
        return self._driver

    def end(self) -> None:
        with self._server:
            if driver := self._driver:
                self._driver = None
                driver.end()

    @contextlib.contextmanager
    def driver(self, is_embedded: bool, forks: bool) -> Iterator[Process]:
        """Yields a driver that waits for its request."""
        try:
            yield self.start(is_embedded, forks)
        finally:
            self.end()


_early: list[HeadStart] = []


@contextlib.contextmanager
def started_early(address: str | None) -> Iterator[None]:
    """For the next run of this program to take over."""
    _early.append(early := HeadStart())
    try:
        address = address or os.environ.get("RAY_ADDRESS")
        early.start(is_embedded=address == "local" if address else not running_rays()[0])
        yield
    finally:
        _early.clear()
        early.end()


def head_start() -> HeadStart:
    return _early.pop() if _early else HeadStart()
