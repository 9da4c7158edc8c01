"""What the driver, a node's supervisor and the benchmark processes send each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.hardware.found import Found
from orchestrator.plan.model import Limits, PlannedFamily
from tasks.spec import Device, Layout

Outcome = dict[str, Any]  # the columns of a row that only the worker knows: `status`, and what was measured


@dataclass(frozen=True)
class Ticket:
    """A case to run, by name: the benchmark process asks the family for the case itself."""

    case_name: str
    layout: Layout
    timeout_s: float


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of a collective meet, and which of them one host has."""

    address: str
    port: int
    ranks: int
    first_rank: int
    own_address: str


@dataclass(frozen=True, kw_only=True)
class NodeJob:
    """One family on one node."""

    family: PlannedFamily
    devices: tuple[Found, ...]  # all that the run measures on the node, with or without tickets
    tickets: Mapping[str, tuple[Ticket, ...]]  # by device id
    limits: Limits
    known_busy: frozenset[str] = frozenset()  # devices that were waited for already
    env: Mapping[str, str | None] = field(default_factory=dict)
    rendezvous: Rendezvous | None = None  # for a case of a pair of hosts


@dataclass(frozen=True, kw_only=True)
class ProcessJob:
    family: PlannedFamily
    device: Device
    others: tuple[Device, ...]  # that the process drives too
    case_names: tuple[str, ...]
    busy_wait_s: float


@dataclass(frozen=True)
class Result:
    device_id: str
    case_name: str
    outcome: Outcome


@dataclass
class NodeReport:
    results: list[Result] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    busy: set[str] = field(default_factory=set)  # devices that another process held
    stuck: set[str] = field(default_factory=set)  # devices that a process of ours holds and cannot be made to leave


def not_ok(status: str, message: str) -> Outcome:
    return {"status": status, "message": message}
