"""A weight matrix times a few dozen tokens. All its time goes into reading the weights."""

from typing import Literal

import torch
import triton
import triton.language as tl

from fleet_kernels.decoder import overlap

MOST_TOKENS = 64
_TILE_ROWS, _TILE_BYTES, _STAGES = 64, 256, 4  # the fastest of some 40 choices on an H100, in bf16 and in fp8
_PARTS = 2  # a layer's last products have too few rows to give each SM a tile, so their columns are split too


def multiply(
    weight: torch.Tensor, scale: float, tokens: torch.Tensor, operation: Literal["store", "gate", "add"]
) -> torch.Tensor:
    """To `store` gives 16 bits, and to `gate` the SwiGLU of the product's halves in the tokens' type. To `add` gives
    parts in fp32, along a first dimension, for the next kernel to sum."""
    is_gated, parts = operation == "gate", _PARTS if operation == "add" else 1
    rows, columns, tile_columns = len(weight) // (1 + is_gated), weight.shape[1], _TILE_BYTES // weight.itemsize
    wide = torch.bfloat16 if tokens.itemsize == 1 else tokens.dtype
    dtype = {"store": wide, "gate": tokens.dtype, "add": torch.float32}[operation]
    out = tokens.new_empty((parts, len(tokens), rows), dtype=dtype)
    span = triton.cdiv(columns, parts * tile_columns) * tile_columns
    _multiply[(triton.cdiv(rows, _TILE_ROWS), parts)](
        *(weight, tokens, out, scale, len(tokens)),
        *(rows, columns, span, MOST_TOKENS, _TILE_ROWS, tile_columns, is_gated),
        num_stages=_STAGES,
        **overlap.options(weight.device),
    )
    return out if operation == "add" else out[0]


@triton.jit(do_not_specialize=["count"])
def _multiply(  # type: ignore[no-untyped-def]
    weight, tokens, out, scale, count,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, TOKENS: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr, IS_GATED: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    own, part = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(1)
    rows = own % ROWS
    if IS_GATED:  # each gate's row beside the row that it gates
        rows = tl.reshape(tl.join(rows, rows + ROWS), [2 * TILE_ROWS])
    weights, batch = weight + rows[None, :].to(tl.int64) * COLUMNS, tl.arange(0, TOKENS)[:, None]
    overlap.wait(OVERLAPS)

    sums = tl.zeros([TOKENS, rows.shape[0]], tl.float32)
    for start in range(0, SPAN, TILE_COLUMNS):
        columns = part * SPAN + start + tl.arange(0, TILE_COLUMNS)
        inside = columns < COLUMNS
        inputs = tl.load(tokens + batch * COLUMNS + columns[None, :], (batch < count) & inside[None, :], 0.0)
        tile = tl.load(weights + columns[:, None], inside[:, None], 0.0, eviction_policy="evict_first")
        sums = tl.dot(inputs, tile, sums)

    products = sums * scale
    if IS_GATED:
        gates, ups = tl.split(tl.reshape(products, [TOKENS, TILE_ROWS, 2]))
        products = gates * tl.sigmoid(gates) * ups
    tl.store(out + (part * count + batch) * ROWS + own[None, :], products, (batch < count) & (own[None, :] < ROWS))
