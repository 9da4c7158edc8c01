"""The `inference` family: a language model reads prompts (prefill), and adds one token to each (decode)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from tasks.inference.case import InferenceCase
from tasks.inference.shapes import BUILT_IN, sizes_of
from tasks.settings import BaseSettings, Many, Seconds, dtype_in
from tasks.shared.model_settings import BatchShape, ModelName
from tasks.shared.training import slowest_step_s, usable_bytes
from tasks.spec import Away, Device, Judging, Sustained, Workload

VERSION = 1
KINDS = ("cuda", "rocm", "cpu")
ESTIMATED_IMPORT_S, ESTIMATED_CASE_S = 7, 1
ESTIMATED_AHEAD_S = 2

PREFILL, DECODE, SMALL = [(4, 2048)], [(1, 1024), (64, 1024)], [(1, 128)]
_FP8_FROM = (8, 9)
_POWER_SWING_S = 1.05
_FEWEST_STEPS = 8  # of a case, with its reference and its settling


class Settings(BaseSettings):
    model: ModelName | None = None  # by default the largest built-in one that fits
    dtypes: Many[Annotated[str, dtype_in("bf16", "fp8", "fp16", "fp32")]] | None = None  # by default the 16-bit type
    also_fp8: bool = False
    prefill: Many[BatchShape] | None = None
    decode: Many[BatchShape] | None = None  # the batch, and the tokens that each sequence has in the cache
    measure_s: Annotated[Seconds, Field(gt=0)] = 0.6


PRESETS = {"full": Settings(also_fp8=True, measure_s=1.5)}


def cases(settings: Settings, device: Device) -> Iterator[InferenceCase]:
    on_cpu = device.kind == "cpu"
    usual = "fp32" if on_cpu else "bf16" if "bf16" in device.dtypes else "fp16"
    model = settings.model or _default_model(device)
    # Only the node knows a named model's size, so the largest of ours stands in, and it may have experts.
    sizes = sizes_of(model) if model in BUILT_IN else replace(sizes_of("llama-8b"), has_experts=True)
    work = [(False, shape) for shape in (SMALL if on_cpu else PREFILL) if settings.prefill is None]
    work += [(False, shape) for shape in settings.prefill or ()]
    work += [(True, shape) for shape in (SMALL if on_cpu else DECODE) if settings.decode is None]
    work += [(True, shape) for shape in settings.decode or ()]
    dtypes = [usual] if settings.dtypes is None else list(settings.dtypes)
    for dtype in dict.fromkeys([*dtypes, "fp8"] if settings.also_fp8 else dtypes):
        is_ours = device.kind == "cuda" and device.capability >= (8, 0) and model in BUILT_IN and dtype != "fp32"
        for is_decode, (batch, tokens) in dict.fromkeys(work):
            flops = sizes.prefill_flops(sizes.prompts(batch, is_decode), tokens)
            needed_bytes = sizes.needed_bytes(dtype, batch, tokens, is_decode, on_cpu)
            yield InferenceCase(
                name=f"{'decode' if is_decode else 'prefill'}-{model}-{batch}x{tokens}-{dtype}",
                unit="tokens/s",
                timing=_timing(settings.measure_s, is_power_bound=not (is_decode or on_cpu)),
                slowest_s=_FEWEST_STEPS * slowest_step_s(flops, dtype, device),
                dtype=dtype,
                peak_gb_per_s=device.memory_gb_per_s if is_decode else None,
                memory_bytes=needed_bytes if model in BUILT_IN else None,
                skip=_why_not(dtype, device),
                # Only the node knows whether another model's step can be recorded. If not, the host sets the pace.
                judging=Judging(spread=0.006 if is_ours else None, chart="mfu"),
                model=model,
                is_decode=is_decode,
                batch=batch,
                tokens=tokens,
            )


def _timing(measure_s: float, is_power_bound: bool) -> Sustained:
    """At its power limit an H100 swings between clocks 12% apart, so a part of a swing would not repeat. The load
    lasts at least twice `measure_s`, since the card averages its power over a second."""
    if is_power_bound:
        return Sustained(settle_s=measure_s / 2, measure_s=math.ceil(1.5 * measure_s / _POWER_SWING_S) * _POWER_SWING_S)
    return Sustained(settle_s=measure_s, measure_s=measure_s)


def _default_model(device: Device) -> str:
    if device.kind == "cpu":
        return "llama-20m"
    fits = sizes_of("llama-8b").needed_bytes("fp8", *DECODE[-1], is_decode=True) <= usable_bytes(device)
    return "llama-8b" if fits else "llama-1b"


def _why_not(dtype: str, device: Device) -> str | None:
    if dtype not in device.dtypes:
        return f"{device.model} has no hardware for {dtype} matrix products"
    return "our fp8 kernels are for NVIDIA GPUs" if dtype == "fp8" and device.capability < _FP8_FROM else None


def warm_up(cases: list[InferenceCase], device: Device) -> None:
    from transformers import LlamaForCausalLM  # noqa: F401

    from tasks.inference.workload import compile_ahead

    compile_ahead(cases, device)


def rehearse(cases: list[InferenceCase], device: Device, away: Away) -> None:
    from tasks.inference.workload import rehearse

    rehearse(cases, device, away)


def prepare(case: InferenceCase, device: Device) -> Workload:
    from tasks.inference.workload import workload

    return workload(case, device)
