"""Judges the PCIe paths above the GPUs and the fabric's adapters. A link can be no better than its lesser end."""

from collections import defaultdict
from collections.abc import Iterator

from orchestrator.hardware.pcie_paths import AMD, Function, PciePath
from orchestrator.health.facts import HostFacts
from orchestrator.health.growth import Growth
from orchestrator.health.rails import fabric_ports
from orchestrator.health.rule import Rule, Sign, as_one
from orchestrator.words import some_of
from tasks.spec import Fault

GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}  # by GT/s
_RESEAT = "reseat the card and its riser"
_NARROW = Rule("pcie-narrow", "fail", "inspect", "a PCIe link has lost lanes", _RESEAT)
_SLOW = Rule("pcie-slow", "fail", "inspect", "a PCIe link is slower than its ends can go", _RESEAT)
# NVIDIA/nccl, docs/userguide/source/troubleshooting. A virtual machine needs ACS.
_ACS = Rule("acs", "warn", "fix-config", "ACS sends peer traffic through the CPU", "turn it off in the BIOS")


def judged_paths(facts: HostFacts) -> list[PciePath]:
    rails = {port.address for port in fabric_ports(facts)}
    return [path for path in facts.paths if path.is_gpu or path.card.address in rails]


def pcie_faults(
    facts: HostFacts, growth: Growth, generation: int | None, width: int | None
) -> Iterator[tuple[str, Fault]]:
    """Each with the address of its card, or of a bridge that several share. The last two are declared of the GPUs."""
    signs: dict[str, list[Sign]] = defaultdict(list)
    for path in judged_paths(facts):
        for lower, upper in path.links():
            declared = (generation, width) if path.is_gpu or lower is not path.card else (None, None)
            signs[facts.card_below(lower.address)] += _link_signs(path, lower, upper or lower, *declared)
        for function in path.functions:  # errors may be counted at either end of a link
            signs[facts.card_below(function.address)] += growth.signs(function.address, function.address)
    for address, own in signs.items():
        yield from ((address, fault) for fault in as_one(own, facts.name_at(address)))


def _link_signs(
    path: PciePath, lower: Function, upper: Function, generation: int | None, width: int | None
) -> Iterator[Sign]:
    lanes = min(filter(None, (lower.max_width, upper.max_width, width)), default=0)
    if lower.width and lower.max_width and lower.width < lanes:
        yield _NARROW.at(lanes - lower.width, lower.address), f"{lower.address} runs at x{lower.width} of x{lanes}"
    # An idle GPU slows its own link, and an AMD card that of the bridge which is part of it.
    may_rest = path.is_gpu and (lower is path.card or lower.vendor == path.card.vendor == AMD)
    declared = next((speed for speed, number in GENERATIONS.items() if number == generation), None)
    speed = min(filter(None, (lower.max_gt_per_s, upper.max_gt_per_s, declared)), default=0)
    if not may_rest and upper is not lower and lower.gt_per_s and lower.max_gt_per_s and lower.gt_per_s < speed:
        evidence = f"{lower.address} runs at {lower.gt_per_s:g} GT/s of {speed:g}"
        yield _SLOW.at(speed - lower.gt_per_s, lower.address), evidence


def why_acs_is_unjudged(facts: HostFacts) -> str | None:
    bridges = [function for path in judged_paths(facts) for function in path.functions[:-1]]
    if facts.machine.is_virtual:
        return "a virtual machine needs ACS"
    if not bridges:
        return "sysfs shows no bridge above a GPU or a fabric adapter"
    is_read = any(bridge.has_acs_on is not None for bridge in bridges)
    return None if is_read else "the bridges' configuration cannot be read: it needs root"


def acs_faults(facts: HostFacts) -> list[Fault]:
    paths = judged_paths(facts)
    bridges = sorted({function.address for path in paths for function in path.functions if function.has_acs_on})
    has_peers = len(paths) > 1 or any(len(path.functions) > 2 for path in paths)
    return [_ACS.fault(f"it is on at {some_of(bridges)}", bridges[0])] if bridges and has_peers else []
