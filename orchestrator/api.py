"""What `orchestrator` offers to programs, and the steps that the `run` command shares with them.

Each function imports what it needs, since pandas and Arrow take longer to load than a dry run takes.
"""

import logging
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import UsageError

if TYPE_CHECKING:
    from datetime import datetime

    import pandas as pd
    from rich.console import Console

    from orchestrator.compare.changes import Comparison
    from orchestrator.imports.runs import Imported
    from orchestrator.incidents.verdicts import Audit
    from orchestrator.plan.model import Plan
    from orchestrator.store.dataset import Dataset

LATEST = "latest"

Place = str | Path
OneOrMore = str | Sequence[str] | None


def read_results(results: Place, run_id: str | None = None) -> "pd.DataFrame":
    """The rows of one run, or by default of all, with every column of the schema."""
    from orchestrator.store.database import Database
    from orchestrator.store.reader import checked
    from orchestrator.store.runs import Catalog

    catalog, db = Catalog(_dataset(results)), Database()
    run = catalog.find(run_id)  # refuses a place that holds no run
    rows = catalog.read(db, {run: None} if run_id else None, lambda rows: db.frame(f"select {checked()} from ({rows})"))
    _warn_of(catalog.damaged)
    return rows


def audit_run(results: Place, run_id: str | None = None, thresholds: Mapping[str, object] | None = None) -> "Audit":
    """By default of the latest run. `thresholds` takes the keys of a config file's `audit` section."""
    from orchestrator.plan.build import build_plan
    from orchestrator.plan.overrides import Overrides
    from orchestrator.state.review import review_run

    given = {}
    if thresholds:
        plan = build_plan(preset="quick", overrides=[f"audit.{key}={value}" for key, value in thresholds.items()])
        given = plan.audit.model_dump(exclude_unset=True)
    return review_run(_dataset(results), run_id, Overrides(given)).audit


def compare_runs(a: str, b: str, results: Place, prices: Mapping[str, float] | None = None) -> "Comparison":
    """What changed from `a` to `b`. Each is a run's id, `latest`, or a tag as KEY=VALUE."""
    from orchestrator.compare.stored import compare_stored

    comparison, _, damaged = compare_stored(_dataset(results), a, b, prices)
    _warn_of(damaged)
    return comparison


def import_files(
    files: Place | Sequence[Place],
    results: Place = "results",
    *,
    host: str | None = None,
    accelerator: str | None = None,
    time: "str | datetime | None" = None,
) -> "list[Imported]":
    """Stores the output of nccl-tests, nvbandwidth, SuperBench or `dcgmi diag -j`, or a topology."""
    from orchestrator.imports import store

    paths = [files] if isinstance(files, str | Path) else list(files)
    return store.import_files(_dataset(results), paths, host, accelerator, time)


def run_fleet(
    *,
    preset: str | None = None,
    duration: str | float | None = None,
    families: OneOrMore = None,
    overrides: OneOrMore = None,
    config: Place | None = None,
    hosts: OneOrMore = None,
    accelerators: OneOrMore = None,
    devices: OneOrMore = None,
    tags: OneOrMore = None,
    address: str | None = None,
    cluster: Place | None = None,
    resume: str | None = None,
    results: Place = "results",
) -> "Audit":
    """Measures every device, stores the rows, and audits them. Progress goes to standard error."""
    from orchestrator.plan.overrides import Overrides
    from orchestrator.report.text import new_console
    from orchestrator.state.review import review_run

    began_at = time.time()
    run_id, plan = plan_run(
        results,
        resume,
        duration,
        preset=preset,
        config=Path(config) if config else None,
        families=_listed(families),
        overrides=_listed(overrides),
        hosts=_listed(hosts),
        accelerators=_listed(accelerators),
        devices=_listed(devices),
        tags=_listed(tags),
    )
    with _callers_process_state_kept():
        run_id = measure(run_id, plan, results, address, cluster, new_console(sys.stderr))
    if not run_id:
        raise UsageError("the run was stopped before anything was measured")
    return review_run(_dataset(results), run_id, Overrides(), live_since=began_at).audit


def plan_run(
    results: Place, resume: str | None, duration: str | float | None, **choices: Any
) -> tuple[str | None, "Plan"]:
    """The id and stored plan of a run to resume, or no id and a new plan. `choices` are those of `build_plan`."""
    from orchestrator.plan.build import build_plan, own_code
    from orchestrator.plan.families import DURATION_SETTING

    if duration is not None:
        choices["overrides"] = [*choices["overrides"], f"{DURATION_SETTING}={duration}"]
    if not resume:
        return None, build_plan(**choices)
    code = {name: choices.pop(name) for name in ("config", "families")}
    if any(choices.values()):
        raise UsageError("--resume uses the run's stored plan: leave out the options that would change it")
    from orchestrator.driver import stored_plan

    given = own_code(**code) if any(code.values()) else None
    return stored_plan(_dataset(results), None if resume == LATEST else resume, given)


def measure(
    run_id: str | None, plan: "Plan", results: Place, address: str | None, cluster: Place | None, console: "Console"
) -> str | None:
    """Does what the run lacks, or with no id starts one. Returns its id, or None if there is nothing to audit."""
    from orchestrator import driver
    from orchestrator.launch.target import find_target
    from orchestrator.report.progress import Progress
    from orchestrator.store.manifest import new_run_id

    run_id, dataset = run_id or new_run_id(), _dataset(results)
    target = find_target(address, Path(cluster) if cluster else None)
    return run_id if driver.run(run_id, plan, dataset, target, Progress(console)) else None


@contextmanager
def _callers_process_state_kept() -> Iterator[None]:
    """A run takes over two signals and quiets Ray's logging, which the command keeps up until it exits."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    disabled_level = logging.root.manager.disable
    try:
        yield
    finally:
        logging.disable(disabled_level)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _dataset(results: Place) -> "Dataset":
    from orchestrator.store.dataset import Dataset

    return Dataset(str(results))


def _listed(given: OneOrMore) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _warn_of(damaged: Mapping[str, str]) -> None:
    for path, cause in damaged.items():
        warnings.warn(f"cannot read {path}: {cause}", stacklevel=3)
