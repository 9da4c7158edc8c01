"""The two timing modes. A card reaches its power limit within a fraction of a second, so a measurement must end
before that moment (burst) or begin well after it (sustained)."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from orchestrator.worker.clocks import Batch, Clock
from tasks.spec import Burst, Sustained, Workload

MAX_STEPS_PER_SAMPLE = 1000
SUSTAINED_SAMPLE_S = 0.1  # spans several cycles of a GPU's power controller
MIN_SAMPLES = 3
MAX_ROUNDS = 4  # of a burst; long steps get fewer samples instead of more rests
KNOWN_TO = 0.0005  # the standard error, as a share of the rate, at which a burst needs no further round

Watch = Callable[[], AbstractContextManager[None]]  # entered while the timed work runs


@dataclass(frozen=True)
class Timing:
    seconds: float  # per step
    samples: list[float]  # seconds per step
    steps_per_sample: int

    @property
    def noise(self) -> float | None:
        """The samples' relative standard deviation, estimated from their median deviation."""
        if len(self.samples) < 2:
            return None
        middle = statistics.median(self.samples)
        return 1.4826 * statistics.median(abs(sample - middle) for sample in self.samples) / middle


def measure(workload: Workload, mode: Burst | Sustained, clock: Clock, watch: Watch) -> Timing:
    if isinstance(mode, Burst):
        return _burst(workload, mode, clock, watch)
    if mode.steps:
        return _counted(workload, mode.warmup_steps, mode.steps, clock, watch)
    return _sustained(workload, mode, clock, watch)


def _burst(workload: Workload, mode: Burst, clock: Clock, watch: Watch) -> Timing:
    steps = _steps_lasting(clock.sample_s, workload, clock)
    batch = clock.batch(workload, steps)
    clock.seconds(clock.mark(), clock.mark())
    began = time.perf_counter()
    start, output = clock.mark(), batch()
    issue_s = time.perf_counter() - began
    batch_s = clock.seconds(start, clock.mark(output))

    per_round = max(1, min(mode.samples, int(clock.burst_window_s / batch_s)))
    samples: list[float] = []
    for _ in range(min(math.ceil(mode.samples / per_round), MAX_ROUNDS)):
        time.sleep(mode.rest_s if clock.needs_rest else 0)
        clock.get_ahead(min(0.002 + 1.5 * issue_s * per_round, 0.1))
        with watch():
            marks = [clock.mark()] + [clock.mark(batch()) for _ in range(per_round)]
            samples += [clock.seconds(start, end) / steps for start, end in itertools.pairwise(marks)]
        if len(samples) >= MIN_SAMPLES and _standard_error(samples) < KNOWN_TO:  # two may agree by chance
            break
    return Timing(statistics.median(samples), samples, steps)


def _standard_error(samples: list[float]) -> float:
    return statistics.stdev(samples) / len(samples) ** 0.5 / statistics.mean(samples)


def _sustained(workload: Workload, mode: Sustained, clock: Clock, watch: Watch) -> Timing:
    steps = _steps_lasting(SUSTAINED_SAMPLE_S, workload, clock)
    batch = clock.batch(workload, steps)
    taken: list[float] = []

    def batches() -> Iterator[Batch]:
        """The last one is queued while the one before it runs. Their sum is the nearest to `measure_s`."""
        while len(taken) < MIN_SAMPLES - 1 or sum(taken) + 1.5 * taken[-1] < mode.measure_s:
            yield batch

    durations, settled_s = _back_to_back(batches(), clock), 0.0
    while settled_s < mode.settle_s:
        settled_s += next(durations)
    with watch():
        for duration in durations:
            taken.append(duration)
    samples = [duration / steps for duration in taken]
    return Timing(statistics.fmean(samples), samples, steps)


def _counted(workload: Workload, warmup_steps: int, timed_steps: int, clock: Clock, watch: Watch) -> Timing:
    """Runs exactly that many steps, which keeps the ranks of a collective together."""
    per_sample = math.ceil(timed_steps / 10)
    counts = [min(per_sample, timed_steps - done) for done in range(0, timed_steps, per_sample)]
    batches = {count: clock.batch(workload, count) for count in set(counts)}
    output = None
    for _ in range(warmup_steps):
        output = workload.step()
    clock.mark(output)
    with watch():
        durations = list(_back_to_back((batches[count] for count in counts), clock))
    samples = [duration / count for duration, count in zip(durations, counts, strict=True)]
    return Timing(sum(durations) / timed_steps, samples, per_sample)


def _back_to_back(batches: Iterable[Batch], clock: Clock) -> Iterator[float]:
    """Yields each batch's duration, and waits for a batch only once the next is queued: the device never idles."""
    marks = [clock.mark()]
    for batch in batches:
        marks.append(clock.mark(batch()))
        if len(marks) == 3:
            yield clock.seconds(marks.pop(0), marks[0])
    yield clock.seconds(*marks)


def _steps_lasting(target_s: float, workload: Workload, clock: Clock) -> int:
    """Estimates from a few steps that are queued in advance, so that the host's launch cost is not in it."""
    step_s = math.inf
    for steps in (1, 8):
        clock.get_ahead(0.001)
        start, output = clock.mark(), None
        for _ in range(steps):
            output = workload.step()
        step_s = min(step_s, clock.seconds(start, clock.mark(output)) / steps)
        if step_s > clock.sample_s / 2:
            break
    return min(math.ceil(target_s / max(step_s, 1e-9)), MAX_STEPS_PER_SAMPLE)
