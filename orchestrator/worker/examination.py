"""Looks at a node's health in a process of its own, which can be left behind if a driver or a mount holds it."""

import os
from collections.abc import Sequence

from orchestrator.checks.family import Look, Settings, look
from orchestrator.hardware.found import Found
from orchestrator.model import Expectations
from orchestrator.store.outcome import Outcome
from orchestrator.worker.fork_server import OWN_SERVER
from orchestrator.worker.processes import Process, attach


def examine(
    settings: Settings,
    host: str,
    devices: Sequence[Found],
    expected: Expectations | None,
    before: Look | None,
    limit_s: float,
) -> Look | Outcome:
    """An outcome says why there is no look."""
    env = OWN_SERVER if before else {}  # before the load it is still importing torch
    process = Process(
        "orchestrator.worker.examination", (settings, host, devices, expected, before), env, may_fork=True
    )
    try:
        if answer := process.next_event(limit_s):
            return answer
        return Outcome("unavailable", f"the host's health could not be read: {process.describe_death()}")
    except TimeoutError:
        return Outcome("timeout", f"reading the host's health hung for {limit_s:g} s: look for driver errors in dmesg")
    finally:
        process.end()


if __name__ == "__main__":
    job, send = attach()
    send(look(*job))
    os._exit(0)  # a thread may still wait for a driver
