"""Asks a node what it is, within a time limit."""

import os
from dataclasses import dataclass, field

from orchestrator.hardware.found import Found, Problem
from orchestrator.worker.processes import Process, attach

_VISIBILITY = {
    "GPU": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "TPU": ("TPU_VISIBLE_CHIPS",),
}


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Found, ...]
    visible: dict[str, list[str]]  # by resource, where Ray was started on a part of the node's devices
    problem: Problem | None = None
    software: dict[str, str] = field(default_factory=dict)


def take_inventory(timeout_s: float) -> Inventory:
    visible = {
        resource: [part.strip() for part in os.environ[name].split(",") if part.strip() not in ("", "-1", "NoDevFiles")]
        for resource, names in _VISIBILITY.items()
        for name in reversed(names)
        if name in os.environ
    }
    process = Process("orchestrator.worker.inventory", None, dict.fromkeys(_VISIBILITY["GPU"]))
    try:
        if event := process.next_event(timeout_s):
            return Inventory(tuple(event["devices"]), visible, software=event["software"])
        problem = Problem("error", f"finding the devices failed: {process.describe_death()}")
    except TimeoutError:
        problem = Problem("timeout", f"finding the devices hung for {timeout_s:g} s: look for driver errors in dmesg")
    finally:
        process.end()
    return Inventory((), visible, problem)


if __name__ == "__main__":
    from orchestrator.hardware.probe import discover
    from orchestrator.worker.frameworks import versions

    _, send = attach()
    send(devices=discover(), software=versions(only_in_use=False))
