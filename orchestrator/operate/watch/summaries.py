"""Sums up the samples of each five minutes."""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean

from orchestrator.checks.counters import HOUR_S
from orchestrator.checks.throttling import is_slowed
from orchestrator.groups import grouped
from orchestrator.operate.watch.sampling import Sample
from orchestrator.store.telemetry import Summary

SPAN_S = 300


class Summaries:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._latest: deque[Summary] = deque(maxlen=HOUR_S // SPAN_S)

    def add(self, sample: Sample) -> Summary | None:
        """Gives the summary that this sample has ended, if any. All hosts' spans begin at the same times."""
        is_later = self._samples and sample.at // SPAN_S != self._samples[0].at // SPAN_S
        is_straggler = self._samples and 0 < self._samples[0].at - sample.at < SPAN_S
        ended = self.end() if is_later and not is_straggler else None
        self._samples.append(sample)
        return ended

    def end(self) -> Summary | None:
        samples, self._samples = self._samples, []
        parts = {
            part: readings for part, own in grouped(samples, lambda s: s.part).items() if (readings := means_of(own))
        }
        if not parts:
            return None
        self._latest.append(Summary(round(samples[0].at, 1), round(samples[-1].at, 1), parts))
        return self._latest[-1]

    def of_last_hour(self, now: float) -> list[Summary]:
        return [each for each in self._latest if now - each.at < HOUR_S]


def means_of(samples: Sequence[Sample]) -> dict[str, float]:
    series: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        for name, value in sample.readings.items():
            series[name].append(value)
        if sample.throttle_reasons is not None:
            reasons = ",".join(sample.throttle_reasons)
            series["slowed"].append(is_slowed(reasons))
            series["power_capped"].append("sw_power_cap" in reasons)
    means = {name: float(f"{fmean(values):.4g}") for name, values in series.items()}
    return means | ({"max_temperature_c": max(series["temperature_c"])} if "temperature_c" in series else {})
