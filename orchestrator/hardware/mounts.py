"""A host's filesystems: what is mounted, what should be, and how full each is."""

import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.deadline import within
from orchestrator.hardware import sysfs

_LOCAL = re.compile(r"ext[234]|xfs|btrfs|f2fs|zfs")
_SHARED = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|wekafs|panfs|virtiofs|9p|fuse\.(?!lxcfs|gvfs|portal).+")
_NEEDED_BY_JOBS = ("/", "/tmp", "/dev/shm")  # whatever their type
_MAY_BE_ABSENT = {"noauto", "nofail", "x-systemd.automount"}
_THIS_MACHINE = Path("/")


@dataclass(frozen=True, kw_only=True)
class Mount:
    path: str
    source: str = ""
    type: str = ""
    is_read_only: bool = False
    is_meant_writable: bool | None = None  # by fstab, or by the flags that it was mounted with
    trouble: str | None = None  # why it does not answer
    total_bytes: int = 0
    free_bytes: int = 0
    total_inodes: int = 0
    free_inodes: int = 0

    @property
    def is_local(self) -> bool:
        return bool(_LOCAL.fullmatch(self.type))

    @property
    def is_shared(self) -> bool:
        return bool(_SHARED.fullmatch(self.type))


@dataclass(frozen=True)
class Mounts:
    mounted: tuple[Mount, ...] = ()
    absent: tuple[str, ...] = ()  # that fstab asks for
    optional: tuple[str, ...] = ()  # that it lists too, and lets be absent


def read_mounts(root: Path, limit_s: float | None) -> Mounts:
    """Each filesystem is asked within the limit. With None, only the tables are read."""
    mounted = {mount.path: mount for mount in _mounted(root)}  # a later mount hides an earlier one
    absent, optional = list[str](), list[str]()
    for _, path, kind, options in _table(root / "etc/fstab"):
        wanted, flags = Mount(path=os.path.normpath(path), type=kind), set(options.split(","))
        if wanted.path in mounted:
            mounted[wanted.path] = replace(mounted[wanted.path], is_meant_writable="ro" not in flags)
        elif wanted.is_local or wanted.is_shared:
            (optional if flags & _MAY_BE_ABSENT else absent).append(wanted.path)
    if limit_s is not None:
        asked = [m for m in mounted.values() if m.is_local or m.is_shared or m.path in _NEEDED_BY_JOBS]
        with ThreadPoolExecutor(len(asked) or 1) as pool:
            mounted |= {mount.path: mount for mount in pool.map(lambda m: _ask(root, m, limit_s), asked)}
    return Mounts(tuple(mounted.values()), tuple(absent), tuple(optional))


def why_unmounted(folder: Path) -> str | None:
    """None unless fstab puts the folder on a filesystem that is not mounted."""
    mounts = read_mounts(_THIS_MACHINE, None)
    unmounted = (*mounts.absent, *mounts.optional)
    above = filter(folder.resolve().is_relative_to, (*unmounted, *(mount.path for mount in mounts.mounted)))
    nearest = max(above, key=len, default=None)
    return f"lies on {nearest}, which fstab lists and is not mounted: mount it" if nearest in unmounted else None


def _mounted(root: Path) -> list[Mount]:
    # Under a host's root, as a container sees it, `self` would give the container's mounts.
    for folder in ("proc/self",) if root == Path("/") else ("proc/1", "proc", "proc/self"):
        if mounts := _from_mountinfo(root / folder / "mountinfo") or _from_mounts(root / folder / "mounts"):
            return mounts
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(root / "proc/mounts"))


def _from_mountinfo(file: Path) -> list[Mount]:
    """It tells a mount's flags from its filesystem's, which alone turn read-only after an error. A service or a
    container may be given a read-only view of a disk that is well."""
    lines = re.findall(r"^(?:\S+ ){4}(\S+) (\S+) .*?- (\S+) (\S*) (\S+)", sysfs.text(file), re.MULTILINE)
    return [
        Mount(
            path=_unescaped(path),
            source=source,
            type=kind,
            is_read_only=_says_read_only(options),
            is_meant_writable=not _says_read_only(flags),
        )
        for path, flags, kind, source, options in lines
    ]


def _from_mounts(file: Path) -> list[Mount]:
    return [
        Mount(path=path, source=source, type=kind, is_read_only=_says_read_only(options))
        for source, path, kind, options in _table(file)
    ]


def _table(file: Path) -> list[list[str]]:
    lines = (line.split()[:4] for line in sysfs.text(file).splitlines())
    return [[*map(_unescaped, fields)] for fields in lines if len(fields) == 4 and not fields[0].startswith("#")]


def _says_read_only(options: str) -> bool:
    return not {"ro", "emergency_ro"}.isdisjoint(options.split(","))


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), text)


def _ask(root: Path, mount: Mount, limit_s: float) -> Mount:
    try:
        usage = within(limit_s, lambda: os.statvfs(root / mount.path.lstrip("/")))
    except (PermissionError, FileNotFoundError, NotADirectoryError):  # another user's, or hidden under another
        return mount
    except OSError as error:
        return replace(mount, trouble=error.strerror or str(error))
    return replace(
        mount,
        total_bytes=usage.f_blocks * usage.f_frsize,
        free_bytes=usage.f_bavail * usage.f_frsize,
        total_inodes=usage.f_files,
        free_inodes=usage.f_favail,
    )
