"""The `float8` family: forward and backward of a linear layer as torchao's float8 linear, beside the same in bf16."""

import fnmatch
import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from tasks.float8.case import CHECKED_ELEMENTS, LinearCase, Recipe
from tasks.settings import MAX_DIMENSION, BaseSettings, Count, Many, Names, Seconds, Shape, fold, one_of, resolve_name
from tasks.shared.products import product_spread
from tasks.shared.switches import Switch, positions
from tasks.spec import Away, Device, Judging, Sustained, Workload

VERSION = 1
KINDS = ("cuda", "rocm", "cpu")
ESTIMATED_IMPORT_S, ESTIMATED_CASE_S = 8, 3  # each case is compiled
ESTIMATED_AHEAD_S = 5

Sizes = tuple[int, int, int]  # M, K, N: tokens, input features, output features


def _by_size(shapes: Any) -> dict[str, Sizes]:
    return {"x".join(map(str, sizes)): sizes for sizes in shapes}


# Llama 2 70B's layers, each split over eight devices, at 4 sequences of 4096 tokens.
LLAMA: dict[str, Sizes] = {
    "attn.wqkv": (16384, 8192, 1280),
    "attn.w0": (16384, 1024, 8192),
    "ffn.w13": (16384, 8192, 7168),
    "ffn.w2": (16384, 3584, 8192),
}
_POWERS = [2**n for n in range(10, 15)]
SHAPE_SETS = {
    "llama": LLAMA,
    "pow2": _by_size((n, n, n) for n in _POWERS),
    "pow2_extended": _by_size((n, n, n) for n in sorted(_POWERS + [3 * n // 2 for n in _POWERS])),
    "sweep": _by_size(itertools.product([2**n for n in range(8, 16)], repeat=3)),
}


def _set_or_shape(given: Any) -> str:
    if isinstance(given, str) and not given.strip()[:1].isdigit():
        return resolve_name(given, [*SHAPE_SETS, *LLAMA], "shape or set of shapes")
    try:
        m, k, n = TypeAdapter(Shape).validate_python(given)
    except ValidationError:
        raise ValueError(f"{given!r} is not a shape: write MxKxN, with sizes up to {MAX_DIMENSION}") from None
    if isinstance(given, Mapping):  # `Shape` puts named sizes in the order M, N, K
        k, n = n, k
    if m % 16 or k % 16 or n % 16:
        raise ValueError(f"float8 needs sizes that are multiples of 16, not {m}x{k}x{n}")
    return f"{m}x{k}x{n}"


ScalingType = Annotated[str, one_of("scaling type", ("dynamic", "disabled"))]


class Settings(BaseSettings):
    # Sets, single layers of `llama`, and MxKxN. By default ffn.w13, or with a filter all of `llama`.
    shapes: Many[Annotated[str, BeforeValidator(_set_or_shape)]] | None = None
    filter: Names = ()  # globs of shape names
    limit: Count | None = None  # of float8 cases; each brings its bf16 case along
    compile: bool = True
    fast_accum: Switch = "on"  # in all three products
    scaling: Annotated[str, one_of("scaling", ("tensorwise", "rowwise"), {"axiswise": "rowwise"})] = "tensorwise"
    scaling_type_input: ScalingType = "dynamic"
    scaling_type_weight: ScalingType = "dynamic"
    scaling_type_grad_output: ScalingType = "dynamic"
    emulate: bool = False  # round to float8 and multiply in fp32, on any hardware
    measure_s: Annotated[Seconds, Field(gt=0)] = 1  # after half as long to settle

    def disabled(self) -> list[str]:
        operands = ("input", "weight", "grad_output")
        return [operand for operand in operands if getattr(self, f"scaling_type_{operand}") == "disabled"]

    def chosen_shapes(self) -> dict[str, Sizes]:
        shapes: dict[Sizes, str] = {}
        for entry in ["llama" if self.filter else "ffn.w13"] if self.shapes is None else self.shapes:
            if entry in SHAPE_SETS:
                named = SHAPE_SETS[entry]
            else:
                named = {entry: LLAMA.get(entry) or TypeAdapter(Shape).validate_python(entry)}
            for name, sizes in named.items():
                if any(fnmatch.fnmatchcase(name, fold(glob)) for glob in self.filter or ["*"]):
                    shapes.setdefault(sizes, name)
        return {name: sizes for sizes, name in shapes.items()}

    @model_validator(mode="after")
    def _leave_something_to_measure(self) -> Self:
        if len(self.disabled()) > 1:
            raise ValueError("with two scaling types disabled, no product is left in float8: disable one at most")
        if self.filter and not self.chosen_shapes():
            raise ValueError(f"the filter {', '.join(self.filter)} matches no shape, such as ffn.w13 or 1024x1024x1024")
        return self


PRESETS = {
    "quick": Settings(measure_s=0.5),
    "standard": Settings(),
    "full": Settings(shapes=("llama",), fast_accum="both", measure_s=2),
}


def cases(settings: Settings, device: Device) -> Iterator[LinearCase]:
    disabled = next(iter(settings.disabled()), None)
    recipes = [Recipe(settings.scaling, fast, disabled, settings.emulate) for fast in positions(settings.fast_accum)]
    pairs = itertools.product(settings.chosen_shapes().items(), recipes)
    for (name, sizes), recipe in itertools.islice(pairs, settings.limit):
        if recipe is recipes[0]:
            plain = _case(name, sizes, None, None, settings, device)
            yield plain
        yield _case(name, sizes, recipe, plain.name, settings, device)


def warm_up(cases: list[LinearCase], device: Device) -> None:
    from tasks.float8 import layer

    if any(case.compiled for case in cases):
        layer.inductor.load_compiler()


def rehearse(cases: list[LinearCase], device: Device, away: Away) -> None:
    from tasks.float8 import layer

    compiled = {case.name: case for case in cases if case.compiled}
    layer.inductor.rehearse(compiled, lambda name: layer.workload(compiled[name], device).step(), away)


def prepare(case: LinearCase, device: Device) -> Workload:
    from tasks.float8 import layer

    return layer.workload(case, device)


def _case(
    name: str, sizes: Sizes, recipe: Recipe | None, baseline: str | None, settings: Settings, device: Device
) -> LinearCase:
    m, k, n = sizes
    words = [*([name] if name in LLAMA else []), f"m{m}k{k}n{n}", *(recipe.words() if recipe else ["bf16"])]
    is_emulated = bool(recipe and recipe.emulate)
    # Each operand has a result of its size, twice while a CUDA graph is recorded, and two float8 copies. Without the
    # compiler, casts go through fp32.
    bytes_per_element = 10 if settings.compile and not settings.emulate else 20
    can_run = "fp8" in device.dtypes or settings.emulate
    # Uncompiled, the host's CPU sets the pace: over six runs, a healthy H100's rate varied by 17%.
    judging = (
        Judging(spread=product_spread(sizes), chart="speedup")
        if settings.compile
        else Judging(spread=0.15, bound_by="host", chart="speedup")
    )
    return LinearCase(
        name="-".join([*words, "compiled" if settings.compile else "eager"]),
        timing=Sustained(0.5 * settings.measure_s, settings.measure_s),
        implementation="torchao" if recipe else "torch",
        dtype="fp8" if recipe else "bf16",
        peak_dtype="fp32" if is_emulated else None,
        shape=(m, n, k),
        memory_bytes=bytes_per_element * (m * k + k * n + m * n) + 32 * CHECKED_ELEMENTS,
        baseline=baseline,
        skip=None if can_run else f"{device.model} has no hardware for fp8 matrix products",
        judging=judging,
        recipe=recipe,
        compiled=settings.compile,
    )
