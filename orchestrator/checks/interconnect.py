"""A GPU's NVLink or XGMI links, and its place in an NVLink fabric.

What the fabric's health and the links' counters mean follows NVIDIA/DCGM, modules/health/DcgmHealthWatch.cpp.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.causes import cause
from orchestrator.checks.counters import MINUTE_S, Limit
from orchestrator.checks.facts import HostFacts
from orchestrator.hardware.gpu_facts import Fabric, GpuFacts
from orchestrator.model import Ending
from tasks.spec import Fault

_STATE, _QUIET = Ending.READING, Ending.QUIET_DAY
_LINKS_DOWN = {
    "cuda": cause("nvlink-down", "fail", "reset-gpu", _STATE, "not all of its NVLink links are up"),
    "rocm": cause("xgmi-down", "fail", "reset-gpu", _STATE, "not all of its XGMI links are up"),
}
_NOT_JOINED = cause(
    "fabric", "fail", "fix-config", _STATE, "it has not joined the NVLink fabric", "restart Fabric Manager"
)
_MISCONFIGURED = cause(
    "fabric", "fail", "fix-config", _STATE, "its NVLink fabric is set up wrongly", "read Fabric Manager's log"
)
_UNHEALTHY = cause(
    "fabric-unhealthy", "fail", "inspect", _STATE, "its NVLink fabric is impaired", "look at the NVLink switches"
)
_RECOVERING = cause("fabric-recovering", "warn", "retest", _STATE, "its NVLink fabric is recovering")
# It ends no failure from before the boot, since it does not show that the fabric will come up.
_STARTING = cause("fabric-starting", "warn", "retest", _STATE, "its NVLink fabric is still starting", is_blinding=True)
_NOT_RECOVERED = cause("nvlink-recovery-failed", "fail", "reset-gpu", Ending.LOAD_TEST, "an NVLink did not recover")
_CORRUPTS = cause("nvlink-errors", "fail", "inspect", _QUIET, "an NVLink corrupts data")

LINK_GROWTH = {
    "nvlink_crc_errors": Limit(_CORRUPTS, 100),
    "nvlink_replays": Limit(_CORRUPTS, 100),  # each answers a CRC error at the far end
    "nvlink_recoveries": Limit(cause("nvlink-errors", "warn", "inspect", _QUIET, "an NVLink had to be retrained")),
    # NVLink 5 counts only what its error correction has let through.
    "nvlink_malformed_packets": Limit(_CORRUPTS),
    "nvlink_buffer_overruns": Limit(_CORRUPTS),
    "nvlink_receive_errors": Limit(_CORRUPTS),
    "nvlink_remote_errors": Limit(_CORRUPTS),
    "nvlink_general_errors": Limit(_CORRUPTS),
    "nvlink_integrity_errors": Limit(_CORRUPTS),
    "nvlink_effective_errors": Limit(_CORRUPTS),
    "nvlink_symbol_errors": Limit(_CORRUPTS),
    # Our own, since AMD states none.
    "xgmi_corrected": Limit(cause("xgmi-errors", "warn", "inspect", _QUIET, "an XGMI link has errors"), 100, MINUTE_S),
}
# Our own figure. Slurm runs its health check as slurmd starts, which may be before Fabric Manager has.
_STARTS_WITHIN_S = 10 * MINUTE_S
# The NVLinks of a module on a baseboard, by its name (stas00/ml-engineering, network/README.md; for the H20,
# deepseek-ai/DeepEP 16). How many of a GH200's are wired depends on the board.
_OF_MODULES = (
    (r"\bGH\d", 0),
    (r"\b[AH]800\b", 8),
    (r"\bA100.*SXM", 12),
    (r"\b(H100|H200|H20|G?B[23]00)\b", 18),
)
_V100_LINKS, _V100_BOARD = 6, 8
_MOST_GPUS_WITHOUT_SWITCH = 4


def link_faults(gpu: GpuFacts, facts: HostFacts) -> Iterator[Fault]:
    devices = facts.devices_on(gpu)
    if gpu.trouble or not devices:  # it has said nothing of its links
        return
    # A virtual machine with one or two of a board's GPUs may have been given no links at all.
    if len(facts.gpus) <= 2 and not _has_any_link(facts):
        return
    kind = devices[0].device.kind
    due = len(gpu.links) if kind == "rocm" else _nvlinks_due(gpu, devices[0].device.name, facts)
    if kind == "cuda" and _is_starting(gpu, due, facts):
        yield _STARTING.fault(f"the host has been up for {facts.machine.uptime_s:.0f} s")
        return
    if (up := sum(gpu.links)) < due:
        down = [str(link) for link, is_up in enumerate(gpu.links) if not is_up]
        evidence = f"{up} of {due} are up" + (f" (down: {', '.join(down)})" if down and up else "")
        why = _LINKS_DOWN[kind]
        fault = why.fault(evidence, degree=due - up)  # the driver may not list every link
        yield replace(fault, signs=fault.signs | {(f"{why.name} link {link}", 0) for link in down})
    if gpu.failed_link_recoveries:
        yield _NOT_RECOVERED.fault(f"failed recoveries: {gpu.failed_link_recoveries:,}")
    if gpu.fabric:
        yield from _fabric_faults(gpu.fabric, are_links_off=gpu.is_mig and not any(gpu.links))


def _has_any_link(facts: HostFacts) -> bool:
    return any(any(gpu.links) for gpu in facts.gpus)


def _nvlinks_due(gpu: GpuFacts, name: str, facts: HostFacts) -> int:
    """What its model has, and no fewer than the best of its like in this host."""
    # MIG may turn them off. A GPU that lists no link has lost them only if others have some.
    if gpu.is_mig or not (gpu.links or _has_any_link(facts)):
        return 0
    like = facts.gpus_like(gpu)
    best = max(sum(other.links) for other in like if not other.is_mig)
    if re.search(r"\bV100.*SXM", name):
        # Fewer than eight may be a part of the board's mesh, whose GPUs have unequal numbers of links among them.
        return _V100_LINKS if best == _V100_LINKS or len(like) >= _V100_BOARD else 0
    of_model = next((links for pattern, links in _OF_MODULES if re.search(pattern, name, re.I)), None)
    if of_model is None or re.search(r"PCIe|NVL", name, re.I):  # a card in a slot has links only where it is bridged
        return best if any(gpu.links) else 0
    # Without a switch, an equal share of its links leads to each peer. Those to a peer in MIG mode are down.
    is_direct = not gpu.fabric and 1 < len(like) <= _MOST_GPUS_WITHOUT_SWITCH
    to_mig = of_model * sum(other.is_mig for other in like) // (len(like) - 1) if is_direct else 0
    return max(of_model - to_mig, best)


def _is_starting(gpu: GpuFacts, due: int, facts: HostFacts) -> bool:
    """Before Hopper a GPU does not register, and Fabric Manager's start shows only in that no link is up yet."""
    if facts.machine.uptime_s is None or facts.machine.uptime_s > _STARTS_WITHIN_S:
        return False
    return not gpu.fabric.is_registered if gpu.fabric else due > 0 and not _has_any_link(facts)


def _fabric_faults(fabric: Fabric, are_links_off: bool) -> Iterator[Fault]:
    """CUDA starts on no GPU that has not registered, even in MIG mode. The fabric's health is that of its links."""
    if not fabric.is_registered:
        yield _NOT_JOINED.fault(f"its registration is {fabric.registration}")
    elif fabric.error:
        yield _NOT_JOINED.fault(f"its registration ended with NVML's error {fabric.error}")
    elif are_links_off:
        return
    elif fabric.misconfiguration:
        yield _MISCONFIGURED.fault(f"NVML reports {fabric.misconfiguration}")
    elif fabric.impairments:
        yield _UNHEALTHY.fault(f"NVML reports {' and '.join(fabric.impairments)}")
    elif fabric.recoveries:
        yield _RECOVERING.fault(f"NVML reports {' and '.join(fabric.recoveries)}")
