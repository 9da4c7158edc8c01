import re

import pytest
import torch

from fleet_kernels import nvrtc
from tasks.integrity.freivalds import verify_on_host
from tasks.spec import WrongResult
from tests.support import H100, PROJECT, local_device, measure_here, planned_family

CPU = local_device(cores=1)  # on a busy machine, threads only wait for each other


def test_a_healthy_cpu_passes_and_a_burn_in_shares_one_load():
    outcomes = measure_here(planned_family("integrity", "load_s=0.1", "burn_in_s=0.2"), CPU)
    assert {outcome["status"] for outcome in outcomes.values()} == {"ok", "skipped"}
    assert outcomes["pattern-random-256MiB"]["details"]["tested_bytes"] == 2**28
    assert outcomes["burn-in-fp32-0000.2s"]["details"]["elapsed_s"] == 0.2


def test_one_flipped_bit_in_a_product_or_in_memory_is_wrong(monkeypatch):
    monkeypatch.setattr(torch, "mm", torch.mm)  # the family replaces both
    monkeypatch.setattr(torch, "bitwise_xor", torch.bitwise_xor)
    family = planned_family(str(PROJECT / "tests/families/flipping.py"), "dtypes=fp32", "load_s=0.1")
    address, noise, exact, repeat = measure_here(family, CPU).values()
    for pattern in (address, noise):
        assert pattern["status"] == "wrong" and pattern["message"].startswith("1 of 33,554,432 words")
        assert f"{3 * 2**24 + 8000:#x}" in pattern["message"]
    for product in (exact, repeat):
        assert product["status"] == "wrong" and product["message"].startswith("1 of 262,144")
        assert "[7, 9]" in product["message"]


@pytest.mark.parametrize("bit", [0, 11, 22, 30, 31])
def test_freivalds_finds_any_bit_of_a_product_that_is_wrong_every_time(bit):
    torch.manual_seed(0)
    left, right = (torch.randint(-8, 9, (rows, 512), dtype=torch.int8) for rows in (70, 130))
    product = left.float() @ right.float().T
    verify_on_host([left], right, [product])
    product.view(torch.int32)[69, 101] ^= torch.tensor(1 << bit).int()
    with pytest.raises(WrongResult, match=r"^1 of 9,100 .* \[69, 101\]"):
        verify_on_host([left], right, [product])


def test_every_exact_sum_fits_its_accumulator():
    for case in planned_family("integrity").cases(H100):
        if case.name.startswith("exact"):
            assert case.shape[2] <= (2**13 if case.dtype == "fp8" else 2**24 / 64)


@pytest.mark.parametrize(
    ("duration", "seconds"), [([], 600), (["--duration", "25s"], 25), (["--duration", "2h"], 7200)]
)
def test_a_burn_in_lasts_as_long_as_was_asked(cli, duration, seconds):
    plan = cli.json("run", "--preset", "burn-in", *duration, "--dry-run")
    assert plan["families"] == ["integrity", "health"] and plan["integrity"]["memory_share"] > 0.9
    cases = planned_family("integrity", f"burn_in_s={plan['integrity']['burn_in_s']}").cases(H100)
    assert sum(case.timing.measure_s for case in cases if case.name.startswith("burn-in")) == seconds


@pytest.mark.gpu
def test_a_flipped_bit_on_the_gpu_is_found(monkeypatch):
    monkeypatch.setattr(torch, "mm", torch.mm)
    monkeypatch.setattr(torch, "bitwise_xor", torch.bitwise_xor)
    text_of, store, digest = nvrtc.text_of, "pattern(16 * at, is_noise, key)", "+= work(round)"
    faults = {store: f"{store} ^ (at == 500)", digest: f"{digest} ^ (!round && !threadIdx.x && report.sm == 3)"}
    monkeypatch.setattr(
        nvrtc, "text_of", lambda name: re.sub("|".join(map(re.escape, faults)), lambda m: faults[m[0]], text_of(name))
    )
    family = planned_family(
        str(PROJECT / "tests/families/flipping.py"), "dtypes=bf16", "load_s=0.1", "memory_share=0.05"
    )
    outcomes = measure_here(family, local_device("cuda"))
    assert [(o["status"], o["message"][:5]) for o in outcomes.values()] == [("wrong", "1 of ")] * 5
    assert "SM 3 (" in outcomes["self-test"]["message"] and "byte 0x1f40 " in outcomes["pattern-random-5pct"]["message"]


@pytest.mark.gpu
def test_a_product_that_is_always_wrong_in_the_same_way_is_found_by_the_host_meanwhile(monkeypatch):
    def faulty(*operands, mm=torch.mm, **options):
        output = mm(*operands, **options)
        output[7, 9] += 1
        return output

    monkeypatch.setattr(torch, "mm", faulty)
    family = planned_family("integrity", "dtypes=bf16", "load_s=0.1", "memory_share=0")
    (exact,) = (o for name, o in measure_here(family, local_device("cuda")).items() if name.startswith("exact"))
    assert exact["status"] == "wrong" and "of an exact product are wrong: [7, 9]" in exact["message"]


@pytest.mark.gpu
def test_the_default_covers_every_sm_and_nine_tenths_of_the_free_memory():
    device = local_device("cuda")
    outcomes = measure_here(planned_family("integrity", "dtypes=bf16", "load_s=0.1"), device)
    assert {outcome["status"] for outcome in outcomes.values()} == {"ok"}
    assert outcomes["self-test"]["details"]["tested_sms"] == device.cores
    torch.cuda.empty_cache()
    assert outcomes["pattern-random-92pct"]["details"]["tested_bytes"] >= 0.9 * torch.cuda.mem_get_info()[0]
