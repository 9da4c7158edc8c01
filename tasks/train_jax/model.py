"""The GPT, from tokens to its loss."""

import functools
import math
from types import ModuleType

import jax
import jax.numpy as jnp
from flax import linen as nn

from tasks.train_jax.description import Training

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}
ALIGNMENT = 128  # matrix units are slow on GPT-2's odd vocabulary
ROTARY_BASE = 10_000


class Gpt(nn.Module):
    t: Training

    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A row for each token, and one for each word with padding after them. Their products are the logits."""
        t, dtype = self.t, DTYPES[self.t.dtype]

        def table(name: str, rows: int) -> jax.Array:
            return self.param(name, nn.initializers.normal(0.02), (rows, t.width), DTYPES[t.param_dtype])

        embedding = table("embedding", t.vocabulary)
        x = embedding[tokens]
        if t.positions == "learned":
            x += table("positions", t.sequence)
        x = x.astype(dtype).reshape(-1, t.width)
        for _ in range(t.layers):
            x = Block(t)(x)
        if t.norm_position == "before":
            x = _norm(t)(x)
        head = embedding if t.tied_embeddings else table("head", t.vocabulary)
        return x, jnp.pad(head.astype(dtype), ((0, -t.vocabulary % ALIGNMENT), (0, 0)))


class Block(nn.Module):
    t: Training

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for part in (self._attention, self._mlp):
            norm = _norm(self.t)
            x = x + part(norm(x)) if self.t.norm_position == "before" else norm(x + part(x))
        return x

    def _attention(self, x: jax.Array) -> jax.Array:
        t = self.t
        qkv = _dense(t, (t.heads + 2 * t.kv_heads) * t.head_size)(x)
        qkv = qkv.reshape(-1, t.sequence, t.heads + 2 * t.kv_heads, t.head_size)
        q, k, v = jnp.split(qkv, [t.heads, t.heads + t.kv_heads], axis=2)
        if t.positions == "rotary":
            q, k = rotate(q), rotate(k)
        return _dense(t, t.width)(attend(q, k, v, t.attention).reshape(x.shape))

    def _mlp(self, x: jax.Array) -> jax.Array:
        t = self.t
        if t.is_fused and t.activation == "gelu" and t.bias and _kernels().fits_tiles(*x.shape, t.mlp_width):
            (up, up_bias), (down, down_bias) = Weights(t)(t.width, t.mlp_width), Weights(t)(t.mlp_width, t.width)
            return _kernels().gelu_mlp(x, up, up_bias, down) + down_bias
        up = _dense(t, t.mlp_width)(x)
        return _dense(t, t.width)(nn.gelu(up) if t.activation == "gelu" else nn.silu(_dense(t, t.mlp_width)(x)) * up)


class Weights(nn.Module):
    """Those of a dense layer, for a kernel that multiplies by itself."""

    t: Training

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (inputs, outputs), DTYPES[self.t.param_dtype])
        bias = self.param("bias", nn.initializers.zeros, (outputs,), DTYPES[self.t.param_dtype])
        return kernel.astype(DTYPES[self.t.dtype]), bias.astype(DTYPES[self.t.dtype])


def _kernels() -> ModuleType:
    from fleet_kernels.gpt2 import in_jax  # only a GPU's JAX need have Pallas' Triton

    return in_jax


def loss_of(t: Training, x: jax.Array, words: jax.Array, labels: jax.Array) -> jax.Array:
    if t.is_fused and _kernels().fits_tiles(*x.shape, len(words)):
        return _kernels().head_loss(x, words, labels, t.vocabulary)
    return cross_entropy(x @ words.T, labels, t.vocabulary)


def _dense(t: Training, outputs: int) -> nn.Module:
    return nn.Dense(outputs, use_bias=t.bias, dtype=DTYPES[t.dtype], param_dtype=DTYPES[t.param_dtype])


def _norm(t: Training) -> nn.Module:
    types = {"dtype": DTYPES[t.dtype], "param_dtype": DTYPES[t.param_dtype]}
    return nn.LayerNorm(1e-5, use_bias=t.bias, **types) if t.norm == "layer" else nn.RMSNorm(1e-5, **types)


def rotate(x: jax.Array) -> jax.Array:
    _, sequence, _, size = x.shape
    angles = jnp.arange(sequence)[:, None, None] * ROTARY_BASE ** (-jnp.arange(0, size, 2) / size)
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, kernel: str, interpret: bool = False) -> jax.Array:
    """Causal attention over arrays of batch × sequence × heads × head size."""
    if kernel != "splash":
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, sequence, heads, size = q.shape
    tile = math.gcd(sequence, 512)
    tiles = splash.BlockSizes(tile, tile, tile, tile, tile, tile, use_fused_bwd_kernel=True)
    mask = splash.MultiHeadMask([splash.CausalMask((sequence, sequence))] * heads)
    one_sequence = splash.make_splash_mha_single_device(mask, block_sizes=tiles, interpret=interpret)
    return jax.vmap(one_sequence)(*(x.swapaxes(1, 2) for x in (q * size**-0.5, k, v))).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(logits: jax.Array, labels: jax.Array, vocabulary: int) -> jax.Array:
    """The mean over the rows, of the first `vocabulary` columns. Its gradient is written out, since the derived one
    keeps an fp32 array as large as the logits."""
    return _loss(logits, labels, vocabulary)[0]


def _scores(logits: jax.Array, vocabulary: int) -> jax.Array:
    return jnp.where(jnp.arange(logits.shape[1]) < vocabulary, logits.astype(jnp.float32), -jnp.inf)


def _loss(logits: jax.Array, labels: jax.Array, vocabulary: int) -> tuple[jax.Array, tuple]:
    log_sum = jax.nn.logsumexp(_scores(logits, vocabulary), axis=1, keepdims=True)
    return (log_sum - jnp.take_along_axis(logits, labels[:, None], axis=1)).mean(), (logits, labels, log_sum)


def _gradient(vocabulary: int, kept: tuple, scale: jax.Array) -> tuple[jax.Array, None]:
    logits, labels, log_sum = kept
    error = jnp.exp(_scores(logits, vocabulary) - log_sum) - (jnp.arange(logits.shape[1]) == labels[:, None])
    return (error * (scale / len(labels))).astype(logits.dtype), None


cross_entropy.defvjp(_loss, _gradient)
