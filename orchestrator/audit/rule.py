"""The one rule that grades a rate, and all of its constants. The shortfalls that count are in plan/thresholds.py.

No reference rises, and no noise falls, because a rate of the run falls. So a slower subject never gets a better grade,
and never gives another a worse one.
"""

from typing import Any

import numpy as np
import pandas as pd

FINE, WARN, FAIL = 0, 1, 2

WARN_DEVIATIONS, FAIL_DEVIATIONS = 4, 6  # by which a shortfall must exceed the noise
LEAST_NOISE = 0.004  # between runs of the steadiest work
UNKNOWN_NOISE = 0.0275  # between runs, until stored runs show less: two readings that each vary by 2%
NO_NOISE_BELOW = 0.93  # of a subject's best: a run under that was slow, and shows nothing of the noise
SHARED_NOISE = 0.15  # of work on a CPU. No measured noise counts for more, so that none excuses any rate at all
DEVICES_DIFFER_BY = 0.017  # healthy GPUs of one model, as seen on 392 V100s
LUCK = 2  # the deviations by which a reading at the healthy end may be ahead by chance
IMPLAUSIBLE = 5  # times its peers' rate. Less may be the one healthy subject of a slow fleet
_ROUNDING = 1e-9


def grade(rate: Any, reference: Any, noise: Any, warn_below: Any, fail_below: Any) -> Any:
    """Takes numbers or columns. With no reference, a rate is fine."""
    shortfall, distance = 1 - rate / reference + _ROUNDING, np.log(reference / rate)
    warns = (shortfall >= warn_below) & (distance >= WARN_DEVIATIONS * noise)
    return np.where((shortfall >= fail_below) & (distance >= FAIL_DEVIATIONS * noise), FAIL, warns * WARN).astype("i1")


def healthy_end(rates: pd.Series, groups: pd.Series, noise: pd.Series, few: int = 4) -> pd.Series:
    """By group: its median or, if that is higher, the rate that its fastest sixteenth reaches, less their luck.

    Of more than a `few` rates, one alone is not believed.
    """
    (places, names), values = pd.factorize(groups, sort=True), rates.to_numpy()
    order, size = np.argsort(values), np.bincount(places, minlength=len(names))
    ranked, end = values[order[np.argsort(places[order], kind="stable")]], size.cumsum()
    fastest = pd.Series(ranked[end - np.maximum(size // 16, 1 + (size > few))], names)
    return np.fmax(fastest * np.exp(-LUCK * noise.reindex(names)), ranked[end - size + size // 2])
