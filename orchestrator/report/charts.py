"""The pages' line charts, as the plain data that templates/chart.js draws, and plots.py for a picture."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from orchestrator import units, words
from orchestrator.store.schema import DEVICE

MAX_PANELS = 12
MAX_NAMED, MAX_POINTS = 5, 120  # of a burn-in: the devices that get a line of their own, and the others' points
_SENSORS = {"sm_clock_mhz": ("clock", "MHz"), "power_w": ("power", "W"), "temperature_c": ("temperature", "°C")}

Chart = dict[str, Any]


def rounded(value: float) -> float:
    """To four figures, which is all that a page shows."""
    return round(value) if value >= 1000 else float(f"{value:.4g}")


def line(xs: Iterable[float], ys: Iterable[float], kind: str, label: str = "") -> Chart:
    """`kind` is its classes in report.css."""
    points = [[round(x, 1), rounded(y)] for x, y in zip(xs, ys, strict=True) if math.isfinite(x + y)]
    return {"points": points, "kind": kind, "label": label}


def sweeps(measured: pd.DataFrame) -> list[Chart]:
    """One for each model and dtype that was measured at several sizes, or else for the model's main dtype."""
    rows = measured[(measured.chart == "sweep") & measured.m.notna()]
    rows = rows.assign(edge=np.cbrt(rows.m * rows.n * rows.k)).fillna({"dtype": "", "timing": ""})
    found = []
    for (model, family), of_model in rows.groupby(["accelerator", "family"]):
        dtypes = of_model.groupby("dtype").agg(sizes=("edge", "nunique"), cases=("case_name", "nunique"))
        chosen = list(dtypes.index[dtypes.sizes > 1]) or [dtypes.cases.idxmax()]
        found += [_sweep(f"{model}  {family} {dtype}", of_model[of_model["dtype"] == dtype]) for dtype in chosen]
    return found[:MAX_PANELS]


def _sweep(title: str, rows: pd.DataFrame) -> Chart:
    points = rows.groupby("case_name").agg(
        **{name: (name, "first") for name in ("edge", "m", "n", "k", "timing")},
        rate=("value", "median"),
        low=("value", "min"),
        high=("value", "max"),
    )
    points, unit, is_estimate = points.sort_values("edge"), rows.unit.iloc[0], rows.peak_is_estimate.any()
    fastest = points.rate.idxmax()
    points[["rate", "low", "high"]] = units.in_unit(points[["rate", "low", "high"]], unit)
    is_sustained = (points.timing == "sustained") & (points.timing != "sustained").any()
    is_cube = (points.m == points.n) & (points.n == points.k)
    best, peak = points.loc[fastest], math.nan if units.is_latency(unit) else rows.peak.median()
    share = f", {words.share(best.rate / peak, is_estimate)} of peak" if peak > 0 else ""
    caption = f"best: {words.rate(best.rate)} {unit} at {best.m:.0f}×{best.n:.0f}×{best.k:.0f}{share}"
    level = [rounded(peak), f"{'estimated peak' if is_estimate else 'peak'}: {words.rate(peak)}"] if peak > 0 else None

    cubes, others, sustained = points[is_cube & ~is_sustained], points[~is_cube & ~is_sustained], points[is_sustained]
    devices = len(rows[DEVICE].drop_duplicates())
    lines = [line(cubes.edge, cubes[end], "faint", "slowest and fastest") for end in ("low", "high") if devices > 1]
    lines += [
        line(cubes.edge, cubes.rate, "own dotted", f"median of {devices:,}" if devices > 1 else "cubes"),
        line(others.edge, others.rate, "c3 dots", "other shapes"),
        line(sustained.edge, sustained.rate, "c2 dots", "sustained"),
        line([best.edge], [best.rate], "c1 dots", "best"),
    ]
    return {"title": title, "caption": caption, "unit": unit, "x": "size", "lines": lines, "level": level}


def burn_in(intervals: pd.DataFrame, flagged: Mapping[tuple[str, str], str]) -> Iterator[Chart]:
    """`flagged` has the labels of the devices to pick out, the worst first."""
    ordered = intervals.dropna(subset="elapsed_s").sort_values("elapsed_s", kind="stable")
    for (model, series, unit), rows in ordered.groupby(["accelerator", "series", "unit"]):
        rows = rows.assign(value=units.in_unit(rows.value, unit)).reset_index(drop=True)
        places = rows.groupby(DEVICE).indices
        named = [key for key in flagged if key in places][:MAX_NAMED]
        others, number = rows.drop(index=[n for key in named for n in places[key]]), len(places) - len(named)
        moments = others.groupby(others.groupby(DEVICE).cumcount() // math.ceil(len(rows) / len(places) / MAX_POINTS))
        times, own = moments.elapsed_s.median(), {"value": ("latency" if units.is_latency(unit) else "rate", unit)}
        for column, (name, its_unit) in (own | _SENSORS).items():
            ends = ("min", "max") if number > 1 else ()
            lines = [line(times, moments[column].agg(end), "faint", "lowest and highest") for end in ends]
            lines.append(line(times, moments[column].median(), "own", f"median of {number:,}" if ends else ""))
            for place, key in enumerate(named):
                its = rows.iloc[places[key]]
                lines.append(line(its.elapsed_s, its[column], f"c{place}", flagged[key]))
            if rows[column].notna().any():
                yield {"title": f"{model} {series}: {name}", "unit": its_unit, "x": "seconds", "lines": lines}


def trend(title: str, unit: str, runs: pd.DataFrame) -> Chart:
    """Of one device, with each run's `at`, `value`, `host` and `is_flagged`. Its line breaks where it was moved."""
    runs = runs.assign(value=units.in_unit(runs.value, unit), time=[at.timestamp() for at in runs["at"]])
    stays, flagged = runs.groupby((runs.host != runs.host.shift()).cumsum()), runs[runs.is_flagged]
    kinds = ("own", "c2", "c3", "c4")
    lines = [line(own.time, own.value, f"{kinds[(n - 1) % 4]} dotted", f"on {own.host.iloc[0]}") for n, own in stays]
    lines.append(line(flagged.time, flagged.value, "c0 dots", "flagged"))
    return {"title": title, "unit": unit, "x": "time", "lines": lines}
