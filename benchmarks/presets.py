"""The wall time of a whole run with nothing compiled and then again, where that time goes, and how the rates repeat.

python benchmarks/presets.py PRESET... [--runs 2] [--folder FOLDER] [--baseline CHECKOUT] [--rest SECONDS]

FOLDER keeps the dataset and the compile caches, so that a later call adds warm runs to the series.
CHECKOUT is another version of this project. It runs first, once, with caches of its own.
SECONDS pass before each run, the baseline's too, so that it meets less of the heat of the one before.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import cold
import pandas as pd
import product

from orchestrator.results.dataset import Dataset
from orchestrator.results.runs import list_runs
from orchestrator.review import audit_run


def breakdown(rows: pd.DataFrame, started_at: pd.Timestamp) -> pd.DataFrame:
    """A family's time runs from the last row of the one before to its own last row."""
    families = rows.groupby(["family", "attempt"], sort=False)
    ended = families.measured_at.max()
    total_s = (ended - ended.shift(fill_value=started_at)).dt.total_seconds()
    in_cases_s, compiling_s = families.wall_s.sum(), families.compile_s.sum()
    parts = {"starting": total_s - in_cases_s, "compiling": compiling_s, "the rest": in_cases_s - compiling_s}
    return pd.DataFrame({"ok rows": families.value.count(), "seconds": total_s, **parts}).round(1)


def time_one_run(preset: str, results: Path, rest_s: float) -> float:
    time.sleep(rest_s)
    caches = "warm" if results.exists() else "cold"
    rows, wall_s = product.run("--preset", preset, results=str(results))
    dataset = Dataset(str(results))
    run = list_runs(dataset)[-1]
    parts = breakdown(rows, pd.Timestamp(run.started_at))
    print(f"\n{preset} on {rows.accelerator.iloc[0]}, {caches} caches: {wall_s:.1f} s,", end=" ")
    print(f"of which {wall_s - parts.seconds.sum():.1f} s for Ray, discovery and the audit\n{parts.to_string()}")
    print(f"The cases, without their first steps, fill {parts['the rest'].sum() / wall_s:.0%} of it")
    for device in audit_run(dataset, run.run_id)[0].devices:
        print(device.verdict, rows.status.value_counts().to_dict(), *(f"\n  {f.message}" for f in device.findings))
    return wall_s


def time_baseline(preset: str, results: Path, project: Path) -> float:
    rows, wall_s = product.run("--preset", preset, results=str(results), project=project)
    print(f"\n{preset} of {project}: {wall_s:.1f} s", rows.status.value_counts().to_dict())
    return wall_s


def use_caches_in(folder: Path) -> Path:
    """Returns the place for the dataset."""
    os.environ.update({name: str(folder / name) for name in cold.CACHES})
    return folder / "results"


def span(readings: pd.Series) -> str:
    return f"{readings.min():.0f} to {readings.max():.0f}" if readings.count() else ""


def print_variation(results: Path, baseline: Path) -> None:
    rows = pd.read_parquet(results).query("attempt == 1 and status == 'ok'")
    if (runs := rows.run_id.nunique()) < 3:
        return
    by_case = rows.groupby(["family", "timing", "case_name"])
    rates = by_case.value
    columns = {"variation": 100 * rates.std() / rates.mean(), "noise": 100 * by_case.noise.median()}
    cases = pd.DataFrame(columns).round(2).assign(**{"°C": by_case.temperature_c.agg(span)}).reset_index()
    families = cases.sort_values("variation").groupby(["family", "timing"])
    table = families.agg(median=("variation", "median"), worst=("variation", "max"), in_case=("case_name", "last"))
    print(f"\nVariation of a case's rate over the {runs} runs (CV, %):\n{table.to_string()}")
    if baseline.exists():
        before = pd.read_parquet(baseline).query("attempt == 1").groupby(["family", "timing", "case_name"]).value
        moved = (100 * (rates.median() / before.median() - 1)).round(2).rename("median against the baseline's, %")
        cases = cases.join(moved, on=["family", "timing", "case_name"])
    print(cases.to_string(index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--folder")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--rest", type=float, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for preset in arguments.presets:
            folder = Path(arguments.folder or temporary, preset).absolute()
            if arguments.baseline:
                time.sleep(arguments.rest)
                theirs_s = time_baseline(preset, use_caches_in(folder / "baseline"), arguments.baseline.resolve())
            results = use_caches_in(folder)
            ours_s, *_ = [time_one_run(preset, results, arguments.rest) for _ in range(arguments.runs)]
            if arguments.baseline:
                print(f"{preset}: {ours_s:.1f} s against {theirs_s:.1f} s, or {ours_s / theirs_s:.2f}×")
            print_variation(results, folder / "baseline" / "results")
