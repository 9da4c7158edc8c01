"""Finds a node's devices, whatever their vendor."""

import os
from collections.abc import Callable
from pathlib import Path

from orchestrator.hardware import cpu, pci, tpu
from orchestrator.hardware.found import Found, Problem, unidentified

_NVIDIA, _AMD = 0x10DE, 0x1002
_VGA, _3D, _DISPLAY_OTHER, _ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x1200


def discover(root: Path = pci.PCI_DEVICES) -> list[Found]:
    """Every accelerator, and last the CPUs."""
    nvidia_cards = [f.address for f in pci.functions_of(_NVIDIA, root) if f.device_class in (_VGA, _3D)]
    # AMD's VGA class is left out: it holds the graphics of many a CPU.
    amd_cards = [f.address for f in pci.functions_of(_AMD, root) if f.device_class in (_DISPLAY_OTHER, _ACCELERATOR)]
    gpus = _ask_vendor("NVML", _nvidia, nvidia_cards) + _ask_vendor("amdsmi", _amd, amd_cards)
    return [*gpus, *tpu.discover(root), cpu.discover()]


def _nvidia() -> list[Found]:
    from orchestrator.hardware import nvidia

    return nvidia.discover()


def _amd() -> list[Found]:
    from orchestrator.hardware import amd

    return amd.discover()


def _ask_vendor(library: str, ask: Callable[[], list[Found]], on_bus: list[str]) -> list[Found]:
    """A GPU host whose driver is broken must not pass as a CPU host."""
    try:
        return ask()
    except Exception as error:  # each library has its own errors, and raises them on import too
        if os.environ.get("NVIDIA_VISIBLE_DEVICES") in ("void", "none"):  # a container that was given no GPU
            return []
        message = (
            f"the PCI bus shows a GPU, but {library} does not work ({error}): repair the driver, "
            "or start Ray with CUDA_VISIBLE_DEVICES='' to audit this host as a CPU"
        )
        problem = Problem("unavailable", message)
        return [unidentified(f"gpu-{i}", "GPU", problem, i, ray_id=str(i)) for i in range(len(on_bus))]
