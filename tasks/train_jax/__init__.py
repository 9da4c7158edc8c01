"""The `train-jax` family: training steps of a GPT of our own, on each device or over a node's devices together."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from tasks.settings import Count, Dimension, Whole, dtype_in, one_of
from tasks.shared import training
from tasks.shared.switches import Switch, positions
from tasks.shared.training import MIN_TOKENS
from tasks.spec import Away, Case, Device, Judging, Workload
from tasks.train_jax.description import Training

VERSION = 3
ESTIMATED_CASE_S, ESTIMATED_AHEAD_S = 14, 11.5  # each step is compiled

GPT2_SIZES = {"vocabulary": 50257, "width": 768, "layers": 12}
CPU_SIZES = {"vocabulary": 8192, "width": 256, "layers": 4}
HEAD_SIZE = 64
PARAMETERS_PER_TOKEN = 8  # of a step; with fewer, a model learns too little of one random batch for the check

_ALONE = Judging(spread=training.STEP_SPREAD, chart="mfu")
_TOGETHER = Judging(spread=0.02, bound_by="fabric", chart="mfu")  # each step waits for an all-reduce

_NORM_POSITIONS = one_of("place", ("before", "after"), {"pre": "before", "post": "after"})
_SCHEDULES = one_of(
    "schedule",
    ("cosine", "linear", "inverse-sqrt", "wsd"),
    {"inverse-square-root": "inverse-sqrt", "warmup-stable-decay": "wsd"},
)


class Settings(training.TimingSettings):
    # Sizes that are not set are GPT-2 124M's. A CPU gets a smaller model, unless one of these six is set.
    vocabulary: Annotated[Whole, Field(ge=64, le=2**20)] | None = None
    width: Annotated[Dimension, Field(ge=16)] | None = None
    layers: Annotated[Whole, Field(ge=1, le=128)] | None = None
    heads: Dimension | None = None  # by default of size 64
    kv_heads: Dimension | None = None  # by default as many as `heads`
    mlp_width: Dimension | None = None  # by default 4 × width, or for SwiGLU about two thirds of that
    positions: Annotated[str, one_of("positions", ("learned", "rotary"), {"rope": "rotary"})] = "learned"
    norm: Annotated[str, one_of("norm", ("layer", "rms"), {"layernorm": "layer", "rmsnorm": "rms"})] = "layer"
    norm_position: Annotated[str, _NORM_POSITIONS] = "before"
    activation: Annotated[str, one_of("activation", ("gelu", "swiglu"))] = "gelu"
    bias: bool = True
    tied_embeddings: bool = True
    dtype: Annotated[str, dtype_in("bf16", "fp16", "fp32")] | None = None  # by default the first that the device has
    param_dtype: Annotated[str, dtype_in("fp32", "bf16")] = "fp32"
    attention: Annotated[str, one_of("attention", ("fastest", "xla"))] = "fastest"

    optimizer: Annotated[str, one_of("optimizer", ("adamw", "adafactor", "lion"))] = "adamw"
    learning_rate: Annotated[float, Field(gt=0, le=0.003)] = 3e-4  # more may diverge, and fail a healthy device
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.1
    clip_norm: Annotated[float, Field(ge=0.01)] = 1
    schedule: Annotated[str, _SCHEDULES] = "cosine"
    schedule_warmup_steps: Count = 100
    schedule_steps: Count = 10_000

    sequence: Annotated[Dimension, Field(ge=2)] | None = None  # by default 1024, and on a CPU 128
    micro_batch: Dimension | None = None  # per device; by default it fills an accelerator, and is 4 on a CPU
    accumulation: Annotated[Whole, Field(ge=1, le=1024)] = 1  # micro-batches in a step
    data_parallel: Switch = "off"  # over the node's devices

    def sizes(self, on_cpu: bool) -> dict[str, int]:
        is_sized = any(getattr(self, key) for key in (*GPT2_SIZES, "heads", "kv_heads", "mlp_width"))
        defaults = CPU_SIZES if on_cpu and not is_sized else GPT2_SIZES
        sizes = {key: getattr(self, key) or size for key, size in defaults.items()}
        heads = self.heads or max(1, sizes["width"] // HEAD_SIZE)
        mlp_width = 4 * sizes["width"] if self.activation == "gelu" else -(-sizes["width"] // 48) * 128
        return sizes | {"heads": heads, "kv_heads": self.kv_heads or heads, "mlp_width": self.mlp_width or mlp_width}

    @model_validator(mode="after")
    def _describe_a_model(self) -> Self:
        width, heads, kv_heads = map(self.sizes(on_cpu=False).__getitem__, ("width", "heads", "kv_heads"))
        if width % heads or heads % kv_heads:
            raise ValueError(
                f"heads ({heads}) must divide width ({width}), and kv_heads ({kv_heads}) must divide heads"
            )
        if self.positions == "rotary" and width // heads % 2:
            raise ValueError(f"rotary positions need an even head size, not {width // heads}")
        if self.schedule_warmup_steps >= self.schedule_steps:
            raise ValueError("schedule_warmup_steps must be fewer than schedule_steps")
        if (self.micro_batch or 4) * (self.sequence or 128) < MIN_TOKENS:
            raise ValueError(f"micro_batch × sequence must be at least {MIN_TOKENS}")
        return self


PRESETS = {
    "quick": Settings(layers=2, vocabulary=8192),
    "standard": Settings(),
    "full": Settings(warmup_steps=20, steps=200, data_parallel="both"),
}


@dataclass(frozen=True, kw_only=True)
class GptCase(Case):
    training: Training
    devices: int


def cases(settings: Settings, device: Device) -> Iterator[GptCase]:
    described = describe(settings, device)
    baseline, slowest_s = None, training.slowest_step_s(described.flops_per_device, described.dtype, device)
    for devices in dict.fromkeys(device.node_devices if on else 1 for on in positions(settings.data_parallel)):
        name = "-".join([*_words(described), *([f"dp{devices}"] if devices > 1 else []), *settings.timing_words()])
        yield GptCase(
            name=name,
            unit="tokens/s",
            timing=settings.timing(slowest_s),
            slowest_s=training.UNTIMED_STEPS * slowest_s,
            framework="jax",
            implementation=f"{described.attention}-attention",
            dtype=described.dtype,
            memory_bytes=described.memory_bytes,
            baseline=baseline,
            skip=_why_not(described, devices, device),
            layout="node" if devices > 1 else "parallel",
            judging=_TOGETHER if devices > 1 else _ALONE,
            training=described,
            devices=devices,
        )
        baseline = name


def warm_up(cases: list[Case], device: Device) -> None:
    from tasks.train_jax import workload  # noqa: F401


def rehearse(cases: list[GptCase], device: Device, away: Away) -> None:
    from tasks.train_jax.workload import compile_ahead

    with away():
        compile_ahead(cases[0].training, device)


def prepare(case: GptCase, device: Device) -> Workload:
    from tasks.train_jax.workload import workload

    return workload(case.training, case.devices, device)


def describe(settings: Settings, device: Device) -> Training:
    """Fills in what the settings leave to the device."""
    on_cpu = device.kind == "cpu"
    values = {field.name: getattr(settings, field.name) for field in fields(Training) if field.name != "is_fused"}
    values.update(settings.sizes(on_cpu))
    halves = (dtype for dtype in ("bf16", "fp16") if dtype in device.dtypes and not on_cpu)
    values["dtype"] = settings.dtype or next(halves, "fp32")
    values["sequence"] = settings.sequence or (128 if on_cpu else 1024)
    described = Training(**values)
    if settings.attention == "fastest":
        is_fused = device.capability == (9, 0) and described.dtype == "bf16"
        described = replace(described, attention=_fastest_attention(described, device), is_fused=is_fused)

    def needs(batch: int) -> int:
        return replace(described, micro_batch=batch).memory_bytes

    by_default = 4 if on_cpu else training.filling_batch(needs, described.sequence, device)
    checkable = described.parameters // (PARAMETERS_PER_TOKEN * described.accumulation * described.sequence)
    return replace(described, micro_batch=settings.micro_batch or max(1, min(by_default, checkable)))


def _why_not(described: Training, devices: int, device: Device) -> str | None:
    dtype, most_tokens = described.dtype, described.parameters // PARAMETERS_PER_TOKEN
    if devices * described.tokens_per_device > most_tokens:
        return f"this model's loss can be checked on up to {most_tokens} tokens in a step: make the step smaller"
    if dtype not in (*device.dtypes, "fp32"):  # a TPU makes an fp32 product of several in bf16
        return f"{device.model} has no hardware for {dtype} matrix products"
    return "XLA has no fp16 attention for CPUs" if (dtype, device.kind) == ("fp16", "cpu") else None


def _fastest_attention(described: Training, device: Device) -> str:
    if described.dtype == "fp32" or described.sequence % 2:
        return "xla"
    if device.capability >= (8, 0) and described.head_size % 8 == 0 and described.head_size <= 128:
        return "cudnn"
    is_tiled = described.sequence % 128 == 0 and described.head_size in (64, 128, 256)
    return "splash" if device.kind == "tpu" and device.arch not in ("tpu-v2", "tpu-v3") and is_tiled else "xla"


def _words(t: Training) -> list[str]:
    """All that changes the rate: the main sizes, and whatever else is not as in GPT-2."""
    unusual = {
        f"h{t.heads}": t.heads * HEAD_SIZE != t.width,
        f"kv{t.kv_heads}": t.kv_heads != t.heads,
        f"mlp{t.mlp_width}": t.mlp_width != 4 * t.width,
        "rotary": t.positions == "rotary",
        "rms": t.norm == "rms",
        "postnorm": t.norm_position == "after",
        "swiglu": t.activation == "swiglu",
        "nobias": not t.bias,
        "untied": not t.tied_embeddings,
        "bf16params": t.param_dtype == "bf16",
        t.optimizer: t.optimizer != "adamw",
        f"accum{t.accumulation}": t.accumulation > 1,
    }
    model = ["gpt", f"l{t.layers}d{t.width}v{t.vocabulary}", *(word for word, holds in unusual.items() if holds)]
    return [*model, f"{t.micro_batch}x{t.sequence}", t.dtype, t.attention]
