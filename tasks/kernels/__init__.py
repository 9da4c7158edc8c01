"""The `kernels` family: our own matrix products beside the vendor library's, for a second opinion on the silicon."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from fleet_kernels.variants import ELEMENT_BYTES, VARIANTS, Types, Variant
from tasks.kernels.case import CHECKED_EDGE, KernelCase, moved_bytes
from tasks.settings import BaseSettings, Count, Dimension, Many, Seconds, Shape, dtype_in, one_of
from tasks.shared.products import LIBRARIES, product_spread
from tasks.spec import Away, Burst, Case, Device, Judging, Sustained, Workload

VERSION = 2
KINDS = ("cuda", "rocm")
ESTIMATED_CASE_S, ESTIMATED_AHEAD_S = 0.8, 10  # each kernel is compiled

REST_S = 0.2  # before each burst; it is most of a case's time

PATTERNS = ("random", "identity", "identity-ones", "ones")
# How many ones add up without loss: beyond it a sum stops growing, or an output overflows.
_MOST_ONES = {("accumulator", "fp16"): 16_384, ("accumulator", "fp22"): 16_384, ("output", "fp16"): 65_504}

Tolerance = Annotated[float, Field(ge=0)]


class Settings(BaseSettings):
    variants: Annotated[Many[Annotated[str, one_of("variant", VARIANTS)]], Field(min_length=1)] = tuple(VARIANTS)
    m: Dimension = 4096
    n: Dimension = 4096
    k: Dimension = 4096
    shapes: Many[Shape] = ()  # more shapes
    # A type that is not set is each variant's own.
    dtype: Annotated[str, dtype_in("fp16", "bf16", "fp8", "int8")] | None = None  # of the inputs
    accumulator: Annotated[str, dtype_in("fp32", "fp16", "fp22", "int32")] | None = None
    output: Annotated[str, dtype_in("fp32", "fp16", "bf16", "int32")] | None = None
    pattern: Annotated[str, one_of("pattern", PATTERNS)] = "random"
    runs: Count = 8  # the timed samples of a burst
    sustained_s: Seconds = 0  # how long to measure each under unbroken load as well
    rtol: Tolerance | None = None  # by default these two follow from the types and K
    atol: Tolerance | None = None


PRESETS = {
    "standard": Settings(),
    "full": Settings(shapes=((8192, 8192, 8192),), sustained_s=2),
}


def cases(settings: Settings, device: Device) -> Iterator[Case]:
    first = (settings.m, settings.n, settings.k)
    timed: list[tuple[Shape, Burst | Sustained]] = [
        (shape, Burst(settings.runs, REST_S)) for shape in dict.fromkeys([first, *settings.shapes])
    ]
    if settings.sustained_s:  # last, so that its heat reaches no burst
        timed.append((first, Sustained(0.75 * settings.sustained_s, settings.sustained_s)))
    for shape, timing in timed:
        baselines = set()
        for name in dict.fromkeys(settings.variants):
            types = _types(VARIANTS[name], settings)
            ours = _case(name, types, shape, timing, settings)
            if refusal := _refusal(VARIANTS[name], types, shape, settings.pattern, device):
                yield replace(ours, skip=refusal)
                continue
            library = _case(LIBRARIES[device.kind], types, shape, timing, settings)
            if library.name not in baselines:
                baselines.add(library.name)
                yield library
            yield replace(ours, baseline=library.name)


def warm_up(cases: list[KernelCase], device: Device) -> None:
    from tasks.kernels.workload import gemm

    def compile_one(case: KernelCase) -> None:
        if case.implementation in VARIANTS and case.shape:
            gemm.compile_ahead(case.implementation, case.shape, case.types, device.capability, device.cores or 0)

    with ThreadPoolExecutor(2) as pool:  # on one core it can take longer than the families before this one
        list(pool.map(compile_one, cases))


def rehearse(cases: list[KernelCase], device: Device, away: Away) -> None:
    from tasks.kernels.workload import compile_triton

    if first := next((case for case in cases if case.implementation == "triton"), None):
        compile_triton(first, away)


def prepare(case: Case, device: Device) -> Workload:
    from tasks.kernels.workload import workload

    assert isinstance(case, KernelCase)
    return workload(case, device)


def _types(variant: Variant, settings: Settings) -> Types:
    """The variant's first types that agree with the settings; failing that, what the settings ask of it."""
    asked = (settings.dtype, settings.accumulator, settings.output)
    for types in variant.types:
        if all(wanted in (None, its) for wanted, its in zip(asked, types, strict=True)):
            return types
    return Types(*(wanted or its for wanted, its in zip(asked, variant.types[0], strict=True)))


def _refusal(variant: Variant, types: Types, shape: Shape, pattern: str, device: Device) -> str | None:
    if refusal := (
        variant.refuses_card(device.capability if device.kind == "cuda" else None)
        or variant.refuses_problem(shape, types)
    ):
        return refusal
    if types.input not in device.dtypes:
        return f"{device.model} has no hardware for {types.input} matrix products"
    for (role, narrow), most in _MOST_ONES.items():
        if pattern == "ones" and getattr(types, role) == narrow and shape[2] > most:
            return f"an {narrow} {role} cannot hold a sum of ones: K must be at most {most}"
    return None


def _case(implementation: str, types: Types, shape: Shape, timing: Burst | Sustained, settings: Settings) -> KernelCase:
    m, n, k = shape
    pattern = "" if settings.pattern == "random" else f"-{settings.pattern}"
    rows, columns = min(m, CHECKED_EDGE), min(n, CHECKED_EDGE)
    sets = 4 if ELEMENT_BYTES[types.input] == 1 else 1  # 8-bit inputs are drawn in 16 bits, and fp8's twice
    return KernelCase(
        name=f"{implementation}-{types}-{m}x{n}x{k}{pattern}-{type(timing).__name__.lower()}",
        timing=timing,
        implementation=implementation,
        dtype=types.input,
        peak_dtype="fp16_acc16" if types.accumulator == "fp16" else None,
        shape=shape,
        memory_bytes=sets * moved_bytes(shape, types) + 8 * (2 * rows + columns) * k + 64 * rows * columns,
        judging=Judging(spread=product_spread(shape), chart="ladder"),
        types=types,
        pattern=settings.pattern,
        rtol=settings.rtol,
        atol=settings.atol,
    )
