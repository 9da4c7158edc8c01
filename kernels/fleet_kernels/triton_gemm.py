"""C = A × Bᵀ in Triton, for any shape, on NVIDIA and AMD.

Where the card has a copy engine (TMA) and the rows are aligned for it, one program stays on each SM, and the loads of
its next tile overlap the end of this one. Elsewhere each program computes one tile through masked pointers.

Nothing is tuned at run time: timing candidates on a slow card could pick another kernel than its peers run.
"""

# Triton reads a kernel's annotations as instructions.
# mypy: allow-untyped-defs, allow-incomplete-defs

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fleet_kernels.variants import CannotRun, Shape


@dataclass(frozen=True)
class Config:
    tile: Shape
    warps: int
    stages: int
    tma: bool = False
    group: int = 16  # rows of tiles that run together, and share their slices in the L2 cache
    pieces: int = 1  # in which a tile is stored


def choose(capability: tuple[int, int] | None, aligned: bool, output_bytes: int) -> Config:
    """`capability` is NVIDIA's, and None for an AMD card."""
    if capability is None:
        return Config((128, 128, 64), warps=8, stages=2)  # 64 KiB of shared memory
    if capability < (9, 0) or not aligned:
        return Config((128, 128, 64), warps=8, stages=3)
    if capability >= (12, 0):
        return Config((128, 128, 32), warps=8, stages=3, tma=True, pieces=2)  # 99 KiB
    if capability >= (10, 0):
        return Config((128, 128, 64), warps=8, stages=4, tma=True)  # here a whole tile waits in shared memory
    return Config((128, 256, 64), warps=8, stages=4, tma=True, pieces=output_bytes)


@triton.jit
def _corner(tile, m, n, TILE_M: tl.constexpr, TILE_N: tl.constexpr, GROUP: tl.constexpr):
    per_group = GROUP * tl.cdiv(n, TILE_N)
    first = tile // per_group * GROUP
    height = tl.minimum(tl.cdiv(m, TILE_M) - first, GROUP)
    return (first + tile % per_group % height) * TILE_M, tile % per_group // height * TILE_N


@triton.jit
def _store(c, row, column, sums, PIECES: tl.constexpr):
    """Narrower pieces need less shared memory on their way out, which leaves more for the stages."""
    if PIECES == 1:
        c.store([row, column], sums.to(c.dtype))
    else:
        HALF: tl.constexpr = sums.shape[1] // 2
        left, right = sums.reshape(sums.shape[0], 2, HALF).permute(0, 2, 1).split()
        _store(c, row, column, left, PIECES // 2)
        _store(c, row, column + HALF, right, PIECES // 2)


@triton.jit
def tma_kernel(
    a, b, c, m, n, k,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, GROUP: tl.constexpr,
    PIECES: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, TILE_M) * tl.cdiv(n, TILE_N)
    # The stores count tiles for themselves: a value shared with the loads would stop these from running ahead.
    stored = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        row, column = _corner(tile, m, n, TILE_M, TILE_N, GROUP)
        sums = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(tl.cdiv(k, TILE_K)):
            sums = tl.dot(a.load([row, step * TILE_K]), b.load([column, step * TILE_K]).T, sums)
        stored += PROGRAMS
        row, column = _corner(stored, m, n, TILE_M, TILE_N, GROUP)
        _store(c, row, column, sums, PIECES)


@triton.jit
def pointer_kernel(
    a, b, c, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, GROUP: tl.constexpr
):
    row, column = _corner(tl.program_id(0), m, n, TILE_M, TILE_N, GROUP)
    rows = (row + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    columns = (column + tl.arange(0, TILE_N)).to(tl.int64)[None, :]
    depth = tl.arange(0, TILE_K)
    # Rows beyond the edge wrap round, so that only K needs a mask. Their results are not stored.
    a += rows % m * k + depth[None, :]
    b += columns % n * k + depth[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(k, TILE_K)):
        inside = depth < k - step * TILE_K
        sums = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), sums)
        a += TILE_K
        b += TILE_K
    tl.store(c + rows * n + columns, sums.to(c.dtype.element_ty), (rows < m) & (columns < n))


def constants(config: Config, programs: int) -> dict[str, Any]:
    """The compile-time arguments of the configuration's kernel."""
    common = dict(zip(("TILE_M", "TILE_N", "TILE_K"), config.tile, strict=True), GROUP=config.group)
    persistent = {"PIECES": config.pieces, "PROGRAMS": programs}
    return common | persistent if config.tma else common


def boxes(config: Config) -> list[list[int]]:
    """What TMA moves at a time, of A, B and C."""
    m, n, k = config.tile
    return [[m, k], [n, k], [m, n // config.pieces]]


def suits_tma(*matrices: torch.Tensor) -> bool:
    return all(matrix.shape[1] * matrix.itemsize % 16 == 0 for matrix in matrices)


def bind(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, is_idle: bool = False) -> Callable[[], None]:
    """A launch that `is_idle` compiles the kernel, and runs none of it."""
    capability = None if torch.version.hip else torch.cuda.get_device_capability(a.device)
    cores = torch.cuda.get_device_properties(a.device).multi_processor_count
    return bind_with(choose(capability, suits_tma(a, b, c), c.itemsize), cores, a, b, c, is_idle)


def bind_with(
    config: Config, cores: int, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, is_idle: bool = False
) -> Callable[[], None]:
    (m, k), n = a.shape, len(b)
    tiles = triton.cdiv(m, config.tile[0]) * triton.cdiv(n, config.tile[1])
    # The fewest programs that need no more waves: an SM that rests leaves its power to the others.
    programs = triton.cdiv(tiles, triton.cdiv(tiles, cores))
    options = constants(config, programs) | {"num_warps": config.warps, "num_stages": config.stages}
    kernel, operands = pointer_kernel[(0 if is_idle else tiles,)], [a, b, c]
    if config.tma:
        kernel = tma_kernel[(0 if is_idle else programs,)]
        operands = [
            TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], box)
            for matrix, box in zip(operands, boxes(config), strict=True)
        ]

    def launch() -> None:
        try:
            kernel(*operands, m, n, k, **options)
        except (RuntimeError, subprocess.CalledProcessError) as error:
            if isinstance(error, RuntimeError) and "C compiler" not in str(error):
                raise
            raise CannotRun("Triton cannot build its launcher: install a C compiler and Python's headers") from error

    return launch
