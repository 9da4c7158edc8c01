"""The `train-torch` family: training steps of a transformers language model, on one device or on many."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from tasks.settings import Many, one_of
from tasks.shared import training
from tasks.shared.model_settings import BatchShape, ModelName
from tasks.shared.ranks import SLOWEST_BYTES_PER_S, why_no_ranks
from tasks.shared.training import MIN_TOKENS, UNTIMED_STEPS
from tasks.spec import Away, Device, Judging, Sustained, Workload
from tasks.train_torch.case import FILL_SEQUENCE, ParallelCase, TrainingCase
from tasks.train_torch.sizes import GPT2, needed_bytes, step_flops

VERSION = 2
KINDS = ("cuda", "rocm", "cpu")
ESTIMATED_IMPORT_S, ESTIMATED_CASE_S = 7, 4.5  # each case builds a model, and some compile it
ESTIMATED_AHEAD_S = 13

MODE_DTYPES = {"fp32": "fp32", "amp": "fp16", "tuned": "bf16"}  # the slowest first
LIGHT_TOKENS = 8 * 128  # an eager step of GPT-2 on so few leaves a GPU far below its power limit

_TUNED = Judging(spread=training.STEP_SPREAD, chart="mfu")
# The host's CPU sets the pace of the other modes: over six runs, a healthy H100's rate varied by 17%.
_EAGER = Judging(spread=0.15, bound_by="host", chart="mfu")
# Others share the network. Each rank's own time tells a slow device from a slow fabric.
_PARALLEL = Judging(spread=0.05, bound_by="fabric")
PARALLEL_STEPS = 10  # they are counted, which keeps the ranks together


class Settings(training.TimingSettings):
    model: ModelName | None = None  # by default GPT-2 124M, with no download
    pretrained: bool = False  # load the model's weights; otherwise they are random
    modes: Many[Annotated[str, one_of("mode", MODE_DTYPES)]] | None = None  # by default all, and on a CPU fp32
    shapes: Many[BatchShape] | None = None  # by default 8x128
    # Which of the modes also train on the batch that fills a GPU.
    fill: Annotated[str, one_of("choice", ("fastest", "all", "none"), {"no": "none", "false": "none"})] = "fastest"
    dropout: Annotated[float, Field(ge=0, le=0.3)] = 0  # replaces every dropout rate of the model
    # Also train on all of a host's GPUs together, and on all like hosts.
    parallel: Many[Annotated[str, one_of("strategy", ("ddp", "fsdp"))]] = ()

    @model_validator(mode="after")
    def _suit_the_model(self) -> Self:
        if self.pretrained and not self.model:
            raise ValueError("pretrained needs a model, such as model=openai-community/gpt2")
        for batch, sequence in self.shapes or ():
            if batch * sequence < MIN_TOKENS or sequence < 2:
                raise ValueError(f"{batch}x{sequence} is too small: it needs {MIN_TOKENS} tokens, in sequences of 2")
            if not self.model and sequence > GPT2.positions:
                raise ValueError(f"GPT-2 takes sequences of up to {GPT2.positions} tokens, not {sequence}")
        return self


PRESETS = {
    "quick": Settings(modes=("fp32",), fill="none"),
    "standard": Settings(),
    "full": Settings(fill="all", warmup_steps=5, steps=50),
}


def cases(settings: Settings, device: Device) -> Iterator[TrainingCase]:
    on_cpu = device.kind == "cpu"
    wanted = (["fp32"] if on_cpu else MODE_DTYPES) if settings.modes is None else settings.modes
    modes = [mode for mode in MODE_DTYPES if mode in wanted]
    shapes = [(1, 64) if on_cpu else (8, 128)] if settings.shapes is None else settings.shapes
    runs: list[tuple[tuple[int, int] | None, str]] = [(shape, mode) for shape in shapes for mode in modes]
    if not on_cpu:
        fastest = [mode for mode in modes if MODE_DTYPES[mode] in device.dtypes][-1:]
        for mode in {"fastest": fastest, "all": modes, "none": []}[settings.fill]:
            needs = functools.partial(needed_bytes, GPT2, mode, sequence=FILL_SEQUENCE)
            batch = training.filling_batch(needs, FILL_SEQUENCE, device)
            runs.append((None if settings.model else (batch, FILL_SEQUENCE), mode))

    previous: dict[tuple[int, int] | None, str] = {}  # each mode is compared with the one before it
    for shape, mode in dict.fromkeys(runs):
        case = _case(settings, shape, mode, previous.get(shape) if shape else None, device)
        previous[shape] = case.name
        yield case
    for strategy in dict.fromkeys(settings.parallel):
        yield from _parallel_cases(settings, strategy, device)


def _parallel_cases(settings: Settings, strategy: str, device: Device) -> Iterator[ParallelCase]:
    on_cpu, count = device.kind == "cpu", device.node_devices
    needs = functools.partial(needed_bytes, GPT2, "amp", sequence=FILL_SEQUENCE)
    filling = (4, 128) if on_cpu else (training.filling_batch(needs, FILL_SEQUENCE, device), FILL_SEQUENCE)
    by_default = None if settings.model and not on_cpu else filling  # only the node knows a named model's size
    shape = settings.shapes[0] if settings.shapes else by_default
    dtype, mode = ("bf16", "amp") if "bf16" in device.dtypes and not on_cpu else ("fp32", "fp32")
    steps, warmup_steps = settings.steps or PARALLEL_STEPS, settings.warmup_steps
    slowest_s = training.slowest_step_s(step_flops(GPT2, *shape or filling), dtype, device)
    slowest_s += 12 * GPT2.parameters / SLOWEST_BYTES_PER_S  # FSDP sends the weights twice, and the gradients once
    stem = "-".join([*_model_words(settings, shape, "gpt2-3m" if on_cpu else "gpt2-124m"), dtype, strategy])
    case = ParallelCase(
        name=f"{stem}-{count}",
        unit="tokens/s",
        timing=Sustained((warmup_steps + UNTIMED_STEPS) * slowest_s, steps * slowest_s, warmup_steps, steps),
        implementation=strategy,
        dtype=dtype,
        memory_bytes=None if settings.model or on_cpu else needed_bytes(GPT2, mode, *shape or filling),
        skip=why_no_ranks(device),
        layout="ranks",
        keeps_ranks=True,
        judging=replace(_EAGER, chart=None) if _is_light(settings, shape) and not on_cpu else _PARALLEL,
        model=settings.model,
        pretrained=settings.pretrained,
        dropout=settings.dropout,
        mode=mode,
        batch_shape=shape,
    )
    if count > 1 or device.fleet_hosts == 1:
        yield case if count > 1 else replace(case, skip="the run has no second device of this model")
    if device.fleet_hosts > 1:  # hosts work together by a case's name, so it holds their model
        yield replace(case, name=f"fleet-{case.name}-{'cpu' if on_cpu else device.model}", layout="fleet")


def _is_light(settings: Settings, shape: tuple[int, int] | None) -> bool:
    return not settings.model and bool(shape and math.prod(shape) <= LIGHT_TOKENS)


def warm_up(cases: list[TrainingCase], device: Device) -> None:
    from tasks.train_torch import workload

    if any(not case.model for case in cases):
        from transformers import GPT2LMHeadModel  # noqa: F401
    if any(case.mode == "tuned" for case in cases):
        workload.inductor.load_compiler()


def rehearse(cases: list[TrainingCase], device: Device, away: Away) -> None:
    from tasks.train_torch.workload import rehearse

    # For a model of other sizes, the compiler would time paddings on the device.
    rehearse([case for case in cases if case.mode == "tuned" and not case.model], device, away)


def prepare(case: TrainingCase, device: Device) -> Workload:
    if isinstance(case, ParallelCase):
        from tasks.train_torch import parallel

        return parallel.workload(case, device)
    from tasks.train_torch.workload import workload

    return workload(case, device)


def _model_words(settings: Settings, shape: tuple[int, int] | None, built_in: str) -> list[str]:
    return [
        settings.model or built_in,
        *(["pretrained"] if settings.pretrained else []),
        *([f"dropout{settings.dropout:g}"] if settings.dropout else []),
        "{}x{}".format(*shape) if shape else "fill",
    ]


def _case(
    settings: Settings, shape: tuple[int, int] | None, mode: str, baseline: str | None, device: Device
) -> TrainingCase:
    dtype = MODE_DTYPES[mode]
    words = [*_model_words(settings, shape, "gpt2-124m"), mode, *settings.timing_words()]
    # Only the node knows a named model's size, so GPT-2's stands in.
    flops = step_flops(GPT2, *shape or (training.BATCH_TOKENS // FILL_SEQUENCE, FILL_SEQUENCE))
    is_light = mode != "tuned" and _is_light(settings, shape)
    slowest_s = training.slowest_step_s(flops, dtype, device)
    return TrainingCase(
        name="-".join(words),
        unit="tokens/s",
        timing=settings.timing(slowest_s, is_light),
        slowest_s=UNTIMED_STEPS * slowest_s,
        implementation=mode,
        dtype=dtype,
        memory_bytes=needed_bytes(GPT2, mode, *shape) if shape and not settings.model else None,
        baseline=baseline,
        skip=None if dtype in device.dtypes else f"{device.model} has no hardware for {dtype} matrix products",
        judging=_TUNED if mode == "tuned" else _EAGER,
        model=settings.model,
        pretrained=settings.pretrained,
        dropout=settings.dropout,
        mode=mode,
        batch_shape=shape,
    )
