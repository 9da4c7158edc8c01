"""Mellanox adapters that are on the bus and have no RDMA device, so that the `ports` check cannot see them."""

from collections.abc import Iterator

from orchestrator.causes import cause
from orchestrator.checks.facts import Check, HostFacts
from orchestrator.hardware.pcie_paths import paths_without_rdma
from orchestrator.model import Ending
from orchestrator.words import count, some_of
from tasks.spec import Fault

NAME = "adapters"
_INFINIBAND = 0x0207  # a PCI class
_NO_RDMA = cause(
    "no-rdma",
    "warn",
    "fix-config",
    Ending.READING,
    "adapters have no RDMA device",
    "load mlx5_ib and look for the driver's errors, or give `ports` in `expect` if they are not used",
)


def _unusable(facts: HostFacts) -> list[str]:
    """An Ethernet adapter may only serve TCP, unless it shares a switch with a GPU."""
    paths = facts.readings.get(NAME, ())
    return [path.card.address for path in paths if path.card.device_class == _INFINIBAND or facts.is_beside_gpu(path)]


def _judge(facts: HostFacts) -> Iterator[Fault]:
    if (addresses := _unusable(facts)) and "ports" not in facts.expected:
        evidence = f"the bus has {count(len(addresses), 'function')} without one ({some_of(addresses, 8)})"
        yield _NO_RDMA.fault(evidence, "fabric ports", len(addresses))


def _applies(facts: HostFacts) -> bool:
    return bool(facts.readings.get(NAME)) or any(port.address for port in facts.ports)


CHECK = Check(
    name=NAME, position=3, read=lambda access: paths_without_rdma(access.root), judge=_judge, applies=_applies
)
