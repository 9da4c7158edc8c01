"""The wall time of a whole run with nothing compiled and then again, and where that time goes.

python benchmarks/presets.py PRESET [--runs 2] [--results FOLDER]
"""

import argparse
import os
import tempfile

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


def main(preset: str, runs: int, results: str) -> None:
    rates = []
    for number in range(runs):
        rows, wall_s = product.run("--preset", preset, results=results)
        run = list_runs(Dataset(results))[-1]
        audit, _ = audit_run(Dataset(results), run.run_id)
        parts = breakdown(rows, pd.Timestamp(run.started_at))
        print(
            f"{preset} on {rows.accelerator.iloc[0]}, {'warm' if number else 'cold'} caches: {wall_s:.1f} s,", end=" "
        )
        print(f"of which {wall_s - parts.seconds.sum():.1f} s for Ray, discovery and the audit")
        print(
            parts.to_string(), *(device.verdict for device in audit.devices), dict(rows.status.value_counts().items())
        )
        print(*(finding.message for device in audit.devices for finding in device.findings), sep="\n", flush=True)
        rates.append(rows[rows.attempt == 1].dropna(subset="value"))
    if runs > 2:
        cases = pd.concat(rates).groupby(["family", "timing", "case_name"]).value
        variation = (100 * cases.std() / cases.mean()).groupby(["family", "timing"]).agg(["median", "max"])
        print(f"Variation of a case's rate over the {runs} runs (CV, %):\n{variation.round(2).to_string()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({name: f"{folder}/{name}" for name in cold.CACHES})
        main(arguments.preset, arguments.runs, arguments.results or f"{folder}/results")
