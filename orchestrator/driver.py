"""Carries out `run` and `devices` on whichever cluster was meant.

What needs Arrow or DuckDB is imported where it is used, so that Ray can start first.
"""

import shlex
import socket
import threading
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.fleet.request import Ending, Request
from orchestrator.host_check.mounted import require_mounted
from orchestrator.launch.head_start import head_start
from orchestrator.launch.here import drive_here, log_path
from orchestrator.launch.target import Target
from orchestrator.plan.model import Plan
from orchestrator.plan.stored import has_own_code, resumed
from orchestrator.report.progress import Progress
from orchestrator.store.dataset import Dataset
from orchestrator.store.records import manifest_of
from orchestrator.topology import layers


def stored_plan(dataset: Dataset, run_id: str | None, given: Plan | None = None) -> tuple[str, Plan]:
    """The id and plan of a run to resume; by default the latest. `given` has the user's files and commands again."""
    from orchestrator.store.runs import Catalog

    catalog = Catalog(dataset)
    recorded = [run.run_id for run in catalog.runs if run.manifest]
    if any(run.run_id == run_id and run.origin == "check" for run in catalog.everything):
        raise UsageError(f"{run_id} is a stored check, which has nothing to resume: run `check` again")
    manifest = manifest_of(dataset, run_id or recorded[-1]) if run_id or recorded else None
    if not (manifest and manifest.plan["preset"]):
        raise UsageError(f"{dataset.location} has no run {run_id or 'to resume'}: `runs` lists what it has")
    return manifest.run_id, resumed(manifest.run_id, manifest.plan, given)


def run(run_id: str, plan: Plan, dataset: Dataset, target: Target, progress: Progress) -> bool:
    """Does what the run lacks, and says whether there is anything to audit."""
    require_mounted(dataset, socket.gethostname(), takes_note=False)  # or our rows would pass for the dataset
    dataset.check_writable()
    layers.save(dataset, layers.config_layer(plan.config_file, plan.topology))
    known, _ = layers.load(dataset)
    request = Request(plan=plan, expected=target.expected, run_id=run_id, results=dataset.uri, topology=known)
    try:
        ending = _drive(request, target, progress)
    except UsageError as error:
        ending = Ending(error=str(error))
    if ending.error and not (ending.has_connected or target.address or target.through_head_of):
        from orchestrator.launch.without_ray import check_this_machine

        ending = Ending() if check_this_machine(request, ending.error, progress) else ending
    manifest = manifest_of(dataset, run_id)
    has_begun = manifest is not None
    if manifest and manifest.learned:  # the driver may have had another dataset, on the cluster's head
        layers.save(dataset, layers.Layer(**manifest.learned))
    if has_begun and not (ending.error or ending.stopped):
        from orchestrator.store.merge import merge_run

        try:
            merge_run(dataset, run_id)
        except UsageError as error:
            progress.note(f"The run's files are whole, but not merged ({error}): `compact` merges them")
    options = list(target.options)
    if dataset.location != "results":
        options = ["--results", dataset.location, *options]
    how_to_finish = f"To finish the run: python -m orchestrator run {shlex.join(['--resume', run_id, *options])}"
    if has_own_code(plan):
        how_to_finish += ", with the same --family and --config"
    if ending.error:
        raise UsageError(f"{ending.error}. {how_to_finish}" if has_begun else ending.error)
    if ending.stopped:
        progress.note(f"Stopped. {how_to_finish}" if has_begun else "Stopped before anything was measured")
    if has_begun:
        has_log = log_path(request).exists()
        progress.note(f"Rows are in {dataset.location}" + (f", and the log is {log_path(request)}" if has_log else ""))
    return has_begun


def list_devices(plan: Plan, target: Target, progress: Progress) -> list[dict[str, Any]]:
    ending = _drive(Request(plan=plan, expected=target.expected), target, progress)
    if ending.error or ending.stopped:
        raise UsageError(ending.error or "stopped")
    return ending.devices


def _drive(request: Request, target: Target, progress: Progress) -> Ending:
    progress.note(target.announcement)
    interrupts = Interrupts()
    try:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            interrupts.listen()
        with progress.live():
            if target.through_head_of:
                head_start().end()
                from orchestrator.launch.through_head import drive_on_head

                return drive_on_head(request, target.through_head_of, progress, interrupts)
            return drive_here(request, target.address, progress, interrupts)
    except KeyboardInterrupt:
        return Ending(stopped=True)
