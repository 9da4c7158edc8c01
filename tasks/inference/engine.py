"""Our own inference of a Llama on an NVIDIA GPU. It shares the weights of the transformers model that checks it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fleet_kernels.decoder import cached_attention, rows
from tasks.inference.products import FP8, ByLibrary, Matrix, Products
from tasks.shared.attention import fastest_first


@dataclass(frozen=True)
class Layer:
    attention_gain: torch.Tensor
    qkv: Matrix
    output: Matrix
    mlp_gain: torch.Tensor
    gate_and_up: Matrix
    down: Matrix


def suits(config: Any, capability: tuple[int, int]) -> bool:
    """Whether the model is a plain Llama in all but its sizes, and the GPU has the instructions that we need."""
    if config.model_type not in ("llama", "mistral") or capability < (8, 0):
        return False
    has_extras = any(getattr(config, name, None) for name in ("attention_bias", "mlp_bias", "sliding_window"))
    is_aligned = all(size % 16 == 0 for size in (config.hidden_size, config.intermediate_size))
    return not has_extras and is_aligned and config.hidden_act == "silu" and config.head_dim in (32, 64, 128, 256)


class Engine:
    name = "fleetmark"

    def __init__(self, model: Any, is_fp8: bool, batch: int, room: int, products: Mapping[int, Products]) -> None:
        """The cache has `room` for so many tokens of each of `batch` sequences. `products` are by a step's number of
        tokens, and any other step takes the library's."""
        self._products = products
        config, decoder = model.config, model.model
        self._embedding, self._gain, self._head = (
            decoder.embed_tokens,
            decoder.norm.weight,
            Matrix([model.lm_head], False),
        )
        self._epsilon, self._dtype = config.rms_norm_eps, FP8 if is_fp8 else model.dtype
        self._heads, self._kv_heads, self._size = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
        )
        self._layers = [
            Layer(
                layer.input_layernorm.weight,
                Matrix([layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj], is_fp8),
                Matrix([layer.self_attn.o_proj], is_fp8),
                layer.post_attention_layernorm.weight,
                Matrix([layer.mlp.gate_proj, layer.mlp.up_proj], is_fp8),
                Matrix([layer.mlp.down_proj], is_fp8),
            )
            for layer in decoder.layers
        ]
        angles = decoder.rotary_emb(self._gain.float(), torch.arange(room, device=model.device)[None])
        self._angles = [each[0, :, : self._size // 2].contiguous() for each in angles]
        shape = (len(self._layers), 2, batch, self._kv_heads, room, self._size)
        self._cache = torch.empty(shape, dtype=self._dtype, device=model.device)

    def prefill(self, prompts: torch.Tensor) -> torch.Tensor:
        """The logits of each prompt's next token. The prompts go into the first sequences of the cache."""
        batch, tokens = prompts.shape

        def attend(qkv: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
            rows.rotate_and_keep(qkv, *self._angles, *cache[:, :batch])
            heads = qkv.unflatten(0, (batch, tokens)).transpose(1, 2)
            parts = heads.split([self._heads, self._kv_heads, self._kv_heads], 1)
            mixed = scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
            return mixed.transpose(1, 2).reshape(batch * tokens, -1).to(self._dtype)

        with sdpa_kernel(fastest_first(prompts.device), set_priority=True):
            return self._forward(prompts, attend)

    def fill_cache(self, prompts: torch.Tensor) -> int:
        """With these prompts in turn. Gives its size in bytes."""
        self.prefill(prompts)
        words = self._cache.view(torch.int64)
        for start in range(len(prompts), words.shape[2], len(prompts)):
            copies = words[:, :, start : start + len(prompts)]
            copies.copy_(words[:, :, : copies.shape[2]])
        return self._cache.nbytes

    def decode(self, tokens: torch.Tensor, position: int) -> torch.Tensor:
        """The logits that follow one more token of each sequence, which has `position` tokens in the cache."""
        if len(tokens) == 1:
            return self._decode_one(tokens, position)
        return self._forward(tokens, lambda qkv, cache: self._attend(qkv, cache, position, self._dtype))

    def _attend(self, qkv: torch.Tensor, cache: torch.Tensor, position: int, dtype: torch.dtype) -> torch.Tensor:
        (cos, sin), (keys, values) = self._angles, cache
        return cached_attention.attend(qkv, cos, sin, keys, values, position, dtype)

    def _forward(self, tokens: torch.Tensor, attend: Any) -> torch.Tensor:
        products = self._products.get(tokens.numel(), ByLibrary())
        stream, update = self._embedding(tokens.flatten()), None
        for layer, cache in zip(self._layers, self._cache, strict=True):
            normal = rows.normalise(stream, update, layer.attention_gain, self._epsilon, self._dtype)
            mixed = attend(products.plain(layer.qkv, normal).unflatten(1, (-1, self._size)), cache)
            update = products.add(layer.output, mixed, stream)
            normal = rows.normalise(stream, update, layer.mlp_gain, self._epsilon, self._dtype)
            update = products.add(layer.down, products.gated(layer.gate_and_up, normal), stream)
        last = slice(tokens.shape[1] - 1, None, tokens.shape[1])
        stream, update = stream[last].contiguous(), None if update is None else update[:, last].contiguous()
        return self._head.times(rows.normalise(stream, update, self._gain, self._epsilon, stream.dtype))

    def _decode_one(self, token: torch.Tensor, position: int) -> torch.Tensor:
        """One token needs no tensor cores, so all but attention is fused into the products. It stays in 16 bits."""
        stream, epsilon = self._embedding(token.flatten()), self._epsilon
        for layer, cache in zip(self._layers, self._cache, strict=True):
            qkv = layer.qkv.times_one(stream, gain=layer.attention_gain, epsilon=epsilon)
            mixed = self._attend(qkv.unflatten(1, (-1, self._size)), cache, position, stream.dtype)
            layer.output.times_one(mixed, add_to=stream)
            gated = layer.gate_and_up.times_one(stream, gain=layer.mlp_gain, epsilon=epsilon, is_gated=True)
            layer.down.times_one(gated, add_to=stream)
        return self._head.times_one(stream, gain=self._gain, epsilon=epsilon)
