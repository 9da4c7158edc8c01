"""The PCIe path from the CPU down to each GPU and RDMA adapter: its links, their error counts, and ACS."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.hardware import pci, sysfs

_MELLANOX = 0x15B3
_ADAPTERS = (0x0200, 0x0207)  # classes: Ethernet and InfiniBand
_BRIDGE = 0x0604
_MOST_LANES = 32  # a function that does not answer reads as all ones
_EXTENDED_CAPABILITIES, _ACS_ID = 0x100, 0x000D  # PCI Express Base Specification, 7.6 and 7.7.11
_ACS_DIVERTS = 0b1101  # source validation, and the redirection of requests and of completions


@dataclass(frozen=True, kw_only=True)
class LinkEnd(pci.Function):
    """A function, with the state of its PCIe link."""

    gt_per_s: float | None
    max_gt_per_s: float | None
    width: int | None
    max_width: int | None
    has_acs_on: bool | None  # of a bridge; only root can read it
    counters: Mapping[str, int]


@dataclass(frozen=True)
class PciePath:
    functions: tuple[LinkEnd, ...]  # from the root port to the card

    @property
    def card(self) -> LinkEnd:
        return self.functions[-1]

    @property
    def is_gpu(self) -> bool:
        return self.card.is_gpu

    def links(self) -> list[tuple[LinkEnd, LinkEnd | None]]:
        """The lower and the upper end of each, the card's own first. No link lies between the ports of one switch."""
        upwards = self.functions[::-1]
        return list(itertools.zip_longest(upwards[::2], upwards[1::2]))


def read_paths(root: Path) -> tuple[PciePath, ...]:
    """To the GPUs and the RDMA adapters."""
    bus = root / "sys/bus/pci/devices"
    adapters = [pci.read_function(bus / address) for address in _with_rdma(root) if (bus / address).exists()]
    return _paths(bus, [*pci.gpus_of(pci.NVIDIA, bus), *pci.gpus_of(pci.AMD, bus), *adapters])


def paths_without_rdma(root: Path) -> tuple[PciePath, ...]:
    """To the functions of Mellanox cards of which none has an RDMA device. One with two lanes manages NVSwitches.
    One with no driver may be left alone on purpose, unless several others work."""
    bus, working = root / "sys/bus/pci/devices", {address[:-2] for address in _with_rdma(root)}
    adapters = [each for each in pci.functions_of(_MELLANOX, bus) if each.device_class in _ADAPTERS]
    lacking = [each for each in adapters if each.address[:-2] not in working and (each.driver or len(working) > 1)]
    return tuple(path for path in _paths(bus, lacking) if path.card.max_width != 2)


def _with_rdma(root: Path) -> set[str]:
    return {link.resolve().name for link in root.glob("sys/class/infiniband/*/device")}


def _paths(bus: Path, cards: Sequence[pci.Function]) -> tuple[PciePath, ...]:
    read = functools.cache(_read_end)  # paths share their bridges
    paths = []
    for address in sorted(card.address for card in cards if not (card.is_virtual or card.is_passed_through)):
        card = (bus / address).resolve()
        above = itertools.takewhile(lambda folder: re.fullmatch(pci.ADDRESS, folder.name), card.parents)
        paths.append(PciePath(tuple(map(read, [card, *above]))[::-1]))
    return tuple(paths)


def _read_end(folder: Path) -> LinkEnd:
    def lanes(name: str) -> int | None:
        width = sysfs.whole(folder / name)
        return width if width and width <= _MOST_LANES else None

    function = pci.read_function(folder)
    totals = {
        f"aer_{kind}": re.search(r"TOTAL_ERR_\w+ (\d{1,20})", sysfs.text(folder / f"aer_dev_{kind}"))
        for kind in ("correctable", "nonfatal", "fatal")
    }
    return LinkEnd(
        **vars(function),
        gt_per_s=sysfs.number(folder / "current_link_speed"),
        max_gt_per_s=sysfs.number(folder / "max_link_speed"),
        width=lanes("current_link_width"),
        max_width=lanes("max_link_width"),
        has_acs_on=_has_acs_on(sysfs.content(folder / "config")) if function.device_class == _BRIDGE else None,
        counters={name: int(total[1]) for name, total in totals.items() if total},
    )


def _has_acs_on(config: bytes) -> bool | None:
    if len(config) <= _EXTENDED_CAPABILITIES:
        return None
    at, seen = _EXTENDED_CAPABILITIES, set()
    while at >= _EXTENDED_CAPABILITIES and at not in seen:
        seen.add(at)
        header = int.from_bytes(config[at : at + 4], "little")
        if header & 0xFFFF == _ACS_ID:
            return bool(int.from_bytes(config[at + 6 : at + 8], "little") & _ACS_DIVERTS)
        at = header >> 20
    return False
