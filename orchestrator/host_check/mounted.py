"""Tells a new dataset from the empty mount point of an old one: by fstab, and by a note on the host's own disk."""

import contextlib
import hashlib
import os
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.hardware.mounts import why_unmounted
from orchestrator.store.dataset import Dataset


def state_path(kind: str, host: str, dataset: str) -> Path:
    """On the host's own disk, unless hosts share a home folder. systemd sets the first variable for a service."""
    of_user = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"))
    folder = os.environ.get("STATE_DIRECTORY") or (of_user if os.geteuid() else Path("/var/lib")) / "fleetmark"
    return Path(folder, f"{kind}-{hashlib.sha256(os.fsencode(f'{host} {dataset}')).hexdigest()[:12]}")


def require_mounted(dataset: Dataset, host: str, takes_note: bool = True) -> None:
    """Takes note of a dataset that has rows, and refuses one that has lost them: its incidents would be forgotten."""
    if not dataset.is_local:
        return
    root = Path(dataset.root or "/")
    note = state_path("used", host, str(root))
    with contextlib.suppress(OSError):  # a host may have nowhere to keep notes, and others name a dataset's troubles
        has_rows = any(root.glob("host=*"))
        if has_rows and takes_note:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
        if not has_rows and note.exists() and not _was_deleted(root):
            cure = f"mount it, or to start a new one there delete {note}"
            raise UsageError(f"this host has used the dataset at {dataset.location}, which is empty now: {cure}")
        if not has_rows and (why := why_unmounted(root)):  # a new or diskless host has no note
            raise UsageError(f"{dataset.location} {why}")


def _was_deleted(root: Path) -> bool:
    """Its folder has gone from among others, whereas a mount point is empty."""
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    return nearest != root and any(nearest.iterdir())
