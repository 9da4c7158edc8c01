"""Errors that accelerate, against those that only seem to by chance."""

import itertools
import math

import pytest

from orchestrator.checks.counters import is_accelerating


@pytest.mark.parametrize(
    ("days", "warns"),
    [((6, 12, 28), False), ((5, 10, 20), False), ((6, 14, 41), True), ((1, 3, 25), True), ((20, 40, 80), True)],
)
def test_a_doubling_counts_only_beyond_counting_noise(days, warns):
    assert is_accelerating(*days) == warns


@pytest.mark.parametrize("daily", [1, 3, 6, 10, 15, 25, 40])
def test_steady_errors_warn_by_chance_less_than_once_in_ten_years_on_a_host(daily):
    poisson = [math.exp(n * math.log(daily) - daily - math.lgamma(n + 1)) for n in range(130)]
    days = itertools.product(range(33), range(65), range(130))
    chance = sum(poisson[a] * poisson[b] * poisson[c] for a, b, c in days if c > b > a and is_accelerating(a, b, c))
    counters, looks_in_a_year = 400, 24 * 365  # all of a host of eight GPUs, as if each hour were a new draw
    assert chance * counters * looks_in_a_year < 0.1
