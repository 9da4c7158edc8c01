import subprocess
import sys

import pytest

from orchestrator.hardware import peaks
from tasks.integrity import in_jax
from tasks.spec import GIB, Device
from tests.support import local_device, measure_here, planned_family

SHORT = ("framework=jax", "load_s=0.05", "dtypes=fp32,int8")


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(in_jax, "CPU_PATTERN_BYTES", 2**25)


def test_a_healthy_device_passes_and_a_burn_in_keeps_its_load():
    outcomes = measure_here(planned_family("integrity", *SHORT, "burn_in_s=0.1"), local_device(dtypes=("fp32", "int8")))
    assert len(outcomes) == 6 and {outcome["status"] for outcome in outcomes.values()} == {"ok"}
    assert outcomes["pattern-random-256MiB-jax"]["details"]["tested_bytes"] == 2**25


@pytest.mark.parametrize("spoiled_call", [0, 3], ids=["a reference", "a repeat"])
def test_one_wrong_element_of_one_product_is_found(monkeypatch, spoiled_call):
    multiply, calls = in_jax.multiply, iter(range(10**9))
    monkeypatch.setattr(in_jax, "multiply", lambda *a: multiply(*a).at[7, 9].add(next(calls) == spoiled_call))
    outcomes = measure_here(planned_family("integrity", *SHORT[:2], "dtypes=fp32", "memory_share=0"), local_device())
    exact, repeat = outcomes.values()
    assert (exact["status"], repeat["status"]) == ("wrong", "ok")
    assert exact["message"].startswith("1 of 262,144") and "[7, 9]" in exact["message"]


def test_one_flipped_bit_in_memory_is_found(monkeypatch):
    write, calls = in_jax.write, iter(range(10**9))

    def flipping(*arguments):
        block = write(*arguments)
        return block.at[2000].set(block[2000] ^ 4) if next(calls) % 2 else block

    monkeypatch.setattr(in_jax, "write", flipping)
    address, noise, *_ = measure_here(planned_family("integrity", *SHORT), local_device(dtypes=("fp32",))).values()
    for pattern in (address, noise):
        assert pattern["status"] == "wrong" and pattern["message"].startswith("1 of 8,388,608 words")
        assert f"{2**24 + 8000:#x}" in pattern["message"]


def test_a_tpu_gets_its_cases_in_jax_which_needs_no_torch():
    chip = Device(
        device_id="t", kind="tpu", name="TPU v5", cores=2, memory_bytes=95 * GIB, dtypes=("bf16", "fp8", "int8")
    )
    cases = [case for case in planned_family("integrity").cases(peaks.with_peak(chip, {})) if not case.skip]
    assert {case.framework for case in cases} == {"jax"}
    kinds = ["pattern-address", "pattern-random", "exact-bf16", "exact-int8", "repeat-bf16"]
    assert ["-".join(case.name.split("-")[:2]) for case in cases] == kinds
    subprocess.run(
        [sys.executable, "-c", "import sys, tasks.integrity.in_jax; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("inputs", ["exact", "repeat"])
def test_bf16_products_verify_and_repeat(inputs):
    case = in_jax.ProductCase(name="x", inputs=inputs, dtype="bf16", shape=(128, 128, 4096))
    workload = in_jax.products(case)
    for _ in range(3):
        workload.step()
    workload.check()
    assert workload.details()["checked_products"] == 3
