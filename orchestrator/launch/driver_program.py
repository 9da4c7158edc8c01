"""The program of the driver's process: it joins or starts Ray, carries out one request, and reports as it goes."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.fleet.hosts import Host
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.fleet.request import Connected, Ending, Measured, Request
from orchestrator.hardware import peaks
from orchestrator.hardware.found import Found
from orchestrator.launch.attach import attached_ray
from orchestrator.launch.embedded import embedded_ray
from orchestrator.launch.preload import importing_meanwhile
from orchestrator.report.progress import ProgressRelay
from orchestrator.worker.faults import describe_fault
from orchestrator.worker.processes import MARK_VARIABLE, attach, await_turn


def main(request: Request, address: str | None, send: Callable[[object], None]) -> Ending:
    interrupts, progress = Interrupts(), ProgressRelay(lambda **event: send(event))
    try:
        interrupts.listen()
        with attached_ray(address, request.plan) if address else embedded_ray() as env:
            interrupts.listen()
            send(Connected())
            # These import Ray, which reads its settings then: so not before an embedded Ray has set its own.
            from orchestrator.fleet.run import measure_fleet
            from orchestrator.fleet.survey import survey

            if request.run_id:
                mark = {MARK_VARIABLE: os.environ.get(MARK_VARIABLE)}
                with importing_meanwhile(
                    "pandas"
                ):  # which Arrow wants for the first row, while the nodes start their processes
                    measure_fleet(request, {**env, **mark}, progress, interrupts, lambda: _ask_for_suspects(send))
                return Ending()
            hosts = survey(request.plan, request.expected, progress.note)
            return Ending(devices=[_describe(host, found) for host in hosts for found in host.devices])
    except KeyboardInterrupt:
        return Ending(stopped=True)
    except UsageError as error:
        return Ending(error=str(error))
    except Exception as error:
        if isinstance(error, ConnectionError) or type(error).__module__.startswith("ray"):
            raise
        logging.getLogger("orchestrator").exception("The driver failed")
        return Ending(error=describe_fault(error))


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


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", stream=sys.stderr)
    logging.getLogger("orchestrator").setLevel(logging.INFO)
    (request, address), send = attach()
    send(main(request, address, send))
