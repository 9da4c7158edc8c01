"""An AMD GPU's health: its RAS counters from sysfs, and its XGMI links through amdsmi."""

import re
from dataclasses import replace
from pathlib import Path

from orchestrator.hardware import amd, sysfs
from orchestrator.hardware.gpu_facts import GpuFacts


def read_ras(root: Path) -> list[GpuFacts]:
    """The files are those of Linux's Documentation/gpu/amdgpu/ras.rst. Since Linux 6.15, an MI300 counts a block's
    errors in `aca_BLOCK` in place of `BLOCK_err_count` (amdgpu_aca.c)."""
    return [_read_ras(folder) for folder in sorted(root.glob("sys/bus/pci/devices/*/ras"))]


def _read_ras(folder: Path) -> GpuFacts:
    card = GpuFacts(address=folder.parent.name)
    if (bad_pages := folder / "gpu_vram_bad_pages").exists():
        states = re.findall(r": ([RPF])\s*$", sysfs.text(bad_pages), re.MULTILINE)
        card = replace(card, repair_pending="P" in states, repair_failed="F" in states)
    texts = {file.name: sysfs.text(file) for pattern in ("*_err_count", "aca_*") for file in folder.glob(pattern)}
    uncorrected, corrected = _by_block("ue", texts), _by_block("ce", texts)
    counters = {"xgmi_corrected": corrected.pop("xgmi_wafl")} if "xgmi_wafl" in corrected else {}
    counters |= {"ecc_corrected": sum(corrected.values())} if corrected else {}
    return replace(card, volatile_uncorrected=sum(uncorrected.values()) if uncorrected else None, counters=counters)


def _by_block(kind: str, texts: dict[str, str]) -> dict[str, int]:
    """A block that has both files counts once."""
    errors: dict[str, int] = {}
    for name, text in texts.items():
        block = name.removesuffix("_err_count").removeprefix("aca_")
        if counted := re.search(rf"\b{kind}: *(\d{{1,20}})", text):
            errors[block] = max(int(counted[1]), errors.get(block, 0))
    return errors


def read_card(index: int, ras: GpuFacts) -> GpuFacts:
    """Adds what only the library knows."""
    import amdsmi

    handle = amdsmi.amdsmi_get_processor_handles()[index]
    states = amd.ask("get_gpu_xgmi_link_status", handle).get("status", ())
    limit_w, default_w = amd.power_limits_w(handle)
    return replace(
        ras,
        index=index,
        links=tuple(state == "U" for state in states if state in ("U", "D")),  # one that is disabled by design reads X
        power_limit_w=limit_w,
        default_power_limit_w=default_w,
        throttle_reasons=amd.throttle_reasons(handle),
    )
