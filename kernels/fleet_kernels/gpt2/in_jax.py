"""The loss and the MLP of a GPT as Pallas kernels, with their gradients. XLA's own make several passes over each."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from fleet_kernels.gpt2 import LOG2_E, MOST_BITS

ROWS, COLUMNS, DEPTH, WARPS, STAGES = 128, 128, 64, 8, 3  # of a product's tile: the fastest of 6 on an H200
BAND = 32  # tiles of the head's rows, which stay in the L2 cache while the words pass


def _call(kernel: Any, results: Any, grid: tuple[int, ...], interpret: bool, **more: Any) -> Any:
    options = pl_triton.CompilerParams(num_warps=WARPS, num_stages=STAGES)
    return pl.pallas_call(kernel, results, grid=grid, compiler_params=options, interpret=interpret, **more)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def head_loss(x: jax.Array, words: jax.Array, labels: jax.Array, vocabulary: int, interpret: bool = False) -> jax.Array:
    """The mean cross-entropy of `x @ words.T` over the first `vocabulary` columns, by the method of head.py."""
    return _head_forward(x, words, labels, vocabulary, interpret)[0]


def _head_forward(x: jax.Array, words: jax.Array, labels: jax.Array, vocabulary: int, interpret: bool) -> tuple:
    band = math.gcd(len(x) // ROWS, BAND)

    def product(x: Any, words: Any, picked: Any, odds: Any, sums: Any) -> None:
        down, across = pl.program_id(2) * band + pl.program_id(0), pl.program_id(1)
        logits, rows, columns = _tile(x, words, down, across, is_transposed=True)
        bits = logits * LOG2_E - (picked[rows] * LOG2_E)[:, None]
        powers = jnp.exp2(jnp.minimum(bits, MOST_BITS + 0.0 * bits))  # what is not finite gets no limit
        powers = jnp.where(across * COLUMNS + jnp.arange(COLUMNS)[None, :] < vocabulary, powers, 0)
        odds[rows, columns] = powers.astype(odds.dtype)
        sums[across, rows] = powers.sum(1)

    grid = band, len(words) // COLUMNS, len(x) // ROWS // band
    results = jax.ShapeDtypeStruct((len(x), len(words)), x.dtype), jax.ShapeDtypeStruct((grid[1], len(x)), jnp.float32)
    picked = (x.astype(jnp.float32) * words[labels]).sum(1)
    odds, sums = _call(product, results, grid, interpret)(x, words, picked)
    totals = sums.sum(0)
    odds = odds.at[jnp.arange(len(x)), labels].set((1 - totals).astype(odds.dtype), unique_indices=True)
    return jnp.log(totals).mean(), (x, words, odds, totals)


def _head_backward(_: int, __: bool, kept: tuple, upstream: jax.Array) -> tuple:
    x, words, odds, totals = kept
    scales = (upstream / totals / len(x))[:, None]
    return (odds @ words * scales).astype(x.dtype), odds.T @ (x * scales).astype(x.dtype), None


head_loss.defvjp(_head_forward, _head_backward)


def fits_tiles(rows: int, width: int, outputs: int) -> bool:
    return rows % ROWS == 0 and width % DEPTH == 0 and outputs % COLUMNS == 0


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def gelu_mlp(x: jax.Array, up: jax.Array, bias: jax.Array, down: jax.Array, interpret: bool = False) -> jax.Array:
    """`gelu(x @ up + bias) @ down`. GELU and its derivative are applied before a product leaves the registers."""
    return _mlp_forward(x, up, bias, down, interpret)[0]


def _tile(a: Any, b: Any, down: jax.Array, across: jax.Array, is_transposed: bool) -> tuple[jax.Array, Any, Any]:
    """One tile of `a @ b`, or of `a @ b.T`, and its rows and columns."""
    rows, columns = pl.ds(down * ROWS, ROWS), pl.ds(across * COLUMNS, COLUMNS)

    def add(step: jax.Array, sums: jax.Array) -> jax.Array:
        depth = pl.ds(step * DEPTH, DEPTH)
        right = b[columns, depth].T if is_transposed else b[depth, columns]
        return sums + jnp.dot(a[rows, depth], right, preferred_element_type=jnp.float32)

    return jax.lax.fori_loop(0, a.shape[1] // DEPTH, add, jnp.zeros((ROWS, COLUMNS))), rows, columns


def _tanh(x: jax.Array) -> jax.Array:
    """One instruction, good to 11 bits."""
    result = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    return pl_triton.elementwise_inline_asm(
        "tanh.approx.f32 $0, $1;", args=[x], constraints="=f,f", pack=1, result_shape_dtypes=result
    )[0]


def _mlp_forward(x: jax.Array, up: jax.Array, bias: jax.Array, down: jax.Array, interpret: bool) -> tuple:
    def product(x: Any, up: Any, bias: Any, activations: Any, slopes: Any) -> None:
        sums, rows, columns = _tile(x, up, pl.program_id(1), pl.program_id(0), is_transposed=False)
        # GPT-2's GELU is z (1 + tanh(√(2/π) (z + 0.044715 z³))) / 2.
        z = sums + bias[columns].astype(jnp.float32)[None, :]
        gate = 0.5 + 0.5 * (jnp.tanh if interpret else _tanh)(z * (0.7978845608 + 0.0356774081 * z * z))
        y = z * gate
        activations[rows, columns] = y.astype(activations.dtype)
        slopes[rows, columns] = (gate + (y - y * gate) * (1.5957691216 + 0.2140644488 * z * z)).astype(slopes.dtype)

    wide = jax.ShapeDtypeStruct((len(x), len(bias)), x.dtype)
    activations, slopes = _call(product, (wide, wide), (len(bias) // COLUMNS, len(x) // ROWS), interpret)(x, up, bias)
    return activations @ down, (x, up, down, activations, slopes)


def _mlp_backward(interpret: bool, kept: tuple, upstream: jax.Array) -> tuple:
    x, up, down, activations, slopes = kept

    def product(upstream: Any, down: Any, slopes: Any, of_hidden: Any, column_sums: Any) -> None:
        sums, rows, columns = _tile(upstream, down, pl.program_id(1), pl.program_id(0), is_transposed=True)
        sums *= slopes[rows, columns].astype(jnp.float32)
        of_hidden[rows, columns] = sums.astype(of_hidden.dtype)
        column_sums[pl.program_id(1), columns] = sums.sum(0)

    grid = len(down) // COLUMNS, len(x) // ROWS
    results = jax.ShapeDtypeStruct(slopes.shape, slopes.dtype), jax.ShapeDtypeStruct((grid[1], len(down)), jnp.float32)
    of_hidden, sums = _call(product, results, grid, interpret, input_output_aliases={2: 0})(upstream, down, slopes)
    return of_hidden @ up.T, x.T @ of_hidden, sums.sum(0).astype(x.dtype), activations.T @ upstream


gelu_mlp.defvjp(_mlp_forward, _mlp_backward)
