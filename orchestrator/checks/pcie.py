"""The PCIe paths above the GPUs and the fabric's adapters. A link can be no better than its lesser end."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.causes import RESEAT, cause
from orchestrator.checks.counters import MINUTE_S, Limit
from orchestrator.checks.facts import Check, HostFacts
from orchestrator.checks.ports import fabric_ports
from orchestrator.hardware.found import Found
from orchestrator.hardware.gpu_facts import has_pcie
from orchestrator.hardware.pci import AMD, GENERATIONS, NVIDIA
from orchestrator.hardware.pcie_paths import LinkEnd, PciePath, read_paths
from orchestrator.model import Ending
from tasks.spec import Fault

_READINGS = ("pcie_generation", "pcie_width")
NARROW = cause("pcie-narrow", "fail", "inspect", Ending.READING, "a PCIe link has lost lanes", RESEAT)
NARROW_SLOT = cause(
    "pcie-slot",
    "warn",
    "inspect",
    Ending.READING,
    "its slot has fewer lanes than the card",
    "see whether it was built so",
)
NOISY_PCIE = cause("pcie-errors", "warn", "inspect", Ending.QUIET_DAY, "its PCIe link has errors", RESEAT)
AER_NONFATAL = cause("aer-nonfatal", "warn", "inspect", Ending.QUIET_DAY, "a PCIe transaction was lost", RESEAT)
AER_FATAL = cause(
    "aer-fatal",
    "fail",
    "reboot",
    Ending.LOAD_TEST,
    "its PCIe link failed",
    f"reboot the host, and {RESEAT} if it recurs",
)
_SLOW = cause("pcie-slow", "fail", "inspect", Ending.READING, "a PCIe link is slower than its ends can go", RESEAT)
# Our own, since no vendor states one.
_GROWTH = {
    "aer_correctable": Limit(NOISY_PCIE, 31, MINUTE_S),
    "aer_nonfatal": Limit(AER_NONFATAL),
    "aer_fatal": Limit(AER_FATAL),
}


def judged_paths(facts: HostFacts) -> list[PciePath]:
    rails = {port.address for port in fabric_ports(facts)}
    return [path for path in facts.paths if path.is_gpu or path.card.address in rails]


def path_readings(path: PciePath, facts: HostFacts) -> dict[str, int | None]:
    """The generation is what card and slot can do, since an idle card slows its link."""
    if _is_on_package(path, facts):
        return dict.fromkeys(_READINGS)
    speed = min((end.max_gt_per_s for end in path.links()[0] if end and end.max_gt_per_s), default=0)
    if _is_understated(path, facts):  # only a link that runs at the card's best shows what the real slot can do
        speed = (path.card.gt_per_s or 0) if path.card.gt_per_s == path.card.max_gt_per_s else 0
    return {"pcie_generation": GENERATIONS.get(speed), "pcie_width": path.card.width}


def link_readings(found: Found, facts: HostFacts) -> dict[str, int | None]:
    """The lesser of what the bus and the card's driver say."""
    path = next((path for path in facts.paths if path.card.address == found.device.pci_address), None)
    on_bus = path_readings(path, facts) if path else {}
    if not has_pcie(found.device.name):
        return dict.fromkeys(_READINGS)
    if path and _is_understated(path, facts):  # the driver believes the same port
        return on_bus
    gpu = facts.gpu_of(found)
    return {key: min(filter(None, [getattr(gpu, key, None), on_bus.get(key)]), default=None) for key in _READINGS}


def _is_on_package(path: PciePath, facts: HostFacts) -> bool:
    """Whether it is the GPU of a Grace superchip. Where no driver names it, NVIDIA's own root port shows that."""
    names = [found.device.name for found in facts.devices_at(path.card.address) if found.is_identified]
    if names:
        return not has_pcie(names[0])
    return path.is_gpu and len(path.functions) > 1 and path.functions[0].vendor == NVIDIA


def _is_understated(path: PciePath, facts: HostFacts) -> bool:
    """A virtual machine's ports are made up. QEMU's state 16 GT/s whatever the real slot is (gen_pcie_root_port.c)."""
    card, port = path.links()[0]
    return bool(facts.machine.is_virtual and port and (port.max_gt_per_s or 0) < (card.max_gt_per_s or 0))


def _judge(facts: HostFacts) -> Iterator[Fault]:
    """A fault is its card's, or that of a bridge which several share."""
    faults: list[tuple[str, Fault]] = []
    for path in judged_paths(facts):
        for lower, upper in _real_links(path, facts):
            faults += [(lower.address, fault) for fault in _link_faults(path, lower, upper, facts)]
        faults += [(path.card.address, fault) for fault in _slot_faults(path, facts)]
        for function in path.functions:  # errors may be counted at either end of a link
            address = function.address
            faults += [(address, fault) for fault in facts.growth.faults(_GROWTH, address, address)]
    for address, fault in dict.fromkeys(faults):
        yield from facts.placed_at(facts.card_below(address), fault)


def _real_links(path: PciePath, facts: HostFacts) -> list[tuple[LinkEnd, LinkEnd]]:
    """A virtual machine sees only the card's end. The best of its like then stands for the slot."""
    if _is_on_package(path, facts):
        return []
    if not facts.machine.is_virtual:
        return [(lower, upper or lower) for lower, upper in path.links()]
    like = [other.card for other in judged_paths(facts) if _kind(other.card) == _kind(path.card)]
    lanes, speed = max(card.width or 0 for card in like), max(card.gt_per_s or 0 for card in like)
    return [(path.card, replace(path.card, max_width=lanes, max_gt_per_s=speed))]


def _kind(card: LinkEnd) -> object:
    return card.vendor, card.device_class, card.max_width, card.max_gt_per_s


def _slot_faults(path: PciePath, facts: HostFacts) -> Iterator[Fault]:
    """In a virtual machine, a narrow link that no other card betters may be a narrow slot."""
    if not facts.machine.is_virtual or (path.is_gpu and "pcie_width" in facts.expected):
        return
    for card, slot in _real_links(path, facts):
        if card.width and card.width == slot.max_width and card.width < (card.max_width or 0):
            yield NARROW_SLOT.fault(f"{card.address} runs at x{card.width} of x{card.max_width}")


def _link_faults(path: PciePath, lower: LinkEnd, upper: LinkEnd, facts: HostFacts) -> Iterator[Fault]:
    declared = facts.expected if path.is_gpu or lower is not path.card else {}  # `expect` speaks of the GPUs
    lanes = min(filter(None, (lower.max_width, upper.max_width, declared.get("pcie_width"))), default=0)
    if lower.width and lower.max_width and lower.width < lanes:
        evidence = f"{lower.address} runs at x{lower.width} of x{lanes}"
        yield NARROW.fault(evidence, degree=lanes - lower.width, place=lower.address)
    # An idle GPU slows its own link, and an AMD card that of the bridge which is part of it.
    may_rest = path.is_gpu and (lower is path.card or lower.vendor == path.card.vendor == AMD)
    wanted = [speed for speed, number in GENERATIONS.items() if number == declared.get("pcie_generation")]
    speed = min(filter(None, (lower.max_gt_per_s, upper.max_gt_per_s, *wanted)), default=0)
    if not may_rest and upper is not lower and lower.gt_per_s and lower.max_gt_per_s and lower.gt_per_s < speed:
        evidence = f"{lower.address} runs at {lower.gt_per_s:g} GT/s of {speed:g}"
        yield _SLOW.fault(evidence, degree=speed - lower.gt_per_s, place=lower.address)


CHECK = Check(
    name="pcie",
    position=4,
    read=lambda access: read_paths(access.root),
    judge=_judge,
    counters=lambda facts: {function.address: function.counters for path in facts.paths for function in path.functions},
    why_skipped=lambda facts: None if judged_paths(facts) else "sysfs shows no GPU or fabric adapter",
    devices=lambda facts: facts.accelerators,
)
