"""Runs one case: prepare, check, time, check again, and derive every rate."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from orchestrator.hardware.mounts import why_unmounted
from orchestrator.hardware.sensors import Sensors
from orchestrator.plan.families import Family
from orchestrator.store.outcome import Measurement, Outcome
from orchestrator.worker import frameworks
from orchestrator.worker.clocks import clock_for
from orchestrator.worker.faults import UnfitWorkload, outcome_of
from orchestrator.worker.slow_ranks import with_ranks
from orchestrator.worker.telemetry import Telemetry
from orchestrator.worker.timing import Timing, Watch, measure
from tasks.spec import IN_A_SECOND, Case, Device, Sustained, Unavailable, Workload


def run_case(
    family: Family,
    case: Case,
    device: Device,
    sensors: Sensors | None,
    meet: Callable[[], None] = lambda: None,
    hush: Watch = nullcontext,
) -> Outcome:
    """`meet` is called before and after the timing, for cases in other threads that must be timed at the same time.
    `hush` is entered around the timed work."""
    began = time.perf_counter()
    telemetry = Telemetry(sensors)
    try:
        outcome = _measure(family, case, device, telemetry, meet, hush)
    except (Exception, SystemExit) as error:
        outcome = outcome_of(error, case.memory_bytes, family)
    wall_s = time.perf_counter() - began
    return replace(outcome, readings=telemetry.readings(), software=frameworks.versions(), wall_s=wall_s)


def _measure(
    family: Family, case: Case, device: Device, telemetry: Telemetry, meet: Callable[[], None], hush: Watch
) -> Outcome:
    if case.folder and (why := why_unmounted(Path(case.folder))):
        raise Unavailable(f"{case.folder} {why}")
    frameworks.start_case(case, device)
    clock = clock_for(case, device)
    workload = family.prepare(case, device)
    if not isinstance(workload, Workload) or not all(map(callable, (workload.step, workload.check, workload.details))):
        raise UnfitWorkload("its `prepare` must return a Workload whose step, check and details are functions")
    began = time.perf_counter()
    clock.seconds(clock.mark(), clock.mark(workload.step()))
    compile_s = time.perf_counter() - began
    workload.check()
    loaded_s = case.timing.settle_s if isinstance(case.timing, Sustained) and not case.timing.steps else 0

    @contextmanager
    def watch() -> Iterator[None]:
        with hush(), telemetry.watch(loaded_s):
            yield

    meet()
    timing = measure(workload, case.timing, clock, watch)
    meet()
    workload.check()  # some faults show only under load
    details = workload.details()
    if not isinstance(details, Mapping) or not isinstance(workload.counts, Mapping):
        raise UnfitWorkload("its workload's details and counts must be mappings")
    more_rates = {f"{name}_per_s": _per_second(count, timing) for name, count in workload.counts.items()}
    memory_bytes = frameworks.peak_memory_bytes(case, device)
    measurement = replace(rates(case, workload, timing, device), compile_s=compile_s, peak_memory_bytes=memory_bytes)
    if workload.digest:
        measurement = replace(measurement, digest="-".join(part.replace("-", "_") for part in workload.digest()))
    outcome = Outcome("ok", measurement=measurement, details={**more_rates, **details})
    if workload.seconds_alone:
        is_noisy = device.kind == "cpu" or case.judging.bound_by == "host"
        return with_ranks(outcome, workload.seconds_alone, int(os.environ.get("RANK", 0)), is_noisy)
    return outcome


def _per_second(amount: float | None, timing: Timing, unit: float = 1) -> float | None:
    try:
        return None if amount is None else float(amount) / timing.seconds / unit
    except (TypeError, ValueError):
        raise UnfitWorkload(f"its workload counts {amount!r:.60} a step, which is no number") from None


def rates(case: Case, workload: Workload, timing: Timing, device: Device) -> Measurement:
    tflops, gb_per_s = _per_second(workload.flops, timing, 1e12), _per_second(workload.bytes, timing, 1e9)
    items_per_s = _per_second(workload.items, timing)
    values = {"TFLOP/s": tflops, "GB/s": gb_per_s, "tokens/s": items_per_s, "ops/s": items_per_s}
    value = timing.seconds * IN_A_SECOND[case.unit] if case.unit in IN_A_SECOND else values[case.unit]
    if value is None or not 0 < value < math.inf:
        raise UnfitWorkload(
            f"its workload's flops, bytes or items give no positive rate in {case.unit}; "
            "for a check, write `check_host` or `check_device`"
        )
    has_peak = tflops and case.unit not in IN_A_SECOND  # work that is timed for its latency does not fill a device
    peak_tflops = device.peak_tflops.get(case.peak_dtype or case.dtype or "") if has_peak else None
    is_bound_by_memory = case.unit == "GB/s" or (case.unit == "tokens/s" and gb_per_s is not None)
    rate, peak = (gb_per_s, case.peak_gb_per_s) if is_bound_by_memory else (tflops, peak_tflops)
    return Measurement(
        value=value,
        tflops=tflops,
        gb_per_s=gb_per_s,
        items_per_s=items_per_s,
        peak_tflops=peak_tflops,
        peak_gb_per_s=case.peak_gb_per_s,
        share_of_peak=rate / peak if rate and peak else None,
        peak_is_estimate=device.peak_is_estimate if peak else None,
        seconds=timing.seconds,
        min_seconds=min(timing.samples),
        noise=timing.noise,
        samples=tuple(timing.samples),
        steps_per_sample=timing.steps_per_sample,
    )
