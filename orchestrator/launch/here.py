"""Runs the driver on this machine, in a process of its own.

Ray's native code prints what it likes, may hang while it connects, and exits with status 1 when it loses its cluster.
At arm's length, none of that reaches the screen or the exit status.
"""

import contextlib
import fcntl
import pickle
import tempfile
import time
from pathlib import Path
from typing import IO

from orchestrator.errors import UsageError
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.fleet.request import Connected, Ending, Measured, Request
from orchestrator.launch.attach import Cluster, runtime_environment
from orchestrator.launch.head_start import head_start
from orchestrator.launch.preload import importing_meanwhile
from orchestrator.report.progress import Progress
from orchestrator.store.dataset import Dataset
from orchestrator.store.manifest import record_path
from orchestrator.worker.processes import Process

ATTACH_LIMIT_S = 24.0
EMBEDDED_LIMIT_S = 180.0
STOP_LIMIT_S = 30.0
_FOR_THE_AUDIT = ("orchestrator.state.review", "orchestrator.store.merge", "pyarrow.compute")


def drive_here(request: Request, address: str | None, progress: Progress, interrupts: Interrupts) -> Ending:
    forks_everywhere = request.begins_with_a_fork() and not request.plan.hosts
    cluster = Cluster(address, runtime_environment(request.plan), forks_everywhere) if address else None
    needed_later = _FOR_THE_AUDIT if request.run_id else ()
    with _open_log(request) as log, interrupts.held(), head_start().driver(not address, request.forks()) as process:
        process.move_output_to(log)
        process.give_turn((pickle.dumps(request), cluster))
        with importing_meanwhile(*needed_later):
            return _follow(process, request, address, progress, interrupts)


def log_path(request: Request) -> Path:
    """Beside the run's record where the dataset is a folder, and otherwise among the temporary files."""
    assert request.run_id
    if (dataset := Dataset(request.results)).is_local:
        return Path(dataset.root, record_path(request.run_id, ".log"))
    return Path(tempfile.gettempdir(), f"fleetmark-{request.run_id}.log")


def _open_log(request: Request) -> IO[bytes]:
    if not request.run_id:
        return tempfile.TemporaryFile()
    dataset = Dataset(request.results)
    if dataset.is_local:
        log: IO[bytes] = dataset.open_to_append(record_path(request.run_id, ".log"))
    else:
        log = log_path(request).open("a+b")
    try:
        # A POSIX lock is this process's alone, whoever inherits the file, and so ends the moment that we do.
        fcntl.lockf(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise UsageError(f"run {request.run_id} is still going on: let it end, or stop it first") from None
    except OSError:  # a network file system may have no locks
        pass
    return log


def _suspects(request: Request) -> set[tuple[str, str, str]] | UsageError:
    from orchestrator.state import review  # DuckDB is slow to import, and would hold up the first case

    assert request.run_id
    try:
        return review.suspects(Dataset(request.results), request.run_id)
    except UsageError as error:  # the driver raises it, and so ends in good order
        return error


def _follow(
    process: Process, request: Request, address: str | None, progress: Progress, interrupts: Interrupts
) -> Ending:
    deadline = time.monotonic() + (ATTACH_LIMIT_S if address else EMBEDDED_LIMIT_S)
    is_stopping = has_connected = False
    while time.monotonic() < deadline:
        if interrupts.requested and not is_stopping:
            process.ask_to_stop()
            is_stopping, deadline = True, time.monotonic() + STOP_LIMIT_S
        with contextlib.suppress(TimeoutError):
            event = process.next_event(0.2)
            if event is None:
                return (
                    Ending(stopped=True)
                    if is_stopping
                    else Ending(error=f"Ray's driver failed: {process.describe_death()}", has_connected=has_connected)
                )
            if isinstance(event, Ending):
                return event.model_copy(update={"has_connected": has_connected})
            if isinstance(event, Connected):
                has_connected = True
                deadline = deadline if is_stopping else float("inf")
            elif isinstance(event, Measured):
                process.give_turn(set() if interrupts.requested else _suspects(request))
            else:
                progress.replay(event)
    if is_stopping:
        return Ending(stopped=True)
    if address:
        return Ending(error=f"cannot join the Ray cluster at {address}: run on one of its nodes, or use --cluster")
    return Ending(
        error=f"the embedded Ray did not start within {EMBEDDED_LIMIT_S:g} s: does `nvidia-smi` hang?",
        has_connected=False,
    )
