"""Builds and launches hopper.cu."""

import functools
import itertools
import math
import struct
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from fleet_kernels import driver, gpcs, nvrtc, schedule
from fleet_kernels.schedule import ROW_BYTES, TILE_N
from fleet_kernels.variants import ELEMENT_BYTES, Types

ARCH = "sm_90a"
TILE_M, STAGES, THREADS = 128, 4, 384
MOST_SMS = 144  # of the whole chip
PIECE_ROWS = 16  # what a warp stores at a time
SHARED_BYTES = STAGES * ((TILE_M + TILE_N) * ROW_BYTES + 16) + 8 * PIECE_ROWS * ROW_BYTES + 16


class _Product(NamedTuple):
    """How wgmma multiplies one type of input."""

    types: Types
    instruction: str  # what follows M and N in its name
    options: str  # the operands' signs and transpositions, where it has them
    width_step: int = 8


_PRODUCTS = {
    product.types.input: product
    for product in (
        _Product(Types("bf16", "fp32", "bf16"), "k16.f32.bf16.bf16", ", 1, 1, 0, 0"),
        _Product(Types("fp16", "fp32", "fp16"), "k16.f32.f16.f16", ", 1, 1, 0, 0"),
        _Product(Types("fp8", "fp22", "bf16"), "k32.f32.e4m3.e4m3", ", 1, 1"),
        _Product(Types("int8", "int32", "int32"), "k32.s32.s8.s8", "", width_step=16),
    )
}


@dataclass(frozen=True)
class Techniques:
    """What hopper.cu does beyond a plain pipeline. Each can be turned off, to measure what it buys."""

    multicast: bool = True
    overlap: bool = True
    narrow_tail: bool = True
    keep_pace: bool = True
    alternate_k: bool = True
    stagger_end: bool = True
    start_early: bool = True
    keep_in_l2: bool = True
    prefetch: bool = True
    rows_by_gpc: bool = True

    @property
    def cluster(self) -> int:
        return 2 if self.multicast else 1  # a larger cluster leaves SMs idle in a GPC of 18


ALL = Techniques()


class Epilogue(NamedTuple):
    """What becomes of a product of bf16 or fp8. To `gate` is SwiGLU, with the first half of B's rows as the gates; its
    output has the inputs' type, and its width must be a multiple of 128."""

    operation: Literal["store", "add", "gate"] = "store"
    is_scaled: bool = False  # by a power of two, before that


PLAIN = Epilogue()


def source(
    dtype: str, tail_width: int, using: Techniques = ALL, tail_waves: int = 1, epilogue: Epilogue = PLAIN
) -> str:
    product = _PRODUCTS[dtype]
    sum_type = "int" if product.types.accumulator == "int32" else "float"
    macros = {
        "INPUT_BYTES": ELEMENT_BYTES[dtype],
        "SUM": sum_type,
        "OUTPUT": nvrtc.PTX_TYPES[product.types.output],
        "OUTPUT_BYTES": ELEMENT_BYTES[product.types.output],
        "STAGES": STAGES,
        "MOST_SMS": MOST_SMS,
        "TILE_M": TILE_M,
        "TAIL_N": tail_width,
        "TAIL_WAVES": tail_waves,
        "CLUSTER": using.cluster,
        "OVERLAP": using.overlap,
        "KEEP_PACE": using.keep_pace,
        "ALTERNATE_K": using.alternate_k,
        "STAGGER_END": using.stagger_end,
        "KEEP_IN_L2": using.keep_in_l2,
        "PREFETCH": using.prefetch,
        "ROWS_BY_GPC": using.rows_by_gpc,
        "ADDS": epilogue.operation == "add",
        "GATED": epilogue.operation == "gate",
        "SCALED": epilogue.is_scaled,
    }
    halves = {TILE_N // 2, tail_width - TILE_N // 2} if tail_width >= 192 else set()  # in which the last tile ends
    instructions = "".join(_wgmma(product, sum_type, width) for width in sorted({TILE_N, tail_width, *halves}))
    headers = "".join(nvrtc.text_of(f"hopper_{name}.cuh") for name in ("ptx", "schedule", "epilogue"))
    return nvrtc.defines(macros) + headers + instructions + nvrtc.text_of("hopper.cu")


def _wgmma(product: _Product, sum_type: str, width: int) -> str:
    """sums (+)= a × bᵀ for 64 × width. The instruction names each of its registers, which C++ cannot loop over."""
    count = width // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    constraint = "+r" if sum_type == "int" else "+f"
    operands = ", ".join(f'"{constraint}"(sums[{i}])' for i in range(count))
    return f"""
__device__ __forceinline__ void wgmma({sum_type} (&sums)[{count}], u64 a, u64 b, int adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}{product.instruction}"
               " {{{registers}}}, %{count}, %{count + 1}, adds{product.options}; }}"
               : {operands} : "l"(a), "l"(b), "r"(adds));
}}
"""


def build(m: int, n: int, dtype: str, sms: int, using: Techniques = ALL, epilogue: Epilogue = PLAIN) -> nvrtc.Binary:
    """The kernel for M rows of A and N of B on a card with that many SMs. It needs no card."""
    using = _suited(using, epilogue)
    plan = _plan(m, n, dtype, sms, using)
    return nvrtc.build(source(dtype, plan.tail_width, using, plan.tail_waves, epilogue), ARCH)


def _suited(using: Techniques, epilogue: Epilogue) -> Techniques:
    """In a gated product, one block of a cluster loads a whole tile's gates, and the other what they gate."""
    return replace(using, multicast=True, narrow_tail=False) if epilogue.operation == "gate" else using


class Kernel:
    """It waits for the card only as it is made, so `bind` may be called while a CUDA graph is recorded. Its launches
    share their counters, and so must go to one stream."""

    def __init__(
        self, m: int, n: int, dtype: str, device: torch.device, using: Techniques = ALL, epilogue: Epilogue = PLAIN
    ) -> None:
        self._using = _suited(using, epilogue)
        problem = (m, n, dtype, torch.cuda.get_device_properties(device).multi_processor_count, self._using)
        self._plan, self._tables = _plan(*problem), _tables_on(device, *problem)
        self._function = driver.load(build(*problem, epilogue).cubin, SHARED_BYTES, device.index)
        self._counters = torch.zeros(2 + MOST_SMS, dtype=torch.int32, device=device)

    def bind(self, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, scale: float = 1) -> driver.Launch:
        plan, tables, cluster = self._plan, self._tables, self._using.cluster
        shares_of_b = [8 * math.ceil(width / (8 * cluster)) for width in (TILE_N, plan.tail_width)]
        tile_k = ROW_BYTES // a.itemsize
        arguments = (
            driver.tensor_map(a, TILE_M, tile_k),
            *(driver.tensor_map(b, rows, tile_k) for rows in shares_of_b),
            driver.tensor_map(c, PIECE_ROWS, ROW_BYTES // c.itemsize),
            tables.tiles,
            tables.first_seat_of_sm,
            self._counters,
            len(plan.waves),
            math.ceil(a.shape[1] / tile_k),
            struct.pack("fi", scale, len(b) // 2),
            tables.first_wave,
        )
        config = driver.configuration(cluster * len(plan.waves[0]), THREADS, SHARED_BYTES, self._using.start_early)
        return driver.Launch(self._function, config, arguments, mapped=(a, b, c))


def bind(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, types: Types, using: Techniques = ALL) -> driver.Launch:
    return Kernel(len(a), len(b), types.input, a.device, using).bind(a, b, c)


@functools.lru_cache(maxsize=16)
def _plan(m: int, n: int, dtype: str, sms: int, using: Techniques) -> schedule.Schedule:
    clusters, width_step = sms // using.cluster, _PRODUCTS[dtype].width_step
    return schedule.plan(m, n, clusters, using.cluster * TILE_M, using.narrow_tail, width_step)


class _Tables(NamedTuple):
    tiles: torch.Tensor
    first_seat_of_sm: torch.Tensor
    first_wave: bytes


@functools.lru_cache(maxsize=16)
def _tables_on(device: torch.device, m: int, n: int, dtype: str, sms: int, using: Techniques) -> _Tables:
    plan = _plan(m, n, dtype, sms, using)
    found = gpcs.find(device) if using.rows_by_gpc else []
    seats = [len(gpc) // using.cluster for gpc in found]
    *firsts, spare = itertools.accumulate(seats, initial=0)
    first_seats = {sm: first for gpc, first in zip(found, firsts, strict=True) for sm in gpc}
    first_seat_of_sm = [first_seats.get(sm, spare) % len(plan.waves[0]) for sm in range(MOST_SMS)]
    tiles = np.array(schedule.table(plan, seats), dtype=np.int32)
    return _Tables(
        torch.tensor(tiles, device=device),
        torch.tensor(first_seat_of_sm, dtype=torch.int32, device=device),
        np.resize(tiles[0], (MOST_SMS // using.cluster, len(schedule.Tile._fields))).tobytes(),
    )
