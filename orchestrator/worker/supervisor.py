"""Runs one family on a node's devices, each in a fresh process, and sees to it that every case ends as a result."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from orchestrator.hardware import tpu
from orchestrator.hardware.found import Found
from orchestrator.worker import ranks
from orchestrator.worker.jobs import NodeJob, NodeReport, Outcome, ProcessJob, Result, Ticket, not_ok
from orchestrator.worker.processes import Process
from tasks.spec import Layout

MAX_HANGS_IN_A_ROW = 3  # by then the device has failed, and each further case would cost a whole time limit
OWN_EXIT_WAIT_S = 3.0  # for the driver to stop listing our last process
START_TOGETHER_S = 30.0  # for which a device whose turn it is waits for the others' processes to start

STUCK_MESSAGE = "a process that hung on this device cannot be killed: reset the device or reboot the host"


@dataclass(frozen=True)
class Shift:
    """The cases for one process, and the devices that it drives."""

    devices: tuple[Found, ...]
    tickets: tuple[Ticket, ...]
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def ids(self) -> list[str]:
        return [found.device.device_id for found in self.devices]


Lanes = list[list[Shift]]  # lanes run side by side; the shifts of one lane run one after another


def run_family(job: NodeJob, on_result: Callable[[Result], None]) -> NodeReport:
    supervisor = _Supervisor(job)

    def publish(result: Result) -> None:
        if any(ticket.case_name == result.case_name for ticket in job.tickets.get(result.device_id, ())):
            supervisor.report.results.append(result)
            on_result(result)

    each_alone = _shifts(job, "parallel", lambda found: found.device.device_id)
    lanes = defaultdict(list)
    for shift in each_alone:  # only one process at a time can open a TPU chip, which may hold two devices
        (found,) = shift.devices
        lanes[found.device.pci_address if found.resource == "TPU" else found.device.device_id].append(shift)
    supervisor.work(list(lanes.values()), publish)
    supervisor.take_turns(_shifts(job, "turns", lambda found: found.device.device_id), publish)
    supervisor.work([[shift] for shift in _shifts(job, "node", lambda found: found.device.model)], publish)

    for group in _shifts(job, "pair" if job.rendezvous else "ranks", lambda found: found.device.model):
        for ticket in group.tickets:  # each gets new processes, since ranks cannot go on without one of their number
            meeting = job.rendezvous or ranks.within_this_host(len(group.devices))
            results: list[Result] = []
            shifts = [
                Shift((f,), (ticket,), ranks.environment(meeting, place)) for place, f in enumerate(group.devices)
            ]
            supervisor.work([[shift] for shift in shifts], results.append)
            for result, outcome in zip(results, ranks.reconcile([result.outcome for result in results]), strict=True):
                publish(replace(result, outcome=outcome))
    return supervisor.report


def _shifts(job: NodeJob, layout: Layout, group_of: Callable[[Found], str]) -> list[Shift]:
    """For each group of devices, the cases of that layout which any of them has to run."""
    groups = defaultdict(list)
    for found in job.devices:
        groups[group_of(found)].append(found)
    shifts = []
    for group in groups.values():
        wanted = (t for found in group for t in job.tickets.get(found.device.device_id, ()) if t.layout == layout)
        if tickets := tuple(dict.fromkeys(wanted)):
            shifts.append(Shift(tuple(group), tickets))
    return shifts


def shared_visibility(devices: Sequence[Found]) -> Mapping[str, str | None]:
    """The environment in which one process sees all these devices."""
    if devices[0].resource == "TPU":
        return tpu.visibility(list(dict.fromkeys(found.env["TPU_VISIBLE_CHIPS"] or "" for found in devices)))
    return {
        name: value and ",".join(dict.fromkeys(found.env[name] or "" for found in devices))
        for name, value in devices[0].env.items()
    }


class _Supervisor:
    def __init__(self, job: NodeJob) -> None:
        self._job = job
        self.report = NodeReport()

    def work(self, lanes: Lanes, on_result: Callable[[Result], None]) -> None:
        def work_lane(lane: list[Shift]) -> None:
            for shift in lane:
                self._work_shift(shift, on_result)

        with ThreadPoolExecutor(len(lanes) or 1) as pool:
            list(pool.map(work_lane, lanes))

    def take_turns(self, shifts: list[Shift], on_result: Callable[[Result], None]) -> None:
        """Starting takes longer than most such cases, so all processes start at once, and none measures till then."""
        started = [self._start(shift, shift.tickets) if self._can_start_early(shift) else None for shift in shifts]
        deadline = time.monotonic() + START_TOGETHER_S
        for process in filter(None, started):
            process.await_word(deadline - time.monotonic())
        for shift, early in zip(shifts, started, strict=True):
            self._work_shift(shift, on_result, early)

    def _can_start_early(self, shift: Shift) -> bool:
        """A process that waits would keep a TPU chip from the chip's other device."""
        return shift.devices[0].resource == "GPU" and not self.report.stuck.intersection(shift.ids)

    def _work_shift(self, shift: Shift, on_result: Callable[[Result], None], started: Process | None = None) -> None:
        pending = deque(shift.tickets)
        statuses: list[str] = []

        def settle(outcome: Outcome, count: int = 1) -> None:
            for ticket in [pending.popleft() for _ in range(count)]:
                statuses.append(outcome["status"])
                for device_id in shift.ids:
                    on_result(Result(device_id, ticket.case_name, outcome))

        while pending:
            if self.report.stuck.intersection(shift.ids):
                settle(not_ok("unavailable", STUCK_MESSAGE), len(pending))
            elif statuses[-MAX_HANGS_IN_A_ROW:] == ["timeout"] * MAX_HANGS_IN_A_ROW:
                settle(not_ok("unavailable", f"not tried: the {MAX_HANGS_IN_A_ROW} cases before it hung"), len(pending))
            else:
                self._follow(started or self._start(shift, pending), shift, pending, settle)
                started = None

    def _busy_wait_s(self, shift: Shift) -> float:
        waited_already = (self._job.known_busy | self.report.busy).intersection(shift.ids)
        return OWN_EXIT_WAIT_S if waited_already else max(self._job.limits.busy_wait_s, OWN_EXIT_WAIT_S)

    def _start(self, shift: Shift, tickets: Iterable[Ticket]) -> Process:
        job = ProcessJob(
            family=self._job.family,
            device=shift.devices[0].device,
            others=tuple(found.device for found in shift.devices[1:]),
            case_names=tuple(ticket.case_name for ticket in tickets),
            busy_wait_s=self._busy_wait_s(shift),
        )
        # Ray gives its workers one thread, and JAX would keep to three quarters of a GPU's memory.
        defaults = {"OMP_NUM_THREADS": None, "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}
        env = {**defaults, **self._job.env, **shared_visibility(shift.devices), **shift.env}
        return Process("orchestrator.worker.benchmark_process", job, env)

    def _follow(self, process: Process, shift: Shift, pending: deque[Ticket], settle: Callable[..., None]) -> None:
        """Settles at least one pending case, and ends the process."""
        start_limit_s = self._job.limits.start_timeout_s + self._busy_wait_s(shift)
        ready = False
        try:
            while pending:
                timeout_s = pending[0].timeout_s if ready else start_limit_s
                event = process.next_event(timeout_s)
                if event is None:
                    settle(not_ok("error", f"{process.describe_death()}: see the run's log"))
                    return
                if event["event"] == "ready":
                    ready = True
                    process.give_turn()
                elif event["event"] == "refused":
                    self.report.busy.update(shift.ids if event["busy"] else ())
                    settle(event["outcome"], len(pending))
                else:
                    settle(event["outcome"])
                    if event["last"]:
                        return
        except TimeoutError:
            doing = "the case" if ready else "opening the device"
            message = f"{doing} did not end within its limit of {timeout_s:g} s: look for driver errors in dmesg"
            settle(not_ok("timeout", message), 1 if ready else len(pending))
        finally:
            if output := process.output().strip():
                self.report.logs.append(f"{', '.join(shift.ids)}:\n{output}")
            if not process.end():
                self.report.stuck.update(shift.ids)
