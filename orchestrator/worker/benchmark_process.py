"""The program of a benchmark process: it runs cases on its device, and reports each as soon as it ends."""

import functools
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.hardware import pci
from orchestrator.hardware.sensors import Sensors, open_sensors
from orchestrator.worker import frameworks
from orchestrator.worker.harness import outcome_of, run_case
from orchestrator.worker.jobs import ProcessJob, not_ok
from orchestrator.worker.processes import attach, await_turn
from orchestrator.worker.telemetry import within_limit
from tasks.spec import Device


def main(job: ProcessJob, send: Callable[..., None]) -> None:
    if not job.others:
        stay_near(job.device)
    devices = {device.index: device for device in (job.device, *job.others)}
    sensors = {index: within_limit(functools.partial(open_sensors, device)) for index, device in devices.items()}
    if holders := _wait_until_free(sensors, job.busy_wait_s):
        index, pids = holders.popitem()
        what = f"needs all of the host's GPUs, and GPU {index} is in use" if job.others else "in use"
        message = f"{what} by another process (pid {', '.join(map(str, pids))}): stop it, then run with --resume"
        send(event="refused", outcome=not_ok("unavailable", message), busy=True)
        return
    try:
        cases = {case.name: case for case in job.family.cases(job.device)}
        frameworks.open_device(cases[job.case_names[0]].framework, job.device)
    except Exception as error:
        send(event="refused", outcome=outcome_of(error, declared_bytes=0), busy=False)
        return
    send(event="ready")
    await_turn()

    for name in job.case_names:
        # The rows of a process that drives several devices go to each of them, and must not carry another's sensors.
        outcome = run_case(
            job.family.family, cases[name], job.device, None if job.others else sensors[job.device.index]
        )
        last = outcome["status"] == "error"  # the device's context may be broken: the next case gets a new process
        send(event="result", outcome=outcome, last=last)
        if last:
            return


def stay_near(device: Device, root: Path = pci.PCI_DEVICES) -> None:
    """Keeps this process to its device's NUMA node. Linux then puts its memory there, pinned buffers included."""
    if device.pci_address and (cpus := pci.local_cpus(device.pci_address, root) & os.sched_getaffinity(0)):
        os.sched_setaffinity(0, cpus)


def _wait_until_free(sensors: dict[int, Sensors | None], wait_s: float) -> dict[int, list[int]]:
    """We have not opened the device yet, so any process on it is another's, or our last one on its way out."""
    deadline = time.monotonic() + wait_s
    while True:
        holders = {index: pids for index, each in sensors.items() if each and (pids := within_limit(each.process_ids))}
        if not holders or time.monotonic() >= deadline:
            return holders
        time.sleep(0.2)


if __name__ == "__main__":
    # Imports and compilers make millions of objects that stay. By default, searching them takes a sixth of their time.
    gc.set_threshold(200_000)
    main(*attach())
    os._exit(0)  # the frameworks' own shutdown takes a second and may hang
