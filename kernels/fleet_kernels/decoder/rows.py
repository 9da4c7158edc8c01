"""The work between a layer's matrix products, a token at a time. Each reads its inputs once."""

import torch
import triton
import triton.language as tl

from fleet_kernels.decoder import overlap

_GATE_BLOCK = 2048


def normalise(
    stream: torch.Tensor, update: torch.Tensor | None, gain: torch.Tensor, epsilon: float, dtype: torch.dtype
) -> torch.Tensor:
    """RMSNorm of each row, after the update has been added to the stream in place. Its first dimension is its parts."""
    out, width = torch.empty_like(stream, dtype=dtype), stream.shape[1]
    block, parts = triton.next_power_of_2(width), 0 if update is None else len(update)
    _normalise[(len(stream),)](
        stream, update, gain, out, epsilon, width, block, parts, num_warps=8, **overlap.options(stream.device)
    )
    return out


def gate(both: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """SwiGLU: the SiLU of each row's first half, times its second half."""
    width = both.shape[1] // 2
    out = both.new_empty((len(both), width), dtype=dtype)
    blocks = len(both) * triton.cdiv(width, _GATE_BLOCK)
    _gate[(blocks,)](both, out, width, _GATE_BLOCK, num_warps=4, **overlap.options(both.device))
    return out


def rotate_and_keep(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> None:
    """Rotates the queries and keys of whole prompts in place, and copies keys and values to the cache.

    `qkv` is [batch × tokens, the heads of all three, head size], and the cache [batch, heads, room, head size].
    """
    batch, kv_heads, room, size = keys.shape
    heads, tokens = qkv.shape[1] - 2 * kv_heads, len(qkv) // max(batch, 1)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(kv_heads)
    _rotate_and_keep[(len(qkv),)](qkv, cos, sin, keys, values, tokens, room, heads, kv_heads, size // 2, *blocks)


@triton.jit
def _normalise(  # type: ignore[no-untyped-def]
    stream, update, gain, out, epsilon,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gains = tl.load(gain + columns, inside).to(tl.float32)
    overlap.wait(OVERLAPS)
    row = tl.load(stream + places, inside, 0).to(tl.float32)
    if update is not None:
        for part in tl.static_range(PARTS):
            row += tl.load(update + part * tl.num_programs(0) * WIDTH + places, inside, 0).to(tl.float32)
        tl.store(stream + places, row, inside)
    tl.store(out + places, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * gains, inside)


@triton.jit
def _gate(both, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr):  # type: ignore[no-untyped-def]
    per_row: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // per_row).to(tl.int64)
    columns = tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    overlap.wait(OVERLAPS)
    gates = tl.load(both + row * 2 * WIDTH + columns, columns < WIDTH).to(tl.float32)
    ups = tl.load(both + (row * 2 + 1) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gates * tl.sigmoid(gates) * ups, columns < WIDTH)


@triton.jit
def rotated(halves, inside, cos, sin, HALF: tl.constexpr):  # type: ignore[no-untyped-def]
    """RoPE of the heads whose first halves these are. Gives the new first halves, and the second."""
    first, second = tl.load(halves, inside, 0).to(tl.float32), tl.load(halves + HALF, inside, 0).to(tl.float32)
    tl.debug_barrier()  # a caller may overwrite them
    return first * cos - second * sin, second * cos + first * sin


@triton.jit(do_not_specialize=["tokens", "room"])
def _rotate_and_keep(  # type: ignore[no-untyped-def]
    qkv, cos, sin, keys, values, tokens, room,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    row = qkv + token * (HEADS + 2 * KV_HEADS) * 2 * HALF + columns
    cosines = tl.load(cos + token % tokens * HALF + columns).to(tl.float32)
    sines = tl.load(sin + token % tokens * HALF + columns).to(tl.float32)

    heads = tl.arange(0, BLOCK)[:, None]
    queries, inside = row + heads * 2 * HALF, heads < HEADS
    first, second = rotated(queries, inside, cosines, sines, HALF)
    tl.store(queries, first, inside)
    tl.store(queries + HALF, second, inside)

    kv_heads = tl.arange(0, KV_BLOCK)[:, None]
    new_keys, is_kept = row + (HEADS + kv_heads) * 2 * HALF, kv_heads < KV_HEADS
    places = ((token // tokens * KV_HEADS + kv_heads) * room + token % tokens) * 2 * HALF + columns
    key_halves = rotated(new_keys, is_kept, cosines, sines, HALF)
    for half in tl.static_range(2):
        tl.store(new_keys + half * HALF, key_halves[half], is_kept)
        tl.store(keys + places + half * HALF, key_halves[half], is_kept)
        new_values = tl.load(new_keys + (2 * KV_HEADS + half) * HALF, is_kept).to(tl.float32)
        tl.store(values + places + half * HALF, new_values, is_kept)
