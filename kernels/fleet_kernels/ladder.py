"""Builds and launches the rungs of ladder.cu."""

import torch

from fleet_kernels import driver, nvrtc
from fleet_kernels.variants import ELEMENT_BYTES, Rung, Shape, Types


def source(rung: Rung, shape: Shape, types: Types) -> str:
    """The shape is compiled in, which turns most address arithmetic into constant offsets."""
    macros = {
        **dict(zip(("M", "N", "K"), shape, strict=True)),
        **dict(zip(("TILE_M", "TILE_N", "TILE_K"), rung.tile, strict=True)),
        **dict(zip(("WARPS_M", "WARPS_N"), rung.warps, strict=True)),
        "STAGES": rung.stages,
        "LAYOUT": rung.layout.upper(),
        "INTERLEAVED": rung.interleaved,
        "WIDE_STORES": rung.wide_stores,
        "INPUT": nvrtc.PTX_TYPES[types.input],
        "ACCUMULATOR_BYTES": ELEMENT_BYTES[types.accumulator],
        "OUTPUT_BYTES": ELEMENT_BYTES[types.output],
    }
    return nvrtc.defines(macros) + nvrtc.text_of("ladder.cu")


def bind(rung: Rung, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, types: Types) -> driver.Launch:
    (m, k), n = a.shape, len(b)
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability(a.device))
    function = driver.load(nvrtc.build(source(rung, (m, n, k), types), arch).cubin, rung.shared_bytes, a.device.index)
    blocks, threads = m // rung.tile[0] * (n // rung.tile[1]), 32 * rung.warps[0] * rung.warps[1]
    return driver.Launch(function, driver.configuration(blocks, threads, rung.shared_bytes), (a, b, c))
