"""Judges the host's own memory, disks and mounts."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.hardware.mounts import Mount
from orchestrator.health.facts import HostFacts
from orchestrator.health.growth import Growth
from orchestrator.health.rule import Rule, Sign, as_one
from tasks.spec import GIB, Fault

_LOST_DATA = Rule("memory-uncorrected", "fail", "replace", "a DIMM lost data")
_DEAD_DRIVE = Rule("disk-dead", "fail", "replace", "the kernel has given the drive up")
_HUNG = Rule("mount-hung", "fail", "inspect", "the mount does not answer", "look at its server or disk, and remount it")
_ABSENT = Rule("mount-absent", "fail", "fix-config", "it is not mounted", "mount it")
_READ_ONLY = Rule("disk-read-only", "fail", "inspect", "it has turned read-only", "look for disk errors, and repair it")
_FULL = Rule("disk-full", "fail", "inspect", "it is full", "free some space")
# Our own figures. A large disk at 99% still has room for any job, so it takes both to fail.
_WARN_FREE_SHARE, _FAIL_FREE_SHARE, _FAIL_FREE_GIB = 0.05, 0.01, 10
_NOT_FOR_JOBS = ("/boot/", "/var/lib/kubelet/pods/", "/var/lib/kubelet/plugins/")  # the last two hold pods' own volumes


def memory_faults(facts: HostFacts, growth: Growth) -> Iterator[Fault]:
    for controller, errors in facts.memory_errors.items():
        number = errors["memory_uncorrected"]
        rule = _LOST_DATA.since_boot(number, facts.machine.boot_id)
        lost = [(rule, f"uncorrected errors since boot: {number:,}")] if number else []
        yield from as_one([*lost, *growth.signs(controller)], controller)


def disk_faults(facts: HostFacts) -> Iterator[Fault]:
    for drive, state in facts.machine.nvme_states.items():
        if state == "dead":
            yield _DEAD_DRIVE.fault("its controller's state is dead", drive)
    for path in facts.mounts.absent:
        yield _ABSENT.fault("fstab lists it", path)
    told = set()
    for mount in sorted(facts.mounts.mounted, key=lambda mount: len(mount.path)):
        filesystem = mount.source if mount.is_local or mount.is_shared else mount.path  # it may be bound at many paths
        if filesystem not in told and (faults := as_one(list(_mount_signs(mount)), mount.path)):
            told.add(filesystem)
            yield from faults


def _mount_signs(mount: Mount) -> Iterator[Sign]:
    what = f"{mount.source} ({mount.type})"
    if mount.trouble:
        yield _HUNG, f"{what}: {mount.trouble}"
    elif mount.is_read_only:
        if mount.is_local and mount.is_meant_writable is not False:
            yield _READ_ONLY if mount.is_meant_writable else replace(_READ_ONLY, verdict="warn"), what
    else:
        free_gib = mount.free_bytes / GIB
        for free, total, has_room, evidence in (
            (mount.free_bytes, mount.total_bytes, free_gib > _FAIL_FREE_GIB, f"{free_gib:,.1f} GiB"),
            (mount.free_inodes, mount.total_inodes, False, f"{mount.free_inodes:,} inodes"),
        ):
            if free < _WARN_FREE_SHARE * total:
                is_full = free < _FAIL_FREE_SHARE * total and not has_room and _stops_jobs_if_full(mount)
                rule = _FULL if is_full else replace(_FULL, verdict="warn", what="it is nearly full")
                yield rule, f"{what} has {evidence} free ({free / total:.1%})"


def _stops_jobs_if_full(mount: Mount) -> bool:
    """Those of this host alone: draining it frees nothing on a filesystem that all hosts share."""
    return not (mount.is_shared or f"{mount.path}/".startswith(_NOT_FOR_JOBS))
