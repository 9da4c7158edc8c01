"""The host's NVMe drives."""

from collections.abc import Iterator

from orchestrator.causes import cause
from orchestrator.checks.facts import Access, Check, HostFacts
from orchestrator.hardware import sysfs
from orchestrator.model import Ending
from tasks.spec import Fault

_NAME = "drives"
_DEAD = cause("disk-dead", "fail", "replace", Ending.REPLACEMENT, "the kernel has given the drive up")


def _read(access: Access) -> dict[str, str]:
    """By controller: live, resetting, dead and so on."""
    return {drive.name: sysfs.text(drive / "state") for drive in sorted(access.root.glob("sys/class/nvme/*"))}


def _judge(facts: HostFacts) -> Iterator[Fault]:
    for drive, state in facts.readings[_NAME].items():
        if state == "dead":
            yield _DEAD.fault("its controller's state is dead", drive)


CHECK = Check(name=_NAME, position=8, read=_read, judge=_judge, applies=lambda facts: bool(facts.readings.get(_NAME)))
