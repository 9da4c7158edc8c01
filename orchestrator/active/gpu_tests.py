"""The checks of `check --active` on the one GPU that this process sees."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import get_args

from cuda.pathfinder import DynamicLibNotFoundError

from fleet_kernels.selftest import link, patterns, product, sm
from fleet_kernels.selftest.card import Buffer, Card
from orchestrator.active import rates
from orchestrator.active.rates import Bar
from orchestrator.checks.under_load import BAD_LINK, BAD_MEMORY, OUT_OF_STEP, WRONG_RESULT
from orchestrator.hardware.nvidia import Sensors
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.outcome import Outcome
from tasks.spec import GIB, Device, Fault, Unavailable

MEMORY_SHARE = 0.95  # of what is free
BANDWIDTH_BYTES = 4 * GIB  # dozens of times any L2 cache
SAMPLES = 3
PATIENCE_S = 1.0  # for a low rate to recover: clocks and links rise from idle, and a host has other work


class GpuTests:
    def __init__(self, device: Device, thresholds: Thresholds) -> None:
        self._device, self._thresholds, self._sensors = device, thresholds, Sensors(device)
        arch = "sm_{}{}".format(*device.capability)
        with ThreadPoolExecutor(1) as pool:  # compiles while the driver opens the card
            built = pool.map(lambda module: module.binary(arch), (sm, patterns, product))
            try:
                self._card = Card()
            except DynamicLibNotFoundError as error:
                raise Unavailable("the driver's libcuda is missing on this host: install it there") from error
            finally:
                list(built)

    def self_test(self) -> list[Outcome]:
        survey, faults = sm.SmTest(self._card).survey(), []
        if damage := survey.damage():
            faults.append(WRONG_RESULT.fault(damage))
        if unevenness := survey.unevenness():
            faults.append(OUT_OF_STEP.fault(unevenness))
        if not faults and survey.sms < (sms := self._card.sms):
            return [Outcome("unavailable", f"the test reached {survey.sms} of {sms} SMs: run it outside of MPS")]
        return _outcomes(faults, {"tested_sms": survey.sms, "cycle_spread": survey.cycle_spread})

    def memory_patterns(self) -> list[Outcome]:
        free_bytes = self._card.free_bytes()
        memory = Buffer(patterns.whole_pages(MEMORY_SHARE * free_bytes))
        test = patterns.Patterns(self._card, memory.address, memory.size_bytes)
        seconds = sum(self._card.seconds(partial(test.run, pattern)) for pattern in get_args(patterns.Pattern) * 2)
        figures = {"tested_bytes": memory.size_bytes, "free_bytes": free_bytes}
        return _outcomes(_bad_memory(test), figures | {"gb_per_s": 8 * memory.size_bytes / seconds / 1e9})

    def memory_bandwidth(self) -> list[Outcome]:
        memory = Buffer(patterns.whole_pages(min(BANDWIDTH_BYTES, self._card.free_bytes() / 2)))
        test = patterns.Patterns(self._card, memory.address, memory.size_bytes)
        bar = rates.of_memory(self._device, self._thresholds)
        rate = self._best_rate(lambda: test.run("random"), 2 * memory.size_bytes / 1e9, bar)
        return self._judged(_bad_memory(test), {"gb_per_s": rate}, bar)

    def matrix_product(self) -> list[Outcome]:
        test, bar = product.Product(self._card), rates.of_product(self._device, self._thresholds)
        rate, faults = self._best_rate(test.run, product.FLOPS / 1e12, bar, steps=8), []
        if rows := test.wrong_rows():
            evidence = f"{len(rows):,} of {product.M:,} rows of an exact product are wrong, first row {rows[0]}"
            faults.append(WRONG_RESULT.fault(evidence))
        return self._judged(faults, {"tflops": rate}, bar)

    def host_link(self) -> list[Outcome]:
        copies, faults = link.Copies(), []
        self._card.seconds(copies.to_device)  # an idle link runs at a lower generation
        bar = rates.of_link(self._sensors.under_load(), self._thresholds)
        measured = {
            f"{copy.__name__}_gb_per_s": self._best_rate(copy, link.COPY_BYTES / 1e9, bar, steps=2)
            for copy in (copies.to_device, copies.to_host)
        }
        if count := copies.wrong_words():
            faults.append(BAD_LINK.fault(f"{count:,} words came back changed"))
        return self._judged(faults, measured, bar)

    def _best_rate(self, step: Callable[[], object], amount: float, bar: Bar | None, steps: int = 1) -> float:
        def sample() -> float:
            return steps * amount / self._card.seconds(lambda: [step() for _ in range(steps)])

        best, deadline = max(sample() for _ in range(SAMPLES)), time.monotonic() + PATIENCE_S
        while bar and bar.judge(best) and time.monotonic() < deadline:
            best = max(best, sample())
        return best

    def _judged(self, faults: list[Fault], measured: Mapping[str, float], bar: Bar | None) -> list[Outcome]:
        if slow := bar and bar.judge(min(measured.values())):
            if not faults and len(self._sensors.process_ids() or ()) > 1:
                return [Outcome("unavailable", "another process began to use it meanwhile: test it when it is idle")]
            faults.append(slow)
        if not bar and not faults:
            said = ", ".join(f"{name} = {rate:,.0f}" for name, rate in measured.items())
            return [Outcome("skipped", f"its peak is not known, so its rate was not judged ({said})")]
        return _outcomes(faults, {**measured, "warns_below": bar and bar.warn_below})


def _bad_memory(test: patterns.Patterns) -> list[Fault]:
    damage = test.damage()
    return [BAD_MEMORY.fault(damage)] if damage else []


def _outcomes(faults: list[Fault], figures: Mapping[str, object]) -> list[Outcome]:
    return [replace(outcome, details=figures) for outcome in list(map(Outcome.of_fault, faults)) or [Outcome("ok")]]
