"""What Fleetmark needs of a scheduler, and which of its nodes a host is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from orchestrator.groups import grouped
from orchestrator.operate.commands import Ended

_BOOT_TIMES_AGREE_S = 2  # Slurm works a boot's time out from the uptime, anew at each registration


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    hostname: str = ""
    address: str = ""
    is_ours: bool = False  # out of service on Fleetmark's account
    is_theirs: bool = False  # out of service on someone else's
    is_up: bool = True
    is_rebooting: bool = False
    jobs: tuple[str, ...] = ()
    boot: str = ""  # an id, or a time in seconds

    @property
    def is_out(self) -> bool:
        return self.is_ours or self.is_theirs

    def has_booted_since(self, boot: str) -> bool:
        if self.boot.isdigit() and boot.isdigit():
            return abs(int(self.boot) - int(boot)) > _BOOT_TIMES_AGREE_S
        return bool(self.boot) and self.boot != boot


class Scheduler(Protocol):
    """Each method raises UsageError if the scheduler refuses, or does not answer."""

    def nodes(self) -> list[Node]: ...

    def drain(self, node: Node, reason: str) -> None: ...

    def resume(self, node: Node) -> None: ...

    def reboot(self, node: Node) -> None:
        """Only asks for it. The node stays out of service."""

    def reset_gpus(self, node: Node, command: str, limit_s: float) -> Ended: ...

    def run_on(self, node: Node, arguments: Sequence[str], limit_s: float) -> Ended:
        """Runs Fleetmark there, outside any job."""

    def run_beside(self, node: Node, partners: Sequence[Node], arguments: Sequence[str], limit_s: float) -> Ended:
        """The same for a `run` of the node and up to two of the partners, which are in service."""


def nodes_by_host(hosts: Iterable[str], nodes: Sequence[Node]) -> dict[str, Node]:
    """Either side may have a domain that the other lacks. A host that could be several nodes is none of them."""
    called = {node.hostname.lower(): node for node in nodes if node.hostname}
    called |= {node.name.lower(): node for node in nodes}
    shortened = grouped(nodes, lambda node: node.name.lower().partition(".")[0])
    found = {}
    for host in hosts:
        name = host.lower()
        if node := called.get(name) or called.get(name.partition(".")[0]):
            found[host] = node
        elif len(shortened.get(name, ())) == 1:
            found[host] = shortened[name][0]
    return found
