"""Reads the two sides of a comparison from the dataset."""

from collections.abc import Mapping, Sequence

from orchestrator.compare.changes import Comparison, Side, compare
from orchestrator.errors import UsageError
from orchestrator.judge import absent_rows, measurements, tables
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.dataset import Dataset
from orchestrator.store.runs import Catalog, Run
from orchestrator.words import some_of

MAX_RUNS_PER_TAG = 10  # the latest


def compare_stored(
    dataset: Dataset, a: str, b: str, prices: Mapping[str, float] | None = None
) -> tuple[Comparison, dict[str, list[str]], dict[str, str]]:
    """Of two runs or tags: the comparison, the run ids of each side, and the damaged files.

    `prices` are laid over those that were stored with each side's runs.
    """
    catalog = Catalog(dataset)
    sides = {"a": catalog.select(a)[-MAX_RUNS_PER_TAG:], "b": catalog.select(b)[-MAX_RUNS_PER_TAG:]}
    priced = {
        side: [pair for each in (*(run.plan.get("prices", {}) for run in runs), prices or {}) for pair in each.items()]
        for side, runs in sides.items()
    }
    comparison = compare(_side(catalog, sides["a"]), _side(catalog, sides["b"]), priced)
    if not (comparison.cases or any(comparison.failing.values())):
        has = [
            f"{name} has {some_of(comparison.unmatched[side], 2) or 'no rate'}" for side, name in (("a", a), ("b", b))
        ]
        raise UsageError(f"the two share no case and family version: {'; '.join(has)}")
    return comparison, {side: [run.run_id for run in runs] for side, runs in sides.items()}, catalog.damaged


def _side(catalog: Catalog, runs: Sequence[Run]) -> Side:
    db = tables.new_database()
    tables.load(db, catalog, "run_stored", dict.fromkeys(runs), tables.RUN_COLUMNS)
    tables.describe(db, "run", {})
    absent_rows.drop_outdated(db)
    measurements.measure(db, Thresholds())
    # The measurement of a host or its network has the id of any of its devices, so it goes by the first.
    measured = db.frame("""
        select host, accelerator, family, case_name, family_version, unit, subject, timing, power_w,
            device_index, if(near = '', first_id, device_id) as device_id, measured.value, measured.spread, error
        from measured join run using (row_id)
        join (select host, min(device_id) as first_id from run_stored group by host) using (host)""")
    devices = db.frame("""
        select distinct host, device_id, accelerator, driver_version, firmware_version, software,
            power_limit_w, default_power_limit_w,
            status in ('wrong', 'error', 'timeout') or (status = 'ok' and not has_rate and unit <> '') as has_failed
        from run""")
    return Side(measured, devices)
