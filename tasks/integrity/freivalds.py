"""Freivalds' test on the host: C = A·Bᵀ if C·r = A·(Bᵀ·r) for random vectors r, which costs no matrix product."""

from collections.abc import Sequence

import torch

from tasks.spec import WrongResult

# One wrong element always shows. Several cancel with a chance of 2⁻¹⁰ per vector. The sums stay below 2⁵³, where
# float64 is exact on integers.
VECTORS, LARGEST_ENTRY = 4, 1024
ROWS_AT_A_TIME = 64  # their float64 copy stays in the cache
RECOMPUTED_ROWS = 64


def verify_on_host(lefts: Sequence[torch.Tensor], right: torch.Tensor, products: Sequence[torch.Tensor]) -> None:
    """Each product must be exactly its left operand times `right` transposed. The operands hold integers."""
    vectors = torch.randint(1, LARGEST_ENTRY + 1, (len(right), VECTORS)).double()
    parts = zip(right.split(ROWS_AT_A_TIME), vectors.split(ROWS_AT_A_TIME), strict=True)
    projected = torch.stack([weights.T @ rows.double() for rows, weights in parts]).sum(dim=0).T
    for left, product in zip(lefts, products, strict=True):
        is_wrong = (_times(left, projected) != _times(product, vectors)).any(dim=1)
        is_wrong |= (product != product.round()).any(dim=1)  # a fraction could be lost in the sum
        if len(rows := is_wrong.nonzero().flatten()):
            raise WrongResult(_describe(left, right, product, rows))


def _times(matrix: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows.double() @ vectors for rows in matrix.split(ROWS_AT_A_TIME)])


def _describe(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor, wrong_rows: torch.Tensor) -> str:
    rows = wrong_rows[:RECOMPUTED_ROWS]
    expected = _times(right, left[rows].double().T).T
    places = (product[rows] != expected).nonzero().tolist()
    first = "; ".join(f"[{rows[i]}, {j}] is {product[rows[i], j]:.9g}, not {expected[i, j]:.0f}" for i, j in places[:3])
    count = f"{len(places):,}" if len(rows) == len(wrong_rows) else f"at least {len(places):,}"
    return f"{count} of {product.numel():,} elements of an exact product are wrong: {first}"
