"""The list of vendors, and a node's devices, whatever their vendor."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.hardware import amd, cpu, nvidia, pci, tpu
from orchestrator.hardware.found import Found, Problem, unidentified
from orchestrator.hardware.sensors import Sensors
from orchestrator.hardware.vendor import NoDriver, Vendor
from orchestrator.model import UNCOUNTED
from tasks.spec import Device

_IN_ORDER: tuple[Vendor, ...] = (nvidia.Nvidia(), amd.Amd(), tpu.Tpu(), cpu.Cpu())
VENDORS: Mapping[str, Vendor] = {vendor.kind: vendor for vendor in _IN_ORDER}

_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")
_DEV = Path("/dev")
_NO_DEVICES = ("void", "none")


def discover(root: Path = pci.PCI_DEVICES, asks_cuda: bool = True) -> list[Found]:
    """Every accelerator, and last the CPUs. CUDA is slow to start, and is needed only for the numbers that Ray uses."""
    vendors = {**VENDORS, "cuda": nvidia.Nvidia(asks_cuda)}
    devices = _told_apart([found for vendor in vendors.values() for found in _ask_vendor(vendor, root)])
    return [replace(found, slot=found.slot or pci.slot_of(found.device.pci_address, root)) for found in devices]


def open_sensors(device: Device) -> Sensors | None:
    return VENDORS[device.kind].sensors(device)


def count_fenced_off(devices: Sequence[Found], root: Path = pci.PCI_DEVICES, dev: Path = _DEV) -> int:
    """How many of the host's cards a container or a Slurm job keeps from us. One that we were given and that does not
    answer is not among them."""
    count = 0
    for vendor in (vendor for vendor in VENDORS.values() if vendor.device_files):
        own = [found for found in devices if found.device.kind == vendor.kind]
        on_bus, given = _like_those_found(_cards_on_bus(vendor, root), own), _cards_given(vendor, dev)
        if own and not on_bus and given < math.inf:
            return UNCOUNTED
        stand_ins = [found for found in devices if found.resource == vendor.resource and not found.is_identified]
        count += int(max(len(on_bus) - max(given, len({found.device.index for found in own + stand_ins})), 0))
    return count


def _cards_on_bus(vendor: Vendor, root: Path) -> list[pci.Function]:
    return pci.gpus_of(vendor.pci_vendor, root) if vendor.pci_vendor else []


def _ask_vendor(vendor: Vendor, root: Path) -> list[Found]:
    """A card that the bus shows and the driver does not must not go unnoticed, nor its host pass as a CPU host."""
    on_bus = _cards_on_bus(vendor, root)
    try:
        found = vendor.discover(root)
    except NoDriver as error:
        is_given_none = os.environ.get(nvidia.Nvidia.container_variable) in _NO_DEVICES
        found, problems = [], [] if is_given_none else [_without_library(vendor, card, error) for card in on_bus]
    else:
        has_all = bool(on_bus) and _cards_given(vendor, _DEV) == math.inf
        absent = len(_like_those_found(on_bus, found)) - len({f.device.index for f in found}) if has_all else 0
        problems = [_lost(f"{vendor.library} does not list it")] * absent
    numbered = enumerate(problems, len({f.device.index for f in found}))
    return found + [unidentified(f"gpu-{i}", "GPU", problem, i, ray_id=str(i)) for i, problem in numbered]


def _without_library(vendor: Vendor, card: pci.Function, error: NoDriver) -> Problem:
    """A container may lack the device files too, or have a library of another version than the host's."""
    trouble = f"{vendor.library} does not work ({error})"
    if card.driver == vendor.kernel_driver and (error.is_ours or _is_container()):
        cure = "install it, or give the container the GPUs"
        return Problem("unavailable", f"the kernel's driver has the GPU, but {trouble}: {cure}", is_ours=True)
    return _lost(trouble)


def _lost(trouble: str) -> Problem:
    cure = "look for driver errors in dmesg, or start Ray with CUDA_VISIBLE_DEVICES to leave it out"
    return Problem("unavailable", f"the PCI bus shows a GPU, but {trouble}: {cure}")


def _told_apart(devices: list[Found]) -> list[Found]:
    """Devices that report one id get their PCI address added, or their number if they share that too."""
    ids = Counter(found.device.device_id for found in devices)
    places = Counter((found.device.device_id, found.device.pci_address) for found in devices)
    apart = []
    for number, found in enumerate(devices):
        own, address = found.device.device_id, found.device.pci_address
        if ids[own] > 1:
            # A process may be shown its device by that very id.
            if not found.problem and sum(other.env == found.env for other in devices) > 1:
                message = f"another GPU of this host reports the same UUID, {own}: check how both are passed through"
                found = replace(found, problem=Problem("unavailable", message, "fix-config", bars_every_case=True))
            place = address if address and places[own, address] == 1 else number
            found = replace(found, device=replace(found.device, device_id=f"{own}@{place}"), has_uuid=False)
        apart.append(found)
    return apart


def _like_those_found(on_bus: list[pci.Function], found: Sequence[Found]) -> list[pci.Function]:
    """Beside the cards that compute there may be one for a display, which the driver need not know."""
    models = {card.device for card in on_bus if any(f.device.pci_address == card.address for f in found)}
    return [card for card in on_bus if card.device_class != pci.VGA or card.device in models or not found]


def _cards_given(vendor: Vendor, dev: Path) -> float:
    """Infinite where we were given whatever the host has."""
    if not _may_see_only_some():
        return math.inf
    files = list(dev.glob(vendor.device_files))
    allowed = sum(os.access(file, os.R_OK) for file in files)
    if allowed < len(files):  # a control group denies the others
        return allowed
    named = os.environ.get(vendor.container_variable)
    if named and named not in ("all", *_NO_DEVICES):
        return len(named.split(","))
    # CUDA's images say `all` themselves, and a device plugin may give a pod its files and leave that as it is.
    if named == "all" and not (files and "KUBERNETES_SERVICE_HOST" in os.environ):
        return math.inf
    is_privileged = (dev / "mem").exists()  # and so has all of the host's device files
    return math.inf if files and (is_privileged or not _is_container()) else len(files)


def _is_container() -> bool:
    variables = ("KUBERNETES_SERVICE_HOST", *(vendor.container_variable for vendor in VENDORS.values()))
    return any(name in os.environ for name in variables) or any(map(os.path.exists, _CONTAINER_MARKS))


def _may_see_only_some() -> bool:
    """A container or a Slurm job sees the whole bus, whichever GPUs it was given."""
    return "SLURM_JOB_ID" in os.environ or _is_container()
