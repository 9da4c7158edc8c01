"""Runs one family on a node's devices, each in a fresh process, and sees to it that every case ends as a result."""

import contextlib
import functools
import itertools
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from orchestrator.hardware.found import Found
from orchestrator.hardware.probe import VENDORS
from orchestrator.store.outcome import Outcome
from orchestrator.worker import faults, ranks
from orchestrator.worker.bytecode import bytecode_variables
from orchestrator.worker.intruders import Watch
from orchestrator.worker.jobs import CaseResult, Job, NodeReport, Ready, Refused, Rendezvous, Upcoming
from orchestrator.worker.processes import Process
from orchestrator.worker.standby import STANDBYS
from orchestrator.worker.start_barrier import StartBarrier
from tasks.spec import ALONE, Case, Layout, Sustained

MAX_HANGS_IN_A_ROW = 3  # by then the device has failed, and each further case would cost a whole time limit
OWN_EXIT_WAIT_S = 3.0  # for the driver to stop listing our last process
START_TOGETHER_S = 30.0  # for which a device whose turn it is waits for the others' processes to start

STUCK_MESSAGE = "a process that hung on this device cannot be killed: reset the device or reboot the host"

OnResult = Callable[[CaseResult], None]
AwaitAll = Callable[[str, list[str]], None]  # takes a case's name, and the devices that have come to it


def run_family(
    job: Job,
    on_result: OnResult,
    await_partners: Callable[[], None] | None = None,
    await_all: AwaitAll = lambda *_: None,
) -> NodeReport:
    """`await_partners` returns once the other hosts of a case are ready too, and `await_all` once all hosts are."""
    supervisor = _Supervisor(job, await_all)
    STANDBYS.report = supervisor.report

    def publish(result: CaseResult) -> None:
        if any(case.name == result.case_name for case in job.cases.get(result.device_id, ())):
            supervisor.report.results.append(result)
            on_result(result)

    try:
        if not job.shares_process:
            STANDBYS.end_kept()
        STANDBYS.fill(job, lambda upcoming: _launch(upcoming, [upcoming.found], job.env))
        by_lock = defaultdict(list)
        for part in _parts(job, "parallel", lambda found: found.device.device_id):
            by_lock[part.devices[0].locks or part.ids[0]].append(part)
        supervisor.work(list(by_lock.values()), publish)
        supervisor.take_turns(_parts(job, "turns", lambda found: found.device.device_id), publish)
        # A host's models share its CPUs and its storage, so they must not measure those side by side.
        supervisor.work([_parts(job, "node", lambda found: found.device.model)], publish)
        supervisor.work([[part] for part in _parts(job, "hosts", lambda found: found.device.kind)], publish)
        supervisor.work([[part] for part in _parts(job, "peers", lambda found: found.device.model)], publish)
        for group in _parts(job, "ranks", lambda found: found.device.model):
            for cases in ranks.in_teams(group.queue):
                size = len(group.devices)
                supervisor.work_as_ranks(group, cases, ranks.within_this_host(size), threading.Barrier(size), publish)
        if job.rendezvous:
            supervisor.work_with_other_hosts(job, await_partners, publish)
    except Exception as error:
        supervisor.report.fault = faults.describe_fault(error)
        supervisor.report.logs.append(traceback.format_exc())
    STANDBYS.keep_only(job.upcoming)
    return supervisor.report


def _launch(job: Job | Upcoming, devices: Sequence[Found], env: Mapping[str, str | None]) -> Process:
    # Ray gives its workers one thread, and JAX would keep to three quarters of a GPU's memory.
    defaults = {"OMP_NUM_THREADS": None, "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}
    visible = VENDORS[devices[0].device.kind].visibility(devices)
    variables = {**defaults, **bytecode_variables(), **env, **visible}
    return Process("orchestrator.worker.benchmark_process", job, variables, may_fork=may_fork(job))


def may_fork(job: Job | Upcoming) -> bool:
    """NCCL's ranks have variables of their own, which torch reads as it is imported."""
    family = job.family.family
    if isinstance(job, Upcoming):
        return family.may_fork(job.framework)
    return all(family.may_fork(case.framework) and (case.layout in ALONE or job.on_cpus) for case in job.queue)


def _parts(job: Job, layout: Layout, group_of: Callable[[Found], str]) -> list[Job]:
    """For each group of devices, the cases of that layout which any of them has to run."""
    groups = defaultdict(list)
    for found in job.devices:
        groups[group_of(found)].append(found)
    wanted = ((group, replace(job, devices=tuple(group)).queue) for group in groups.values())
    parts = (job.part(group, (case for case in cases if case.layout == layout)) for group, cases in wanted)
    return [part for part in parts if part.queue]


class _Supervisor:
    def __init__(self, job: Job, await_all: AwaitAll) -> None:
        self.report, self._await_all = NodeReport(), await_all
        # A process that stayed would be in the way of this family's next one.
        has_one_process = {case.layout for case in job.queue} in [{layout} for layout in ALONE]
        following = job.upcoming[0] if job.upcoming and job.shares_process and has_one_process else ()
        self._staying = {each.found.device.device_id for each in following if each.shares_process}
        side_by_side = [found.device.device_id for found in job.devices if found.may_run_beside_others]
        case_names = {each: [case.name for case in job.cases.get(each, ())] for each in side_by_side}
        self._start_barrier = StartBarrier(case_names)
        self._called_off = threading.Event()  # one rank has dropped out, so the others wait for it in vain

    def work(self, sequences: Sequence[Sequence[Job]], on_result: OnResult) -> None:
        """Sequences run side by side; the parts of one sequence run one after another."""

        def work_sequence(sequence: Sequence[Job]) -> None:
            for part in sequence:
                self._work_part(part, on_result)

        with ThreadPoolExecutor(len(sequences) or 1) as pool:
            list(pool.map(work_sequence, sequences))

    def take_turns(self, parts: list[Job], on_result: OnResult) -> None:
        """Starting takes longer than most such cases, so all processes start at once, and none measures till then."""
        started = [self._start(part) if self._can_start_early(part) else None for part in parts]
        deadline = time.monotonic() + START_TOGETHER_S
        for process in filter(None, started):
            process.await_word(deadline - time.monotonic())
        for part, early in zip(parts, started, strict=True):
            self._work_part(part, on_result, early)

    def work_as_ranks(
        self, group: Job, cases: Sequence[Case], rendezvous: Rendezvous, ready: threading.Barrier, on_result: OnResult
    ) -> None:
        """Ranks cannot go on without one of their number, so the first case that one of them drops is their last.
        No rank's time limit runs until each is `ready`, or has failed to start."""
        results: list[CaseResult] = []

        def run_rank(place: int, found: Found) -> None:
            part, pending = group.part([found], cases, ranks.environment(rendezvous, place)), deque(cases)

            def settle(outcome: Outcome, count: int = 1) -> None:
                results.extend(CaseResult(part.ids[0], pending.popleft().name, outcome) for _ in range(count))
                if outcome.status in ("unavailable", "error") and len(group.devices) > 1:
                    self._called_off.set()

            await_ranks = functools.cache(ready.wait)  # each rank comes once
            try:
                if self.report.stuck.intersection(part.ids):
                    settle(Outcome("unavailable", STUCK_MESSAGE))
                else:
                    self._follow(self._start(part), part, pending, settle, await_ranks)
            finally:
                await_ranks()

        with ThreadPoolExecutor(len(group.devices)) as pool:
            list(pool.map(run_rank, itertools.count(), group.devices))
        self._called_off.clear()
        untried = None
        for case in cases:
            own = [result for result in results if result.case_name == case.name]
            if untried or len(own) < len(group.devices):
                untried = untried or Outcome("unavailable", "not tried, since a rank had left: run with --resume")
                own = [CaseResult(device_id, case.name, untried) for device_id in group.ids]
            for result, outcome in zip(own, ranks.reconcile([result.outcome for result in own]), strict=True):
                on_result(replace(result, outcome=outcome))
                if not untried and outcome.status in ("unavailable", "error", "timeout"):
                    untried = Outcome("unavailable", f"not tried, since {case.name} did not end well on every rank")

    def work_with_other_hosts(self, job: Job, await_partners: Callable[[], None] | None, on_result: OnResult) -> None:
        (case,) = job.queue
        ready = threading.Barrier(sum(len(each.device_ids) for each in job.rendezvous), await_partners)
        links: list[tuple[str, Outcome]] = []

        def work_at(rendezvous: Rendezvous) -> None:
            devices = [found for found in job.devices if found.device.device_id in rendezvous.device_ids]
            group = job.part(devices, [case])
            port = rendezvous.rail.name if rendezvous.rail else None
            self.work_as_ranks(
                group, [case], rendezvous, ready, lambda r: links.append((r.device_id, replace(r.outcome, port=port)))
            )

        with ThreadPoolExecutor(len(job.rendezvous)) as pool:
            list(pool.map(work_at, job.rendezvous))
        for device_id in job.cases:
            own = tuple(link for link in links if link[0] == device_id)
            on_result(CaseResult(device_id, case.name, Outcome("ok", links=own)))

    def _can_start_early(self, part: Job) -> bool:
        """A process that waits would keep what it locks from the device that shares it."""
        return part.devices[0].may_run_beside_others and not self.report.stuck.intersection(part.ids)

    def _work_part(self, part: Job, on_result: OnResult, started: Process | None = None) -> None:
        pending = deque(part.queue)
        statuses: list[str] = []

        def settle(outcome: Outcome, count: int = 1) -> None:
            for case in [pending.popleft() for _ in range(count)]:
                statuses.append(outcome.status)
                earlier = STANDBYS.take_fault(part.ids[0]) if case.layout in ALONE else None
                self._start_barrier.reach(part.ids[0], case.name, waits=False)
                for device_id in part.ids:
                    on_result(CaseResult(device_id, case.name, earlier or outcome))

        while pending:
            if self.report.stuck.intersection(part.ids):
                settle(Outcome("unavailable", STUCK_MESSAGE), len(pending))
            elif statuses[-MAX_HANGS_IN_A_ROW:] == ["timeout"] * MAX_HANGS_IN_A_ROW:
                given_up = Outcome("unavailable", f"not tried: the {MAX_HANGS_IN_A_ROW} cases before it hung")
                settle(given_up, len(pending))
            else:
                self._follow(started or self._start(part.part(part.devices, pending)), part, pending, settle)
                started = None

    def _busy_wait_s(self, part: Job) -> float:
        waited_already = (part.known_busy | self.report.busy).intersection(part.ids)
        return OWN_EXIT_WAIT_S if waited_already else max(part.limits.busy_wait_s, OWN_EXIT_WAIT_S)

    def _start(self, part: Job) -> Process:
        limits = part.limits.model_copy(update={"busy_wait_s": self._busy_wait_s(part)})
        part = replace(part, limits=limits)
        warm = STANDBYS.take(part) if part.queue[0].layout in ALONE else None
        return warm or _launch(part, part.devices, part.env)

    def _follow(
        self,
        process: Process,
        part: Job,
        pending: deque[Case],
        settle: Callable[..., None],
        on_ready: Callable[[], object] = lambda: None,
    ) -> None:
        """Settles at least one pending case, or ends the standbys; then ends the process, unless it is to stay."""
        stays = False
        try:
            with contextlib.closing(Watch([found.device for found in part.devices], part.env)) as watch:
                opening = self._await(process, part.limits.start_timeout_s + self._busy_wait_s(part), is_opening=True)
                if isinstance(opening, Ready):
                    on_ready()
                    watch.since_last_asked()  # which may be our last process, on its way out
                    stays = self._run_cases(process, part, watch, pending, settle) and part.ids[0] in self._staying
                elif isinstance(opening, Refused):
                    self.report.busy.update(part.ids if opening.is_busy else ())
                    settle(opening.outcome, len(pending))
                else:  # a process that crashed may start the next time
                    settle(opening, 1 if opening.status == "error" else len(pending))
        finally:
            if output := process.output().strip():
                self.report.logs.append(f"{', '.join(part.ids)}:\n{output}")
            if stays:
                STANDBYS.keep(part.ids[0], process)
            elif not process.end():
                self.report.stuck.update(part.ids)

    def _run_cases(
        self, process: Process, part: Job, watch: Watch, pending: deque[Case], settle: Callable[..., None]
    ) -> bool:
        """Until a new process is needed: the device's context may be broken, or the device must be waited for.
        Says whether every case ended well."""
        is_well = True
        while pending:
            case = pending[0]
            if case.layout in ALONE and self.report.stuck.intersection(part.ids):  # by a borrower
                return False
            if case.layout == "parallel":
                self._start_barrier.reach(part.ids[0], case.name, waits=isinstance(case.timing, Sustained))
            elif case.layout == "hosts":
                self._await_all(case.name, part.ids)
            had_company = bool(STANDBYS)
            with contextlib.nullcontext() if case.judging.bound_by == "device" else STANDBYS.paused():
                process.give_turn(STANDBYS.pids_on(part.ids))
                answer = self._await(process, case.timeout_s or 0)
            assert not isinstance(answer, Ready)
            outcome = answer.outcome if isinstance(answer, Refused) else answer
            intrusion = watch.since_last_asked()
            outcome = intrusion.laid_over(outcome) if intrusion else outcome
            if had_company and outcome.other_processes and outcome.status == "unavailable":
                STANDBYS.give_up()  # in a container, one of them could not be told from a stranger
                if case.layout in ALONE:
                    return False  # the case runs again without them
            settle(outcome)
            if outcome.status not in ("ok", "skipped"):
                is_well = False
                STANDBYS.clear(part.ids[0])
            if isinstance(answer, Refused) or outcome.status in ("error", "timeout") or (intrusion and intrusion.count):
                return False
            if is_well and case.layout == "parallel" and not case.judging.series:
                STANDBYS.lend(part.ids[0])
        return is_well

    def _await(self, process: Process, limit_s: float, is_opening: bool = False) -> Ready | Refused | Outcome:
        deadline = time.monotonic() + limit_s
        while (left_s := deadline - time.monotonic()) > 0:
            try:
                event = process.next_event(min(left_s, 1))
            except TimeoutError:
                if self._called_off.is_set():
                    break
                continue
            if event:
                return event
            if fault := is_opening and faults.describe_traceback(process.last_exception()):
                return Outcome("unavailable", fault)
            return Outcome("error", f"{process.describe_death()}: see the run's log")
        doing = "opening the device" if is_opening else "the case"
        return Outcome(
            "timeout", f"{doing} did not end within its limit of {limit_s:g} s: look for driver errors in dmesg"
        )
