"""Samples the GPUs and the ports, and waits on NVML's events. It is a child process with a thread for each part."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from orchestrator.checks.facts import HostFacts, name_of
from orchestrator.hardware import nvidia_activity, probe
from orchestrator.hardware.found import Found
from orchestrator.hardware.ports import Port, read_traffic

_SENSORS = ("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c")


@dataclass(frozen=True)
class Sample:
    """What the part did not tell is left out."""

    part: str
    at: float
    readings: Mapping[str, float]
    throttle_reasons: tuple[str, ...] | None = None


def cards_of(facts: HostFacts) -> dict[str, Found]:
    """By name. One of its slices stands for a card that MIG has split."""
    return {name_of(found): found for found in facts.devices if found.resource == "GPU" and found.is_identified}


def sample(root: Path, cards: Mapping[str, Found], ports: tuple[Port, ...], every_s: float) -> Iterator[object]:
    """Yields each Sample and each event for ever, and None when there has been neither for a while."""
    news: SimpleQueue[object] = SimpleQueue()

    def follow(source: Callable[[], Iterator[object]]) -> None:
        while True:
            with contextlib.suppress(Exception):  # the polls report a part that fails. It then has no samples
                for each in source():
                    news.put(each)
            time.sleep(6 * every_s)

    sources: list[Callable[[], Iterator[object]]] = [partial(of_card, found, every_s) for found in cards.values()]
    sources += [partial(_of_port, port, root, every_s) for port in ports]
    if indices := [found.device.index or 0 for found in cards.values() if found.device.kind == "cuda"]:
        sources.append(partial(nvidia_activity.fault_events, indices))
    for source in sources:
        Thread(target=follow, args=[source], daemon=True).start()
    while True:
        try:
            yield news.get(timeout=every_s)
        except Empty:
            yield None


def of_card(found: Found, every_s: float) -> Iterator[Sample]:
    sensors, rates = probe.open_sensors(found.device), _Rates()
    activity = nvidia_activity.Activity(found.device.index or 0) if found.device.kind == "cuda" else None
    while sensors:
        load = sensors.under_load()
        readings = {name: value for name in _SENSORS if (value := getattr(load, name)) is not None}
        if activity:
            readings |= rates.of(activity.traffic()) | activity.read()
        yield Sample(name_of(found), time.time(), readings, load.throttle_reasons)
        time.sleep(every_s)


def _of_port(port: Port, root: Path, every_s: float) -> Iterator[Sample]:
    rates = _Rates()
    while True:
        yield Sample(port.name, time.time(), rates.of(read_traffic(port, root)))
        time.sleep(every_s)


class _Rates:
    def __init__(self) -> None:
        self._at, self._totals = 0.0, dict[str, int]()

    def of(self, totals: dict[str, int]) -> dict[str, float]:
        """Since the previous call. A count of bytes that has fallen was cleared, and gives no rate."""
        now = time.monotonic()
        rises = {way: total - self._totals[way] for way, total in totals.items() if way in self._totals}
        elapsed_s, self._at, self._totals = now - self._at, now, totals
        return {f"{way}_bytes_per_s": rise / elapsed_s for way, rise in rises.items() if rise >= 0}
