"""The FLOPs and the memory of a training step."""

from tasks.shared.model_settings import ModelSizes
from tasks.shared.training import FRAMEWORK_BYTES, flops_per_token

GPT2 = ModelSizes(
    parameters=124_439_808,
    matrix_weights=12 * 12 * 768**2 + 50257 * 768,
    head_weights=50257 * 768,
    attention_width=12 * 768,
    activations=12 * 9 * 768,
    vocabulary=50257,
    positions=1024,
)
# What a CPU trains with other ranks: GPT-2 with 3M parameters.
SMALL_GPT2 = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 4096, "bos_token_id": 0, "eos_token_id": 0}

# Bytes for a parameter, an activation and a logit, with all that is kept beside each for the backward pass.
_BYTES = {"fp32": (20, 14, 14), "amp": (22, 12, 14), "tuned": (22, 5, 4)}


def needed_bytes(sizes: ModelSizes, mode: str, batch: int, sequence: int) -> int:
    parameter, activation, logit = _BYTES[mode]
    per_token = activation * sizes.activations + logit * sizes.vocabulary
    return int(FRAMEWORK_BYTES + parameter * sizes.parameters + batch * sequence * per_token)


def step_flops(sizes: ModelSizes, batch: int, sequence: int) -> float:
    return batch * sequence * flops_per_token(sizes.matrix_weights, sizes.attention_width, sequence)
