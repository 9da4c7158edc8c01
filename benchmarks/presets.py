"""The wall time of a whole run with nothing compiled and then again, where that time goes, and how the rates repeat.

python benchmarks/presets.py PRESET... [--runs 2] [--folder FOLDER] [--baseline CHECKOUT] [--baseline-runs 1]
                             [--rest SECONDS] [--family NAME]...

FOLDER keeps the dataset and the compile caches, so that a later call adds warm runs to the series.
CHECKOUT is another version of this project. It has caches of its own, and each of its runs comes before one of ours.
SECONDS pass before each run, the baseline's too, so that it meets less of the heat of the one before.
How the rates repeat and have moved is shown once FOLDER holds three of our runs.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import cold
import pandas as pd
import product

from orchestrator import audit_run
from orchestrator.store.dataset import Dataset
from orchestrator.store.runs import Catalog

CASE = ["family", "timing", "case_name"]


def breakdown(rows: pd.DataFrame, started_at: pd.Timestamp) -> pd.DataFrame:
    """A family's time runs from the last row of the one before to its own last row."""
    families = rows.groupby(["family", "attempt"], sort=False)
    ended = families.measured_at.max()
    total_s = (ended - ended.shift(fill_value=started_at)).dt.total_seconds()
    in_cases_s, compiling_s = families.wall_s.sum(), families.compile_s.sum()
    parts = {"starting": total_s - in_cases_s, "compiling": compiling_s, "the rest": in_cases_s - compiling_s}
    return pd.DataFrame({"ok rows": families.value.count(), "seconds": total_s, **parts}).round(1)


def time_one_run(preset: str, results: Path, rest_s: float, options: list[str]) -> float:
    time.sleep(rest_s)
    caches = "warm" if results.exists() else "cold"
    rows, wall_s = product.run("--preset", preset, *options, results=str(results))
    run = Catalog(Dataset(results)).find(None)
    parts = breakdown(rows, pd.Timestamp(run.started_at))
    print(f"\n{preset} on {rows.accelerator.iloc[0]}, {caches} caches: {wall_s:.1f} s,", end=" ")
    print(f"of which {wall_s - parts.seconds.sum():.1f} s for Ray, discovery and the audit\n{parts.to_string()}")
    print(f"The cases, without their first steps, fill {parts['the rest'].sum() / wall_s:.0%} of it")
    for device in audit_run(results, run.run_id).devices:
        print(device.verdict, rows.status.value_counts().to_dict(), *(f"\n  {f.message}" for f in device.findings))
    return wall_s


def time_baseline(preset: str, results: Path, project: Path, rest_s: float, options: list[str]) -> float:
    time.sleep(rest_s)
    rows, wall_s = product.run("--preset", preset, *options, results=str(results), project=project)
    print(f"\n{preset} of {project}: {wall_s:.1f} s", rows.status.value_counts().to_dict())
    return wall_s


def use_caches_in(folder: Path) -> Path:
    """Returns the place for the dataset."""
    os.environ.update({name: str(folder / name) for name in cold.CACHES})
    return folder / "results"


def span(readings: pd.Series) -> str:
    return f"{readings.min():.0f} to {readings.max():.0f}" if readings.count() else ""


def first_attempts(results: Path) -> pd.DataFrame:
    return pd.read_parquet(results).query("attempt == 1 and status == 'ok'")


def against(baseline: Path, medians: pd.Series) -> pd.DataFrame:
    theirs = first_attempts(baseline).groupby(CASE).value
    columns = {"baseline's variation": theirs.std() / theirs.mean(), "moved": medians / theirs.median() - 1}
    return (100 * pd.DataFrame(columns)).round(2)


def print_variation(results: Path, baseline: Path) -> None:
    rows = first_attempts(results)
    if (runs := rows.run_id.nunique()) < 3:
        return
    by_case = rows.groupby(CASE)
    rates = by_case.value
    columns = {"variation": 100 * rates.std() / rates.mean(), "noise": 100 * by_case.noise.median()}
    cases = pd.DataFrame(columns).round(2).assign(**{"°C": by_case.temperature_c.agg(span)}).reset_index()
    families = cases.sort_values("variation").groupby(["family", "timing"])
    table = families.agg(median=("variation", "median"), worst=("variation", "max"), in_case=("case_name", "last"))
    print(f"\nVariation of a case's rate over the {runs} runs (CV, %):\n{table.to_string()}")
    if baseline.exists():
        cases = cases.join(against(baseline, rates.median()), on=CASE)
    print(cases.to_string(index=False))
    if baseline.exists():
        shared = cases.dropna(subset="moved")
        beyond = shared[~(shared.moved.abs() <= shared.noise)]
        print(f"\nOf {len(shared)} shared cases, {len(beyond)} have a median that moved by more than their noise (%):")
        print(beyond.to_string(index=False) if len(beyond) else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--folder")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--baseline-runs", type=int, default=1)
    parser.add_argument("--rest", type=float, default=0)
    parser.add_argument("--family", action="append", default=[])
    arguments = parser.parse_args()
    options = [f"--family={name}" for name in arguments.family]
    if arguments.baseline and arguments.baseline_runs > arguments.runs:
        parser.error("--baseline-runs may not exceed --runs, since each comes before one of ours")
    with tempfile.TemporaryDirectory() as temporary:
        for preset in arguments.presets:
            folder = Path(arguments.folder or temporary, preset).absolute()
            ours_s, theirs_s = [], []
            for number in range(arguments.runs):
                if arguments.baseline and number < arguments.baseline_runs:
                    results = use_caches_in(folder / "baseline")
                    theirs_s.append(
                        time_baseline(preset, results, arguments.baseline.resolve(), arguments.rest, options)
                    )
                ours_s.append(time_one_run(preset, use_caches_in(folder), arguments.rest, options))
            if theirs_s:
                print(f"{preset}: {ours_s[0]:.1f} s against {theirs_s[0]:.1f} s, or {ours_s[0] / theirs_s[0]:.2f}×")
            print_variation(folder / "results", folder / "baseline" / "results")
