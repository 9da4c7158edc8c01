"""Builds a transformers causal language model without running any code of its authors, and reads its sizes."""

import copy
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tasks.shared.faults import is_device_fault
from tasks.shared.model_settings import ModelSizes
from tasks.spec import Unavailable, Unsupported, WrongResult


def load_config(name: str | None, dropout: float) -> PreTrainedConfig:
    if name and Path(name).is_absolute() and not Path(name, "config.json").is_file():
        raise Unavailable(f"{name} has no config.json on this host: put the model's folder on every node")
    config = AutoConfig.from_pretrained(name, trust_remote_code=False) if name else GPT2Config()
    text = config.get_text_config()
    for key, value in text.to_dict().items():
        if re.search(r"dropout|pdrop", key) and type(value) in (int, float):
            setattr(text, key, dropout)
        elif key == "layerdrop":  # a layer that is skipped would still be counted
            text.layerdrop = 0.0
        elif key == "is_decoder":  # BERT and its kin would see the tokens that they are to predict
            text.is_decoder = True
    text.use_cache = False
    return config


def build(
    config: PreTrainedConfig, weights_of: str | None, torch_device: str, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    # A config may name an attention kernel on the hub, which is remote code too.
    options = {"dtype": dtype, "trust_remote_code": False, "attn_implementation": None}
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = None
    if weights_of:
        return AutoModelForCausalLM.from_pretrained(weights_of, config=config, **options).to(torch_device).train()
    with torch.device(torch_device):
        return AutoModelForCausalLM.from_config(config, **options).train()


def read_sizes(config: PreTrainedConfig) -> ModelSizes:
    model = build(config, None, "meta")
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    # Of a model that also takes images, only the text decoder runs.
    decoder = model if text is model.config else model.get_decoder()
    matrix_weights, activations = float(head.weight.numel()), 0.0
    for name, module in decoder.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if (
            weight is not None
            and weight.ndim == 2
            and module is not head
            and not isinstance(module, torch.nn.Embedding)
        ):
            matrix_weights += weight.numel()
            activations += weight.shape[1] if isinstance(module, Conv1D) else weight.shape[0]
        elif name.endswith("experts") or type(module).__name__.endswith("Experts"):
            # One matrix for each expert, of which a token meets a few.
            for stack in (each for each in module.parameters(recurse=False) if each.ndim == 3):
                matrix_weights += text.num_experts_per_tok * stack[0].numel()
                activations += text.num_experts_per_tok * max(stack[0].shape)
    return ModelSizes(
        parameters=model.num_parameters(),
        matrix_weights=matrix_weights,
        head_weights=head.weight.numel(),
        attention_width=_attention_width(text),
        activations=activations,
        vocabulary=text.vocab_size,
        positions=getattr(text, "max_position_embeddings", None) or sys.maxsize,
    )


def sliding_share(text: PreTrainedConfig) -> float:
    """Of the layers with attention, those that look only within a window."""
    kinds = _attention_layers(text) if getattr(text, "sliding_window", None) else []
    return kinds.count("sliding_attention") / len(kinds) if kinds else 0


def _attention_layers(text: PreTrainedConfig) -> list[str]:
    usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    kinds = getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers
    return [kind for kind in kinds if kind.endswith("attention") and kind != "linear_attention"]


def _attention_width(text: PreTrainedConfig) -> int:
    if not (heads := getattr(text, "num_attention_heads", None)):
        return 0
    layers = len(_attention_layers(text))
    latent = [getattr(text, f"{part}_head_dim", None) for part in ("qk_nope", "qk_rope", "v")]
    if None not in latent:  # there, `head_dim` is only the rotated part of a key, and values have a size of their own
        return layers * heads * sum(filter(None, latent)) // 2
    return layers * heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)


@contextmanager
def blaming_a_named_model(name: str | None, work: str) -> Iterator[None]:
    """A model that cannot be fetched, built or run says nothing about the device."""
    try:
        yield
    except (Unavailable, Unsupported, WrongResult):
        raise
    except Exception as error:
        if not name or is_device_fault(error):
            raise
        reason = "it needs remote code, which is never run" if "trust_remote_code" in str(error) else str(error)
        raise Unavailable(f"cannot {work}: {' '.join(reason.split())[:300]}") from error
