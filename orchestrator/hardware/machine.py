"""What a tree of sys/ and proc/ says of the machine itself: its name, its boot, and whether it is virtual."""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from orchestrator.decoding import decode
from orchestrator.hardware import sysfs

_BOOT_ID = "proc/sys/kernel/random/boot_id"
_HYPERVISORS = re.compile(r"QEMU|KVM|Xen|VMware|Virtual Machine|Google Compute Engine")


@dataclass(frozen=True, kw_only=True)
class Machine:
    name: str
    boot_id: str = ""
    is_this_one: bool = False  # the tree is the running kernel's, so its drivers and filesystems can be asked
    is_virtual: bool = False
    uptime_s: float | None = None
    has_kmsg: bool = False  # whether or not it can be read


def read_machine(root: Path) -> Machine:
    boot_id = sysfs.text(root / _BOOT_ID)
    is_this_one = root == Path("/") or (bool(boot_id) and boot_id == sysfs.text(Path("/", _BOOT_ID)))
    # A container that has its host's proc/ still finds its own name there.
    files = () if root == Path("/") else ("etc/hostname", "proc/sys/kernel/hostname")
    names = (sysfs.text(root / file).partition("\n")[0].strip() for file in files)
    maker = " ".join(sysfs.text(root / "sys/class/dmi/id" / name) for name in ("sys_vendor", "product_name"))
    return Machine(
        name=next(filter(None, names), socket.gethostname()),
        boot_id=boot_id,
        is_this_one=is_this_one,
        is_virtual=" hypervisor" in _first_cpu(root) or bool(_HYPERVISORS.search(maker)),
        uptime_s=sysfs.number(root / "proc/uptime"),
        has_kmsg=os.path.lexists(root / "dev/kmsg"),
    )


def _first_cpu(root: Path) -> str:
    try:
        with (root / "proc/cpuinfo").open("rb") as file:
            return decode(file.read(8192))  # the whole file takes long on a host with many cores
    except OSError:
        return ""
