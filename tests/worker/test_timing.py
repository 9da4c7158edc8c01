"""The timing modes, on a simulated card that slows down from 1 ms to 1.25 ms a step after 30 ms of unbroken work."""

import contextlib
import threading
import time

import pytest

from orchestrator.hardware.sensors import Load, State
from orchestrator.worker import telemetry, timing
from orchestrator.worker.faults import outcome_of
from orchestrator.worker.harness import rates
from tasks.spec import Burst, Case, Sustained, Workload
from tests.support import H100


class ThrottlingCard:
    sample_s, burst_window_s, needs_rest = 0.002, 0.025, True

    def __init__(self, step_s):
        self.step_s = step_s
        self.now = self.loaded_s = self.steps = 0

    def step(self):
        duration = self.step_s * (1.25 if self.loaded_s > 0.03 else 1)
        self.now, self.loaded_s, self.steps = self.now + duration, self.loaded_s + duration, self.steps + 1

    def rest(self, seconds):
        self.loaded_s = 0

    def batch(self, workload, steps):
        return lambda: [workload.step() for _ in range(steps)]

    def get_ahead(self, seconds):
        pass

    def mark(self, output=None):
        return self.now

    def seconds(self, start, end):
        return end - start


@pytest.fixture
def measure(monkeypatch):
    def measure(mode, step_s=0.001):
        card = ThrottlingCard(step_s)
        monkeypatch.setattr(timing.time, "sleep", card.rest)
        return timing.measure(Workload(step=card.step, check=print), mode, card, contextlib.nullcontext), card

    return measure


@pytest.mark.parametrize("step_s", [5e-6, 0.001, 0.011, 0.4])
def test_a_burst_ends_before_the_card_throttles(measure, step_s):
    result, _ = measure(Burst(), step_s)
    assert len(result.samples) >= 2 and result.samples == pytest.approx([step_s] * len(result.samples))


@pytest.mark.parametrize(("drift", "samples"), [(1, 3), (1.01, 4)])
def test_a_burst_of_long_steps_ends_early_only_if_they_agree(monkeypatch, drift, samples):
    card = ThrottlingCard(0.02)
    monkeypatch.setattr(timing.time, "sleep", lambda _: vars(card).update(step_s=card.step_s * drift, loaded_s=0))
    result = timing.measure(Workload(step=card.step, check=print), Burst(), card, contextlib.nullcontext)
    assert len(result.samples) == samples


def test_a_sustained_rate_begins_after_it(measure):
    result, card = measure(Sustained(settle_s=1.5, measure_s=2))
    assert (result.seconds, result.noise) == (pytest.approx(0.00125), pytest.approx(0))
    assert 3.5 <= card.now < 3.8


@pytest.mark.parametrize("measure_s", [0.95, 1, 1.05, 1.1, 2])
def test_a_sustained_rate_spans_its_time_to_within_half_a_sample(measure, measure_s):
    result, _ = measure(Sustained(settle_s=0.5, measure_s=measure_s))
    assert sum(result.samples) * result.steps_per_sample == pytest.approx(measure_s, abs=0.0626)


def test_counted_steps_are_run_exactly(measure):
    result, card = measure(Sustained(warmup_steps=40, steps=53))
    assert (card.steps, result.seconds) == (93, pytest.approx(0.00125))


def test_noise_is_relative_and_not_swayed_by_one_outlier():
    assert timing.Timing(2, [1.98, 2.0, 2.02, 1.98, 9.0], 1).noise == pytest.approx(0.014826)


def test_a_share_is_never_clamped_and_an_unknown_peak_gives_none():
    work, took = Workload(step=print, check=print, flops=1978.8e12), timing.Timing(1, [1], 1)
    assert rates(Case(name="x", dtype="bf16"), work, took, H100).share_of_peak == pytest.approx(2)
    assert rates(Case(name="x", dtype="fp4"), work, took, H100).share_of_peak is None


def test_running_out_of_memory_is_no_pass_where_the_case_should_fit():
    error = RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
    assert (outcome_of(error, 2**31).status, outcome_of(error).status) == ("unavailable", "skipped")


@pytest.mark.parametrize(
    "error",
    [
        OSError("libcudart.so.13: cannot open shared object file: No such file or directory"),
        ValueError("libcublas.so.*[0-9] not found in the system path"),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
        RuntimeError("cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE"),
        RuntimeError("cuLaunchKernelEx failed with CUDA_ERROR_INVALID_CLUSTER_SIZE"),
        RuntimeError("Triton Error [CUDA]: device kernel image is invalid"),
        RuntimeError("CUDA error: the provided PTX was compiled with an unsupported toolchain."),
        RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
        RuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer"),
    ],
)
def test_what_is_wrong_with_the_hosts_software_does_not_fail_the_device(error):
    assert outcome_of(error, declared_bytes=1).status == "unavailable"


def test_a_blocked_sensor_costs_only_its_columns(monkeypatch):
    class Blocked:
        under_load = state = process_ids = staticmethod(lambda: time.sleep(30) or Load())

    monkeypatch.setattr(telemetry, "ANSWER_LIMIT_S", 0.05)
    readings = telemetry.Telemetry(Blocked())
    with readings.watch():
        time.sleep(0.05)
    assert set(readings.readings().columns().values()) == {None}


def test_readings_are_summarised_by_median_worst_heat_and_every_reason():
    readings = [
        Load(sm_clock_mhz=clock, temperature_c=heat, throttle_reasons=tuple(reasons))
        for clock, heat, reasons in [(1980, 60, []), (1400, 71, ["sw_power_cap"]), (1350, 70, ["hw_slowdown"])]
    ]
    reasons = ("hw_slowdown", "sw_power_cap")
    assert telemetry.summarise(readings) == Load(sm_clock_mhz=1400, temperature_c=71, throttle_reasons=reasons)


@pytest.mark.parametrize(("loaded_s", "power_w"), [(0, None), (600, 171)])
def test_power_counts_only_after_unbroken_work(monkeypatch, loaded_s, power_w):
    monkeypatch.setattr(telemetry, "POWER_WINDOW_S", 600)
    asked = threading.Semaphore(0)

    class Card:
        state = State

        def under_load(self):
            asked.release()
            return Load(power_w=171, sm_clock_mhz=1980)

    readings = telemetry.Telemetry(Card())
    with readings.watch(loaded_s):
        assert asked.acquire(timeout=30) and asked.acquire(timeout=30)
    columns = readings.readings().columns()
    assert (columns["power_w"], columns["sm_clock_mhz"]) == (power_w, 1980)
