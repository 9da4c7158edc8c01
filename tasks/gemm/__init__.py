"""The `gemm` family: the vendor library's matrix product, in each type, against that type's peak."""

import math
from collections.abc import Iterator
from typing import Annotated

from tasks.settings import DTYPES, BaseSettings, Dimension, Dtype, Many, Seconds, Shape, one_of
from tasks.shared.products import JAX_DTYPES, LIBRARIES, filling_shape, product_spread
from tasks.spec import Burst, Case, Device, Judging, Sustained, Workload

VERSION = 1
SHARES_PROCESS = True

ACCELERATOR_SIZES = (512, 1024, 2048, 4096, 8192, 16384)
JAX_SIZES = (4096, 8192, 16384)  # a smaller product takes less time than the host needs to dispatch it
CPU_SIZES = (256, 512, 1024, 2048)
_INPUT_BYTES = {"fp64": 8, "fp32": 4, "tf32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}


class Settings(BaseSettings):
    implementation: Annotated[str, one_of("implementation", ("torch", "jax"))] = "torch"  # a TPU always gets JAX
    sizes: Many[Dimension] | None = None  # the cubes of the sweep; by default they suit the device
    shapes: Many[Shape] = ()  # more shapes for the sweep
    dtype: Dtype | None = None  # of the sweep; by default the first of bf16, fp16 and fp32 that the device has
    dtypes: Many[Dtype] = DTYPES  # each gets one large case
    large_size: Dimension | None = None  # by default 8192, and on a CPU 1024 or 4096 by its cores
    fill: bool = True  # add the shape that fills a GPU's SMs evenly
    # How long to measure; 0 leaves the case out. At its power limit a Hopper card's rate swings with a period of one
    # second, so whole seconds repeat best.
    sustained_s: Seconds = 2


PRESETS = {
    "quick": Settings(sizes=(), dtypes=("fp32", "bf16", "fp8"), sustained_s=1),
    "standard": Settings(sustained_s=3),
    "full": Settings(sustained_s=10),
}


def cases(settings: Settings, device: Device) -> Iterator[Case]:
    on_cpu = device.kind == "cpu"
    main = settings.dtype or next((name for name in ("bf16", "fp16") if name in device.dtypes), "fp32")
    in_jax = settings.implementation == "jax" or device.kind == "tpu"
    suitable_sizes = CPU_SIZES if on_cpu else JAX_SIZES if in_jax else ACCELERATOR_SIZES
    sizes = suitable_sizes if settings.sizes is None else settings.sizes
    size = settings.large_size or (8192 if not on_cpu else 4096 if (device.cores or 1) >= 16 else 1024)
    large = (size, size, size)

    bursts = [(main, (edge, edge, edge)) for edge in sizes] + [(main, shape) for shape in settings.shapes]
    if settings.fill and device.kind in ("cuda", "rocm") and device.cores:
        bursts.append((main, filling_shape(device.cores)))
    bursts += [(dtype, large) for dtype in settings.dtypes]
    for dtype, shape in dict.fromkeys(bursts):
        yield _case(dtype, shape, Burst(), device, in_jax)
    if settings.sustained_s:  # last, so that its heat reaches no burst
        yield _case(main, large, _sustained(settings.sustained_s, on_cpu), device, in_jax)


def _sustained(measure_s: float, on_cpu: bool) -> Sustained:
    if on_cpu:  # its clock follows its load within milliseconds, and its heat only over minutes
        return Sustained(0.25 * measure_s, measure_s)
    # An H100 that was timed from 1 s on, and not from 1.5 s, read 1% too high.
    return Sustained(max(0.5 * measure_s, 1.5 * min(measure_s, 1)), measure_s)


def prepare(case: Case, device: Device) -> Workload:
    assert case.dtype and case.shape
    if case.framework == "jax":
        from tasks.gemm import in_jax

        return in_jax.workload(case.dtype, case.shape)
    from tasks.gemm import in_torch

    return in_torch.workload(case.dtype, case.shape, device)


def _case(dtype: str, shape: tuple[int, int, int], timing: Burst | Sustained, device: Device, in_jax: bool) -> Case:
    m, n, k = shape
    size = _INPUT_BYTES[dtype]
    outputs = 3 if in_jax else 1  # JAX makes a new one for each product, while earlier ones are still queued
    operand_bytes = (m + n) * k * size + outputs * m * n * max(size, 4 if dtype == "int8" else 2)
    conversion_bytes = 2 * max(m, n) * k if size == 1 else 0
    reference_bytes = 8 * k * min(n, 2048)
    skip = f"the JAX implementation has no {dtype} product" if in_jax and dtype not in JAX_DTYPES else None
    # Only a large and aligned product comes near the rate that a model is known to reach.
    is_large = math.prod(shape) >= 4000**3 and all(edge >= 2048 and edge % 16 == 0 for edge in shape)
    return Case(
        name=f"{dtype}-{m}x{n}x{k}-{type(timing).__name__.lower()}{'-jax' if in_jax else ''}",
        timing=timing,
        framework="jax" if in_jax else "torch",
        implementation="xla" if in_jax else LIBRARIES[device.kind],
        dtype=dtype,
        shape=shape,
        memory_bytes=operand_bytes + conversion_bytes + reference_bytes,
        skip=skip if dtype in device.dtypes else f"{device.model} has no hardware for {dtype} matrix products",
        judging=Judging(spread=product_spread(shape), expectation="matmul" if is_large else None, chart="sweep"),
    )
