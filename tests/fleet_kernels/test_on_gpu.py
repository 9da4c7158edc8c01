"""Every kernel on a real card. To check their memory accesses too:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no python -m pytest THIS_FILE -k small

Without that option it also reports cuda.bindings' probes for functions that the driver lacks.
"""

from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from fleet_kernels import gemm, gpcs, hopper, nvrtc
from fleet_kernels.variants import ELEMENT_BYTES, VARIANTS, Types
from tasks.kernels import PATTERNS
from tasks.kernels.check import EXACT, check_product, tolerance_for
from tasks.kernels.workload import bind_library, operands
from tests.fleet_kernels.loss_check import assert_loss_agrees_with_torch
from tests.support import local_device, measure_here, planned_family

pytestmark = pytest.mark.gpu

HOPPER = ["hopper", "hopper-fp8", "hopper-int8"]
# On 132 SMs these end in a wide wave or in up to three narrow ones, with and without wide ones before.
ENDINGS = [(1, 16), (1001, 528), (2048, 2048), (2300, 2320), (4000, 4080), (8448, 1024), (2048, 2560), (2048, 7424)]


def check(bind, shape, types, pattern):
    a, b, c = operands(shape, types, pattern, "cuda")
    bind(a, b, c)()
    check_product(a, b, c, EXACT if pattern == "signs" else tolerance_for(types, shape[2], pattern))


def binder(name):
    if refusal := VARIANTS[name].refuses_card(torch.cuda.get_device_capability()):
        pytest.skip(refusal)
    return partial(gemm.bind, name)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_small_product_is_right(name):
    check(binder(name), (256, 512, 64), VARIANTS[name].types[0], "random")


@pytest.mark.parametrize("name", ["triton", "hopper"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (1001, 520, 776), (2300, 2312, 136)], ids=str)
def test_a_small_ragged_product_is_right(name, shape):
    check(binder(name), shape, VARIANTS[name].types[0], "random")


@pytest.mark.parametrize("name", VARIANTS)
def test_square_and_oblong_products_are_right_in_every_type_and_pattern(name):
    for place, types in enumerate(VARIANTS[name].types):
        for shape in [(2816, 3328, 1216), (4096, 4096, 4096)][: 1 if place else 2]:
            for pattern in PATTERNS:
                check(binder(name), shape, types, pattern)


@pytest.mark.parametrize("name", HOPPER)
@pytest.mark.parametrize("shape", ENDINGS, ids=str)
def test_the_hopper_kernel_is_exact_however_its_waves_and_slices_end(name, shape):
    for k in (16, 128, 144, 272, 400, 2064, 9008):
        check(binder(name), (*shape, k), VARIANTS[name].types[0], "signs")


@pytest.mark.parametrize("operation", ["store", "add", "gate"])
@pytest.mark.parametrize("name", HOPPER[:2])
def test_the_hopper_kernel_scales_adds_and_gates(name, operation):
    binder(name)
    types, epilogue = VARIANTS[name].types[0], hopper.Epilogue(operation, is_scaled=True)
    for shape in [(1001, 512, 144), (2300, 2304, 2064), (8192, 4096, 400)]:  # the last ends in tiles of 200 columns
        a, b, c = operands(shape, types, "signs", "cuda")
        expected = ((a.float() @ b.float().T) / 16).bfloat16()
        if operation == "add":
            expected += c.normal_()
        elif operation == "gate":
            gates, ups = expected.float().chunk(2, 1)
            expected = torch.nn.functional.silu(gates) * ups
            c = torch.full_like(expected, torch.nan).to(a.dtype)
        hopper.Kernel(*shape[:2], types.input, a.device, epilogue=epilogue).bind(a, b, c, 1 / 16)()
        rounding, tanh_error = (torch.finfo(c.dtype).eps, 0.05) if operation == "gate" else (0, 0)
        torch.testing.assert_close(c.float(), expected.float(), rtol=rounding, atol=tanh_error)


@pytest.mark.parametrize("technique", asdict(hopper.ALL))
def test_the_hopper_kernel_is_exact_without_each_technique(technique):
    binder("hopper")
    types, using = VARIANTS["hopper"].types[0], replace(hopper.ALL, **{technique: False})
    check(partial(hopper.bind, types=types, using=using), (4096, 4096, 1216), types, "signs")


def test_the_hopper_kernel_is_exact_launch_after_launch_while_another_holds_some_sms():
    bind, types = binder("hopper"), VARIANTS["hopper"].types[0]
    a, b, c = operands((4096, 4096, 2048), types, "signs", "cuda")
    launch, intrude = bind(a, b, c), bind(*operands((512, 512, 65536), types, "signs", "cuda"))
    for turn in range(6):
        c.fill_(torch.nan)
        torch.cuda.synchronize()
        if turn % 3:  # some clusters then run late, and in a GPC whose seats are taken
            with torch.cuda.stream(torch.cuda.Stream()):
                intrude()
        launch()
        check_product(a, b, c, EXACT)


def test_the_gpcs_that_are_found_hold_most_sms_and_are_no_larger_than_hoppers():
    binder("hopper")
    sizes = [len(gpc) for gpc in gpcs.find(torch.device("cuda", 0))]
    assert len(sizes) <= 8 and max(sizes) <= 18
    assert sum(sizes) >= 0.8 * torch.cuda.get_device_properties(0).multi_processor_count


def test_triton_takes_rows_that_tma_cannot_in_a_small_product():
    check(binder("triton"), (1001, 515, 777), Types("bf16", "fp32", "bf16"), "random")


@pytest.mark.parametrize("types", sorted({types for v in VARIANTS.values() for types in v.types}), ids=str)
def test_the_baseline_keeps_within_the_same_tolerances(types):
    ragged = [(1001, 528, 784), (17, 16, 16)] if ELEMENT_BYTES[types.input] == 1 else [(1001, 515, 777), (1, 1, 1)]
    for shape in [*ragged, (64, 64, 16384)]:
        for pattern in PATTERNS:
            check(partial(bind_library, types.accumulator), shape, types, pattern)


def test_the_hopper_kernel_starts_early_but_waits_for_its_input():
    bind, types = binder("hopper"), VARIANTS["hopper"].types[0]
    a, b, first = operands((1024, 1024, 16384), types, "random", "cuda")  # leaves SMs free for the next kernel
    _, d, second = operands((1024, 1024, 1024), types, "identity", "cuda")
    launches = [bind(a, b, first), bind(first, d, second)]
    for _ in range(5):
        first.fill_(torch.nan)
        torch.cuda._sleep(2_000_000)  # so that both are queued before the first begins
        for launch in launches:
            launch()
        assert torch.equal(first, second)


def test_a_kernel_with_a_planted_fault_gets_a_wrong_row_and_no_rate(monkeypatch):
    text_of = nvrtc.text_of
    loop = "slice < SLICES;"
    monkeypatch.setattr(
        nvrtc, "text_of", lambda name: text_of(name).replace(loop, "slice < SLICES - (blockIdx.x == 1);")
    )
    family = planned_family("kernels", "variants=half-2stage", "m=1024", "n=1024")
    baseline, broken = measure_here(family, local_device("cuda")).values()
    assert (baseline["status"], broken["status"], broken.get("value")) == ("ok", "wrong", None)
    assert "of 1048576 elements are wrong" in broken["message"] and "[128, " in broken["message"]


def test_the_loss_kernel_agrees_with_torch():
    assert_loss_agrees_with_torch("cuda")
