"""The CUDA kernels compile without a GPU, into the instructions that they are meant to use."""

import re
import subprocess

import pytest
import triton

from fleet_kernels import hopper, ladder, nvrtc
from fleet_kernels.variants import VARIANTS, CannotRun

RUNGS = [variant for variant in VARIANTS.values() if variant.rung]
NO_SPILLS = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


def disassemble(binary, folder):
    (folder / "gemm.cubin").write_bytes(binary.cubin)
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", folder / "gemm.cubin"]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("variant", RUNGS, ids=lambda variant: variant.name)
def test_every_rung_compiles_without_spills(variant, arch):
    assert variant.rung.shared_bytes <= 99 * 1024
    for types in variant.types:
        assert NO_SPILLS in nvrtc.build(ladder.source(variant.rung, (4096, 4096, 4096), types), arch).log


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("direct", ["HMMA.16816.F32"], ["LDS", "STS"]),
        ("swizzled", ["LDSM", "STS.128"], ["LDGSTS"]),
        ("2stage", ["LDGSTS"], ["STG.E.128"]),
        ("max", ["LDGSTS", "STG.E.128"], []),
        ("half-max", ["HMMA.16816.F16", "STG.E.128"], ["HMMA.16816.F32"]),
    ],
)
def test_a_rung_uses_the_instructions_of_its_technique(name, present, absent, tmp_path):
    variant = VARIANTS[name]
    code = disassemble(nvrtc.build(ladder.source(variant.rung, (4096,) * 3, variant.types[0]), "sm_80"), tmp_path)
    assert [word for word in present + absent if word in code] == present


@pytest.mark.parametrize(
    ("dtype", "tail", "product"),
    [
        ("bf16", (256, 1), "HGMMA.64x128x16.F32.BF16"),
        ("bf16", (248, 1), "HGMMA.64x120x16.F32.BF16"),
        ("fp16", (64, 1), "HGMMA.64x64x16.F32"),
        ("fp8", (232, 3), "QGMMA.64x232x32.F32.E4M3.E4M3"),
        ("int8", (256, 1), "IGMMA.64x256x32.S8.S8"),
        ("int8", (144, 2), "IGMMA.64x144x32.S8.S8"),
    ],
)
def test_the_hopper_kernel_has_no_spills_and_keeps_its_products_asynchronous(dtype, tail, product, tmp_path):
    width, waves = tail
    binary = nvrtc.build(hopper.source(dtype, width, tail_waves=waves), "sm_90a")
    assert NO_SPILLS in binary.log
    assert not re.search("serialized|ignored|warning", binary.log)
    code = disassemble(binary, tmp_path)
    for instruction in (product, "UTMALDG.2D.MULTICAST", "UTMASTG", "USETMAXREG"):
        assert instruction in code


@pytest.mark.parametrize(
    ("dtype", "operation", "instruction"), [("bf16", "add", "UTMAREDG"), ("fp8", "gate", "MUFU.TANH")]
)
def test_an_epilogue_costs_the_hopper_kernel_no_spills(dtype, operation, instruction, tmp_path):
    binary = hopper.build(8192, 4096, dtype, 132, epilogue=hopper.Epilogue(operation, is_scaled=True))
    assert NO_SPILLS in binary.log and "serialized" not in binary.log
    assert instruction in disassemble(binary, tmp_path)


def test_a_card_that_is_newer_than_the_compiler_is_named():
    with pytest.raises(CannotRun, match="NVRTC does not know sm_990"):
        nvrtc.build("", "sm_990")
