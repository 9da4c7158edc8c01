"""Holds a host's facts against what the operator says was bought."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from orchestrator.hardware import peaks
from orchestrator.hardware.found import Found
from orchestrator.hardware.pcie_paths import PciePath
from orchestrator.health.facts import HostFacts
from orchestrator.health.pcie import GENERATIONS
from orchestrator.health.rails import fabric_ports
from orchestrator.health.rule import Rule
from orchestrator.health.shortfalls import SHORTFALLS, short_by
from tasks.spec import GIB, Fault

if TYPE_CHECKING:  # pydantic is slow to import, and a check with no config needs none
    from orchestrator.plan.expect import Expected

_SAME_POWER = 0.99  # of a limit, which a driver may round
DEVICE_KEYS = ("accelerator", "memory_gib", "driver", "firmware", "power_limit_w", "pcie_generation", "pcie_width")


def device_readings(found: Found, facts: HostFacts) -> dict[str, Any]:
    """By the keys of `expect`, without what the device does not say."""
    device = found.device
    gpu = next((gpu for gpu in facts.gpus if found in facts.devices_on(gpu)), None)
    path = next((path for path in facts.paths if path.card.address == device.pci_address), None)
    readings: dict[str, Any] = _path_readings(path) | {
        "accelerator": device.model,
        "memory_gib": device.memory_bytes / GIB,
        "driver": found.driver_version,
        "firmware": found.firmware_version,
        "power_limit_w": gpu and gpu.power_limit_w,
    }
    for key in ("pcie_generation", "pcie_width"):
        readings[key] = min(filter(None, (readings.get(key), getattr(gpu, key, None))), default=None)
    return {key: value for key, value in readings.items() if value and found.is_identified}


def _path_readings(path: PciePath | None) -> dict[str, Any]:
    """The generation is what card and slot can do, since an idle card slows its link."""
    if path is None:
        return {}
    speed = min((end.max_gt_per_s for end in path.links()[0] if end and end.max_gt_per_s), default=0)
    return {"pcie_generation": GENERATIONS.get(speed), "pcie_width": path.card.width}


def shortfalls(readings: dict[str, Any], expected: "Expected", part: str | None = None) -> Iterator[Fault]:
    """A number must be reached, and a text must match its glob."""
    for key, wanted in expected.declared().items():
        if (value := readings.get(key)) is None:
            continue
        if isinstance(wanted, str):
            spellings = [wanted, *(model.accelerator for model in peaks.models_named(wanted))]
            if not any(fnmatchcase(value.lower(), glob.lower()) for glob in spellings):
                yield _fault(key, f"{key} is {value}, and {wanted} is expected", part)
        elif value < wanted * (_SAME_POWER if key == "power_limit_w" else 1):
            yield _fault(key, f"{key} is {value:.4g}, and {wanted:g} is expected", part, short_by(value, wanted))


def host_shortfalls(facts: HostFacts, expected: "Expected") -> Iterator[Fault]:
    on_bus, ports = [path for path in facts.paths if path.is_gpu], fabric_ports(facts)
    if not facts.machine.is_this_one:  # its GPUs are known from the bus alone
        for path in on_bus:
            yield from shortfalls(_path_readings(path), expected, path.card.address)
    if is_read("gpu", facts):
        count = len(facts.accelerators or facts.devices[: not expected.accelerator])
        yield from shortfalls({"devices": count if facts.machine.is_this_one else len(on_bus)}, expected, "host")
    if is_read("ports", facts):
        yield from shortfalls({"ports": len(ports)}, expected, "fabric ports")
    for port in ports:
        yield from shortfalls({"port_gbit_per_s": port.gbit_per_s}, expected, port.name)
    mounted = {mount.path for mount in facts.mounts.mounted}
    for folder in expected.mounts if is_read("host", facts) else ():
        if os.path.normpath(folder) not in (*mounted, *facts.mounts.absent):
            yield _fault("mounts", "the config expects it", folder)


def is_read(source: str, facts: HostFacts) -> bool:
    return source not in facts.unread and source not in facts.hung


def _fault(key: str, evidence: str, part: str | None, share: float | None = None) -> Fault:
    cause, action, what = SHORTFALLS[key]
    return Rule(cause, "fail", action, what).fault(evidence, part, share)
