"""Clocks that time a device's work: by its own events on a GPU, by the host's clock elsewhere."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from tasks.spec import Case, Device, Workload

Batch = Callable[[], object]


class Clock(Protocol):
    sample_s: float  # the shortest stretch of work that it times well
    burst_window_s: float  # how long work may go on after a rest, and still be a burst
    needs_rest: bool

    def batch(self, workload: Workload, steps: int) -> Batch:
        """Returns a callable that issues that many steps with as little overhead as the workload allows."""

    def get_ahead(self, seconds: float) -> None:
        """Keeps the device waiting, so that the host can queue work in advance."""

    def mark(self, output: object = None) -> Any:
        """The moment at which the work issued so far, whose last result is `output`, is done."""

    def seconds(self, start: Any, end: Any) -> float:
        """Waits for `end`."""


def clock_for(case: Case, device: Device) -> Clock:
    if case.framework == "torch" and device.kind != "cpu":
        return EventClock()
    return HostClock(device, waits_for_jax=case.framework == "jax")


def _in_a_loop(workload: Workload, steps: int) -> Batch:
    def run() -> object:
        for _ in range(steps - 1):
            workload.step()
        return workload.step()

    return run


class HostClock:
    def __init__(self, device: Device, waits_for_jax: bool) -> None:
        # A dispatch and a wait cost some 100 µs, and a CPU's scheduler disturbs on the scale of milliseconds.
        self.sample_s = 0.02
        self.burst_window_s = 0.3 if device.kind == "cpu" else 0.045
        self.needs_rest = device.kind != "cpu"  # a rest only sends a CPU's threads to sleep
        self._waits_for_jax = waits_for_jax

    def batch(self, workload: Workload, steps: int) -> Batch:
        return _in_a_loop(workload, steps)

    def get_ahead(self, seconds: float) -> None:
        pass

    def mark(self, output: object = None) -> float:
        if self._waits_for_jax:
            import jax

            jax.block_until_ready(output)
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start


class EventClock:
    sample_s = 0.002  # a thousand times the events' resolution
    burst_window_s = 0.025  # an H100 holds its clock about this long under a full matrix load
    needs_rest = True

    def __init__(self) -> None:
        import torch

        self._cuda = torch.cuda

    def batch(self, workload: Workload, steps: int) -> Batch:
        loop = _in_a_loop(workload, steps)
        if not workload.capturable or steps <= 4:  # steps that long hide their launches anyway
            return loop
        graph = self._cuda.CUDAGraph()
        with self._cuda.graph(graph):
            loop()
        graph.replay()  # the first replay also uploads the graph
        return graph.replay

    def get_ahead(self, seconds: float) -> None:
        self._cuda._sleep(int(seconds * 2e9))  # in cycles: one thread spins, which leaves the card at rest

    def mark(self, output: object = None) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000
