"""Starts a fork server, which imports torch once for all of a run's processes on a node."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping

from orchestrator.errors import UsageError
from orchestrator.worker.bytecode import bytecode_variables
from orchestrator.worker.forks import SERVER_VARIABLE
from orchestrator.worker.processes import Process
from orchestrator.worker.socket_folder import socket_folder

OWN_SERVER: dict[str, str | None] = {}  # the variable that leads to this Ray worker's server, once it has one
_LISTENS_WITHIN_S = 5.0
_LASTING = contextlib.ExitStack()


@contextlib.contextmanager
def fork_server(env: Mapping[str, str | None]) -> Iterator[str]:
    """Yields the path of its socket."""
    with socket_folder() as folder:
        path = os.path.join(folder, "forks")
        server = Process("orchestrator.worker.forks_program", path, {**env, "OMP_NUM_THREADS": None})
        try:
            yield path
        finally:
            server.end()


def start_own_server(env: Mapping[str, str | None]) -> None:
    """Gives a cluster's Ray worker a server that ends with the worker. An embedded Ray has one already."""
    if SERVER_VARIABLE not in {**os.environ, **OWN_SERVER}:
        OWN_SERVER[SERVER_VARIABLE] = _start_lasting(env)


def _start_lasting(env: Mapping[str, str | None]) -> str | None:
    """None if there is no place for its socket."""
    try:
        path = _LASTING.enter_context(fork_server({**bytecode_variables(), **env}))
    except (UsageError, OSError):
        return None
    deadline = time.monotonic() + _LISTENS_WITHIN_S
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.02)
    return path
