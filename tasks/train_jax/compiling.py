"""Has one of a host's processes compile a program, while the others wait to find it in JAX's cache."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from fleet_kernels import cache


def compile_once(lowered: Any, mesh: Mesh, options: dict[str, Any] | None = None) -> Any:
    device, folder = mesh.devices.flat[0], jax.config.jax_compilation_cache_dir
    # A bucket has no locks, and a TPU's code is kept for one chip.
    if not folder or "://" in folder or device.platform == "tpu":
        return lowered.compile(options)
    name = hashlib.sha256(f"{device.device_kind} {lowered.as_text()}".encode()).hexdigest()
    with cache.alone(Path(folder, "compiling", name)) as file:
        if file and not file.seek(0, os.SEEK_END):
            compiled = lowered.compile(options)
            with contextlib.suppress(OSError):
                file.write(b"done")
            return compiled
    return lowered.compile(options)  # loading takes time too, so all do that at once
