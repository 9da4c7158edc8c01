"""Reads all of a host's sources at once, each within a time limit."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.checks.facts import Access, HostFacts
from orchestrator.checks.registry import built_in
from orchestrator.deadline import within
from orchestrator.hardware import amd_health, nvidia_health, probe
from orchestrator.hardware.found import Found
from orchestrator.hardware.gpu_facts import GpuFacts
from orchestrator.hardware.machine import read_machine
from orchestrator.hardware.peaks import with_peak
from tasks.spec import Device

LIMIT_S = 15
# NVML needs 30 s to wake eight GPUs that are not in persistence mode (Azure/aks-gpu, install.sh).
_LIMITS_TO_WAKE_GPUS = 2.5
SAVED_LOG_LIMIT_S = 300
# Stands for a host whose devices cannot be asked what they are.
ANY_CPU = Found(device=Device(device_id="cpu", kind="cpu", name="CPU", model="CPU"), resource="CPU")

_Cards = tuple[tuple[Found, ...], tuple[GpuFacts, ...]]


def read_host(
    root: Path, kernel_log: Path | None = None, limit_s: float = LIMIT_S, stuck: Collection[str] = ()
) -> HostFacts:
    """`root` holds sys/, proc/ and dev/kmsg. Drivers and filesystems are asked only if it is the running kernel's.
    The sources in which an earlier reading is still `stuck` are left alone."""
    access = Access(root, read_machine(root), limit_s, kernel_log)
    sources = {check.name: partial(check.read, access) for check in built_in() if check.read}
    sources["gpu"] = partial(_read_devices, access)
    limits = dict.fromkeys(sources, limit_s) | {"gpu": _LIMITS_TO_WAKE_GPUS * limit_s}
    limits |= {"kernel-log": SAVED_LOG_LIMIT_S} if kernel_log else {}
    unread = dict.fromkeys(stuck, "an earlier reading of it has not returned")
    facts = _gather(HostFacts(machine=access.machine, devices=(ANY_CPU,), unread=unread), sources, limits)
    return _with_addresses_of_lost_cards(facts)


def read_again(facts: HostFacts, root: Path, limit_s: float = LIMIT_S) -> HostFacts:
    """With fresh counters."""
    access = Access(root, facts.machine, limit_s)
    sources = {check.name: partial(check.read, access) for check in built_in() if check.read and check.counters}
    if not any(gpu.trouble for gpu in facts.gpus):
        sources["gpu"] = partial(_read_gpus, access, facts.devices)
    return _gather(facts, sources, dict.fromkeys(sources, limit_s))


def _gather(facts: HostFacts, sources: Mapping[str, Callable[[], Any]], limits_s: Mapping[str, float]) -> HostFacts:
    """Each source is named as the check that it serves. One that has failed or hung is not asked again."""
    with ThreadPoolExecutor(len(sources)) as pool:
        answers = {name: pool.submit(within, limits_s[name], sources[name]) for name in filter(facts.is_read, sources)}
    readings, hung, unread = dict(facts.readings), dict(facts.hung), dict(facts.unread)
    for name, answer in answers.items():
        try:
            readings[name] = answer.result()
        except TimeoutError as error:
            hung[name] = str(error)
        except Exception as error:  # one source's surprise must not cost the others
            unread[name] = _why_unread(error)
    devices, gpus = readings.pop("gpu", (facts.devices, facts.gpus))
    return replace(facts, devices=devices, gpus=gpus, readings=readings, hung=hung, unread=unread, read_at=time.time())


def _why_unread(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.filename:
        return f"reading it failed ({type(error).__name__}: {error})"
    cure = ": it needs root" if isinstance(error, PermissionError) else ""
    return f"cannot read {error.filename} ({error.strerror}){cure}"


def _read_devices(access: Access) -> _Cards:
    if not access.machine.is_this_one:
        return _read_gpus(access, (ANY_CPU,))
    *accelerators, cpu = probe.discover(access.root / "sys/bus/pci/devices", asks_cuda=False)
    devices = (replace(found, device=with_peak(found.device, {})) for found in accelerators or [cpu])
    return _read_gpus(access, tuple(devices))


def _read_gpus(access: Access, devices: tuple[Found, ...]) -> _Cards:
    """Each card on its own, so that one that hangs is named."""
    limit_s = access.limit_s / 2
    ras = {gpu.address: gpu for gpu in amd_health.read_ras(access.root)}
    asked = (found for found in devices if not (found.problem and found.problem.is_ours))
    cards = {found.device.index: found for found in asked if found.resource == "GPU"}

    def read(index: int) -> GpuFacts:
        device, problem = cards[index].device, cards[index].problem
        if problem and not cards[index].is_identified:
            return GpuFacts(index=index, trouble=problem.message.rpartition(": ")[0])  # without a run's cure
        try:
            if device.kind == "cuda":
                gpu = within(limit_s, lambda: nvidia_health.read_card(index))
            else:
                gpu = within(limit_s, lambda: amd_health.read_card(index, ras.get(device.pci_address, GpuFacts())))
        except TimeoutError as error:
            gpu = GpuFacts(index=index, trouble=str(error))
        return replace(gpu, address=device.pci_address)

    with ThreadPoolExecutor(len(cards) or 1) as pool:
        gpus = list(pool.map(read, cards))
    only_in_sysfs = (gpu for address, gpu in ras.items() if all(address != known.address for known in gpus))
    return devices, (*gpus, *only_in_sysfs)


def _with_addresses_of_lost_cards(facts: HostFacts) -> HostFacts:
    """A card that does not answer cannot give its address. Drivers number cards in the order of the bus."""
    claimed = {found.device.pci_address for found in facts.devices}
    free = [path.card.address for path in facts.paths if path.is_gpu and path.card.address not in claimed]
    lost = [found for found in facts.accelerators if not found.is_identified]
    if len(free) != len(lost):
        return facts
    addresses = {found.device.device_id: address for found, address in zip(lost, free, strict=True)}
    devices = (
        replace(f, device=replace(f.device, pci_address=addresses.get(f.device.device_id, f.device.pci_address)))
        for f in facts.devices
    )
    return replace(facts, devices=tuple(devices))
