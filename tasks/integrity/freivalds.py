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
ELEMENTS_AT_A_TIME = 2**20  # their float64 copy stays in the cache
RECOMPUTED_ROWS = 64


def verify_on_host(lefts: Sequence[Any], right: Any, products: Sequence[Any]) -> None:
    """Each product must be exactly its left operand times `right` transposed. The operands hold integers."""
    library = _library_of(right)
    vectors = _doubles(library.asarray(np.random.default_rng().integers(1, LARGEST_ENTRY + 1, (len(right), VECTORS))))
    projected = library.stack([vectors[rows].T @ _doubles(right[rows]) for rows in _parts(right)]).sum(0).T
    for left, product in zip(lefts, products, strict=True):
        expected = _times(left, projected)
        is_wrong = library.concat([_differs(product[rows], vectors, expected[rows]) for rows in _parts(product)])
        if len(rows := library.argwhere(is_wrong).flatten()):
            raise WrongResult(_describe(_on_host(left), right, _on_host(product), rows))


def _differs(rows: Any, vectors: Any, expected: Any) -> Any:
    rows = _doubles(rows)
    return (rows @ vectors != expected).any(1) | (rows != rows.round()).any(1)  # a fraction could be lost in the sum


def _library_of(matrix: Any) -> Any:
    return sys.modules[type(matrix).__module__]


def _on_host(matrix: Any) -> Any:
    return _library_of(matrix).asarray(matrix, device="cpu")


def _doubles(matrix: Any) -> Any:
    library = _library_of(matrix)
    return library.asarray(_on_host(matrix), dtype=library.float64)


def _parts(matrix: Any) -> list[slice]:
    rows = max(1, ELEMENTS_AT_A_TIME // matrix.shape[1])
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


def _times(matrix: Any, vectors: Any) -> Any:
    return _library_of(matrix).concat([_doubles(matrix[rows]) @ vectors for rows in _parts(matrix)])


def _describe(left: Any, right: Any, product: Any, wrong_rows: Any) -> str:
    rows = wrong_rows[:RECOMPUTED_ROWS]
    expected = _times(right, _doubles(left[rows]).T).T
    places = _library_of(right).argwhere(product[rows] != expected).tolist()
    first = "; ".join(f"[{rows[i]}, {j}] is {product[rows[i], j]:.9g}, not {expected[i, j]:.0f}" for i, j in places[:3])
    count = f"{len(places):,}" if len(rows) == len(wrong_rows) else f"at least {len(places):,}"
    return f"{count} of {len(left) * len(right):,} elements of an exact product are wrong: {first}"
