"""Repeats one step of inference on random weights, and checks its logits against transformers'."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig

from tasks.inference.case import InferenceCase
from tasks.inference.library import Library
from tasks.inference.shapes import BUILT_IN, CHECKED, Sizes, sizes_of
from tasks.shared import graphs, models
from tasks.shared.training import usable_bytes
from tasks.spec import GIB, Away, Device, Unavailable, Unsupported, Workload, WrongResult

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
# Of a sequence's logits, relative to their norm. Unrelated logits differ by 1.4.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.08, "fp8": 0.4}
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_built: dict[tuple[str, torch.dtype], Any] = {}


@torch.no_grad()
def workload(case: InferenceCase, device: Device) -> Workload:
    named = None if case.model in BUILT_IN else case.model
    with models.blaming_a_named_model(named, f"run {case.model}"):
        sizes = _sizes_if_it_fits(case, device) if named else sizes_of(case.model)
        model = _model(case.model, TORCH_DTYPES[case.dtype or ""], device)
        text, runner = _text(case, sizes, model), _runner(case, model, device)
        step, cache_bytes = _step(case, runner, text)
        expected = _reference(model, text)
        step, uses_graph = _recorded_if_possible(step, device)
    checked = case.batch if len(text) <= CHECKED else CHECKED  # copies of the checked sequences are checked too
    logits = _Logits(
        case, expected[torch.arange(checked) % CHECKED], is_exact=not named and device.kind != "cpu", is_ours=not named
    )
    reads_known_weights = case.is_decode and (case.batch == 1 or not sizes.has_experts)

    @torch.no_grad()
    def timed_step() -> None:
        logits.latest = step()

    return Workload(
        step=timed_step,
        check=logits.check,
        flops=(sizes.decode_flops if case.is_decode else sizes.prefill_flops)(case.batch, case.tokens),
        bytes=sizes.weight_bytes(case.dtype or "") + cache_bytes if reads_known_weights else None,
        items=case.step_tokens,
        details=lambda: {"engine": runner.name, "cuda_graph": uses_graph, "logit_error": logits.error},
    )


class _Logits:
    def __init__(self, case: InferenceCase, expected: torch.Tensor, is_exact: bool, is_ours: bool) -> None:
        """`is_exact` says that every step must give the same bits, and `is_ours` that the model is a built-in one."""
        self._case, self._expected, self._is_exact, self._is_ours = case, expected, is_exact, is_ours
        self._first: torch.Tensor | None = None
        self.latest, self.error = torch.empty(0), math.nan

    def check(self) -> None:
        checked, expected = self.latest[: len(self._expected)], self._expected
        self.error = ((checked - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        if not self.error <= TOLERANCES[self._case.dtype or ""]:
            trouble = f"the logits differ from transformers' by {self.error:.1%} of their size"
            if self._first is None and not self._is_ours:
                raise Unavailable(f"{trouble}, which rounding alone may cause in {self._case.model}: try fp32")
            raise WrongResult(trouble)
        if self._first is None:
            self._first = self.latest.clone()
        if self._is_exact and (differing := int((self.latest != self._first).sum())):
            raise WrongResult(f"{differing:,} logits differ between two steps on the same input")
        self.latest.fill_(math.nan)


def _model(name: str, dtype: torch.dtype, device: Device) -> Any:
    """The last one is kept for the next case."""
    if (name, dtype) in _built:
        return _built[name, dtype]
    _built.clear()
    config = _config(name)
    torch.manual_seed(0)
    model = _built[name, dtype] = models.build(config, None, device.torch_device, dtype).eval().requires_grad_(False)
    if config.model_type in ("llama", "mistral"):
        _damp(model.model)
    return model


def _damp(decoder: Any) -> None:
    """As transformers draws them, deep random layers amplify rounding until two right results differ by 7% in bf16,
    and by 65% in fp8. In a trained model each layer adds only a little to what the embedding began."""
    decoder.embed_tokens.weight.normal_()
    for layer in decoder.layers:
        layer.mlp.down_proj.weight.mul_((2 * len(decoder.layers)) ** -0.5)


def _config(name: str, **changes: int) -> Any:
    if name not in BUILT_IN:
        return models.load_config(name, 0)
    return LlamaConfig(**BUILT_IN[name] | changes, max_position_embeddings=2**18, use_cache=False)


def _sizes_if_it_fits(case: InferenceCase, device: Device) -> Sizes:
    """Of a named model. A host would kill a process that outgrew its memory, and that would read as a crash."""
    config = _config(case.model)
    read, text = models.read_sizes(config), config.get_text_config()
    if case.tokens + case.is_decode > read.positions:
        raise Unsupported(f"{case.model} takes sequences of up to {read.positions} tokens")
    heads = getattr(text, "num_attention_heads", None) or 1
    sizes = Sizes(
        parameters=read.parameters,
        layer_weights=read.matrix_weights - read.head_weights,
        head_weights=read.head_weights,
        attention_width=read.attention_width,
        heads=heads,
        kv_heads=getattr(text, "num_key_value_heads", None) or heads,
        activations=1.5 * read.activations / getattr(text, "num_hidden_layers", 1),  # with its gates and norms
        window=getattr(text, "sliding_window", None) or 0,
        sliding_share=models.sliding_share(text),
        has_experts=bool(getattr(text, "num_experts_per_tok", None)),
    )
    needed = sizes.needed_bytes(case.dtype or "", case.batch, case.tokens, case.is_decode, device.kind == "cpu")
    if needed > (usable := usable_bytes(device)):
        raise Unsupported(f"needs {needed / GIB:.1f} GiB, and {usable / GIB:.1f} GiB are usable")
    return sizes


def _text(case: InferenceCase, sizes: Sizes, model: Any) -> torch.Tensor:
    """Each copy of a sequence that a batch repeats gets its own place in the cache."""
    shape = (sizes.prompts(case.batch, case.is_decode), case.tokens + case.is_decode)
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).to(model.device)


def _reference(model: Any, text: torch.Tensor) -> torch.Tensor:
    """With no cache, and another attention kernel than the fastest."""
    with sdpa_kernel(_NOT_CUDNN if text.is_cuda else SDPBackend.MATH):
        return model(input_ids=text[:CHECKED], logits_to_keep=1).logits[:, -1].float()


def _runner(case: InferenceCase, model: Any, device: Device) -> Any:
    if device.kind == "cuda" and case.dtype != "fp32":
        from tasks.inference import engine, products

        if engine.suits(model.config, device.capability):
            fastest = {
                case.step_tokens: products.fastest(model.config, case.dtype or "", case.step_tokens, model.device)
            }
            return engine.Engine(model, case.dtype == "fp8", case.batch, case.tokens + case.is_decode, fastest)
    if case.dtype == "fp8":
        raise Unsupported("fp8 is measured only on models that are built like Llama")
    return Library(model, case.batch)


def _step(case: InferenceCase, runner: Any, text: torch.Tensor) -> tuple[Callable[[], torch.Tensor], int]:
    """With the bytes of the cache that it reads. Every step of decoding is the one that follows the prompts."""
    if not case.is_decode:
        return lambda: runner.prefill(text), 0
    cache_bytes = runner.fill_cache(text[:, :-1].contiguous())
    tokens = text[torch.arange(case.batch, device=text.device) % len(text), -1:]
    return lambda: runner.decode(tokens, case.tokens), cache_bytes


def _recorded_if_possible(step: Callable[[], torch.Tensor], device: Device) -> tuple[Callable[[], torch.Tensor], bool]:
    if device.kind == "cpu":
        return step, False
    with graphs.noting_waits() as waits:
        step()
    return (step, False) if waits else (graphs.Recorded(step), True)


def compile_ahead(cases: list[InferenceCase], device: Device) -> None:
    for case in cases:
        if case.model in BUILT_IN and device.kind == "cuda":
            from tasks.inference import products

            products.compile_ahead(
                _config(case.model), case.dtype or "", case.step_tokens, device.capability, device.cores or 0
            )


@torch.no_grad()
def rehearse(cases: list[InferenceCase], device: Device, away: Away) -> None:
    """Builds each step's kernels on two layers of the model, away from the device."""
    for case in cases:
        if case.model in BUILT_IN and device.kind == "cuda":
            config = _config(case.model, num_hidden_layers=2)
            model = models.build(config, None, "cuda", TORCH_DTYPES[case.dtype or ""]).eval()
            text, runner = _text(case, sizes_of(case.model), model), _runner(case, model, device)
            _reference(model, text)
            with away(), graphs.not_running():
                _step(case, runner, text)[0]()
