"""The Ray task that runs one family on a node, and the mailbox through which it reports as it goes."""

import functools
import threading
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

import ray

from orchestrator.worker.fork_server import OWN_SERVER, start_own_server
from orchestrator.worker.jobs import CaseResult, Job, NodeReport, Rendezvous
from orchestrator.worker.supervisor import may_fork, run_family

HEARTBEAT_S = 2.0
PARTNER_POLL_S = 0.5  # every host of a large fleet may be asking the one mailbox
ROUND_WAIT_S = 10.0  # for which a pair that is ready waits for the other pairs

Letter = tuple[int, CaseResult | None]  # the task's number, and a result or a mere sign of life


class Mailbox:
    """An actor beside the driver. A streaming generator would lose its results when its worker crashes."""

    def __init__(self) -> None:
        self._letters: list[Letter] = []
        self._ready: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)  # each host's ranks, by rendezvous
        self._awaited: dict[str, set[str]] = {}  # the devices that have yet to come to a case, by its name
        self._whole_since: dict[tuple[str, int], float] = {}
        self._hosts = 0  # that have arrived

    def post(self, number: int, result: CaseResult | None) -> None:
        self._letters.append((number, result))

    def collect(self) -> list[Letter]:
        letters, self._letters = self._letters, []
        return letters

    def arrive(self, rendezvous: Rendezvous) -> bool:
        """Notes that one host's ranks are ready, and says whether they may begin. A round's pairs begin together, so
        that they load the uplinks which they share at the same time."""
        ready = self._ready[place := (rendezvous.address, rendezvous.port)]
        self._hosts += rendezvous.first_rank not in ready
        ready[rendezvous.first_rank] = len(rendezvous.device_ids)
        if sum(ready.values()) < rendezvous.ranks:
            return False
        waited_s = time.monotonic() - self._whole_since.setdefault(place, time.monotonic())
        return self._hosts >= rendezvous.hosts_in_round or waited_s >= ROUND_WAIT_S

    def expect(self, devices: dict[str, set[str]]) -> None:
        self._awaited = devices

    def reach(self, case_name: str, device_ids: list[str]) -> bool:
        """Notes that these have come to a case that all hosts begin together, and says whether all have."""
        awaited = self._awaited.get(case_name, set())
        awaited.difference_update(device_ids)
        return not awaited

    def forget_arrivals(self) -> None:
        self._ready.clear()
        self._whole_since.clear()
        self._hosts = 0


def run_on_node(job: Job, number: int, mailbox: Any) -> NodeReport:
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_S):
            mailbox.post.remote(number, None)

    def await_all(case_name: str, device_ids: list[str]) -> None:
        while not ray.get(mailbox.reach.remote(case_name, device_ids)):
            time.sleep(PARTNER_POLL_S)

    await_partners = functools.partial(_await_partners, job, mailbox)
    threading.Thread(target=beat, daemon=True).start()
    try:
        if may_fork(job):
            start_own_server(job.env)
        job = replace(job, env={**job.env, **OWN_SERVER})
        return run_family(job, lambda result: mailbox.post.remote(number, result), await_partners, await_all)
    finally:
        done.set()


def _await_partners(job: Job, mailbox: Any) -> None:
    """Through the driver, since the link between the hosts may be what is broken. The limit is that of a partner
    which is slow at every step."""
    limits = job.limits
    deadline = time.monotonic() + limits.silence_s + limits.start_timeout_s + limits.busy_wait_s
    while time.monotonic() < deadline and not ray.get(mailbox.arrive.remote(job.rendezvous[0])):
        time.sleep(PARTNER_POLL_S)
