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
    parameters: float
    layer_weights: float  # that one token meets in the layers' matrix products
    head_weights: int  # of the product that gives the logits, which is never in fp8
    attention_width: int  # heads × head size, summed over the layers
    heads: int
    kv_heads: int
    activations: float  # of one token in one layer
    window: int = 0  # of the layers whose attention slides
    sliding_share: float = 0  # of `attention_width`
    has_experts: bool = False

    def prefill_flops(self, batch: int, tokens: int) -> float:
        """Causal attention counts as half, and only a prompt's last token gets logits."""
        scores = tokens**2 - self.sliding_share * max(tokens - self.window, 0) ** 2
        return 2 * batch * (tokens * self.layer_weights + scores * self.attention_width + self.head_weights)

    def decode_flops(self, batch: int, tokens: int) -> float:
        scores = tokens - self.sliding_share * max(tokens - self.window, 0)
        return 2 * batch * (self.layer_weights + 2 * scores * self.attention_width + self.head_weights)

    def weight_bytes(self, dtype: str) -> float:
        return self.layer_weights * VALUE_BYTES[dtype] + self.head_weights * max(VALUE_BYTES[dtype], 2)

    def prompts(self, batch: int, is_decode: bool) -> int:
        """A decoding batch repeats the checked sequences, unless that would spare it most of the experts."""
        return min(batch, CHECKED) if is_decode and not self.has_experts else batch

    def needed_bytes(self, dtype: str, batch: int, tokens: int, is_decode: bool, on_cpu: bool = False) -> int:
        """The weights, which in fp8 are there in bf16 too for the check; the cache; and the activations, twice."""
        wide_bytes = max(VALUE_BYTES[dtype], 2)
        weights = self.parameters * wide_bytes + (self.layer_weights if dtype == "fp8" else 0)
        cache = batch * (tokens + 1) * 2 * self.attention_width * self.kv_heads / self.heads * VALUE_BYTES[dtype]
        activations = 2 * self.prompts(batch, is_decode) * tokens * self.activations * wide_bytes
        if on_cpu and self.attention_width:  # the check holds a layer's scores in fp32, nearly three times over
            activations += 3 * 4 * min(batch, CHECKED) * self.heads * tokens**2
        return int(FRAMEWORK_BYTES + weights + cache + activations)


def sizes_of(name: str) -> Sizes:
    config = BUILT_IN[name]
    width, layers, mlp_width = config["hidden_size"], config["num_hidden_layers"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    layer_weights = layers * width * (2 * width + 2 * width * kv_heads // heads + 3 * mlp_width)
    return Sizes(
        parameters=layer_weights + 2 * width * config["vocab_size"],
        layer_weights=layer_weights,
        head_weights=width * config["vocab_size"],
        attention_width=layers * width,
        heads=heads,
        kv_heads=kv_heads,
        activations=3 * mlp_width + 4 * width,
    )
