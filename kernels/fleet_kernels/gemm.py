"""The way in: binds a variant to its operands."""

from collections.abc import Callable

import torch

from fleet_kernels.variants import VARIANTS, Shape, Types

TORCH_TYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
    "int32": torch.int32,
}
_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}


def bind(name: str, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Callable[[], None]:
    """Returns a callable that queues c = a × bᵀ on torch's current stream. It may be recorded in a CUDA graph."""
    if name not in VARIANTS:
        raise ValueError(f"unknown variant {name!r} (known: {', '.join(VARIANTS)})")
    variant = VARIANTS[name]
    if not a.ndim == b.ndim == 2 or a.shape[1] != b.shape[1] or c.shape != (len(a), len(b)) or not a.numel() * len(b):
        raise ValueError("a, b and c must be M × K, N × K and M × N, and not empty")
    if a.dtype != b.dtype:
        raise ValueError("a and b must have the same type")
    types = Types(_NAMES.get(a.dtype, ""), variant.types[0].accumulator, _NAMES.get(c.dtype, ""))
    if refusal := variant.refuses_problem((len(a), len(b), a.shape[1]), types):
        raise ValueError(refusal)
    if not all(matrix.is_contiguous() and matrix.data_ptr() % 16 == 0 for matrix in (a, b, c)):
        raise ValueError("a, b and c must be contiguous, and begin at multiples of 16 bytes")
    if not all(matrix.is_cuda and matrix.device.index == torch.cuda.current_device() for matrix in (a, b, c)):
        raise ValueError("a, b and c must be on torch's current GPU")
    if refusal := variant.refuses_card(None if torch.version.hip else torch.cuda.get_device_capability()):
        raise ValueError(refusal)

    # Imported late: an AMD host has no cuda.bindings, and a host without Triton can still run the rest.
    if name == "triton":
        from fleet_kernels import triton_gemm

        return triton_gemm.bind(a, b, c)
    from fleet_kernels import hopper, ladder

    return ladder.bind(variant.rung, a, b, c, types) if variant.rung else hopper.bind(a, b, c, types)


def compile_ahead(name: str, shape: Shape, types: Types, capability: tuple[int, int], sms: int) -> None:
    """Does what `bind` can do without an NVIDIA card at hand. Triton compiles only with one."""
    if name == "triton":
        from fleet_kernels import triton_gemm  # noqa: F401

        return
    from fleet_kernels import gpcs, hopper, ladder, nvrtc

    if rung := VARIANTS[name].rung:
        nvrtc.build(ladder.source(rung, shape, types), "sm_{}{}".format(*capability))
    elif sms >= hopper.ALL.cluster:
        gpcs.build()
        hopper.build(*shape[:2], types.input, sms)
