"""The built-in models, and what a step of inference costs on any model."""

from dataclasses import dataclass
from typing import Any

from tasks.shared.training import FRAMEWORK_BYTES

# From the config.json of meta-llama/Llama-3.1-8B and Llama-3.2-1B. The smallest is our own, for CPUs.
_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
BUILT_IN: dict[str, dict[str, Any]] = {
    "llama-8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "llama-1b": _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "llama-20m": {"vocab_size": 8192, "num_attention_heads": 8, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    | {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4},
}
CHECKED = 2  # sequences of a batch that transformers computes too
VALUE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    layer_weights: float  # that one token meets in the layers' matrix products
    head_weights: int  # of the product that gives the logits, which is never in fp8
    attention_width: int  # heads × head size, summed over the layers

    def prefill_flops(self, batch: int, tokens: int) -> float:
        """Causal attention counts as half, and only a prompt's last token gets logits."""
        return 2 * batch * (tokens * self.layer_weights + tokens**2 * self.attention_width + self.head_weights)

    def decode_flops(self, batch: int, tokens: int) -> float:
        return 2 * batch * (self.layer_weights + 2 * tokens * self.attention_width + self.head_weights)

    def weight_bytes(self, dtype: str) -> float:
        return self.layer_weights * VALUE_BYTES[dtype] + self.head_weights * max(VALUE_BYTES[dtype], 2)


def sizes_of(name: str) -> Sizes:
    config = BUILT_IN[name]
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    cached = 2 * width * config["num_key_value_heads"] // config["num_attention_heads"]
    return Sizes(
        layer_weights=layers * width * (2 * width + cached + 3 * config["intermediate_size"]),
        head_weights=width * config["vocab_size"],
        attention_width=layers * width,
    )


def needed_bytes(name: str, dtype: str, batch: int, tokens: int, is_decode: bool, on_cpu: bool = False) -> int:
    """The weights, which in fp8 are there in bf16 too for the check; the cache; and the widest activations, twice."""
    config, sizes, wide_bytes = BUILT_IN[name], sizes_of(name), max(VALUE_BYTES[dtype], 2)
    weights = (sizes.layer_weights + 2 * sizes.head_weights) * wide_bytes + (
        sizes.layer_weights if dtype == "fp8" else 0
    )
    cached = 2 * sizes.attention_width * config["num_key_value_heads"] // config["num_attention_heads"]
    prompted = (min(batch, CHECKED) if is_decode else batch) * tokens
    activations = 2 * prompted * (3 * config["intermediate_size"] + 4 * config["hidden_size"]) * wide_bytes
    if on_cpu:  # the check's attention holds a layer's scores in fp32, nearly three times over
        activations += 3 * 4 * min(batch, CHECKED) * config["num_attention_heads"] * tokens**2
    return int(FRAMEWORK_BYTES + weights + batch * (tokens + 1) * cached * VALUE_BYTES[dtype] + activations)
