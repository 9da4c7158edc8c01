"""Lets one process at a time change which nodes are out, on any store that lists what has just been written.

Each leaves a claim and looks for others. The oldest claim stays and the younger ones withdraw, until it stands alone.
"""

import contextlib
import os
import random
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.hardware import sysfs
from orchestrator.host_check.mounted import require_mounted
from orchestrator.store.dataset import DataFile, Dataset, Vanished

FOLDER = "_turns"
LASTS_S = 300  # a claim that is older was left by a process that was killed on another machine
_MARGIN_S = 70  # more than a scheduler's command may take


def this_process() -> str:
    return _name_of(os.getpid())


def is_alive(process: str) -> bool:
    """One on another machine is taken to be."""
    machine, pid, _ = process.rsplit(" ", 2) if process.count(" ") >= 2 else ("", "", "")
    return machine != _this_machine() or _name_of(int(pid)) == process


@contextlib.contextmanager
def turn(dataset: Dataset, wait_s: float) -> Iterator[Callable[[], None]]:
    """Gives a function to call before each change, which raises UsageError once the turn has run out."""
    dataset.require_folder()
    require_mounted(dataset, socket.gethostname())
    claim, deadline = f"{FOLDER}/_{time.time_ns():020}-{secrets.token_hex(4)}", time.monotonic() + wait_s
    try:
        while True:
            claimed_at = time.monotonic()
            dataset.write(claim, this_process().encode(), is_durable=False)
            if not (others := _other_claims(dataset, claim)):
                break
            if min(others) < claim:
                dataset.delete(claim)
            if time.monotonic() > deadline:
                raise UsageError(f"another `repair` has been at work on {dataset.location} for {wait_s:g} s: try again")
            time.sleep(random.uniform(0.05, 0.5))

        def confirm() -> None:
            if time.monotonic() - claimed_at > LASTS_S - _MARGIN_S:
                raise UsageError("this call has taken so long that another `repair` may be at work: try again")

        yield confirm
    finally:
        with contextlib.suppress(UsageError):
            dataset.delete(claim)


def _other_claims(dataset: Dataset, claim: str) -> list[str]:
    """Their ages go by the store's clock."""
    files = {file.path: file for file in dataset.files(FOLDER) if not file.path.endswith(".tmp")}
    if not (own := files.pop(claim, None)):
        return [""]  # the listing is behind
    return [path for path, file in files.items() if _stands(dataset, file, own.modified_ns or 0)]


def _stands(dataset: Dataset, claim: DataFile, now_ns: int) -> bool:
    with contextlib.suppress(Vanished):
        if now_ns - (claim.modified_ns or 0) < LASTS_S * 1e9 and is_alive(dataset.read(claim.path).decode("latin-1")):
            return True
        dataset.delete(claim.path)
    return False


def _this_machine() -> str:
    """Containers share a boot, and not their process ids."""
    return f"{sysfs.text(Path('/proc/sys/kernel/random/boot_id'))}/{os.readlink('/proc/self/ns/pid')}"


def _name_of(pid: int) -> str:
    """With the ticks from the boot to its start, since an id is used again. Empty if it has ended."""
    state, *fields = sysfs.text(Path(f"/proc/{pid}/stat")).rpartition(") ")[2].split() or [""]
    return f"{_this_machine()} {pid} {fields[18]}" if fields and state != "Z" else ""
