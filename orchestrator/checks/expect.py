"""The host against what the operator says was bought."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.checks import mounts as mount_check
from orchestrator.checks.facts import Check, HostFacts, on_devices
from orchestrator.checks.pcie import link_readings, path_readings
from orchestrator.checks.ports import fabric_ports
from orchestrator.expect import DEVICE_KEYS, SHORTFALLS, SPEED_KEYS, is_cpu_meant, shortfalls
from orchestrator.hardware.found import Found
from tasks.spec import GIB, Fault

# The check that reads what each key of the host's is compared with.
_SOURCES = {"devices": "gpu", "ports": "ports", "port_gbit_per_s": "ports", "mounts": mount_check.NAME}


def _judge(facts: HostFacts) -> Iterator[Fault]:
    def short_of(readings: dict[str, Any], part: str | None = None) -> Iterator[Fault]:
        for key, evidence, share in shortfalls(readings, facts.expected):
            yield SHORTFALLS[key].fault(evidence, part, short_by=share)

    for found in _devices(facts):
        for fault in short_of(_readings(found, facts)):
            yield from on_devices([found], fault)
    on_bus, ports = [path for path in facts.paths if path.is_gpu], fabric_ports(facts)
    if not facts.machine.is_this_one:  # its GPUs are known from the bus alone
        for path in on_bus:
            yield from short_of(path_readings(path, facts), path.card.address)
        yield from short_of({"devices": len(on_bus)}, "host")
    elif facts.is_read("gpu") and "devices" in facts.expected:
        cpus = [found for found in facts.devices if is_cpu_meant(found.device.model, facts.expected)]
        yield from short_of({"devices": len(facts.accelerators or cpus)}, "host")
    if facts.is_read("ports"):
        yield from short_of({"ports": len(ports)}, "fabric ports")
    for port in ports:
        yield from short_of({"port_gbit_per_s": port.gbit_per_s}, port.name)
    if facts.is_read(mount_check.NAME):
        mounts = facts.readings[mount_check.NAME]
        known = {*(mount.path for mount in mounts.mounted), *mounts.absent}  # that check names the absent ones
        for folder in facts.expected.get("mounts", ()):
            if os.path.normpath(folder) not in known:
                yield SHORTFALLS["mounts"].fault("the config expects it", folder)


def _devices(facts: HostFacts) -> Sequence[Found]:
    return facts.devices if facts.machine.is_this_one and facts.is_read("gpu") else ()


def _readings(found: Found, facts: HostFacts) -> dict[str, Any]:
    """By the keys of `expect`, without what the device does not say."""
    gpu = facts.gpu_of(found)
    readings = link_readings(found, facts) | {
        "accelerator": found.device.model,
        "memory_gib": round(found.device.memory_bytes / GIB, 1),
        "driver": found.driver_version,
        "firmware": found.firmware_version,
        "power_limit_w": gpu and gpu.power_limit_w,
    }
    return {key: value for key, value in readings.items() if value and found.is_identified}


def _why_skipped(facts: HostFacts) -> str | None:
    """What could not be compared has not passed."""
    on_bus: list[dict[str, Any]] = [path_readings(path, facts) for path in facts.paths if path.is_gpu]
    read: list[dict[str, Any]] = [_readings(found, facts) for found in _devices(facts)] or on_bus or [{}]
    unread = [key for key in DEVICE_KEYS if key in facts.expected and not all(each.get(key) for each in read)]
    unread += [key for key, source in _SOURCES.items() if key in facts.expected and not facts.is_read(source)]
    return f"could not read {', '.join(unread)}" if unread else None


CHECK = Check(
    name="expect",
    position=1000,
    judge=_judge,
    applies=lambda facts: bool(facts.expected.keys() - set(SPEED_KEYS)),
    why_skipped=_why_skipped,
    devices=_devices,
)
