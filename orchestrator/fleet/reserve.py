"""Holds each node's accelerators for the length of a run, so that no other Ray work gets between two families."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # a developer API, with no public equal
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.fleet.hosts import Host, with_reservation
from orchestrator.fleet.nodes import on_node
from orchestrator.plan.model import Limits

GRANT_S = 5.0  # that Ray may take to grant resources which are free

TaskOptions = dict[str, Any]


def _for_one_task(resource: str, amount: int) -> int:
    """Ray refuses a task that asks for any other number of TPUs."""
    return max(n for n in (1, 2, 4, 8) if n <= amount) if resource == "TPU" else amount


class Reservation:
    def __init__(self, host: Host, amounts: Mapping[str, int]) -> None:
        self.amounts = {resource: amount for resource, amount in amounts.items() if amount}
        self._on_node = on_node(host.node_id)
        self._group = placement_group([self.amounts], bundle_label_selector=[self._on_node]) if self.amounts else None

    @property
    def is_granted(self) -> bool:
        return not self._group or placement_group_table(self._group)["state"] == "CREATED"

    def task_options(self) -> TaskOptions:
        """Tag a task with the held resources, which also pins it to their node."""
        if not self._group:
            return {"num_cpus": 0, "label_selector": self._on_node}
        return {
            "num_cpus": self.amounts.get("CPU", 0),
            "num_gpus": self.amounts.get("GPU", 0),
            "resources": {"TPU": _for_one_task("TPU", self.amounts["TPU"])} if "TPU" in self.amounts else {},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, 0),
        }

    def release(self) -> None:
        if self._group:
            remove_placement_group(self._group)


@contextmanager
def reserve(
    hosts: Sequence[Host], limits: Limits, note: Callable[[str], None]
) -> Iterator[tuple[list[Host], dict[str, TaskOptions]]]:
    """Yields the hosts, with each device that other work holds marked, and the options for a task on each."""
    wanted: dict[str, dict[str, int]] = {
        host.name: {found.resource: host.declared[found.resource] for found in host.usable} for host in hosts
    }
    by_name = {host.name: host for host in hosts}
    reservations = {name: Reservation(by_name[name], amounts) for name, amounts in wanted.items() if amounts}
    try:
        if waiting := _wait(reservations, list(reservations), GRANT_S):
            note(f"Waiting up to {limits.busy_wait_s:g} s for other Ray work to leave {', '.join(waiting[:5])}")
            waiting = _wait(reservations, waiting, limits.busy_wait_s)
        free = available_resources_per_node() if waiting else {}
        for name in waiting:
            reservations.pop(name).release()
            there = free.get(by_name[name].node_id, {})
            # A host's CPUs are one device, so a part of them is of no use.
            if amounts := {
                r: _for_one_task(r, int(there[r])) for r in wanted[name] if r != "CPU" and there.get(r, 0) >= 1
            }:
                reservations[name] = Reservation(by_name[name], amounts)
        for name in _wait(reservations, [name for name in waiting if name in reservations], GRANT_S):
            reservations.pop(name).release()

        partial = {name: reservations[name] for name in waiting if name in reservations}
        held = {name: dict.fromkeys(wanted[name]) for name in reservations} | _held_ids(partial, limits.silence_s)
        options = {name: reservation.task_options() for name, reservation in reservations.items()}
        yield [with_reservation(host, held.get(host.name, {})) for host in hosts], options
    finally:
        for reservation in reservations.values():
            reservation.release()


def _wait(reservations: Mapping[str, Reservation], names: list[str], wait_s: float) -> list[str]:
    """Returns the hosts that are still waiting."""
    deadline = time.monotonic() + wait_s
    while (names := [name for name in names if not reservations[name].is_granted]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return names


def _held_ids(reservations: Mapping[str, Reservation], timeout_s: float) -> dict[str, Any]:
    """Ray cannot be asked for a device by number, and tells only a task which ones it got."""
    ask = ray.remote(max_retries=0)(lambda: ray.get_runtime_context().get_accelerator_ids())
    answers = {name: ask.options(**reservation.task_options()).remote() for name, reservation in reservations.items()}
    deadline = time.monotonic() + timeout_s
    held = {}
    for name, answer in answers.items():
        try:
            held[name] = ray.get(answer, timeout=max(deadline - time.monotonic(), 0))
        except ray.exceptions.RayError:
            held[name] = {}
    return held
