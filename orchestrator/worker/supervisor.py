"""Runs one family on a node's devices, each in a fresh process, and sees to it that every case ends as a result."""

import typing
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from orchestrator.hardware import tpu
from orchestrator.hardware.found import Found
from orchestrator.worker.jobs import NodeJob, NodeReport, Outcome, ProcessJob, Result, Ticket, not_ok
from orchestrator.worker.processes import Process
from tasks.spec import Layout

MAX_HANGS_IN_A_ROW = 3  # by then the device has failed, and each further case would cost a whole time limit
OWN_EXIT_WAIT_S = 3.0  # for the driver to stop listing our last process

STUCK_MESSAGE = "a process that hung on this device cannot be killed: reset the device or reboot the host"


@dataclass(frozen=True)
class Shift:
    """The cases for one process, and the devices that it drives."""

    devices: tuple[Found, ...]
    tickets: tuple[Ticket, ...]


def run_family(job: NodeJob, on_result: Callable[[Result], None]) -> NodeReport:
    supervisor = _Supervisor(job, on_result)
    for layout in typing.get_args(Layout):
        if lanes := plan_lanes(job, layout):
            with ThreadPoolExecutor(len(lanes)) as pool:
                list(pool.map(supervisor.work_lane, lanes))
    return supervisor.report


def plan_lanes(job: NodeJob, layout: Layout) -> list[list[Shift]]:
    """Lanes run side by side; the shifts of one lane run one after another."""
    groups: dict[str, list[Found]] = defaultdict(list)
    for found in job.devices:
        groups[found.device.model if layout == "node" else found.device.device_id].append(found)
    lanes: dict[object, list[Shift]] = defaultdict(list)
    for key, group in groups.items():
        wanted = (t for found in group for t in job.tickets.get(found.device.device_id, ()) if t.layout == layout)
        if tickets := tuple(dict.fromkeys(wanted)):
            # Only one process at a time can open a TPU chip, which may hold two devices.
            lane = None if layout == "turns" else group[0].ray_ids if group[0].resource == "TPU" else key
            lanes[lane].append(Shift(tuple(group), tickets))
    return list(lanes.values())


def shared_visibility(devices: Sequence[Found]) -> Mapping[str, str | None]:
    """The environment in which one process sees all these devices."""
    if devices[0].resource == "TPU":
        return tpu.visibility(list(dict.fromkeys(found.ray_ids[0] for found in devices)))
    return {
        name: value and ",".join(dict.fromkeys(found.env[name] or "" for found in devices))
        for name, value in devices[0].env.items()
    }


class _Supervisor:
    def __init__(self, job: NodeJob, on_result: Callable[[Result], None]) -> None:
        self._job = job
        self._on_result = on_result
        self.report = NodeReport()

    def work_lane(self, lane: list[Shift]) -> None:
        for shift in lane:
            self._work_shift(shift)

    def _work_shift(self, shift: Shift) -> None:
        ids = [found.device.device_id for found in shift.devices]
        pending = deque(shift.tickets)
        statuses: list[str] = []

        def settle(outcome: Outcome, count: int = 1) -> None:
            for ticket in [pending.popleft() for _ in range(count)]:
                statuses.append(outcome["status"])
                for device_id in ids:
                    if ticket in self._job.tickets.get(device_id, ()):
                        self.report.results.append(result := Result(device_id, ticket.case_name, outcome))
                        self._on_result(result)

        while pending:
            if self.report.stuck.intersection(ids):
                settle(not_ok("unavailable", STUCK_MESSAGE), len(pending))
            elif statuses[-MAX_HANGS_IN_A_ROW:] == ["timeout"] * MAX_HANGS_IN_A_ROW:
                settle(not_ok("unavailable", f"not tried: the {MAX_HANGS_IN_A_ROW} cases before it hung"), len(pending))
            else:
                self._run_process(shift, ids, pending, settle)

    def _run_process(self, shift: Shift, ids: list[str], pending: deque[Ticket], settle: Callable[..., None]) -> None:
        """Settles at least one pending case."""
        limits = self._job.limits
        waited_already = (self._job.known_busy | self.report.busy).intersection(ids)
        job = ProcessJob(
            family=self._job.family,
            device=shift.devices[0].device,
            others=tuple(found.device for found in shift.devices[1:]),
            case_names=tuple(ticket.case_name for ticket in pending),
            busy_wait_s=OWN_EXIT_WAIT_S if waited_already else max(limits.busy_wait_s, OWN_EXIT_WAIT_S),
        )
        # Ray gives its workers one thread, and JAX would keep to three quarters of a GPU's memory.
        defaults = {"OMP_NUM_THREADS": None, "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}
        env = {**defaults, **self._job.env, **shared_visibility(shift.devices)}
        process = Process("orchestrator.worker.benchmark_process", job, env)
        ready = False
        try:
            while pending:
                timeout_s = pending[0].timeout_s if ready else limits.start_timeout_s + job.busy_wait_s
                event = process.next_event(timeout_s)
                if event is None:
                    settle(not_ok("error", f"{process.describe_death()}: see the run's log"))
                    return
                if event["event"] == "ready":
                    ready = True
                elif event["event"] == "refused":
                    self.report.busy.update(ids if event["busy"] else ())
                    settle(event["outcome"], len(pending))
                else:
                    settle(event["outcome"])
                    if event["last"]:
                        return
        except TimeoutError:
            doing, limit = ("the case", "case_timeout_s") if ready else ("opening the device", "start_timeout_s")
            message = f"{doing} hung for {timeout_s:g} s (limits.{limit}): look for driver errors in dmesg"
            settle(not_ok("timeout", message), 1 if ready else len(pending))
        finally:
            if output := process.output().strip():
                self.report.logs.append(f"{', '.join(ids)}:\n{output}")
            if not process.end():
                self.report.stuck.update(ids)
