"""Carries out `run` and `devices` on a cluster."""

import sys
from typing import Any

from orchestrator import run_log
from orchestrator.errors import UsageError
from orchestrator.fleet.embedded import embedded_ray
from orchestrator.fleet.hosts import Host
from orchestrator.hardware import peaks
from orchestrator.hardware.found import Found
from orchestrator.interrupts import Interrupts
from orchestrator.plan.model import Plan
from orchestrator.report.progress import Progress
from orchestrator.results import manifest as manifests
from orchestrator.results.dataset import Dataset

EMBEDDED = "No cluster found: starting an embedded Ray to audit this machine"


def stored_plan(dataset: Dataset, run_id: str | None) -> tuple[str, Plan]:
    """The id and plan of a run to resume; by default the latest."""
    recorded = manifests.recorded_run_ids(dataset)
    if not recorded or run_id not in (None, *recorded):
        raise UsageError(f"{dataset.location} has no run {run_id or 'to resume'}: `runs` lists what it has")
    manifest = manifests.load(dataset, run_id or recorded[-1])
    return manifest.run_id, Plan.model_validate(manifest.plan)


def run(run_id: str, plan: Plan, dataset: Dataset, progress: Progress) -> None:
    dataset.check_writable()
    progress.note(EMBEDDED)
    interrupts = Interrupts()
    interrupts.listen()
    log = run_log.log_path(run_id, dataset)
    try:
        with progress.live(), run_log.noise_to(log), embedded_ray() as env:
            from orchestrator.fleet.survey import Expected
            from orchestrator.runner import measure_fleet

            interrupts.listen()
            measure_fleet(run_id, plan, dataset, Expected(), env, progress, interrupts)
    except KeyboardInterrupt:
        if run_id not in manifests.recorded_run_ids(dataset):
            progress.note("Stopped before anything was measured")
            sys.exit(3)
        progress.note(f"Stopped. To finish the run: python -m orchestrator run --resume {run_id}")
    progress.note(f"Rows are in {dataset.location}, and the log is {log}")


def list_devices(plan: Plan, progress: Progress) -> list[dict[str, Any]]:
    progress.note(EMBEDDED)
    with run_log.noise_to(run_log.log_path("devices")), embedded_ray():
        from orchestrator.fleet.survey import Expected, survey

        return [_describe(host, found) for host in survey(plan, Expected(), progress.note) for found in host.devices]


def _describe(host: Host, found: Found) -> dict[str, Any]:
    device = found.device
    unknown_peak = None if device.peak_tflops else f"peak unknown: {peaks.how_to_supply(device.name)}"
    return {
        "host": host.name,
        "accelerator": device.model,
        "device_id": device.device_id,
        "device_index": device.index if found.is_identified else None,
        "device_name": device.name,
        "memory_gib": round(device.memory_bytes / 2**30, 1) or None,
        "cores": device.cores,
        "tflops": dict(device.peak_tflops),
        "memory_gb_per_s": device.memory_gb_per_s,
        "peak_is_estimate": device.peak_is_estimate,
        "driver_version": found.driver_version,
        "software": dict(host.software),
        "status": found.problem.status if found.problem else "ok",
        "note": found.problem.message if found.problem else unknown_peak,
    }
