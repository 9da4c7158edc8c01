"""The forward and backward pass of transformers' GPT-2, written out over our fused kernels.

torch.compile leaves a fifth of the step to kernels that only move activations. These move half as many bytes.
"""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from fleet_kernels.gpt2 import gelu_product, head, layer_norm
from fleet_kernels.gpt2.joining import joined

Gradients = dict[torch.Tensor, torch.Tensor]  # by parameter


class _Kept(NamedTuple):
    """What a layer's backward pass needs."""

    first_norm: layer_norm.Normed
    qkv: list[torch.Tensor]
    mixed: torch.Tensor
    second_norm: layer_norm.Normed
    activations: torch.Tensor
    slopes: torch.Tensor


@torch.no_grad()
def loss_and_gradients(model: Any, text: torch.Tensor, vocabulary: int) -> tuple[torch.Tensor, Gradients]:
    """For a model with no dropout. Each row of `text` has one token more than a sequence."""
    tokens, labels = text[:, :-1], text[:, 1:].flatten()
    decoder, (batch, sequence) = model.transformer, tokens.shape
    words, places = decoder.wte.weight, decoder.wpe.weight
    stream, update, kept = decoder.wte(tokens).flatten(0, 1), places[:sequence].repeat(batch, 1), []
    for layer in decoder.h:
        update, own = _forward(layer, stream, update, batch)
        stream = own.second_norm.stream
        kept.append(own)
    last = layer_norm.forward(stream, update, decoder.ln_f)
    loss, upstream, of_words = head.loss_and_gradients(last.out, words, labels, vocabulary)

    gradients, of_stream = {words: of_words}, torch.zeros_like(stream)
    of_bias = _through_norm(decoder.ln_f, upstream, of_stream, last, gradients)
    for layer in reversed(decoder.h):
        gradients[layer.mlp.c_proj.bias] = of_bias
        of_bias = _backward(layer, of_stream, kept.pop(), gradients)
    gradients[words].index_add_(0, tokens.flatten(), of_stream)
    gradients[places] = torch.zeros_like(places)
    gradients[places][:sequence] = of_stream.unflatten(0, (batch, sequence)).sum(0)
    return loss, gradients


def _forward(layer: Any, stream: torch.Tensor, update: torch.Tensor, batch: int) -> tuple[torch.Tensor, _Kept]:
    """Gives the update that the next norm adds to the stream."""
    attention, mlp = layer.attn, layer.mlp
    first = layer_norm.forward(stream, update, layer.ln_1)
    qkv, mixed = attend(attention.c_attn(first.out).view(batch, -1, 3, attention.num_heads, attention.head_dim))
    second = layer_norm.forward(first.stream, attention.c_proj(_as_rows(mixed)), layer.ln_2)
    activations, slopes = gelu_product.forward(second.out, mlp.c_fc.weight, mlp.c_fc.bias)
    return mlp.c_proj(activations), _Kept(first, qkv, mixed, second, activations, slopes)


@torch.enable_grad()
def attend(together: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Gives the queries, keys and values apart, and attention's output."""
    qkv = [part.transpose(1, 2).detach().requires_grad_() for part in together.unbind(2)]
    return qkv, scaled_dot_product_attention(*qkv, is_causal=True)


def _backward(layer: Any, of_stream: torch.Tensor, kept: _Kept, gradients: Gradients) -> torch.Tensor:
    """Takes the stream's gradient back through the layer, in place. Gives the sums of its columns."""
    attention, mlp = layer.attn, layer.mlp
    gradients[mlp.c_proj.weight] = kept.activations.T @ of_stream
    of_hidden, gradients[mlp.c_fc.bias] = gelu_product.backward(of_stream, mlp.c_proj.weight, kept.slopes)
    upstream = _through_product(mlp.c_fc, of_hidden, kept.second_norm.out, gradients)
    gradients[attention.c_proj.bias] = _through_norm(layer.ln_2, upstream, of_stream, kept.second_norm, gradients)

    of_mixed = _through_product(attention.c_proj, of_stream, _as_rows(kept.mixed), gradients)
    of_heads = of_mixed.view(kept.mixed.transpose(1, 2).shape).transpose(1, 2)
    of_qkv, gradients[attention.c_attn.bias] = joined(
        *map(_as_rows, torch.autograd.grad(kept.mixed, kept.qkv, of_heads))
    )
    upstream = _through_product(attention.c_attn, of_qkv, kept.first_norm.out, gradients)
    return _through_norm(layer.ln_1, upstream, of_stream, kept.first_norm, gradients)


def _through_product(linear: Any, upstream: torch.Tensor, inputs: torch.Tensor, gradients: Gradients) -> torch.Tensor:
    gradients[linear.weight] = inputs.T @ upstream
    return upstream @ linear.weight.T


def _through_norm(
    norm: Any, upstream: torch.Tensor, of_stream: torch.Tensor, kept: layer_norm.Normed, gradients: Gradients
) -> torch.Tensor:
    gradients[norm.weight], gradients[norm.bias], column_sums = layer_norm.backward(upstream, of_stream, kept, norm)
    return column_sums


def _as_rows(heads: torch.Tensor) -> torch.Tensor:
    return heads.transpose(1, 2).flatten(2).flatten(0, 1)
