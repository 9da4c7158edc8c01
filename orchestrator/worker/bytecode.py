"""Keeps Python's bytecode in our own cache where the installation has none, and can get none."""

import contextlib
import functools
import importlib.util
import os
import sys
from pathlib import Path

from fleet_kernels.cache import folder

_LARGE_LIBRARIES = ("torch", "jax", "ray", "pandas")


@functools.cache
def bytecode_folder() -> str | None:
    """None if Python can be left to itself. Many container images come without bytecode, and forbid writing it."""
    if sys.pycache_prefix:  # the user's, or our parent's
        return None if sys.dont_write_bytecode else sys.pycache_prefix
    if lacking := [cached for library in _LARGE_LIBRARIES if (cached := _lacking_bytecode(library))]:
        path = folder("bytecode")
        with contextlib.suppress(OSError):
            path.mkdir(parents=True, exist_ok=True)
        # An image may come with this cache filled, and read-only.
        if os.access(path, os.W_OK) or any(os.path.exists(f"{path}{c.parent.parent / c.name}") for c in lacking):
            return str(path)
    return None


def bytecode_variables() -> dict[str, str | None]:
    """For the processes that we start."""
    path = bytecode_folder()
    return {"PYTHONPYCACHEPREFIX": path, "PYTHONDONTWRITEBYTECODE": None} if path else {}


def keep_bytecode() -> None:
    """For this process's later imports."""
    if path := bytecode_folder():
        sys.pycache_prefix, sys.dont_write_bytecode = path, False


def _lacking_bytecode(library: str) -> Path | None:
    """Where Python looks for it, if it is not there and would not be written."""
    spec = importlib.util.find_spec(library)
    if not spec or not spec.cached or os.path.exists(spec.cached):
        return None
    cached = Path(spec.cached)
    return cached if sys.dont_write_bytecode or not os.access(cached.parent.parent, os.W_OK) else None
