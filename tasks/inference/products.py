"""A layer's matrix products, by whichever kernels are the fastest for so many tokens."""

import math
from collections.abc import Iterator
from typing import Any, Literal, Protocol

import torch

from fleet_kernels.decoder import batch_product, rows, vector_product
from fleet_kernels.schedule import TILE_N
from tasks.shared.compiling import unavailable_without_tools

FP8 = torch.float8_e4m3fn
HOPPER = (9, 0)
_FILLS_THE_GPU = 2**23  # outputs of the narrowest product: two waves of the Hopper kernel's tiles


class Matrix:
    """The weights of linear layers that take the same input. In fp8 they have one scale, and their inputs none, since
    those are near 1 in size. The scale is a power of two, so that it can be applied after rounding."""

    def __init__(self, linears: list[torch.nn.Linear], is_fp8: bool) -> None:
        self.weight, self.scale = _joined(linears), 1.0
        if is_fp8:
            largest = torch.linalg.vector_norm(self.weight, torch.inf).item()
            self.scale = 2.0 ** math.frexp(largest / torch.finfo(FP8).max)[1]
            self.weight = (self.weight / self.scale).to(FP8)
            self._scales = [torch.tensor(each, device=self.weight.device) for each in (1.0, self.scale)]

    def times(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.weight.dtype == FP8:
            return torch._scaled_mm(inputs, self.weight.T, *self._scales, out_dtype=torch.bfloat16, use_fast_accum=True)
        return inputs @ self.weight.T

    def times_one(self, token: torch.Tensor, **fused: Any) -> torch.Tensor:
        return vector_product.multiply(self.weight, self.scale, token, **fused)


def _joined(linears: list[torch.nn.Linear]) -> torch.Tensor:
    """The layers' own weights become views of it, so that the model is in memory once."""
    if len(linears) == 1:
        return linears[0].weight.data
    whole = torch.cat([linear.weight.data for linear in linears])
    for linear, part in zip(linears, whole.split([linear.out_features for linear in linears]), strict=True):
        linear.weight.data = part
    return whole


class Products(Protocol):
    def plain(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor: ...

    def gated(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        """The SwiGLU of the product's halves, in the inputs' type."""

    def add(self, matrix: Matrix, inputs: torch.Tensor, stream: torch.Tensor) -> torch.Tensor | None:
        """Adds the product to the stream, or returns it in parts for the next kernel to add."""


class ByLibrary:
    def plain(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        return matrix.times(inputs)

    def gated(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        return rows.gate(matrix.times(inputs), inputs.dtype)

    def add(self, matrix: Matrix, inputs: torch.Tensor, stream: torch.Tensor) -> torch.Tensor | None:
        if inputs.dtype == FP8:
            return matrix.times(inputs)[None]
        stream.addmm_(inputs, matrix.weight.T)
        return None


class OfFewTokens:
    """With our Triton kernel, which is bound by the memory."""

    def plain(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        return batch_product.multiply(matrix.weight, matrix.scale, inputs, "store")

    def gated(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        return batch_product.multiply(matrix.weight, matrix.scale, inputs, "gate")

    def add(self, matrix: Matrix, inputs: torch.Tensor, stream: torch.Tensor) -> torch.Tensor | None:
        return batch_product.multiply(matrix.weight, matrix.scale, inputs, "add")


class OfManyTokens:
    """With our Hopper kernel, which is bound by the tensor cores. It is built for one number of tokens."""

    @unavailable_without_tools()
    def __init__(self, config: Any, dtype: str, tokens: int, device: torch.device) -> None:
        from fleet_kernels import hopper

        self._store, self._gate, self._add = (
            hopper.Kernel(tokens, width, dtype, device, epilogue=epilogue)
            for width, epilogue in _wide_products(config, dtype)
        )

    def plain(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        out = inputs.new_empty((len(inputs), len(matrix.weight)), dtype=torch.bfloat16)
        self._store.bind(inputs, matrix.weight, out, matrix.scale)()
        return out

    def gated(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        out = inputs.new_empty((len(inputs), len(matrix.weight) // 2))
        self._gate.bind(inputs, matrix.weight, out, matrix.scale)()
        return out

    def add(self, matrix: Matrix, inputs: torch.Tensor, stream: torch.Tensor) -> torch.Tensor | None:
        self._add.bind(inputs, matrix.weight, stream, matrix.scale)()
        return None


def _wide_products(config: Any, dtype: str) -> Iterator[tuple[int, Any]]:
    """The rows of weights, and the epilogue, of each of the three kinds."""
    from fleet_kernels.hopper import Epilogue

    heads, is_scaled = config.num_attention_heads + 2 * config.num_key_value_heads, dtype == "fp8"
    yield heads * config.head_dim, Epilogue("store", is_scaled)
    yield 2 * config.intermediate_size, Epilogue("gate", is_scaled)
    yield config.hidden_size, Epilogue("add", is_scaled)


def _choice(config: Any, dtype: str, tokens: int, capability: tuple[int, int]) -> Literal["few", "many", "library"]:
    if capability != HOPPER or dtype not in ("bf16", "fp8"):
        return "library"
    if tokens <= batch_product.MOST_TOKENS:
        return "few"
    is_wide = tokens * config.hidden_size >= _FILLS_THE_GPU and config.intermediate_size % TILE_N == 0
    return "many" if is_wide else "library"


def fastest(config: Any, dtype: str, tokens: int, device: torch.device) -> Products:
    choice = _choice(config, dtype, tokens, torch.cuda.get_device_capability(device))
    if choice == "many":
        return OfManyTokens(config, dtype, tokens, device)
    return OfFewTokens() if choice == "few" else ByLibrary()


def compile_ahead(config: Any, dtype: str, tokens: int, capability: tuple[int, int], sms: int) -> None:
    """What `fastest` will need, and can be compiled with no card."""
    if _choice(config, dtype, tokens, capability) == "many":
        from fleet_kernels import gpcs, hopper

        gpcs.build()
        for width, epilogue in _wide_products(config, dtype):
            hopper.build(tokens, width, dtype, sms, epilogue=epilogue)
