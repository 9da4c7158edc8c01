from dataclasses import replace

import pytest
import torch

from orchestrator.errors import UsageError
from tasks.attention import workload as attention
from tasks.spec import WrongResult
from tests.support import H100, local_device, measure_here, planned_family

SMALL = ("shapes=2x96", "caches=2x80", "heads=2", "head_size=16")


def test_flops_are_counted_as_flash_attention_counts_them():
    flops = {case.name: case.flops for case in planned_family("attention").cases(H100)}
    forward = 4 * 2 * 16 * 8192**2 * 128
    assert flops == {
        "forward-2x8192-16x128-bf16": forward,
        "forward-causal-2x8192-16x128-bf16": forward / 2,
        "backward-2x8192-16x128-bf16": forward * 2.5,
        "backward-causal-2x8192-16x128-bf16": forward * 1.25,
        "decode-64x4096-32x128-bf16": 4 * 64 * 32 * 4096 * 128,
    }


def test_every_step_passes_on_the_cpu_and_decoding_counts_the_bytes_of_its_cache():
    rows = measure_here(planned_family("attention", *SMALL), local_device())
    assert [row["status"] for row in rows.values()] == ["ok"] * 5
    decode = rows["decode-2x80-32x16-fp32"]
    assert decode["value"] * decode["seconds"] * 1e9 == pytest.approx(2 * 2 * 8 * 80 * 16 * 4)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("number", range(5))
def test_one_key_that_the_kernel_misreads_is_a_wrong_result(monkeypatch, number, dtype):
    def misreading(queries, keys, values, **options):
        spoiled = keys * torch.where(torch.arange(keys.shape[2]) == 3, 30, 1)[:, None]
        return torch.nn.functional.scaled_dot_product_attention(queries, spoiled, values + 0.2, **options)

    device = local_device(dtypes=(dtype,))
    case = replace(planned_family("attention", *SMALL).cases(device)[number], dtype=dtype)
    sound = attention.workload(case, device)
    sound.step()
    sound.check()
    monkeypatch.setattr(attention, "scaled_dot_product_attention", misreading)
    spoiled = attention.workload(case, device)
    spoiled.step()
    with pytest.raises(WrongResult, match=r"is wrong by .* at token \d+ of head"):
        spoiled.check()


def test_a_sequence_too_short_to_check_is_refused_and_a_long_one_gets_time_on_a_cpu():
    with pytest.raises(UsageError, match="a sequence needs 16 tokens"):
        planned_family("attention", "shapes=2x3")
    forward, *_ = planned_family("attention", "shapes=2x8192").cases(local_device())
    assert forward.slowest_s > 1000  # for 1.1 TFLOP a step


@pytest.mark.gpu
def test_the_default_cases_pass_on_the_gpu_after_their_rehearsal():
    planned, device = planned_family("attention"), local_device("cuda")
    attention.rehearse(planned.cases(device), device)
    rows = measure_here(planned, device)
    assert [row["status"] for row in rows.values()] == ["ok"] * 5
