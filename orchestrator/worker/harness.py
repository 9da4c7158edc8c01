"""Runs one case: prepare, check, time, check again, and derive every rate."""

import json
import math
import re
import time
import traceback
from typing import Any

from orchestrator.hardware.sensors import Sensors
from orchestrator.plan.families import Family
from orchestrator.worker import frameworks
from orchestrator.worker.clocks import clock_for
from orchestrator.worker.jobs import Outcome, not_ok
from orchestrator.worker.telemetry import Telemetry
from orchestrator.worker.timing import Timing, measure
from tasks.spec import Case, Device, Unavailable, Unsupported, Workload, WrongResult

_NO_LIBRARY = re.compile(r"cannot open shared object|not found in the system path|undefined symbol")
_NO_MEMORY = re.compile(r"(?i)out of memory|RESOURCE_EXHAUSTED|can't allocate memory")


def run_case(family: Family, case: Case, device: Device, sensors: Sensors | None) -> Outcome:
    began = time.perf_counter()
    telemetry = Telemetry(sensors)
    try:
        outcome = _measure(family, case, device, telemetry)
    except Exception as error:
        outcome = outcome_of(error, case.memory_bytes)
    ending = {"software": json.dumps(frameworks.versions()), "wall_s": time.perf_counter() - began}
    return outcome | telemetry.columns() | ending


def outcome_of(error: Exception, declared_bytes: int | None = None) -> Outcome:
    for kind, status in ((Unsupported, "skipped"), (Unavailable, "unavailable"), (WrongResult, "wrong")):
        if isinstance(error, kind):
            return not_ok(status, str(error) or kind.__name__)
    traceback.print_exception(error)
    summary = " ".join(str(error).split())[:500]
    if isinstance(error, ImportError) or _NO_LIBRARY.search(summary):
        return not_ok("unavailable", f"a library is missing or broken on this host ({summary}): install it there")
    if "no kernel image is available" in summary:
        return not_ok("unavailable", "the framework on this host has no code for this card: install a build that has")
    if "busy or unavailable" in summary:
        return not_ok(
            "unavailable", f"another process has the device to itself, or it is set to refuse work: {summary}"
        )
    if isinstance(error, MemoryError) or _NO_MEMORY.search(summary):
        if declared_bytes is None:
            return not_ok("skipped", f"does not fit the device's memory: {summary}")
        return not_ok("unavailable", f"should fit, but ran out of memory: see what else holds some ({summary})")
    return not_ok("error", f"{type(error).__name__}: {summary}")


def _measure(family: Family, case: Case, device: Device, telemetry: Telemetry) -> Outcome:
    frameworks.start_case(case, device)
    clock = clock_for(case, device)
    workload = family.prepare(case, device)
    began = time.perf_counter()
    clock.seconds(clock.mark(), clock.mark(workload.step()))
    compile_s = time.perf_counter() - began
    workload.check()
    timing = measure(workload, case.timing, clock, telemetry.watch)
    workload.check()  # some faults show only under load
    more_rates = {f"{name}_per_s": count / timing.seconds for name, count in workload.counts.items()}
    return rates(case, workload, timing, device) | {
        "compile_s": compile_s,
        "peak_memory_bytes": frameworks.peak_memory_bytes(case, device),
        # As plain values: the driver cannot unpickle a tensor.
        "details": json.loads(json.dumps({**more_rates, **workload.details()}, default=lambda array: array.tolist())),
    }


def rates(case: Case, workload: Workload, timing: Timing, device: Device) -> dict[str, Any]:
    def per_second(amount: float | None, unit: float) -> float | None:
        return None if amount is None else float(amount) / timing.seconds / unit

    tflops, gb_per_s = per_second(workload.flops, 1e12), per_second(workload.bytes, 1e9)
    items_per_s = per_second(workload.items, 1)
    value = {"TFLOP/s": tflops, "GB/s": gb_per_s, "tokens/s": items_per_s}[case.unit]
    if value is None or not 0 < value < math.inf:
        raise ValueError(f"the workload's flops, bytes or items give no positive rate in {case.unit}")
    peak_tflops = device.peak_tflops.get(case.peak_dtype or case.dtype or "") if tflops else None
    rate, peak = (gb_per_s, case.peak_gb_per_s) if case.unit == "GB/s" else (tflops, peak_tflops)
    return {
        "status": "ok",
        "value": value,
        "tflops": tflops,
        "gb_per_s": gb_per_s,
        "items_per_s": items_per_s,
        "peak_tflops": peak_tflops,
        "peak_gb_per_s": case.peak_gb_per_s,
        "share_of_peak": rate / peak if rate and peak else None,
        "peak_is_estimate": device.peak_is_estimate if peak else None,
        "seconds": timing.seconds,
        "min_seconds": min(timing.samples),
        "noise": timing.noise,
        "samples": timing.samples,
        "steps_per_sample": timing.steps_per_sample,
    }
