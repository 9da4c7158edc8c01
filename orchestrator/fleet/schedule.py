"""Runs assignments as Ray tasks, one at a time on each host and no host waiting for another, and watches over them."""

import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from orchestrator.errors import UsageError
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.fleet.node_task import Mailbox, run_on_node
from orchestrator.fleet.nodes import living_node_ids, on_node
from orchestrator.fleet.reserve import TaskOptions
from orchestrator.fleet.survey import describe_ray_error, own_fault
from orchestrator.fleet.work import Assignment, Ledger, upcoming
from orchestrator.plan.model import Limits
from orchestrator.report.progress import ProgressRelay
from orchestrator.store.outcome import Outcome
from orchestrator.store.recorder import Recorder
from orchestrator.worker.jobs import NodeReport
from orchestrator.worker.supervisor import STUCK_MESSAGE

POLL_S = 0.25
NODE_POLL_S = 2.0
# Rows are stored when their family ends on their host, and sooner if they have waited long. A small fleet waits only
# seconds; a large one longer, to keep its files few.
MAX_UNSTORED_S = 60.0

_log = logging.getLogger(__name__)


@dataclass
class _Task:
    reference: Any
    ledger: Ledger
    heard_at: float = field(default_factory=time.monotonic)


def open_mailbox() -> Any:
    """Its process takes a core for a second as it starts, so a run opens it well ahead of its first case."""
    here = on_node(ray.get_runtime_context().get_node_id())
    mailbox = ray.remote(num_cpus=0, label_selector=here)(Mailbox).remote()
    mailbox.collect.remote()  # its first answer imports more
    return mailbox


class Scheduler:
    def __init__(
        self,
        options: Mapping[str, TaskOptions],
        env: Mapping[str, str | None],
        limits: Limits,
        recorder: Recorder,
        progress: ProgressRelay,
        interrupts: Interrupts,
        mailbox: Any = None,
    ) -> None:
        self._options, self._env, self._limits = options, env, limits
        self._recorder, self._progress, self._interrupts = recorder, progress, interrupts
        # Ray would retry a crashed task, and would start a new worker after each one that holds a GPU.
        self._run_on_node = ray.remote(max_retries=0, max_calls=0)(run_on_node)
        self._mailbox = mailbox or open_mailbox()
        self._numbers = itertools.count()
        self._queues: dict[str, deque[Assignment]] = defaultdict(deque)
        self._tasks: dict[int, _Task] = {}
        self.lost: dict[str, str] = {}  # the reason, by host
        self._busy: set[str] = set()
        self._stuck: set[str] = set()

    def measure(self, assignments: Iterable[Assignment]) -> None:
        """Returns when every case has a stored row. If told to stop, stores what has ended and raises."""
        for assignment in assignments:
            self._queues[assignment.host.name].append(assignment)
        with self._interrupts.held():
            try:
                self._work()
            finally:
                for task in self._tasks.values():
                    ray.cancel(task.reference, force=True)
                self._recorder.store_older_than(0)
        if self._interrupts.requested:
            raise KeyboardInterrupt

    def _work(self) -> None:
        self._mailbox.forget_arrivals.remote()  # a rendezvous may get the port of an earlier one
        self._read_mail()  # waits for the mailbox to start, which would halve the first rates of a CPU beside it
        for name in list(self._queues):
            self._start_next(name)
        nodes_polled_at = time.monotonic()
        while self._tasks:
            references = [task.reference for task in self._tasks.values()]
            ray.wait(references, timeout=POLL_S)
            ended = set(ray.wait(references, num_returns=len(references), timeout=0)[0])
            self._read_mail()
            if self._interrupts.requested:
                return
            for number in [number for number, task in self._tasks.items() if task.reference in ended]:
                self._finish(number)
            if time.monotonic() - nodes_polled_at >= NODE_POLL_S:
                self._abandon_hopeless_tasks()
                self._recorder.store_older_than(min(3 + len(self._queues) / 2, MAX_UNSTORED_S))
                self._progress.tick(len(self._tasks))
                nodes_polled_at = time.monotonic()

    def _start_next(self, name: str) -> None:
        while self._queues[name]:
            ledger = Ledger(assignment := self._queues[name].popleft(), self._recorder)
            ledger.settle_known()
            ledger.settle_rest(Outcome("unavailable", STUCK_MESSAGE), only=self._stuck)
            if name in self.lost:
                ledger.settle_rest(Outcome("unavailable", self.lost[name]))
            if job := ledger.job(self._limits, self._busy, self._env):
                job = replace(job, upcoming=upcoming([assignment, *self._queues[name]], self._busy | self._stuck))
                number = next(self._numbers)
                task = self._run_on_node.options(name=f"{job.family.family.name}@{name}", **self._options[name])
                self._tasks[number] = _Task(task.remote(job, number, self._mailbox), ledger)
                return
        self._recorder.store(name)

    def _read_mail(self) -> None:
        try:
            letters = ray.get(self._mailbox.collect.remote(), timeout=self._limits.silence_s)
        except ray.exceptions.RayError as error:
            raise UsageError(f"lost contact with Ray: {describe_ray_error(error)}") from None
        for number, result in letters:
            if task := self._tasks.get(number):
                task.heard_at = time.monotonic()
                if result:
                    task.ledger.settle(result)

    def _finish(self, number: int) -> None:
        task = self._tasks[number]
        reason = "the node's task ended without this case: see the run's log"
        try:
            report: NodeReport = ray.get(task.reference, timeout=self._limits.silence_s)
        except ray.exceptions.RayError as error:
            _log.warning("A task on %s failed: %s", task.ledger.host.name, error)
            lost = f"the host, or Ray's worker on it, was lost ({describe_ray_error(error)}): run with --resume"
            reason = own_fault(error) or lost
        else:
            reason = report.fault or reason
            for result in report.results:
                task.ledger.settle(result)
            for output in report.logs:
                _log.info("Output on %s, %s", task.ledger.host.name, output)
            self._busy |= report.busy
            self._stuck |= report.stuck
        self._close(number, reason)

    def _abandon_hopeless_tasks(self) -> None:
        """Ray itself takes minutes to fail a task whose node has lost its power."""
        living = living_node_ids()
        self._read_mail()  # so that a delay of our own is not taken for a host's silence
        for number, task in list(self._tasks.items()):
            host = task.ledger.host
            if host.node_id not in living or time.monotonic() - task.heard_at > self._limits.silence_s:
                ray.cancel(task.reference, force=True)
                self.lost[host.name] = "the host was lost during the run: bring it back, then run with --resume"
                self._close(number, self.lost[host.name])
            elif task.ledger.is_in_vain():
                ray.cancel(task.reference, force=True)
                task.ledger.settle_rest(Outcome("timeout", "its partner could not take part"))
                self._close(number, "")

    def _close(self, number: int, reason: str) -> None:
        ledger = self._tasks.pop(number).ledger
        ledger.settle_rest(Outcome("unavailable", reason))
        self._recorder.store(ledger.host.name)
        self._start_next(ledger.host.name)
