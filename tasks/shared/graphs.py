"""Records a step as a CUDA graph, so that the host's speed is not in its rate."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class Recorded:
    """Each replay overwrites the tensor that it returns."""

    def __init__(self, step: Callable[[], torch.Tensor]) -> None:
        self._step = step  # holds the inputs, which the graph knows only by their addresses
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._output = step()

    def __call__(self) -> torch.Tensor:
        self._graph.replay()
        return self._output


def not_running() -> torch.cuda.graph:
    """Libraries build and load the kernels that are called within, and none of them runs."""
    return torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed")


@contextmanager
def noting_waits() -> Iterator[list[object]]:
    """A step that waits for the device, as to route tokens on the host, cannot be recorded."""
    waits: list[object] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]
