import os
import subprocess
import sys

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fleet_kernels import triton_gemm
from tests.support import PROJECT

KIB = 1024


@pytest.mark.parametrize(
    ("target", "capability", "aligned", "output", "shared_bytes", "instructions"),
    [
        (GPUTarget("cuda", 80, 32), (8, 0), True, "bf16", 99 * KIB, ["mma.sync", "cp.async"]),
        (GPUTarget("cuda", 90, 32), (9, 0), True, "bf16", 227 * KIB, ["wgmma", "cp.async.bulk.tensor"]),
        (GPUTarget("cuda", 90, 32), (9, 0), True, "fp32", 227 * KIB, ["wgmma", "cp.async.bulk.tensor"]),
        (GPUTarget("cuda", 90, 32), (9, 0), False, "bf16", 227 * KIB, ["wgmma"]),
        (GPUTarget("cuda", 100, 32), (10, 0), True, "fp32", 227 * KIB, ["tcgen05.mma", "cp.async.bulk.tensor"]),
        (GPUTarget("cuda", 120, 32), (12, 0), True, "fp32", 99 * KIB, ["mma.sync", "cp.async.bulk.tensor"]),
        (GPUTarget("hip", "gfx942", 64), None, True, "bf16", 64 * KIB, ["v_mfma"]),
    ],
    ids=["sm_80", "sm_90", "sm_90-fp32", "sm_90-unaligned", "sm_100", "sm_120", "gfx942"],
)
def test_each_cards_configuration_compiles_for_its_matrix_units_and_fits(
    target, capability, aligned, output, shared_bytes, instructions, monkeypatch, tmp_path
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    config = triton_gemm.choose(capability, aligned, 4 if output == "fp32" else 2)
    constants = triton_gemm.constants(config, programs=132)
    signature = {
        name: f"tensordesc<{dtype}[{rows},{columns}]>" if config.tma else f"*{dtype}"
        for name, dtype, (rows, columns) in zip("abc", ("bf16", "bf16", output), triton_gemm.boxes(config), strict=True)
    }
    signature |= dict.fromkeys("mnk", "i32") | dict.fromkeys(constants, "constexpr")
    divisible = {(i,): [["tt.divisibility", 16]] for i in range(3 * config.tma, 6 if aligned else 3)}
    kernel = triton_gemm.tma_kernel if config.tma else triton_gemm.pointer_kernel
    options = {"num_warps": config.warps, "num_stages": config.stages}
    compiled = triton.compile(ASTSource(kernel, signature, constants, divisible), target, options)
    assert compiled.metadata.shared <= shared_bytes
    code = compiled.asm["ptx" if capability else "amdgcn"]
    assert [instruction for instruction in instructions if instruction not in code] == []


def test_both_products_on_ragged_shapes_and_the_loss_are_right_in_the_interpreter():
    command = [sys.executable, "-m", "tests.fleet_kernels.interpreted"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=PROJECT, env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["pointers"] * 4 + ["tma"] * 4 + ["loss"], done.stderr
