"""Which cases each host has to run, and the bookkeeping by which each of them ends as exactly one row."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.errors import UsageError
from orchestrator.fleet.hosts import Host
from orchestrator.hardware.found import Found
from orchestrator.plan.model import Limits, Plan, PlannedFamily
from orchestrator.store.outcome import Outcome
from orchestrator.store.recorder import Recorder, check_storable
from orchestrator.worker.faults import describe_fault
from orchestrator.worker.jobs import CaseResult, Job, Rendezvous, Upcoming
from tasks.spec import ALONE, BETWEEN_HOSTS, Burst, Case, Device, Judging, Sustained


@dataclass(frozen=True)
class Assignment:
    """One family on one host."""

    host: Host
    family: PlannedFamily
    cases: Mapping[str, list[Case]]  # by device id
    rendezvous: tuple[Rendezvous, ...] = ()
    take: Callable[[CaseResult], None] | None = (
        None  # gets the results, where another host's decide what rows they become
    )
    is_in_vain: Callable[[], bool] = lambda: False  # asked while it runs

    def __len__(self) -> int:
        return sum(map(len, self.cases.values()))

    def running(self, found: Found) -> list[Case]:
        return [case for case in self.cases.get(found.device.device_id, ()) if not case.skip]


def upcoming(work: Sequence[Assignment], left_out: Collection[str]) -> tuple[tuple[Upcoming, ...], ...]:
    """Of a host's families after the first. Only on NVIDIA's GPUs: a CPU's cores are all measured, and an AMD GPU lists
    whoever has loaded its driver."""
    devices = [f for f in work[0].host.usable if f.device.kind == "cuda" and f.device.device_id not in left_out]

    def has_room(found: Found) -> bool:
        """For what rehearsals hold, beside the largest case."""
        needs = (case.memory_bytes or math.inf for each in work for case in each.running(found) if case.layout in ALONE)
        return max(needs, default=0) <= found.device.memory_bytes / 2

    roomy = {found.device.device_id for found in devices if has_room(found)}

    def of(later: Assignment) -> Iterator[Upcoming]:
        family = later.family.family
        for found in devices:
            if alone := [case for case in later.running(found) if case.layout in ALONE]:
                yield Upcoming(
                    later.family,
                    found,
                    alone[0].framework,
                    warms_up=family.can_warm_up,
                    rehearses=family.can_rehearse and found.device.device_id in roomy,
                    shares_process=family.shares_process(alone),
                )

    return tuple(filter(None, (tuple(of(later)) for later in work[1:])))


def assign(plan: Plan, hosts: Iterable[Host]) -> list[Assignment]:
    """All of the plan's work. Devices that differ only in their identity share one list of cases."""
    lists: dict[str, list[list[Case]]] = {}
    assignments = []
    for host in hosts:
        by_device = {}
        for device in (found.device for found in host.devices if found.gets_cases):
            likeness = repr(replace(device, device_id="", pci_address=None))
            if likeness not in lists:
                lists[likeness] = [_cases(family, device) for family in plan.families]
            by_device[device.device_id] = lists[likeness]
        for place, family in enumerate(plan.families if by_device else ()):
            assignments.append(Assignment(host, family, {name: cases[place] for name, cases in by_device.items()}))
    return assignments


def _cases(planned: PlannedFamily, device: Device) -> list[Case]:
    try:
        cases = planned.cases(device)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot list the cases for {device.model}: {describe_fault(error, planned.family)}") from None
    try:
        check_storable(cases, planned.family.version)
    except (ValueError, TypeError) as error:
        raise UsageError(f"the cases of the family {planned.family.name} cannot be stored: {error}") from None
    return cases


def retests(
    assignments: Iterable[Assignment], suspects: Collection[tuple[str, str, str]], recorder: Recorder
) -> list[Assignment]:
    """Each suspect's case, on all the devices that ran it together: power and cooling may fail only under full load."""

    def company(host: Host, found: Found, family: str, case: Case) -> tuple[str, ...]:
        group = {"parallel": "", "turns": found.device.device_id}.get(case.layout, found.device.model)
        return host.name, family, case.name, group

    def has_run(found: Found, family: str, case: Case) -> bool:
        status = recorder.status(found.device.device_id, family, case.name)
        is_by_itself = case.layout not in (*BETWEEN_HOSTS, "hosts")
        return not found.problem and is_by_itself and status not in (None, "skipped", "unavailable")

    ran = select(assignments, has_run)
    wanted = {
        company(each.host, found, each.family.family.name, case)
        for each in ran
        for found in each.host.devices
        for case in each.cases.get(found.device.device_id, ())
        if (found.device.device_id, each.family.family.name, case.name) in suspects
    }

    def is_wanted(host: Host, found: Found, family: str, case: Case) -> bool:
        return company(host, found, family, case) in wanted

    return [again for each in ran for again in select([each], functools.partial(is_wanted, each.host))]


def select(assignments: Iterable[Assignment], wanted: Callable[[Found, str, Case], bool]) -> list[Assignment]:
    """Keeps the cases for which `wanted(device, family name, case)` holds."""
    selected = []
    for assignment in assignments:
        family = assignment.family.family.name
        cases = {
            found.device.device_id: [c for c in assignment.cases[found.device.device_id] if wanted(found, family, c)]
            for found in assignment.host.devices
            if found.device.device_id in assignment.cases
        }
        if any(cases.values()):
            selected.append(replace(assignment, cases=cases))
    return selected


class Ledger:
    """The cases of an assignment that have no row yet."""

    def __init__(self, assignment: Assignment, recorder: Recorder) -> None:
        self.host, self.is_in_vain = assignment.host, assignment.is_in_vain
        self._assignment, self._recorder = assignment, recorder
        self._family, self._version = assignment.family.family.name, assignment.family.family.version
        self._devices = {found.device.device_id: found for found in self.host.devices}
        self._open = {device_id: {case.name: case for case in cases} for device_id, cases in assignment.cases.items()}

    def settle(self, result: CaseResult) -> None:
        """A result arrives twice, by mail and in the task's report; the second time it is ignored."""
        if not (case := self._open.get(result.device_id, {}).pop(result.case_name, None)):
            return
        if self._assignment.take:
            self._assignment.take(result)
        else:
            found = self._devices[result.device_id]
            self._recorder.add(self.host.name, found, self._family, self._version, case, result.outcome)

    def settle_known(self) -> None:
        """Settles what needs no process: cases that do not apply, and devices that cannot be used."""
        for device_id, cases in self._open.items():
            problem = self._devices[device_id].problem
            for case in list(cases.values()):
                if case.skip:
                    self.settle(CaseResult(device_id, case.name, Outcome("skipped", case.skip)))
                elif problem:
                    self.settle(CaseResult(device_id, case.name, Outcome.of_problem(problem)))

    def settle_rest(self, outcome: Outcome, only: Collection[str] | None = None) -> None:
        for device_id, cases in self._open.items():
            for name in list(cases) if only is None or device_id in only else ():
                self.settle(CaseResult(device_id, name, outcome))

    def job(self, limits: Limits, known_busy: Collection[str], env: Mapping[str, str | None]) -> Job | None:
        outlines = {
            device_id: tuple(_outline(case, limits) for case in cases.values())
            for device_id, cases in self._open.items()
            if cases
        }
        if not outlines:
            return None
        return Job(
            family=self._assignment.family,
            devices=tuple(self.host.usable),
            cases=outlines,
            limits=limits,
            known_busy=frozenset(device_id for device_id in self._devices if device_id in known_busy),
            env=env,
            rendezvous=self._assignment.rendezvous,
            shares_process=self._assignment.family.family.shares_process(itertools.chain(*outlines.values())),
        )


def _outline(case: Case, limits: Limits) -> Case:
    timing = case.timing
    planned_s = timing.settle_s + timing.measure_s if isinstance(timing, Sustained) else 0
    return Case(
        name=case.name,
        timing=Sustained() if planned_s else Burst(),  # only which of the two
        framework=case.framework,
        layout=case.layout,
        keeps_ranks=case.keeps_ranks,
        timeout_s=(case.timeout_s or limits.case_timeout_s) + planned_s + case.slowest_s,
        judging=Judging(bound_by=case.judging.bound_by, series=case.judging.series),
    )
