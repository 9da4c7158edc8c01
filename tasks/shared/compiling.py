"""For the families that compile our CUDA kernels."""

import contextlib
from collections.abc import Iterator

from fleet_kernels.variants import CannotRun
from tasks.spec import Unavailable


@contextlib.contextmanager
def unavailable_without_tools() -> Iterator[None]:
    """A host that lacks a compiler says nothing about its device."""
    try:
        yield
    except CannotRun as error:
        raise Unavailable(str(error)) from error
