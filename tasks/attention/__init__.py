"""The `attention` family: forward and backward passes, and one decoding step over a long cache."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from tasks.attention.case import AttentionCase
from tasks.settings import BaseSettings, Many, Whole, dtype_in, one_of
from tasks.shared.model_settings import BatchShape
from tasks.shared.switches import Switch, positions
from tasks.shared.training import slowest_step_s
from tasks.spec import GIB, Away, Burst, Device, Judging, Workload

VERSION = 1
KINDS = ("cuda", "rocm", "cpu")
ESTIMATED_AHEAD_S = 1

STEPS = ("forward", "backward", "decode")
DECODE_HEADS = (32, 8)  # of queries and of the cache, as in Llama 3
MIN_TOKENS = 16  # with fewer, most gradients are near zero, and the check could not tell rounding from a fault
_FEWEST_STEPS = 8  # of a case, with its checks


class Settings(BaseSettings):
    steps: Many[Annotated[str, one_of("step", STEPS)]] = STEPS
    causal: Switch = "both"
    shapes: Many[BatchShape] | None = None  # by default 2x8192
    caches: Many[BatchShape] | None = None  # for decoding; by default 64x4096
    heads: Annotated[Whole, Field(ge=1, le=256)] = 16  # of the forward and backward passes
    head_size: Annotated[Whole, Field(ge=8, le=256, multiple_of=8)] = 128
    dtype: Annotated[str, dtype_in("bf16", "fp16", "fp32")] | None = None  # by default bf16, and on a CPU fp32

    @model_validator(mode="after")
    def _can_be_checked(self) -> Self:
        for batch, tokens in self.shapes or ():
            if tokens < MIN_TOKENS:
                raise ValueError(f"{batch}x{tokens} is too small to check: a sequence needs {MIN_TOKENS} tokens")
        return self


def cases(settings: Settings, device: Device) -> Iterator[AttentionCase]:
    on_cpu = device.kind == "cpu"
    shapes = [(1, 512) if on_cpu else (2, 8192)] if settings.shapes is None else settings.shapes
    caches = [(4, 2048) if on_cpu else (64, 4096)] if settings.caches is None else settings.caches
    for step in (step for step in STEPS if step in settings.steps):
        for shape in dict.fromkeys(caches if step == "decode" else shapes):
            for is_causal in [False] if step == "decode" else positions(settings.causal):
                yield _case(settings, step, is_causal, shape, device)


def _case(settings: Settings, step: str, is_causal: bool, shape: tuple[int, int], device: Device) -> AttentionCase:
    dtype = settings.dtype or ("fp32" if device.kind == "cpu" else "bf16" if "bf16" in device.dtypes else "fp16")
    (batch, tokens), size = shape, settings.head_size
    heads, kv_heads = DECODE_HEADS if step == "decode" else (settings.heads, settings.heads)
    keys_bytes = batch * kv_heads * tokens * size * (4 if dtype == "fp32" else 2)
    case = AttentionCase(
        name=f"{step}{'-causal' if is_causal else ''}-{batch}x{tokens}-{heads}x{size}-{dtype}",
        timing=Burst(rest_s=0.15),
        dtype=dtype,
        memory_bytes=GIB + 14 * keys_bytes,  # with the gradients, and the library's copies of them in fp32
        skip=None if dtype in device.dtypes else f"{device.model} has no hardware for {dtype} matrix products",
        judging=Judging(spread=0.006),
        step=step,
        is_causal=is_causal,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        tokens=tokens,
        head_size=size,
    )
    case = replace(case, slowest_s=_FEWEST_STEPS * slowest_step_s(case.flops, dtype, device))
    if step != "decode":
        return case
    bound = {"unit": "GB/s", "peak_gb_per_s": device.memory_gb_per_s, "memory_bytes": GIB + 3 * keys_bytes}
    return replace(case, timing=Burst(rest_s=0.05), **bound)  # type: ignore[arg-type]


def warm_up(cases: list[AttentionCase], device: Device) -> None:
    from tasks.attention import workload  # noqa: F401


def rehearse(cases: list[AttentionCase], device: Device, away: Away) -> None:
    from tasks.attention.workload import rehearse

    with away():
        rehearse(cases, device)


def prepare(case: AttentionCase, device: Device) -> Workload:
    from tasks.attention.workload import workload

    return workload(case, device)
