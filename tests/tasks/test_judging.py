"""What the built-in families declare of how their cases are judged."""

from dataclasses import replace

import pytest

from tasks.spec import Judging
from tests.support import H100, planned_family

SWEEP = {"spread": 0.004, "chart": "sweep"}


@pytest.mark.parametrize(
    ("family", "settings", "case", "declared"),
    [
        ("gemm", "", "bf16-512x", SWEEP | {"spread": 0.02}),
        ("gemm", "", "bf16-1024x", SWEEP | {"spread": 0.02}),
        ("gemm", "", "bf16-2048x", SWEEP),
        ("gemm", "", "sustained", SWEEP | {"expectation": "matmul"}),
        ("gemm", "sizes=4000", "bf16-4000x", SWEEP | {"expectation": "matmul"}),
        ("gemm", "sizes=4100", "bf16-4100x", SWEEP),
        ("gemm", "shapes=1024x16384x16384", "bf16-1024x16384", SWEEP),
        ("memory", "buffer_mib=64", "", {"spread": 0.004, "expectation": "bandwidth"}),
        ("memory", "buffer_mib=63", "", {"spread": 0.004}),
        ("host-link", "", "h2d-256", {"spread": 0.04, "bound_by": "pcie", "expectation": "pcie"}),
        ("host-link", "buffer_mib=63", "d2h-63", {"spread": 0.04, "bound_by": "pcie"}),
        ("host-link", "", "both", {"spread": 0.10, "bound_by": "host"}),
        ("kernels", "", "", {"spread": 0.004, "chart": "ladder"}),
        ("kernels", "shapes=512x512x512", "512x512", {"spread": 0.02, "chart": "ladder"}),
        ("float8", "", "", {"spread": 0.004, "chart": "speedup"}),
        ("float8", "shapes=256x256x256", "", {"spread": 0.02, "chart": "speedup"}),
        ("float8", "compile=no", "", {"spread": 0.15, "bound_by": "host", "chart": "speedup"}),
        ("train-torch", "", "tuned", {"spread": 0.006, "chart": "mfu"}),
        ("train-torch", "modes=fp32,amp", "", {"spread": 0.15, "bound_by": "host", "chart": "mfu"}),
        ("train-jax", "", "", {"spread": 0.006, "chart": "mfu"}),
        ("train-jax", "data_parallel=on", "dp8", {"spread": 0.02, "bound_by": "fabric", "chart": "mfu"}),
        ("integrity", "", "", {"spread": 0.03}),
        ("integrity", "burn_in_s=30", "burn-in", {"spread": 0.004, "series": "burn-in"}),
        ("collectives", "", "reduce-8", {"spread": 0.02, "bound_by": "fabric", "expectation": "nvlink"}),
        ("collectives", "buffer_mib=511", "reduce-8", {"spread": 0.02, "bound_by": "fabric"}),
        ("collectives", "buffer_mib=1024", "pair", {"spread": 0.05, "bound_by": "fabric"}),
    ],
)
def test_a_case_declares_its_noise_and_expectation(family, settings, case, declared):
    cases = planned_family(family, *settings.split()).cases(replace(H100, node_devices=8))
    assert {each.judging for each in cases if case in each.name} == {Judging(**declared)}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"spread": 2}, "0.02 for 2%"),
        ({"expected_rate": 0}, "above 0"),
        ({"bound_by": None}, "one of device, pcie, fabric, host, not None"),
        ({"expectation": "gemm"}, "one of matmul, "),
        ({"chart": "pie"}, "one of sweep, "),
    ],
)
def test_a_bad_declaration_is_refused_with_what_would_do(given, message):
    with pytest.raises(ValueError, match=message):
        Judging(**given)
