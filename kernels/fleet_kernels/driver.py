"""Loads a compiled kernel into torch's CUDA context, and launches it on torch's current stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda

from fleet_kernels.cuda_calls import call


@functools.cache
def load(cubin: bytes, shared_bytes: int, device_index: int, name: bytes = b"gemm") -> Any:
    torch.cuda.synchronize(device_index)  # makes torch's context current in this thread
    function = call(cuda.cuModuleGetFunction, call(cuda.cuModuleLoadData, cubin), name)
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
    return function


def configuration(blocks: int, threads: int, shared_bytes: int, starts_early: bool = False) -> Any:
    """`starts_early` is for a kernel that itself waits for the one before it."""
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    if starts_early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def tensor_map(matrix: torch.Tensor, box_rows: int, box_columns: int) -> Any:
    """Tells TMA how to move boxes of a matrix, swizzled in rows of 128 bytes."""
    rows, columns = matrix.shape
    element = "BFLOAT16" if matrix.dtype == torch.bfloat16 else f"UINT{8 * matrix.itemsize}"  # it matters to a sum
    return call(
        cuda.cuTensorMapEncodeTiled,
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        2,
        matrix.data_ptr(),
        [cuda.cuuint64_t(columns), cuda.cuuint64_t(rows)],
        [cuda.cuuint64_t(matrix.itemsize * columns)],
        [cuda.cuuint32_t(box_columns), cuda.cuuint32_t(box_rows)],
        [cuda.cuuint32_t(1), cuda.cuuint32_t(1)],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class Launch:
    """A kernel with its arguments (tensors, whole numbers, structs as bytes, tensor maps), packed and kept alive."""

    def __init__(
        self, function: Any, config: Any, arguments: Sequence[Any], mapped: Sequence[torch.Tensor] = ()
    ) -> None:
        self._function, self._config, self._alive = function, config, (arguments, mapped)
        self._values = [_by_value(argument) for argument in arguments]
        self._addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))

    def __call__(self) -> None:
        self._config.hStream = cuda.CUstream(torch.cuda.current_stream().cuda_stream)
        call(cuda.cuLaunchKernelEx, self._config, self._function, ctypes.addressof(self._addresses), 0)


def _by_value(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    if isinstance(argument, bytes):
        return ctypes.create_string_buffer(argument)
    return (ctypes.c_char * 128).from_address(argument.getPtr())
