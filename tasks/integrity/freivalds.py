"""Freivalds' test on the host: C = A·Bᵀ if C·r = A·(Bᵀ·r) for random vectors r, which costs no matrix product.

It takes torch's tensors, which it fetches a few rows at a time, or NumPy's arrays: a TPU host has no torch.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tasks.spec import WrongResult

# One wrong element always shows. Several cancel with a chance of 2⁻¹⁰ per vector. The sums stay below 2⁵³, where
# float64 is exact on integers.
VECTORS, LARGEST_ENTRY = 4, 1024
ROWS_AT_A_TIME = 64  # their float64 copy stays in the cache
RECOMPUTED_ROWS = 64


def verify_on_host(lefts: Sequence[Any], right: Any, products: Sequence[Any]) -> None:
    """Each product must be exactly its left operand times `right` transposed. The operands hold integers."""
    library = _library_of(right)
    vectors = _doubles(library.asarray(np.random.default_rng().integers(1, LARGEST_ENTRY + 1, (len(right), VECTORS))))
    projected = library.stack([vectors[rows].T @ _doubles(right[rows]) for rows in _parts(right)]).sum(0).T
    for left, product in zip(lefts, products, strict=True):
        product = _on_host(product)
        is_wrong = (_times(left, projected) != _times(product, vectors)).any(1)
        is_wrong |= (product != product.round()).any(1)  # a fraction could be lost in the sum
        if len(rows := library.argwhere(is_wrong).flatten()):
            raise WrongResult(_describe(left, right, product, rows))


def _library_of(matrix: Any) -> Any:
    return sys.modules[type(matrix).__module__]


def _on_host(matrix: Any) -> Any:
    return _library_of(matrix).asarray(matrix, device="cpu")


def _doubles(matrix: Any) -> Any:
    library = _library_of(matrix)
    return library.asarray(_on_host(matrix), dtype=library.float64)


def _parts(matrix: Any) -> list[slice]:
    return [slice(start, start + ROWS_AT_A_TIME) for start in range(0, len(matrix), ROWS_AT_A_TIME)]


def _times(matrix: Any, vectors: Any) -> Any:
    return _library_of(matrix).concat([_doubles(matrix[rows]) @ vectors for rows in _parts(matrix)])


def _describe(left: Any, right: Any, product: Any, wrong_rows: Any) -> str:
    rows = wrong_rows[:RECOMPUTED_ROWS]
    expected = _times(right, _doubles(_on_host(left)[rows]).T).T
    places = _library_of(right).argwhere(product[rows] != expected).tolist()
    first = "; ".join(f"[{rows[i]}, {j}] is {product[rows[i], j]:.9g}, not {expected[i, j]:.0f}" for i, j in places[:3])
    count = f"{len(places):,}" if len(rows) == len(wrong_rows) else f"at least {len(places):,}"
    return f"{count} of {len(left) * len(right):,} elements of an exact product are wrong: {first}"
