"""What the driver's process does for a request, once it has a Ray."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.fleet.hosts import Host
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.fleet.request import Connected, Ending, Measured, Request
from orchestrator.fleet.run import measure_fleet
from orchestrator.fleet.survey import survey
from orchestrator.hardware import peaks
from orchestrator.hardware.found import Found
from orchestrator.launch.preload import importing_meanwhile
from orchestrator.report.progress import ProgressRelay
from orchestrator.store.dataset import Dataset
from orchestrator.store.holds import Hold
from orchestrator.worker.processes import MARK_VARIABLE, await_turn


def serve(
    request: Request, env: Mapping[str, str | None], interrupts: Interrupts, send: Callable[[object], None]
) -> Ending:
    send(Connected())
    progress = ProgressRelay(lambda **event: send(event))
    if not request.run_id:
        hosts = survey(request.plan, request.expected, progress.note)
        return Ending(devices=[_describe(host, found) for host in hosts for found in host.devices])
    env = {**env, MARK_VARIABLE: os.environ.get(MARK_VARIABLE)}
    with (
        importing_meanwhile("orchestrator.store.parquet"),  # for the first row, while the nodes start their processes
        Hold(Dataset(request.results), request.run_id) as hold,
    ):
        measure_fleet(request, hold, env, progress, interrupts, lambda: _ask_for_suspects(send))
    return Ending()


def _ask_for_suspects(send: Callable[[object], None]) -> set[tuple[str, str, str]]:
    send(Measured())
    if isinstance(answer := await_turn(), UsageError):
        raise answer
    return answer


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
        **found.identity(),
    }
