"""A site's settings for NCCL, from where NCCL itself takes them."""

import os
from pathlib import Path

from orchestrator.hardware import sysfs

SYSTEM_FILE = Path("/etc/nccl.conf")


def setting(name: str) -> str | None:
    """The environment goes before the user's file, and that before the system's."""
    if name in os.environ:
        return os.environ[name]
    for file in (Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")), SYSTEM_FILE):
        for key, _, value in (line.partition("=") for line in sysfs.text(file).splitlines()):
            if key == name:
                return value.strip()
    return None


def allows(device: str, port: int) -> bool:
    """Whether NCCL_IB_HCA lets NCCL use the port: it lists prefixes; `^` excludes, and `=` asks for whole names."""
    listed = setting("NCCL_IB_HCA") or ""
    is_exact, entries = listed.removeprefix("^").startswith("="), listed.lstrip("^=").split(",")

    def matches(name: str, number: str = "", *_: str) -> bool:
        return (device == name if is_exact else device.startswith(name)) and number in ("", str(port))

    return not any(entries) or any(matches(*entry.split(":")) for entry in entries if entry) != listed.startswith("^")
