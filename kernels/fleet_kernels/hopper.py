"""Builds and launches hopper.cu."""

import functools
import math
from dataclasses import dataclass

import torch

from fleet_kernels import driver, nvrtc, schedule
from fleet_kernels.schedule import TILE_N
from fleet_kernels.variants import Types

ARCH = "sm_90a"
TILE_M, TILE_K, STAGES, THREADS = 128, 64, 4, 384
PIECE = (16, 64)  # what a warp stores at a time
SHARED_BYTES = STAGES * ((TILE_M + TILE_N) * 2 * TILE_K + 16) + 8 * 2 * math.prod(PIECE)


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

    @property
    def cluster(self) -> int:
        return 2 if self.multicast else 1  # a larger cluster leaves SMs idle in a GPC of 18


ALL = Techniques()


def source(dtype: str, tail_width: int, using: Techniques = ALL) -> str:
    macros = {
        "INPUT": nvrtc.PTX_TYPES[dtype],
        "STAGES": STAGES,
        "TAIL_N": tail_width,
        "CLUSTER": using.cluster,
        "OVERLAP": using.overlap,
        "KEEP_PACE": using.keep_pace,
        "ALTERNATE_K": using.alternate_k,
        "STAGGER_END": using.stagger_end,
    }
    instructions = "".join(_wgmma(width) for width in sorted({TILE_N, tail_width}))
    return nvrtc.defines(macros) + nvrtc.text_of("hopper_ptx.cuh") + instructions + nvrtc.text_of("hopper.cu")


def _wgmma(width: int) -> str:
    """sums (+)= a × bᵀ for 64 × width × 16. The instruction names each of its registers, which C++ cannot loop over."""
    count = width // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f"""
__device__ __forceinline__ void wgmma(float (&sums)[{count}], u64 a, u64 b, int adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k16.f32." INPUT "." INPUT
               " {{{registers}}}, %{count}, %{count + 1}, adds, 1, 1, 0, 0; }}"
               : {operands} : "l"(a), "l"(b), "r"(adds));
}}
"""


def bind(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, types: Types, using: Techniques = ALL) -> driver.Launch:
    (m, k), n = a.shape, len(b)
    clusters = torch.cuda.get_device_properties(a.device).multi_processor_count // using.cluster
    plan, corners = _schedule_on(a.device, m, n, clusters, using)
    cubin = nvrtc.build(source(types.input, plan.tail_width, using), ARCH).cubin
    function = driver.load(cubin, SHARED_BYTES, a.device.index)
    blocks = using.cluster * min(clusters, len(corners))
    shares_of_b = [8 * math.ceil(width / (8 * using.cluster)) for width in (TILE_N, plan.tail_width)]
    arguments = (
        driver.tensor_map(a, TILE_M, TILE_K),
        *(driver.tensor_map(b, rows, TILE_K) for rows in shares_of_b),
        driver.tensor_map(c, *PIECE),
        corners,
        torch.zeros(1, dtype=torch.int32, device=a.device),  # the blocks' progress
        len(plan.wide),
        len(corners),
        math.ceil(k / TILE_K),
    )
    config = driver.configuration(blocks, THREADS, SHARED_BYTES, using.start_early)
    return driver.Launch(function, config, arguments, mapped=(a, b, c))


@functools.lru_cache(maxsize=16)
def _schedule_on(
    device: torch.device, m: int, n: int, clusters: int, using: Techniques
) -> tuple[schedule.Schedule, torch.Tensor]:
    plan = schedule.plan(m, n, clusters, using.cluster * TILE_M, using.narrow_tail)
    return plan, torch.tensor(plan.wide + plan.tail, dtype=torch.int32, device=device)
