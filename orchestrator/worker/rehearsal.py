"""Sharing a GPU: a waiting process works there only between two cases."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

from orchestrator.hardware.found import Found
from orchestrator.hardware.probe import open_sensors
from orchestrator.worker import frameworks
from orchestrator.worker.intruders import is_sibling
from orchestrator.worker.jobs import Borrowing, Returned, Upcoming
from orchestrator.worker.processes import await_turn
from orchestrator.worker.telemetry import within_limit
from tasks.spec import Case

Send = Callable[[object], None]


def can_be_shared(found: Found) -> bool:
    """Whether a second process of ours may be on the device, and would be known for ours. One must be there now."""
    sensors = within_limit(functools.partial(open_sensors, found.device))
    pids = within_limit(sensors.process_ids) if sensors else None
    return bool(pids and not found.locks and all(map(is_sibling, pids)))


def rehearse(upcoming: Upcoming, cases: list[Case], send: Send) -> None:
    framework, device = cases[0].framework, upcoming.found.device

    @contextlib.contextmanager
    def away() -> Iterator[None]:
        _give_back(framework, send)
        try:
            yield
        finally:
            _borrow(send)

    _borrow(send)
    if not can_be_shared(upcoming.found):
        send(Returned())
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the memory is the measuring process's
    frameworks.open_device(framework, device)
    upcoming.family.family.rehearse(cases, device, away)
    _give_back(framework, send)


def _borrow(send: Send) -> None:
    send(Borrowing())
    await_turn()


def _give_back(framework: str | None, send: Send) -> None:
    frameworks.come_to_rest(framework)
    send(Returned())
