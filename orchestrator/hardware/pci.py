"""The PCI bus as Linux lists it, which shows a card even when its driver does not."""

import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator.hardware import sysfs
from tasks.spec import LANE_GB_PER_S

ADDRESS = r"[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?"
PCI_DEVICES = Path("/sys/bus/pci/devices")
VGA, THREE_D, DISPLAY_OTHER, ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x1200  # classes
NVIDIA, AMD = 0x10DE, 0x1002  # vendors
# AMD's VGA class is left out: it holds the graphics of many a CPU.
_GPUS = {(NVIDIA, VGA), (NVIDIA, THREE_D), (AMD, DISPLAY_OTHER), (AMD, ACCELERATOR)}
GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}  # by GT/s
_LEAST_REAL_GB_PER_S = 7  # PCIe 3 x8. A virtual machine's made-up port may state a single slow lane


@dataclass(frozen=True, kw_only=True)
class Function:
    """What the kernel knows without asking the card, which may hang. A number that cannot be read is 0."""

    address: str
    vendor: int
    device: int
    subsystem: int
    device_class: int  # base class and subclass
    driver: str  # that it is bound to, if any
    is_virtual: bool  # a virtual function of another

    @property
    def is_gpu(self) -> bool:
        return (self.vendor, self.device_class) in _GPUS

    @property
    def is_passed_through(self) -> bool:
        """To a virtual machine."""
        return self.driver == "vfio-pci"


def read_function(folder: Path) -> Function:
    link = folder / "driver"
    return Function(
        address=folder.name,
        vendor=_hexadecimal(folder / "vendor"),
        device=_hexadecimal(folder / "device"),
        subsystem=_hexadecimal(folder / "subsystem_device"),
        device_class=_hexadecimal(folder / "class") >> 8,
        driver=link.readlink().name if link.is_symlink() else "",
        is_virtual=(folder / "physfn").exists(),
    )


def functions_of(vendor: int, root: Path) -> list[Function]:
    return [read_function(folder) for folder in sorted(root.glob("*")) if _hexadecimal(folder / "vendor") == vendor]


def gpus_of(vendor: int, root: Path) -> list[Function]:
    return [each for each in functions_of(vendor, root) if each.is_gpu and not each.is_passed_through]


def _hexadecimal(file: Path) -> int:
    return int(match[0], 16) if (match := re.fullmatch(r"0x[0-9a-fA-F]+", sysfs.text(file))) else 0


def local_cpus(address: str, root: Path = PCI_DEVICES) -> set[int]:
    """The CPUs of the card's NUMA node; none where the system does not say."""
    bits = int(sysfs.text(root / address / "local_cpus").replace(",", "") or "0", 16)
    return {cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1}


def slot_of(address: str | None, root: Path) -> str | None:
    """The name that the firmware gives the card's slot."""
    for file in root.with_name("slots").glob("*/address"):
        if address and address.startswith(f"{sysfs.text(file)}."):
            return f"slot {file.parent.name}"
    return None


def slot_gb_per_s(address: str | None, root: Path) -> float | None:
    """What a card's link carries one way at the best that both of its ends have, whatever it runs at now."""
    card = (root / (address or "none")).resolve()
    speeds = [GENERATIONS.get(sysfs.number(end / "max_link_speed") or 0) for end in (card, card.parent)]
    widths = [sysfs.whole(end / "max_link_width") for end in (card, card.parent)]
    generation, lanes = min(filter(None, speeds), default=0), min(filter(None, widths), default=0)
    rate = LANE_GB_PER_S.get(generation, 0) * lanes
    return rate if rate >= _LEAST_REAL_GB_PER_S else None
