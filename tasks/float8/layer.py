"""Forward and backward of one linear layer, in bf16 or as torchao's float8 linear, with its check."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torchao.float8 import (
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    ScalingType,
    convert_to_float8_training,
)

from tasks.float8.case import CHECKED_ELEMENTS, LinearCase, Recipe
from tasks.float8.tiles import fixed_tiles
from tasks.shared import inductor
from tasks.shared.torch_products import check_product
from tasks.spec import Device, Unsupported, Workload, WrongResult

# Rounding to e5m2 and e4m3 gives each term of a sum a relative error with a deviation of 0.06. An element may be off
# by 8 such deviations, which none of 10¹² reaches by chance, and the whole result by half as much again as expected.
ELEMENT_TOLERANCE = 0.5
OVERALL_TOLERANCE = 0.09


def workload(case: LinearCase, device: Device) -> Workload:
    assert case.shape
    m, n, k = case.shape
    torch.manual_seed(0)
    x, weight, grad_output = (
        torch.randn(size, dtype=torch.bfloat16, device=device.torch_device) for size in ((m, k), (n, k), (m, n))
    )
    layer = build_layer(weight, case.recipe)
    inductor.forget_compiled(case.name)
    # Inductor's rewrites find nothing in one layer, and take seconds to load.
    forward = inductor.compiled(layer, pattern_matcher=False, shape_padding=False) if case.compiled else layer
    is_tensorwise = case.recipe and case.recipe.scaling == "tensorwise"
    tiles = fixed_tiles if is_tensorwise and device.kind == "cuda" else nullcontext
    leaves = (x.detach().requires_grad_(), layer.weight)
    latest: list[torch.Tensor] = []

    def step() -> None:
        latest.clear()
        try:
            with inductor.compiler_failure_as_unavailable(), tiles():
                output = forward(leaves[0])
                latest.extend([output.detach(), *torch.autograd.grad(output, leaves, grad_output)])
        except RuntimeError as error:
            if case.recipe and case.recipe.scaling == "rowwise" and "support" in str(error).lower():
                raise Unsupported(f"torch has no rowwise product for {device.model}: {error}") from error
            raise

    def check() -> None:
        factors = {
            "output": (x, weight.T),
            "input gradient": (grad_output, weight),
            "weight gradient": (grad_output.T, x),
        }
        for (name, (a, b)), actual in zip(factors.items(), latest, strict=True):
            try:
                check_against_bf16(a, b, actual) if case.recipe else check_product(a, b, actual, "bf16")
            except WrongResult as error:
                raise WrongResult(f"the {name}: {error}") from None

    return Workload(step=step, check=check, flops=3 * 2 * m * k * n, capturable=True)


def build_layer(weight: torch.Tensor, recipe: Recipe | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight)
    return convert_to_float8_training(layer, config=_config(recipe)) if recipe else layer


def _config(recipe: Recipe) -> Float8LinearConfig:
    """The layer reads its settings once, when it is made."""
    base = Float8LinearConfig.from_recipe_name(recipe.scaling)

    def cast(operand: str, partner: str) -> CastConfig:
        # torchao wants both factors of a product in one precision, so an operand left in bf16 takes its partner along.
        dynamic = getattr(base, f"cast_config_{operand}")
        is_cast = recipe.disabled not in (operand, partner)
        return dynamic if is_cast else CastConfig(ScalingType.DISABLED, target_dtype=dynamic.target_dtype)

    product = Float8GemmConfig(use_fast_accum=recipe.fast_accum)
    return replace(
        base,
        cast_config_input=cast("input", "weight"),
        cast_config_weight=cast("weight", "input"),
        cast_config_grad_output=cast("grad_output", "weight"),
        cast_config_weight_for_grad_input=cast("weight", "grad_output"),
        cast_config_input_for_grad_weight=cast("input", "grad_output"),
        cast_config_grad_output_for_grad_weight=cast("grad_output", "input"),
        gemm_config_output=product,
        gemm_config_grad_input=product,
        gemm_config_grad_weight=product,
        emulate=recipe.emulate,
    )


def check_against_bf16(a: torch.Tensor, b: torch.Tensor, actual: torch.Tensor) -> None:
    """Compares every element with the bf16 product of `a` and `b`."""
    b_squared = b.square()
    rows = max(1, CHECKED_ELEMENTS // max(b.shape))
    error_squared = expected_squared = 0.0
    for first in range(0, len(a), rows):
        part = a[first : first + rows]
        expected = (part @ b).float()
        error = (actual[first : first + rows] - expected).abs_()
        wrong = ~(error <= (part.square() @ b_squared).sqrt_().mul_(ELEMENT_TOLERANCE))  # so that NaN is wrong
        if wrong.any():
            i, j = wrong.nonzero()[0].tolist()
            raise WrongResult(f"[{first + i}, {j}] is {actual[first + i, j]:.6g}, and {expected[i, j]:.6g} in bf16")
        error_squared += error.norm().item() ** 2
        expected_squared += expected.norm().item() ** 2
    if (relative := (error_squared / expected_squared) ** 0.5) > OVERALL_TOLERANCE:
        raise WrongResult(f"it differs from bf16 by {relative:.0%}, where float8's rounding explains 6%")
