"""Our use of torch.compile: its options, compiling ahead, and telling its failure from a device's."""

import gc
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch._dynamo

from tasks.shared.faults import is_device_fault
from tasks.spec import Away, Unavailable

# Graphs of a few kernels are built sooner than Inductor's pool of compiler processes starts.
# Timing several versions of each elementwise kernel gains nothing here, and lets equal cards choose differently.
OPTIONS = {"compile_threads": 1, "triton.autotune_pointwise": False}
MAX_REHEARSED = 2  # well under torch's limit, even if each were compiled again

Work = TypeVar("Work", bound=Hashable)
_rehearsed: set[Hashable] = set()


def compiled(function: Callable, **options: object) -> Callable:
    return torch.compile(function, dynamic=False, options=OPTIONS | options)


def load_compiler() -> None:
    """Does what the first compilation would begin with, and needs no device: imports, and hashing torch and Triton."""
    with suppress(ImportError, AttributeError):  # these are torch's own, and may move
        from torch._inductor import codecache, compile_fx  # noqa: F401
        from torch._inductor.codegen import cuda_combined_scheduling  # noqa: F401
        from torch._inductor.runtime import triton_compat, triton_heuristics  # noqa: F401

        codecache.torch_key()
        triton_compat.triton_key()


def forget_compiled(work: Hashable = None) -> None:
    """After eight shapes of one function, torch would quietly run it uncompiled. Rehearsed `work` keeps its code."""
    if work not in _rehearsed:
        _rehearsed.clear()
        torch._dynamo.reset()


def rehearse(works: Iterable[Work], first_step: Callable[[Work], object], away: Away) -> None:
    """Takes the first step of the first few, and is away from the device whenever torch compiles."""
    absence, handler = ExitStack(), torch._dynamo.callback_handler

    def leave(event: Any) -> None:
        if event.callback_trigger.name == "DYNAMO":  # the others time kernels, or record them
            absence.enter_context(away())

    start, end = handler.register_start_callback(leave), handler.register_end_callback(lambda _: absence.close())
    # The backward pass would otherwise be compiled later, with all of the forward pass's memory held.
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        for work in itertools.islice(works, MAX_REHEARSED):
            _rehearsed.add(work)
            first_step(work)
            with away():
                gc.collect()
    handler.remove_start_callback(start)
    handler.remove_end_callback(end)


@contextmanager
def compiler_failure_as_unavailable() -> Iterator[None]:
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        if is_device_fault(error):
            raise
        reason = " ".join(str(error).split())[:300]
        raise Unavailable(
            f"torch.compile fails on this host; it needs a C++ compiler and Python's headers ({reason})"
        ) from error
