"""Keeps a run and `repair` off each other's hosts. Each first stores what it will do, and then looks for the other."""

from collections.abc import Collection, Sequence

from orchestrator.fleet.hosts import Host, unreachable
from orchestrator.hardware.found import Problem
from orchestrator.plan.host_lists import expand, matches_any
from orchestrator.plan.model import Plan
from orchestrator.store import holds, repairs
from orchestrator.store.dataset import Dataset
from orchestrator.store.holds import Hold


def hold_expected(hold: Hold, plan: Plan) -> None:
    """Or a drained node could be resumed, and get a job, while the run waits for the others to join."""
    if expected := [name for name in expand(plan.expect_hosts) if matches_any([name], plan.hosts)]:
        hold.cover(expected)


def hold_all(dataset: Dataset, run_id: str) -> set[str]:
    """For a run whose driver writes elsewhere, until its own hold is copied here. Gives the hosts to leave out."""
    Hold(dataset, run_id).cover([holds.EVERY_HOST])
    return hosts_at_work(dataset)


def hosts_at_work(dataset: Dataset) -> set[str]:
    return repairs.hosts_at_work(dataset, holds.store_time(dataset, holds.FOLDER))


def hold_surveyed(
    hold: Hold, plan: Plan, hosts: Sequence[Host], dataset: Dataset, told_of: Collection[str] = ()
) -> list[Host]:
    """A host that `repair` is at work on then counts as one that has not joined, unless this run is that work.
    `told_of` are such hosts that only the command's own dataset knows."""
    hold.cover(host.hostname for host in hosts if host.node_id)
    busy = set() if repairs.TEST_TAG in plan.tags else hosts_at_work(dataset).union(told_of)
    if under_repair := {host.name for host in hosts if busy & host.known_names}:
        # A bare --resume would mean the latest run, which is then `repair`'s own test.
        cure = f"let it finish, then run with --resume {hold.run_id}"
        problem = Problem("unavailable", f"`repair` is at work on this host: {cure}")
        hosts = [unreachable(Host(name=h.name), problem) if h.name in under_repair else h for h in hosts]
        hold.cover(host.hostname for host in hosts if host.node_id)
    return list(hosts)
