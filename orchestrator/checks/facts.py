"""What a check is, and what it is given: all that was read of one host at one time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.checks.counters import Growth
from orchestrator.hardware.found import Found
from orchestrator.hardware.gpu_facts import GpuFacts
from orchestrator.hardware.machine import Machine
from orchestrator.hardware.pcie_paths import PciePath
from orchestrator.hardware.ports import Port
from orchestrator.model import Expectations
from orchestrator.words import part_name
from tasks.spec import Fault


@dataclass(frozen=True)
class Access:
    """How a host is read. Drivers and filesystems may be asked only if `machine.is_this_one`."""

    root: Path  # holds sys/, proc/ and dev/kmsg
    machine: Machine
    limit_s: float
    saved_log: Path | None = None
    followed: Sequence[bytes] = ()  # lines that the live log has had, and may have lost


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    machine: Machine
    read_at: float = 0  # seconds since the epoch
    devices: tuple[Found, ...] = ()  # the accelerators, or else the CPUs
    gpus: tuple[GpuFacts, ...] = ()  # one for each card, however many slices it has
    readings: Mapping[str, Any] = field(default_factory=dict)  # what each check has read, by its name
    unread: Mapping[str, str] = field(default_factory=dict)  # why, by the check whose source it is
    hung: Mapping[str, str] = field(default_factory=dict)  # the same for sources that gave no answer
    growth: Growth = field(default_factory=Growth)  # of the counters, since an earlier reading
    expected: Expectations = field(default_factory=dict)

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.readings.get("ports", ())

    @property
    def paths(self) -> tuple[PciePath, ...]:
        return self.readings.get("pcie", ())

    @property
    def accelerators(self) -> list[Found]:
        return [found for found in self.devices if found.resource != "CPU"]

    def is_read(self, check_name: str) -> bool:
        return check_name not in self.unread and check_name not in self.hung

    def devices_on(self, gpu: GpuFacts) -> list[Found]:
        return [found for found in self.devices if found.resource == "GPU" and found.device.index == gpu.index]

    def gpu_of(self, found: Found) -> GpuFacts | None:
        return next((gpu for gpu in self.gpus if found in self.devices_on(gpu)), None)

    def gpus_like(self, gpu: GpuFacts) -> list[GpuFacts]:
        """The cards of its model, with itself. A card that MIG has split has the model's name before its slice's."""

        def model(card: GpuFacts) -> list[str]:
            return [found.device.name.partition(" MIG ")[0] for found in self.devices_on(card)[:1]]

        return [other for other in self.gpus if model(other) == model(gpu)]

    def devices_at(self, address: str | None) -> list[Found]:
        return [found for found in self.accelerators if address and found.device.pci_address == address]

    def is_beside_gpu(self, path: PciePath) -> bool:
        """Whether its card shares a root port, and so a PCIe switch, with a GPU."""
        return any(other.is_gpu and other.functions[0].address == path.functions[0].address for other in self.paths)

    def card_below(self, address: str) -> str:
        """The address of the one GPU or adapter that a bridge leads to, or else the address itself."""
        cards = {path.card.address for path in self.paths if any(f.address == address for f in path.functions)}
        return min(cards) if len({card[:-2] for card in cards}) == 1 and address not in cards else address

    def name_at(self, address: str) -> str:
        """What a technician calls the card at a PCI address."""
        names = [*map(name_of, self.devices_at(address)), *(p.name for p in self.ports if p.address == address)]
        return names[0] if names else address

    def placed_at(self, address: str, fault: Fault) -> list[Fault]:
        """The fault of each device at a PCI address, or else of the part that is there."""
        return on_devices(self.devices_at(address), fault) or [replace(fault, part=self.name_at(address))]


@dataclass(frozen=True, kw_only=True)
class Check:
    """Only the name and the rules are needed. All but `read` are pure."""

    name: str  # of its case
    judge: Callable[[HostFacts], Iterable[Fault]]
    position: int = 100  # among the others, when they are listed
    read: Callable[[Access], Any] | None = None  # what it gives is in `facts.readings`, under the name
    counters: Callable[[HostFacts], Mapping[str, Mapping[str, int]]] | None = None  # by part; their growth is judged
    applies: Callable[[HostFacts], bool] = lambda facts: True
    why_skipped: Callable[[HostFacts], str | None] = lambda facts: None
    if_unread: Callable[[HostFacts], Fault | None] = lambda facts: None  # where no pass can be trusted without it
    devices: Callable[[HostFacts], Sequence[Found]] = lambda facts: ()  # that have a row each, beside the host's
    columns: Callable[[HostFacts, Found | None], Mapping[str, Any]] = lambda facts, found: {}  # more, for its rows


def name_of(found: Found) -> str:
    return part_name("cuda" if found.resource == "GPU" else found.device.kind, found.device.index)


def on_devices(devices: Iterable[Found], fault: Fault) -> list[Fault]:
    return [replace(fault, device_id=found.device.device_id, part=name_of(found)) for found in devices]
