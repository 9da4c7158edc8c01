"""A case of the `kernels` family as work for torch: its operands, its kernel and its check."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fleet_kernels import gemm
from fleet_kernels.variants import VARIANTS, Shape, Types
from tasks.kernels.case import KernelCase, moved_bytes
from tasks.kernels.check import EXACT, check_product, tolerance_for
from tasks.shared.compiling import unavailable_without_tools
from tasks.shared.torch_products import copies_beyond_cache
from tasks.spec import Away, Device, Unsupported, Workload

Bind = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Callable[[], object]]


def workload(case: KernelCase, device: Device, bind: Bind | None = None) -> Workload:
    """`bind` stands in for the kernel that the case names."""
    assert case.shape and case.implementation
    m, n, k = case.shape
    if bind is None:
        ours = case.implementation in VARIANTS
        bind = partial(gemm.bind, case.implementation) if ours else partial(bind_library, case.types.accumulator)
    torch.manual_seed(0)  # so that a kernel and its baseline get the same inputs
    copies = copies_beyond_cache(moved_bytes(case.shape, case.types), device)
    all_operands = [operands(case.shape, case.types, case.pattern, device.torch_device) for _ in range(copies)]
    with unavailable_without_tools():
        rotation = itertools.cycle([(bind(*each), each) for each in all_operands])
    tolerance = tolerance_for(case.types, k, case.pattern, case.rtol, case.atol)
    latest, shares_of_tolerance = all_operands[0], []

    def step() -> None:
        nonlocal latest
        launch, latest = next(rotation)
        with unavailable_without_tools():  # Triton builds at its first launch
            launch()

    def check() -> None:
        shares_of_tolerance.append(check_product(*latest, tolerance))
        _poison(latest[2])  # the check after the timing must not pass on this result
        if case.types.accumulator == "fp22":  # its tolerance is wide enough to hide a lost product
            a, b, c = operands((m, n, k), case.types, "signs", device.torch_device)
            bind(a, b, c)()
            check_product(a, b, c, EXACT)

    return Workload(
        step=step,
        check=check,
        flops=2 * m * n * k,
        bytes=moved_bytes(case.shape, case.types),
        capturable=True,
        details=lambda: {
            "pattern": case.pattern,
            "accumulator": case.types.accumulator,
            "output": case.types.output,
            **tolerance._asdict(),
            "share_of_tolerance": max(shares_of_tolerance, default=None),
        },
    )


def compile_triton(case: KernelCase, away: Away) -> None:
    from fleet_kernels import triton_gemm

    assert case.shape
    launch = triton_gemm.bind(*operands(case.shape, case.types, case.pattern, "cuda"), is_idle=True)
    with away():
        launch()


def operands(shape: Shape, types: Types, pattern: str, where: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A (M × K), B (N × K), and an output that is filled with NaN or the least integer."""
    m, n, k = shape
    make_a, make_b = {
        "random": (torch.randn, torch.randn),
        "identity": (torch.eye, torch.eye),
        "identity-ones": (torch.eye, torch.ones),
        "ones": (torch.ones, torch.ones),
        "signs": (_signs, _signs),
    }[pattern]
    dtype = gemm.TORCH_TYPES[types.input]
    like = {"dtype": dtype if dtype.itemsize > 1 else torch.bfloat16, "device": where}
    a, b = make_a(m, k, **like), make_b(n, k, **like)
    if (types.input, pattern) == ("int8", "random"):  # as in the `gemm` family
        a, b = (values.mul_(32).round_().clamp_(-127, 127) for values in (a, b))
    return a.to(dtype), b.to(dtype), _poison(torch.empty(m, n, dtype=gemm.TORCH_TYPES[types.output], device=where))


def _signs(*size: int, **like: Any) -> torch.Tensor:
    """-1, 0 and 1 at random. Their sums stay so small that every accumulator holds them exactly."""
    return torch.randint(-1, 2, size, **like)


def _poison(c: torch.Tensor) -> torch.Tensor:
    return c.fill_(math.nan if c.is_floating_point() else torch.iinfo(c.dtype).min)


def bind_library(accumulator: str, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Callable[[], object]:
    """The vendor's product, held to the same accumulator as the kernels that it is compared with."""
    if accumulator == "int32":
        if len(a) <= 16:
            raise Unsupported("the library's int8 product needs M above 16")
        return partial(torch._int_mm, a, b.T, out=c)
    if accumulator == "fp22":
        one = torch.ones((), device=a.device)
        return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=c.dtype, use_fast_accum=True, out=c)
    switches = torch.backends.cuda.matmul
    wanted = {
        "allow_fp16_accumulation": accumulator == "fp16",
        "allow_fp16_reduced_precision_reduction": accumulator == "fp16",
        "allow_bf16_reduced_precision_reduction": False,
    }
    before = {name: getattr(switches, name) for name in wanted}
    widening = {} if c.dtype == a.dtype else {"out_dtype": c.dtype}

    def launch() -> None:
        try:
            for name, value in wanted.items():
                setattr(switches, name, value)
            torch.mm(a, b.T, **widening, out=c)
        finally:
            for name, value in before.items():
                setattr(switches, name, value)

    return launch
