"""Asks a node what it is, within a time limit."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.hardware import probe, sysfs, topology
from orchestrator.hardware.found import Found, Problem
from orchestrator.topology.labels import INSTANCE, SLURM_ADDRESS, SLURM_PATTERN
from orchestrator.worker.frameworks import versions
from orchestrator.worker.processes import Process

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ASSET_TAG = Path("/sys/class/dmi/id/board_asset_tag")  # on AWS, the id of the instance


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Found, ...]
    visible: dict[str, list[str]]  # by resource, where Ray was started on a part of the node's devices
    problem: Problem | None = None
    software: dict[str, str] = field(default_factory=dict)
    fenced_off: int = 0  # cards that a container or a Slurm job keeps from us
    machine: str = ""  # the same for all of a machine's containers
    ports: tuple[topology.NetworkPort, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)  # that tell its place in the topology


def take_inventory(timeout_s: float, for_cases: bool = True) -> Inventory:
    """A run of checks alone is not `for_cases`, and needs no framework that can drive the devices."""
    variables = [(vendor.resource, name) for vendor in probe.VENDORS.values() for name in vendor.visibility_variables]
    visible: dict[str, list[str]] = {
        resource: [part.strip() for part in os.environ[name].split(",") if part.strip() not in ("", "-1", "NoDevFiles")]
        for resource, name in variables
        if name in os.environ
    }
    unset = {name: None for _, name in variables}
    process = Process("orchestrator.worker.inventory_program", for_cases, unset, may_fork=True)
    try:
        from orchestrator.worker.faults import describe_traceback  # with pydantic, while the process looks

        if inventory := process.next_event(timeout_s):
            return replace(inventory, visible=visible, labels=_labels())
        if fault := describe_traceback(process.last_exception()):
            problem = Problem("unavailable", f"finding the devices failed by {fault}")
        else:
            problem = Problem("error", f"finding the devices failed: {process.describe_death()}")
    except TimeoutError:
        problem = Problem("timeout", f"finding the devices hung for {timeout_s:g} s: look for driver errors in dmesg")
    finally:
        process.end()
    return Inventory((), visible, problem)


def _labels() -> dict[str, str]:
    labels = {name: os.environ[name] for name in (SLURM_ADDRESS, SLURM_PATTERN) if name in os.environ}
    tag = sysfs.text(_ASSET_TAG)
    return labels | ({INSTANCE: tag} if tag.startswith("i-") else {})


def look(for_cases: bool = True) -> Inventory:
    devices = probe.discover()
    if for_cases:
        devices = [replace(f, problem=f.problem or probe.VENDORS[f.device.kind].why_unsupported(f)) for f in devices]
        devices = topology.with_routes(devices)
    boot_id = _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
    software, fenced_off = versions(only_in_use=False), probe.count_fenced_off(devices)
    return Inventory(
        tuple(devices), {}, None, software, fenced_off, boot_id, topology.ports(devices) if for_cases else ()
    )
