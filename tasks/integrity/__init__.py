"""The `integrity` family: does the device compute and remember correctly, under load? It is also the burn-in."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from fleet_kernels.selftest import FIRST_CAPABILITY
from tasks.integrity.case import CPU_PATTERN_BYTES, DigestCase, PatternCase, ProductCase, SmCase
from tasks.settings import DTYPES, BaseSettings, Dtype, Many, Seconds, one_of
from tasks.shared.products import JAX_DTYPES, filling_shape
from tasks.spec import GIB, MIB, Case, Device, Judging, Sustained, Workload

VERSION = 2
SHARES_PROCESS = True
KINDS = ("cuda", "rocm", "tpu", "cpu")

# A long K makes the comparison of the output cheap beside the product. With integers up to 8, a sum stays within 2²¹,
# which an fp32 accumulator holds exactly. Hopper's fp8 accumulator has only 14 bits: integers up to 1 stay within 2¹³.
GPU_DEPTH, GPU_FP8_DEPTH = 32768, 8192
CPU_SHAPE = (512, 512, 2048)
INTERVAL_S = 10
MAX_INTERVALS = 4000
KERNELS = ("products", "attention", "norms", "scatter", "sort", "integer", "training")
GPU_COPIES = 256  # of each kernel's small problem, which is more than any GPU has SMs

_BRIEF = Judging(spread=0.03)  # so short that it straddles the moment at which a card reaches its power limit
_OF_SMALL_KERNELS = Judging(spread=0.15, bound_by="host")  # which launches many of them
_BURN_IN = Judging(spread=0.004, series="burn-in")


class Settings(BaseSettings):
    dtypes: Many[Dtype] = DTYPES  # of the exact products
    load_s: Annotated[Seconds, Field(gt=0)] = 1  # of the main type's exact product; the other products get 30%
    memory_share: Annotated[float, Field(ge=0, le=0.98)] = 0.1  # of a GPU's free memory, for the patterns
    kernels: Many[Annotated[str, one_of("kernel", (*KERNELS, "all"))]] = ()  # on whose digests like devices vote
    burn_in_s: Seconds = 0
    framework: Annotated[str, one_of("framework", ("torch", "jax"))] | None = None  # by default JAX only on a TPU


PRESETS = {
    "quick": Settings(dtypes=("fp32", "bf16", "fp8")),
    "standard": Settings(memory_share=0.92),
    "full": Settings(load_s=15, memory_share=0.95, kernels=("all",)),
    "burn-in": Settings(memory_share=0.95, kernels=("all",), burn_in_s=600),
}


def cases(settings: Settings, device: Device) -> Iterator[Case]:
    uses_jax = device.kind == "tpu" or settings.framework == "jax"
    for case in _cases(settings, device):
        if not uses_jax:
            yield case
        elif not isinstance(case, SmCase | DigestCase):
            lack = None if case.dtype in (None, *JAX_DTYPES) else f"the JAX implementation has no {case.dtype} product"
            yield replace(case, name=f"{case.name}-jax", framework="jax", skip=case.skip or lack)


def _cases(settings: Settings, device: Device) -> Iterator[Case]:
    on_cpu = device.kind == "cpu"
    main = next(
        dtype for dtype in ("bf16", "fp16", "fp32") if dtype in device.dtypes and not (on_cpu and "16" in dtype)
    )
    long, short = Sustained(0.1 * settings.load_s, settings.load_s), Sustained(0, 0.3 * settings.load_s)

    if device.capability >= FIRST_CAPABILITY:
        yield SmCase(name="self-test", timing=Sustained(steps=4), memory_bytes=64 * MIB, judging=_BRIEF)
    if settings.memory_share:
        size = f"{CPU_PATTERN_BYTES // MIB}MiB" if on_cpu else f"{100 * settings.memory_share:g}pct"
        for pattern in ("address", "random"):
            yield PatternCase(
                name=f"pattern-{pattern}-{size}",
                pattern=pattern,
                memory_share=settings.memory_share,
                unit="GB/s",
                timing=Sustained(steps=4),
                memory_bytes=2 * CPU_PATTERN_BYTES if on_cpu else GIB,
                judging=_BRIEF,
            )
    for dtype in dict.fromkeys(settings.dtypes):
        yield _product("exact", dtype, long if dtype == main else short, device)
    repeat = _product("repeat", main, short, device)
    yield repeat
    copies = 2 if on_cpu else GPU_COPIES
    for kernel in (each for each in KERNELS if {each, "all"} & {*settings.kernels}):
        yield DigestCase(
            name=f"digest-{kernel}-{copies}",
            operation=kernel,
            dtypes=("fp64", "fp32", *(each for each in device.dtypes if "16" in each and not on_cpu)),
            copies=copies,
            unit="ops/s",
            timing=short,
            memory_bytes=copies * 24 * MIB,
            judging=_OF_SMALL_KERNELS,
        )

    # Random normal inputs draw far more power than small integers, so the burn-in repeats those.
    interval_s = INTERVAL_S * math.ceil(settings.burn_in_s / INTERVAL_S / MAX_INTERVALS or 1)
    for start_s in range(0, math.ceil(settings.burn_in_s), interval_s):
        end_s = min(start_s + interval_s, settings.burn_in_s)
        timing = Sustained(settle_s=0 if start_s else 1.5, measure_s=end_s - start_s)
        yield replace(repeat, name=f"burn-in-{main}-{end_s:06g}s", timing=timing, elapsed_s=end_s, judging=_BURN_IN)


def _product(inputs: Literal["exact", "repeat"], dtype: str, timing: Sustained, device: Device) -> ProductCase:
    skip = None if dtype in device.dtypes else f"{device.model} has no hardware for {dtype} matrix products"
    if device.kind == "cpu":
        m, n, k = CPU_SHAPE
        skip = skip or ("torch rounds a CPU's 16-bit products, so they are not exact" if "16" in dtype else None)
    else:
        m, n, _ = filling_shape(device.cores) if device.cores else (4096, 4096, 0)
        # The two wide types are slow enough without a long K.
        k = {"fp8": GPU_FP8_DEPTH, "fp32": 4096, "fp64": 4096}.get(dtype, GPU_DEPTH)
    return ProductCase(
        name=f"{inputs}-{dtype}-{m}x{n}x{k}",
        inputs=inputs,
        timing=timing,
        dtype=dtype,
        shape=(m, n, k),
        memory_bytes=6 * (2 * m + n) * k + 40 * m * n,
        skip=skip,
        judging=_BRIEF,
    )


def warm_up(cases: list[Case], device: Device) -> None:
    from tasks.integrity import own_kernels, patterns, products  # noqa: F401

    if device.capability >= FIRST_CAPABILITY:
        own_kernels.compile_for(device)


def prepare(case: Case, device: Device) -> Workload:
    if case.framework == "jax":
        from tasks.integrity import in_jax

        assert isinstance(case, ProductCase | PatternCase)
        return in_jax.products(case) if isinstance(case, ProductCase) else in_jax.patterns(case, device)
    from tasks.integrity import digests, own_kernels, patterns, products

    if isinstance(case, DigestCase):
        return digests.workload(case, device)
    if isinstance(case, ProductCase):
        return products.workload(case, device)
    if isinstance(case, SmCase):
        return own_kernels.sms()
    assert isinstance(case, PatternCase)
    return own_kernels.patterns(case) if device.capability >= FIRST_CAPABILITY else patterns.workload(case, device)
