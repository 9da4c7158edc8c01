"""What the families that multiply matrices know before they touch a device."""

import math
from collections.abc import Sequence

LIBRARIES = {"cuda": "cublas", "rocm": "hipblas", "cpu": "torch-cpu"}  # behind torch's product, by kind of device
JAX_DTYPES = ("fp32", "bf16", "fp16", "int8")


def product_spread(shape: Sequence[int]) -> float:
    """Work that stays on the device repeats closely. A tiny product is over so soon that its launch shows.

    So does its place in memory: bf16 at 1024³ moved by 6% on an H200, with what else was allocated.
    """
    return 0.02 if math.prod(shape) <= 1024**3 else 0.004


def filling_shape(cores: int) -> tuple[int, int, int]:
    """The shape nearest to 4096 × 4096 whose 128 × 256 output tiles keep every SM busy to the end."""
    outputs = [(128 * i, 256 * j) for i in range(1, cores + 64) for j in range(2, 33, 2) if i * j % cores == 0]
    m, n = min(outputs, key=lambda output: sum(abs(math.log(edge / 4096)) for edge in output))
    return m, n, 8192
