"""Reads a device's sensors while the timed work runs, on a thread of its own: a blocked driver call stops only that."""

import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.deadline import within
from orchestrator.hardware.sensors import Sensors

PERIOD_S = 0.1
ANSWER_LIMIT_S = 5.0
# A link that idles slows down by design, so its best reading counts; heat counts at its worst.
_HIGHEST = ("temperature_c", "pcie_generation", "pcie_width")
_COUNTERS = ("ecc_corrected", "ecc_uncorrected", "remapped_rows")


class Telemetry:
    """The readings of one case."""

    def __init__(self, sensors: Sensors | None) -> None:
        self._sensors = sensors
        self.readings: list[tuple[float, dict[str, Any]]] = []  # with the time of each, by time.monotonic
        self._before = within_limit(sensors.state) if sensors else None

    @contextmanager
    def watch(self) -> Iterator[None]:
        done = threading.Event()
        if self._sensors:
            threading.Thread(target=self._sample, args=(self._sensors, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _sample(self, sensors: Sensors, done: threading.Event) -> None:
        wait_s = 0.005  # into the work, and well within a burst
        while not done.wait(wait_s):
            self.readings.append((time.monotonic(), sensors.under_load()))
            wait_s = PERIOD_S

    def columns(self) -> dict[str, Any]:
        if not self._sensors:
            return {}
        state = within_limit(self._sensors.state) or {}
        for counter in _COUNTERS:
            before, after = (self._before or {}).get(counter), state.get(counter)
            state[f"{counter}_new"] = None if before is None or after is None else after - before
        if (processes := within_limit(self._sensors.process_ids)) is not None:
            state["other_processes"] = max(len(processes) - 1, 0)
        return state | summarise([reading for _, reading in self.readings])


def summarise(readings: list[dict[str, Any]]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name in {name for reading in readings for name in reading}:
        values = [reading[name] for reading in readings if reading.get(name) is not None]
        if not values:
            columns[name] = None
        elif name == "throttle_reasons":
            columns[name] = ",".join(sorted({reason for reasons in values for reason in reasons}))
        else:
            columns[name] = max(values) if name in _HIGHEST else statistics.median(values)
    return columns


def within_limit(query: Callable[[], Any]) -> Any:
    """The query's answer, or None if it fails or blocks."""
    try:
        return within(ANSWER_LIMIT_S, query)
    except Exception:
        traceback.print_exc()
        return None
