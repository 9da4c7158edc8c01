"""Finds a node's devices, whatever their vendor."""

import os
from collections.abc import Callable
from pathlib import Path

from orchestrator.hardware import cpu, pci, tpu
from orchestrator.hardware.found import Found, Problem, unidentified

_NVIDIA, _AMD = 0x10DE, 0x1002
_VGA, _3D, _DISPLAY_OTHER, _ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x1200
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


def discover(root: Path = pci.PCI_DEVICES) -> list[Found]:
    """Every accelerator, and last the CPUs."""

    def cards(vendor: int, *classes: int) -> list[pci.PciFunction]:
        return [f for f in pci.functions_of(vendor, root) if f.device_class in classes and not f.is_passed_through]

    gpus = _ask_vendor("NVML", _nvidia, cards(_NVIDIA, _VGA, _3D))
    # AMD's VGA class is left out: it holds the graphics of many a CPU.
    gpus += _ask_vendor("amdsmi", _amd, cards(_AMD, _DISPLAY_OTHER, _ACCELERATOR))
    return [*gpus, *tpu.discover(root), cpu.discover()]


def _nvidia() -> list[Found]:
    from orchestrator.hardware import nvidia

    return nvidia.discover()


def _amd() -> list[Found]:
    from orchestrator.hardware import amd

    return amd.discover()


def _ask_vendor(library: str, ask: Callable[[], list[Found]], on_bus: list[pci.PciFunction]) -> list[Found]:
    """A card that the bus shows and the driver does not must not go unnoticed, nor its host pass as a CPU host."""
    try:
        found = ask()
    except Exception as error:  # each library has its own errors, and raises them on import too
        found, trouble = [], f"{library} does not work ({error})"
        expected = 0 if os.environ.get("NVIDIA_VISIBLE_DEVICES") in ("void", "none") else len(on_bus)
    else:
        trouble = f"{library} does not list it"
        # Beside the cards that compute there may be one for a display, which the driver need not know.
        models = {card.device for card in on_bus if any(f.device.pci_address == card.address for f in found)}
        alike = [card for card in on_bus if card.device_class != _VGA or card.device in models or not found]
        expected = 0 if _may_see_only_some() else len(alike)
    message = (
        f"the PCI bus shows a GPU, but {trouble}: look for driver errors in dmesg, "
        "or start Ray with CUDA_VISIBLE_DEVICES to leave it out"
    )
    listed = len({f.device.index for f in found})
    problem = Problem("unavailable", message)
    return found + [unidentified(f"gpu-{i}", "GPU", problem, i, ray_id=str(i)) for i in range(listed, expected)]


def _may_see_only_some() -> bool:
    """A container or a Slurm job sees the whole bus, whichever GPUs it was given."""
    variables = ("NVIDIA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID")
    return any(name in os.environ for name in variables) or any(map(os.path.exists, _CONTAINER_MARKS))
