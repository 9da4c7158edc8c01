"""The program of a benchmark process: it runs cases on its device, and reports each as soon as it ends."""

import functools
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

from orchestrator.hardware import pci
from orchestrator.hardware.probe import open_sensors
from orchestrator.hardware.sensors import Sensors
from orchestrator.store.outcome import Outcome
from orchestrator.worker import frameworks, peers, rehearsal
from orchestrator.worker.faults import UnfitWorkload, outcome_of, told_from_busy
from orchestrator.worker.harness import run_case
from orchestrator.worker.intruders import is_sibling
from orchestrator.worker.jobs import Job, Ready, Refused, Upcoming, Warm, Warming
from orchestrator.worker.processes import attach, await_turn
from orchestrator.worker.stopping import stopped
from orchestrator.worker.telemetry import within_limit
from tasks.spec import ALONE, Device


def main(job: Job | Upcoming, send: Callable[[object], None]) -> None:
    os.environ.setdefault("TRITON_CACHE_MANAGER", "fleet_kernels.triton_cache:OnceForAll")
    if isinstance(job, Upcoming):
        send(Warming())
        try:
            if not _warm_up(job, send):
                return
        except Exception as error:
            send(Refused(outcome_of(error, family=job.family.family)))
            return
        send(Warm())
        job = await_turn()
    assert isinstance(job, Job)
    try:
        # The watch over the last case ends while we are still on the device. Then we are ended, or asked to stay.
        while _work(job, send) and not await_turn() and rehearsal.can_be_shared(job.devices[0]):
            frameworks.come_to_rest(job.queue[0].framework)
            send(Warm())
            job = cast(Job, await_turn())
    except (Exception, SystemExit) as error:
        outcome = outcome_of(error, declared_bytes=0, family=job.family.family)
        send(Refused(told_from_busy(outcome, [found.device for found in job.devices])))


def _warm_up(upcoming: Upcoming, send: Callable[[object], None]) -> bool:
    """Says whether the process is fit to wait."""
    device = upcoming.found.device
    stay_near(device)
    cases = [case for case in upcoming.family.cases(device) if not case.skip]
    upcoming.family.family.warm_up(cases, device)
    if frameworks.has_cuda_context():  # by some library's import; we would be an intruder on the device
        return False
    # What the imports and the compilers leave stays. Searching it would add up to half a second to a case's start.
    gc.freeze()
    if upcoming.rehearses:
        rehearsal.rehearse(upcoming, [case for case in cases if case.layout in ALONE], send)
        gc.collect()
        gc.freeze()
    return True


def _work(job: Job, send: Callable[[object], None]) -> bool:
    """Says whether the cases ran."""
    device, *others = devices = [found.device for found in job.devices]
    if not others:
        stay_near(device)
    sensors = {each.index: within_limit(functools.partial(open_sensors, each)) for each in devices}
    if holders := _wait_until_free(sensors, job.limits.busy_wait_s):
        index, pids = holders.popitem()
        what = f"needs all of the host's GPUs, and GPU {index} is in use" if others else "in use"
        message = f"{what} by another process (pid {', '.join(map(str, pids))}): stop it, then run with --resume"
        send(Refused(Outcome("unavailable", message), is_busy=True))
        return False
    declared = {each.device_id: {case.name: case for case in job.family.cases(each)} for each in devices}
    own = {name: case for cases in reversed(declared.values()) for name, case in cases.items()}
    if lacking := [case.name for case in job.queue if case.name not in own]:
        raise UnfitWorkload(f"its `cases` gave {lacking[0]!r} on the driver, and does not on this host")
    cases = [own[case.name] for case in job.queue]
    frameworks.open_device(cases[0].framework, device)
    send(Ready())
    for case in cases:
        # A compiler that is away from the device still loads code there, and the card then switches between the two
        # processes: an H100's burst lost 14% to that.
        hush = functools.partial(stopped, await_turn() or ())
        if case.layout == "peers":
            by_device = {device_id: its[case.name] for device_id, its in declared.items() if case.name in its}
            send(peers.run_links(job.family.family, devices, by_device))
            continue
        # The rows of a process that drives several devices go to each of them, and must not carry another's sensors.
        outcome = run_case(job.family.family, case, device, None if others else sensors[device.index], hush=hush)
        send(told_from_busy(outcome, devices))
    return True


def stay_near(device: Device, root: Path = pci.PCI_DEVICES) -> None:
    """Keeps this process to its device's NUMA node. Linux then puts its memory there, pinned buffers included."""
    if device.pci_address and (cpus := pci.local_cpus(device.pci_address, root) & os.sched_getaffinity(0)):
        os.sched_setaffinity(0, cpus)


def _wait_until_free(sensors: dict[int, Sensors | None], wait_s: float) -> dict[int, list[int]]:
    """We have not opened the device yet, so a stranger on it is another's, or our last process on its way out."""
    deadline = time.monotonic() + wait_s
    while True:
        listed = {index: within_limit(each.process_ids) for index, each in sensors.items() if each}
        strangers = {index: [pid for pid in pids or () if not is_sibling(pid)] for index, pids in listed.items()}
        holders = {index: pids for index, pids in strangers.items() if pids}
        if not holders or time.monotonic() >= deadline:
            return holders
        time.sleep(0.2)


if __name__ == "__main__":
    # Imports and compilers make millions of objects that stay. By default, searching them takes a sixth of their time.
    gc.set_threshold(200_000)
    main(*attach())
    os._exit(0)  # the frameworks' own shutdown takes a second and may hang
