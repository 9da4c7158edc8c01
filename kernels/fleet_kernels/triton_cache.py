"""Triton's own cache, in which one process compiles a missing kernel while the others wait for it."""

import contextlib
from pathlib import Path

from triton.runtime.cache import FileCacheManager

from fleet_kernels import cache


class OnceForAll(FileCacheManager):
    """Triton makes one for each kernel, asks it for the kernel's group of files, and puts the group that it lacked."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        with contextlib.ExitStack() as turn:
            if not (group := super().get_group(filename)):
                turn.enter_context(cache.alone(Path(self.cache_dir, "compiling")))
                group = super().get_group(filename)
            self._turn = contextlib.ExitStack() if group else turn.pop_all()
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        with self._turn:
            return super().put_group(filename, group)
