"""RDMA ports, as /sys/class/infiniband shows them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.hardware import sysfs
from orchestrator.hardware.pci import ADDRESS

# Each costs a command to the adapter's firmware, so only these are read.
_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/roce_slow_restart",
)
# The ConnectX-7 through which an HGX B200 or B300 manages its NVSwitches. Its `vpd` says so, but only to root. Others
# see its board's id, and that it is built with two PCIe lanes, which no adapter for a fabric is.
_MANAGEMENT_MARK, _MANAGEMENT_BOARDS, _MANAGEMENT_LANES = b"SMDL=SW_MNG", ("MT_0000001121", "NVD0000000079"), 2


@dataclass(frozen=True, kw_only=True)
class Port:
    name: str  # the adapter's, such as mlx5_4, with the port's number if it has several
    number: str = "1"
    guid: str = ""  # as a scan of the fabric has it
    model: str = ""  # the adapter's chip and board
    firmware: str = ""
    address: str | None = None
    is_virtual_function: bool = False
    link_layer: str = ""
    state: str = ""  # DOWN, INIT, ARMED or ACTIVE
    physical_state: str = ""  # such as LinkUp, Polling or Disabled
    gbit_per_s: float = 0  # means nothing while the port is down
    has_received: bool = False  # since boot
    bonded: Mapping[str, bool] = field(default_factory=dict)  # whether each interface that it bonds is up
    counters: Mapping[str, int] = field(default_factory=dict)

    @property
    def adapter(self) -> str:
        return self.name.partition(":")[0]

    @property
    def chip(self) -> str:
        return self.model.partition(" ")[0]

    @property
    def is_active(self) -> bool:
        return self.state.startswith("ACTIVE")


def list_ports(root: Path) -> list[Port]:
    """Without their counters, and without the functions that manage NVSwitches, which lead to no other host."""
    adapters = {folder: _address(folder) for folder in sorted(root.glob("sys/class/infiniband/*"))}
    cards = {folder: address[:-2] if address else folder.name for folder, address in adapters.items()}
    managing = {card for folder, card in cards.items() if _manages_switches(folder)}  # not all functions are marked
    return [
        _read_port(adapter, port, address, len(ports) == 1, _bonded(adapter, root, adapters.values()))
        for adapter, address in adapters.items()
        if cards[adapter] not in managing
        for ports in [sorted(adapter.glob("ports/*"))]
        for port in ports
    ]


def read_ports(root: Path) -> tuple[Port, ...]:
    """With their counters. Reading those of a virtual function would fill the kernel log with errors."""
    return tuple(_with_counters(port, root) for port in list_ports(root) if not port.is_virtual_function)


def read_traffic(port: Port, root: Path) -> dict[str, int]:
    """The bytes that it has `sent` and `received`. The adapter counts words of four (Linux, sysfs-class-infiniband)."""
    folder = root / "sys/class/infiniband" / port.adapter / "ports" / port.number / "counters"
    words = {"sent": sysfs.whole(folder / "port_xmit_data"), "received": sysfs.whole(folder / "port_rcv_data")}
    return {way: 4 * count for way, count in words.items() if count is not None}


def _manages_switches(adapter: Path) -> bool:
    if vpd := sysfs.content(adapter / "device/vpd"):
        return _MANAGEMENT_MARK in vpd
    is_infiniband = sysfs.text(adapter / "ports/1/link_layer") == "InfiniBand"
    is_narrow = sysfs.whole(adapter / "device/max_link_width") == _MANAGEMENT_LANES
    return sysfs.text(adapter / "board_id") in _MANAGEMENT_BOARDS or (is_infiniband and is_narrow)


def _address(folder: Path) -> str | None:
    name = (folder / "device").resolve().name
    return name if re.fullmatch(ADDRESS, name) else None


def _bonded(adapter: Path, root: Path, with_adapter: Collection[str | None]) -> dict[str, bool]:
    """Under RoCE LAG a card's two ports are one adapter, whose state is the bond's (Linux, infiniband/hw/mlx5/main.c).
    An interface that has an adapter of its own is judged as that."""
    files = adapter.glob("device/net/*/master/bonding/slaves")
    interfaces = [root / "sys/class/net" / name for file in files for name in sysfs.text(file).split()]
    others = set(with_adapter) - {_address(adapter), None}
    if any(_address(interface) in others for interface in interfaces):
        return {}
    states = {interface.name: sysfs.text(interface / "bonding_slave/mii_status") for interface in interfaces}
    return {name: state == "up" for name, state in states.items() if state}


def _read_port(adapter: Path, port: Path, address: str | None, is_only: bool, bonded: dict[str, bool]) -> Port:
    return Port(
        name=adapter.name if is_only else f"{adapter.name}:{port.name}",
        number=port.name,
        guid=sysfs.text(port / "gids/0").replace(":", "")[16:].lower(),  # after the subnet's prefix
        model=f"{sysfs.text(adapter / 'hca_type')} {sysfs.text(adapter / 'board_id')}".strip(),
        firmware=sysfs.text(adapter / "fw_ver"),
        address=address,
        is_virtual_function=(adapter / "device/physfn").exists(),
        link_layer=sysfs.text(port / "link_layer"),
        state=sysfs.text(port / "state").rpartition(": ")[2].upper(),
        physical_state=sysfs.text(port / "phys_state").rpartition(": ")[2],
        gbit_per_s=sysfs.number(port / "rate") or 0,
        bonded=bonded,
    )


def _with_counters(port: Port, root: Path) -> Port:
    folder = root / "sys/class/infiniband" / port.adapter / "ports" / port.number
    counters = {Path(name).name: sysfs.whole(folder / name) for name in _COUNTERS}
    return replace(
        port,
        has_received=bool(sysfs.whole(folder / "counters/port_rcv_data")),
        counters={name: value for name, value in counters.items() if value is not None},
    )
