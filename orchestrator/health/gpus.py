"""Judges what each GPU says of itself.

Limits are NVIDIA/DCGM's (DcgmGPUHardwareLimits.h), but for the corrected errors, which is facebookresearch/gcm's.
"""

import re
from collections.abc import Iterator

from orchestrator.hardware.gpu_facts import GpuFacts
from orchestrator.health.facts import HostFacts, gpu_key
from orchestrator.health.growth import Growth
from orchestrator.health.log_rules import RECOVERY_ACTIONS
from orchestrator.health.rule import Rule, Sign, as_one
from tasks.spec import Fault

# A field of GpuFacts, the least value that is a fault, and the fault. The deepest cause is first.
_LIMITS = (
    ("repair_failed", 1, Rule("remap-failed", "fail", "replace", "bad memory could not be taken out of use")),
    ("sram_threshold_exceeded", 1, Rule("sram-threshold", "fail", "replace", "its SRAM has had too many errors")),
    ("retired_pages", 63, Rule("retired-pages", "fail", "replace", "it can retire no more memory")),
    ("volatile_uncorrected", 1, Rule("ecc-uncorrected", "fail", "reset-gpu", "it had an uncorrectable error")),
    ("repair_pending", 1, Rule("remap-pending", "fail", "reset-gpu", "bad memory is still in use")),
    ("uncorrectable_remaps", 512, Rule("remapped-rows", "warn", "inspect", "many of its memory rows have failed")),
    ("aggregate_corrected", 50_000_000, Rule("ecc-corrected", "warn", "inspect", "its memory needs much correcting")),
)
_LOST = Rule("gpu-lost", "fail", "reboot", "it does not answer its driver")
_HOT = Rule("memory-hot", "warn", "inspect", "its memory is too hot", "look at its cooling")
_NO_FABRIC = Rule("fabric", "fail", "fix-config", "it has not joined the NVLink fabric", "restart Fabric Manager")
_MAX_MEMORY_C = 95  # HBM's, for a card that does not give its own
_FABRIC_STATES = {1: "not started", 2: "in progress", 3: "completed"}
# The NVLinks of a module on a baseboard, by its name (stas00/ml-engineering, network/README.md). A card in a slot
# has links only where it is bridged, so none is asked of it.
_NVLINKS = (
    (r"PCIe|NVL|\bGH\d", 0),
    (r"\b[AH]800\b", 8),
    (r"\bV100.*SXM", 6),
    (r"\bA100.*SXM", 12),
    (r"\b(H100|H200|G?B[23]00)\b", 18),
)


def gpu_faults(gpu: GpuFacts, facts: HostFacts, growth: Growth) -> list[Fault]:
    for problem in (found.problem for found in facts.devices_on(gpu)):
        if problem and problem.action:  # discovery has judged it
            sign = frozenset({(str(problem.cause), 0)})
            return [Fault(f"{problem.message}.", action=problem.action, cause=problem.cause, signs=sign)]
    signs = [*_own_signs(gpu, facts), *_link_signs(gpu, facts), *growth.signs(gpu_key(gpu))]
    return as_one(signs, None if facts.devices_on(gpu) else gpu.address)


def _own_signs(gpu: GpuFacts, facts: HostFacts) -> Iterator[Sign]:
    if gpu.trouble:
        yield _LOST, gpu.trouble
    for field, least, rule in _LIMITS:
        if (value := getattr(gpu, field)) is not None and value >= least:
            degree = value if rule.verdict == "fail" else 0  # what only warns grows in ordinary use
            evidence = field.replace("_", " ") + ("" if value is True else f": {value:,}")
            if field != "volatile_uncorrected":
                yield rule.at(degree), evidence
                continue
            yield rule.since_boot(degree, facts.machine.boot_id), evidence
            if in_life := gpu.aggregate_uncorrected:  # a reset of the GPU leaves this count
                yield rule.at(in_life), f"in its life: {in_life:,}"
    if gpu.recovery_action:
        action = RECOVERY_ACTIONS.get(gpu.recovery_action, "reset-gpu")
        rule = Rule("recovery-action", "fail", action, "its driver asks for a recovery")
        yield rule, f"NVML's recovery action is {gpu.recovery_action}"
    if (gpu.memory_temperature_c or 0) >= (most := gpu.max_memory_temperature_c or _MAX_MEMORY_C):
        yield _HOT, f"{gpu.memory_temperature_c} °C, and its limit is {most} °C"


def _link_signs(gpu: GpuFacts, facts: HostFacts) -> Iterator[Sign]:
    devices = [found.device for found in facts.devices_on(gpu)]
    if not (devices and gpu.links) or devices[0].device_id.startswith("MIG-"):  # MIG turns the links off
        return
    if devices[0].kind == "rocm":
        name, due = "XGMI", len(gpu.links)
    else:
        name, due = "NVLink", next((n for pattern, n in _NVLINKS if re.search(pattern, devices[0].name, re.I)), 0)
    # A virtual machine with one or two of a board's GPUs may have been given no links at all.
    is_linked = len(facts.gpus) > 2 or any(any(other.links) for other in facts.gpus)
    if is_linked and (up := sum(gpu.links)) < due:
        down = [str(link) for link, is_up in enumerate(gpu.links) if not is_up]
        rule = Rule(f"{name.lower()}-down", "fail", "reset-gpu", f"not all of its {name} links are up")
        evidence = f"{up} of {due} are up" + f" (down: {', '.join(down)})" * bool(down and up)
        yield rule.at(due - up), evidence  # the driver may not list every link
        yield from ((rule.at(0, f"link {link}"), evidence) for link in down)
    if is_linked and (state := _FABRIC_STATES.get(gpu.fabric_state or 0)):
        if state != "completed":
            yield _NO_FABRIC, f"its registration is {state}"
        elif gpu.fabric_status:
            yield _NO_FABRIC, f"its registration ended with NVML's error {gpu.fabric_status}"
