"""The `storage` family: a checkpoint is written with fsync and read back, both past the page cache."""

import errno
import fcntl
import math
import mmap
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated

from pydantic import AfterValidator, Field, model_validator

from tasks.settings import BaseSettings, Many, Seconds, Whole
from tasks.spec import MIB, Case, Device, Failed, Fault, Judging, Layout, Sustained, Unavailable, Workload, WrongResult

VERSION = 1
ESTIMATED_STEP_S = 8.0

BLOCK_BYTES, _PAGE_WORDS = 8 * MIB, 512
_MAY_FILL = 0.9  # of the free space
_OWN_DISKS = {"ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}  # any other file system may be shared
_ZFS_VERSION = Path("/sys/module/zfs/version")
_ZFS_WITH_DIRECT_IO = (2, 3)  # an older one accepts the flag, and ignores it
_NOT_THE_STORAGE = (
    *(errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM),
    *(errno.EINVAL, errno.EOPNOTSUPP),  # some file systems take the flag for direct I/O, and refuse the first write
)
_CURE = "look at its disk, or at its server and the network to it"


def _absolute(path: str) -> str:
    if not os.path.isabs(path):
        raise ValueError(f"{path!r} must begin with a slash, since each host looks for it by itself")
    return os.path.normpath(path)


class Settings(BaseSettings):
    paths: Many[Annotated[str, AfterValidator(_absolute)]] = ()
    size_mib: Annotated[Whole, Field(ge=1, le=2**22)] = 8192  # for each host
    shards: Annotated[Whole, Field(ge=1, le=128)] = 8
    timeout_s: Annotated[Seconds, Field(gt=0)] = 1800

    @model_validator(mode="after")
    def _has_a_path(self) -> "Settings":
        if not self.paths:
            raise ValueError("name the folders to measure, as in storage.paths=/scratch")
        return self


@dataclass(frozen=True, kw_only=True)
class StorageCase(Case):
    folder: str
    direction: str
    shards: int
    blocks: int  # of each shard
    hosts: int


def cases(settings: Settings, device: Device) -> Iterator[StorageCase]:
    blocks = math.ceil(settings.size_mib * MIB / settings.shards / BLOCK_BYTES)
    size = f"{settings.shards}x{blocks * BLOCK_BYTES // MIB}MiB"
    ways: list[tuple[Layout, int]] = [("node", 1)] if device.is_on_first_host else []
    ways += [("hosts", device.run_hosts)] if device.run_hosts > 1 else []
    for layout, hosts in ways:
        for path in dict.fromkeys(settings.paths):
            for direction in ("write", "read"):
                yield StorageCase(
                    name=f"{direction}-{size}-{'alone' if hosts == 1 else f'{hosts}hosts'}-{path}",
                    folder=path,
                    direction=direction,
                    shards=settings.shards,
                    blocks=blocks,
                    hosts=hosts,
                    unit="GB/s",
                    framework=None,
                    layout=layout,
                    timing=Sustained(settle_s=0, measure_s=0, steps=1),
                    slowest_s=settings.timeout_s,
                    judging=Judging(spread=0.25, bound_by="host"),  # a shared file system is seldom fair
                )


class Shard:
    """A file that has no name, so that it goes with our process however that ends.

    Its data is random and each page differs, so that no file system can compress it, or store a page only once.
    """

    def __init__(self, folder: str, blocks: int) -> None:
        import numpy as np

        self._folder, self._blocks, self.deadline = folder, blocks, math.inf
        self._file: IO[bytes] | None = None
        self._written, self._read = (np.frombuffer(mmap.mmap(-1, BLOCK_BYTES), np.uint64) for _ in range(2))
        self._written[:] = np.random.default_rng().bit_generator.random_raw(len(self._written))
        self._stamps = self._written[::_PAGE_WORDS].copy()

    def _numbers(self) -> Iterator[int]:
        """Storage that many hosts share may be slow and yet well, so only I/O that stands still ends as a hang."""
        for number in range(self._blocks):
            if time.monotonic() > self.deadline:
                cure = "raise that, or lower storage.size_mib"
                raise Unavailable(f"{self._folder} answers, but too slowly to finish within storage.timeout_s: {cure}")
            yield number

    def _block(self, number: int) -> memoryview:
        self._written[::_PAGE_WORDS] = self._stamps + number
        return self._written.data.cast("B")

    def write(self) -> None:
        self._stamps += self._blocks  # it may get the last file's blocks, whose data must not pass for its own
        self._file = tempfile.TemporaryFile(buffering=0, prefix=".fleetmark-", dir=self._folder)  # noqa: SIM115
        try:
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            raise Unavailable(f"{self._folder} allows no direct I/O, so its rate would be the page cache's") from None
        for number in self._numbers():
            rest = self._block(number)
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        os.fsync(self._file)

    def read(self, verifies: bool = False) -> None:
        assert self._file
        for number in self._numbers():
            at, target, got = number * BLOCK_BYTES, self._read.data.cast("B"), 0
            while got < BLOCK_BYTES:
                if not (more := os.preadv(self._file.fileno(), [target[got:]], at + got)):
                    raise self._lost(f"a file ends at byte {at + got:,}, before all that was written")
                got += more
            if verifies:
                self._block(number)
                if len(wrong := (self._read != self._written).nonzero()[0]):
                    first = at + 8 * int(wrong[0])
                    raise self._lost(f"a file came back changed, first at byte {first:,}")

    def _lost(self, evidence: str) -> WrongResult:
        message = f"its storage loses data; {_CURE}. Evidence: {evidence}."
        return WrongResult(Fault(message, part=self._folder, cause="storage-corrupt"))

    def delete(self) -> None:
        if self._file:
            self._file.close()


class Checkpoint:
    def __init__(self, case: StorageCase) -> None:
        self.case, self.is_whole = case, False
        self._shards = [Shard(case.folder, case.blocks) for _ in range(case.shards)]

    def allow(self, seconds: float) -> None:
        for shard in self._shards:
            shard.deadline = time.monotonic() + seconds

    def write(self) -> None:
        self._on_each(Shard.write)
        self.is_whole = True

    def read(self) -> None:
        self._on_each(Shard.read)

    def verify(self) -> None:
        self._on_each(lambda shard: shard.read(verifies=True))

    def delete(self) -> None:
        self.is_whole = False
        for shard in self._shards:
            shard.delete()

    def _on_each(self, work: Callable[[Shard], None]) -> None:
        try:
            with _told_apart(self.case.folder), ThreadPoolExecutor(len(self._shards)) as pool:
                list(pool.map(work, self._shards))
        except BaseException:
            self.delete()
            raise


# What a case has written waits here for the next to read, since all hosts must begin to read together.
_kept: list[Checkpoint] = []


def prepare(case: StorageCase, device: Device) -> Workload:
    size = case.shards * case.blocks * BLOCK_BYTES
    kept = _kept.pop() if _kept else None
    if kept and kept.is_whole and (kept.case.folder, "read") == (case.folder, case.direction):
        checkpoint = kept
    else:
        if kept:
            kept.delete()
        _require_suitable(case, size)
        checkpoint = Checkpoint(case)
    checkpoint.allow(case.slowest_s)
    if case.direction == "read" and not checkpoint.is_whole:
        checkpoint.write()
    is_timed = False

    def check() -> None:
        """The first step only warms up. To verify it would let a quick host begin its timing long before the rest."""
        nonlocal is_timed
        if is_timed:
            checkpoint.verify()
        if is_timed and case.direction == "write":
            _kept.append(checkpoint)
        elif is_timed or case.direction == "write":
            checkpoint.delete()
        is_timed = True

    step = checkpoint.write if case.direction == "write" else checkpoint.read
    return Workload(step=step, check=check, bytes=size, details=lambda: {"hosts": case.hosts})


def _require_suitable(case: StorageCase, size: int) -> None:
    import psutil

    with _told_apart(case.folder):
        free, real = psutil.disk_usage(case.folder).free, os.path.realpath(case.folder)
    mounts = [m for m in psutil.disk_partitions(all=True) if os.path.commonpath([real, m.mountpoint]) == m.mountpoint]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
    if kind == "zfs" and _zfs_version() < _ZFS_WITH_DIRECT_IO:
        raise Unavailable(f"{case.folder} is on ZFS, whose rate before version 2.3 would be its cache's: update ZFS")
    if (needed := size * (1 if kind in _OWN_DISKS else case.hosts)) > _MAY_FILL * free:
        lacks = f"has {free / MIB:,.0f} MiB free, too little for {needed / MIB:,.0f} MiB and a tenth to spare"
        raise Unavailable(f"{case.folder} {lacks}: make room, or lower storage.size_mib")


def _zfs_version() -> tuple[int, ...]:
    """Empty where it cannot be read."""
    with suppress(OSError):
        return tuple(map(int, re.findall(r"\d+", _ZFS_VERSION.read_text())[:2]))
    return ()


@contextmanager
def _told_apart(path: str) -> Iterator[None]:
    """A path that we cannot use leaves the case untested. Any other error is the storage's."""
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_THE_STORAGE:
            raise Unavailable(f"cannot write to {path} on this host: {error.strerror}") from None
        message = f"its storage gives errors; {_CURE}. Evidence: {error.strerror}."
        raise Failed(Fault(message, part=path, cause="storage-error")) from None
