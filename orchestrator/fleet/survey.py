"""Waits for the expected hosts, and asks every node for its devices."""

import functools
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray

from orchestrator.errors import UsageError
from orchestrator.fleet import hosts as naming
from orchestrator.fleet.hosts import NAMELESS, Host
from orchestrator.fleet.nodes import living_node_ids, on_node, start_fork_server
from orchestrator.fleet.request import ExpectedHosts
from orchestrator.hardware.found import Problem
from orchestrator.plan.host_lists import expand, matches_any
from orchestrator.plan.model import Plan
from orchestrator.store.outcome import Outcome
from orchestrator.worker.faults import describe_traceback
from orchestrator.worker.inventory import take_inventory

# A lambda is sent by value, so that nodes need not import this module.
_CALL = ray.remote(num_cpus=0, max_retries=0)(lambda call, after: call())


def survey(plan: Plan, expected: ExpectedHosts, note: Callable[[str], None], forks: bool = False) -> list[Host]:
    """The hosts that the plan covers, each with its devices. One that cannot be asked has a stand-in. With `forks`,
    they import torch meanwhile."""
    joined, absent = _wait_for_hosts(plan, expected, note)
    _require_matches("--host", plan.hosts, [n for h in joined for n in (h.name, h.hostname, h.address)] + absent)
    hosts = _take_inventories([host for host in joined if host.matches(plan.hosts)], plan, forks)
    if plan.accelerators:
        devices = [found.device for host in hosts for found in host.devices]
        _require_matches("--accelerator", plan.accelerators, [name for d in devices for name in (d.model, d.name)])
        hosts = [naming.narrowed(host, plan.accelerators) for host in hosts]
    message = f"did not join the cluster within {plan.limits.join_wait_s:g} s: check that it is up and runs Ray"
    never_came = [naming.unreachable(Host(name=name), Problem("unavailable", message)) for name in absent]
    hosts = [*naming.without_repeats(hosts), *never_came]
    for name in plan.devices:
        if not any(naming.with_named(host, [name]).devices for host in hosts):
            raise UsageError(
                f"--device {name!r} is no UUID, serial or host:index of a device that answers: see `devices`"
            )
    return [chosen for host in hosts if (chosen := naming.with_named(host, plan.devices)).devices]


def _joined_hosts() -> list[Host]:
    return naming.with_unique_names(
        Host(
            name="",
            hostname=node["NodeManagerHostname"],
            address=node["NodeManagerAddress"],
            node_id=node["NodeID"],
            labels=node.get("Labels", {}),
            declared={name: int(node["Resources"].get(name, 0)) for name in ("GPU", "TPU", "CPU")},
        )
        for node in ray.nodes()
        if node["Alive"]
    )


def _wait_for_hosts(plan: Plan, expected: ExpectedHosts, note: Callable[[str], None]) -> tuple[list[Host], list[str]]:
    deadline = time.monotonic() + plan.limits.join_wait_s
    announced = False
    names = dict.fromkeys((*expected.names, *expand(plan.expect_hosts)))
    address_of = functools.cache(_address_of)
    while True:
        joined = _joined_hosts()
        here = {name for host in joined for name in host.known_names}
        aliases = {name: address_of(name) for name in names if name.lower() not in here}
        absent = [name for name, address in aliases.items() if address not in here]
        absent += [f"{NAMELESS}{n + 1}-of-{expected.count}" for n in range(len(joined) + len(absent), expected.count)]
        # A host that is not known by its name may be one that a pattern means, but not one that is here by name.
        has_all_named = bool(plan.hosts) and all(name.lower() in here for name in expand(plan.hosts))
        if not absent or has_all_named or time.monotonic() >= deadline:
            joined = [replace(h, aliases=tuple(n for n in aliases if aliases[n] == h.address)) for h in joined]
            may_be_meant = [] if has_all_named else [n for n in absent if n.startswith(NAMELESS) or address_of(n) == n]
            return joined, [name for name in absent if name in may_be_meant or matches_any([name], plan.hosts)]
        if not announced:
            listed = ", ".join(absent[:5]) + (f" and {len(absent) - 5} more" if len(absent) > 5 else "")
            note(f"Waiting up to {plan.limits.join_wait_s:g} s for {listed} to join")
            announced = True
        time.sleep(1)


def _address_of(name: str) -> str | None:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return None


def _take_inventories(hosts: list[Host], plan: Plan, forks: bool) -> list[Host]:
    timeout_s = plan.limits.discovery_timeout_s
    take = functools.partial(take_inventory, timeout_s, any(planned.family.has_cases for planned in plan.families))
    answers = [_ask(host, take, after=start_fork_server(host.node_id) if forks else None) for host in hosts]
    if answers:
        ray.wait(answers, num_returns=len(answers), timeout=timeout_s + plan.limits.silence_s)
    surveyed = []
    for host, answer in zip(hosts, answers, strict=True):
        try:
            surveyed.append(naming.with_inventory(host, ray.get(answer, timeout=0), plan.supplied_peaks()))
        except ray.exceptions.RayError as error:
            ray.cancel(answer, force=True)
            message = f"the host could not be asked for its devices: {own_fault(error) or describe_ray_error(error)}"
            surveyed.append(naming.unreachable(host, Problem("unavailable", message)))
    return surveyed


def ask_nodes(calls: Sequence[tuple[Host, Callable[[], Any]]], limit_s: float, grace_s: float) -> list[Any]:
    """Makes each call on its host, reserving nothing. Where there is no answer, an outcome says why."""
    asked = {_ask(host, call): host for host, call in calls}
    waiting, deadline = list(asked), time.monotonic() + limit_s + grace_s
    try:
        while waiting and time.monotonic() < deadline:
            if waiting := ray.wait(waiting, num_returns=len(waiting), timeout=2)[1]:
                living = living_node_ids()
                waiting = [answer for answer in waiting if asked[answer].node_id in living]
        return [_answer(answer) for answer in asked]
    finally:
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=0)[1] if asked else ():
            ray.cancel(answer, force=True)


def _ask(host: Host, call: Callable[[], Any], after: Any = None) -> Any:
    return _CALL.options(label_selector=on_node(host.node_id)).remote(call, after)


def _answer(reference: Any) -> Any:
    try:
        return ray.get(reference, timeout=0)
    except ray.exceptions.RayError as error:
        why = own_fault(error) or describe_ray_error(error)
        return Outcome("unavailable", f"the host could not be checked ({why}): run with --resume")


def own_fault(error: Exception) -> str | None:
    """Describes an exception that a task of ours raised: its host is well enough to report it."""
    return describe_traceback(error.traceback_str) if isinstance(error, ray.exceptions.RayTaskError) else None


def describe_ray_error(error: Exception) -> str:
    if isinstance(error, ray.exceptions.GetTimeoutError):
        return "it did not answer in time"
    return " ".join(str(error).split())[:300]


def _require_matches(flag: str, globs: Sequence[str], names: list[str]) -> None:
    for glob in globs:
        if not matches_any(names, [glob]):
            known = sorted(set(names))
            shown = known if len(known) <= 20 else [*known[:20], "…"]
            raise UsageError(f"{flag} {glob!r} matches none of: {', '.join(shown)}")
