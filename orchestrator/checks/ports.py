"""InfiniBand and RoCE ports. A port is compared with its like: those that the host has for the same purpose."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from orchestrator.causes import RECABLE, cause
from orchestrator.checks.counters import HOUR_S, MINUTE_S, Limit
from orchestrator.checks.facts import Check, HostFacts
from orchestrator.hardware.ports import Port, read_ports
from orchestrator.model import Ending
from orchestrator.words import some_of
from tasks.spec import Fault

_COMING_UP = ("INIT", "ARMED")
_STATE, _QUIET = Ending.READING, Ending.QUIET_DAY
_LOOK = "look at its cable, its optics and the switch's port"
RAIL_DOWN = cause("port-down", "fail", "inspect", _STATE, "the rail is down", _LOOK)
_UNUSED_NOW = cause("port-down", "warn", "inspect", _STATE, "the port was in use and is down", _LOOK)
RAILS_DOWN = cause(
    "rails-down",
    "warn",
    "inspect",
    _STATE,
    "half or more of the rails have been down since boot",
    "look at their cables and switches, or give `ports` in `expect` if the host is cabled so",
)
_HALF_BOND = cause("bond-degraded", "fail", "inspect", _STATE, "a link of its bond is down", _LOOK)
_WAITING = cause(
    "port-init", "warn", "fix-config", _STATE, "the link is up but not configured", "check the subnet manager"
)
_SLOW = cause("port-slow", "fail", "inspect", _STATE, "the link is slower than its like", _LOOK)
_FULL = cause(
    "counter-full", "warn", "fix-config", _STATE, "a full error counter hides new errors", "clear it: perfquery -R"
)
_DROPS = cause("port-flapping", "fail", "inspect", _QUIET, "its link went down", RECABLE, counts_events=True)
_NOISY = cause("port-errors", "fail", "inspect", _QUIET, "its link corrupts data", RECABLE)
_WEAK = cause("port-errors", "warn", "inspect", _QUIET, "its link has errors", RECABLE)
_CONGESTED = cause(
    "port-congestion", "warn", "inspect", _QUIET, "it loses packets", "look for congestion, and at the switch"
)
# Limits: NVIDIA/NVSentinel, docs/configuration/nic-health-monitor.md. Widths: Linux, infiniband/core/sysfs.c.
_GROWTH = {
    "link_downed": Limit(_DROPS, bits=8),
    "local_link_integrity_errors": Limit(_NOISY, bits=4),
    "excessive_buffer_overrun_errors": Limit(_NOISY, bits=4),
    "symbol_error": Limit(_NOISY, 120, HOUR_S, bits=16),
    "link_error_recovery": Limit(_WEAK, 5, MINUTE_S, bits=8),
    "port_rcv_errors": Limit(_WEAK, 10, bits=16),
    "port_xmit_discards": Limit(_CONGESTED, 100, bits=16),
    "rnr_nak_retry_err": Limit(_CONGESTED),  # fatal there, but an application can cause it
    "local_ack_timeout_err": Limit(_CONGESTED, 1),
    "roce_slow_restart": Limit(_CONGESTED, 10),
}


def like_ports(facts: HostFacts) -> list[list[Port]]:
    """Ports are alike if they agree in adapter, link layer, place on the card, and in sharing a switch with a GPU."""
    beside_gpus = _beside_gpus(facts)
    groups: dict[Hashable, list[Port]] = defaultdict(list)
    for port in facts.ports:
        function = port.address and port.address[-1]
        groups[port.model, port.link_layer, port.number, function, port.address in beside_gpus].append(port)
    return list(groups.values())


def fabric_ports(facts: HostFacts) -> list[Port]:
    """The active ports of the kind that carries the most, so that a storage port does not stand in for a lost rail."""
    kinds: dict[Hashable, list[Port]] = defaultdict(list)
    for alike in like_ports(facts):
        if active := [port for port in alike if port.is_active]:
            kinds[alike[0].link_layer, max(port.gbit_per_s for port in active)] += active
    return max(kinds.values(), key=lambda ports: sum(port.gbit_per_s for port in ports), default=[])


def _beside_gpus(facts: HostFacts) -> set[str]:
    return {path.card.address for path in facts.paths if facts.is_beside_gpu(path)}


def _rails(facts: HostFacts) -> list[Port]:
    """The ports beside GPUs or, where the bus does not show that, the largest groups. A lone one may serve anything."""
    groups, beside_gpus = like_ports(facts), _beside_gpus(facts)
    most = max([2, *map(len, groups)])
    rails = [port for port in facts.ports if port.address in beside_gpus]
    return rails or [port for alike in groups if len(alike) == most for port in alike]


def _columns(facts: HostFacts, _: object) -> dict[str, Any]:
    """By these its past and its like hosts tell whether its rails should be up. A number in `expect` decides alone."""
    rates = [port.gbit_per_s for port in fabric_ports(facts)]
    rails = [] if "ports" in facts.expected else _rails(facts)
    down = [port.name for port in rails if not port.is_active and port.state not in _COMING_UP]
    active = {"active_ports": len(rates), "port_gbit_per_s": min(rates, default=None)}
    return active | {"rails": len(rails), "rails_down": ",".join(down)}


def _judge(facts: HostFacts) -> Iterator[Fault]:
    has_enough = "ports" in facts.expected and len(fabric_ports(facts)) >= facts.expected["ports"]
    for alike in like_ports(facts):
        for port in alike:
            if port.is_active:
                yield from _rate_faults(port, alike, facts.expected.get("port_gbit_per_s"))
                yield from facts.growth.faults(_GROWTH, port.name)
                yield from _full_counters(port)
                yield from _bond_faults(port, alike)
            elif not has_enough:
                yield from _down_faults(port, alike)
                yield from facts.growth.faults(_GROWTH, port.name)
    if "ports" not in facts.expected:
        yield from _unexplained_rails(facts)


def _unexplained_rails(facts: HostFacts) -> Iterator[Fault]:
    """Too many are down for their like to show that they should be up. A working card's other port is a spare."""
    working_cards = {port.address[:-2] for port in facts.ports if port.address and port.is_active}
    rails = [port for port in _rails(facts) if port.is_active or (port.address or "")[:-2] not in working_cards]
    inactive = ((port, alike) for alike in like_ports(facts) for port in alike if not port.is_active)
    named = {fault.part for port, alike in inactive for fault in _down_faults(port, alike)}
    down = [port.name for port in rails if not port.is_active and port.name not in named]
    if down and 2 * len(down) >= len(rails):
        evidence = f"{len(down)} of {len(rails)} are down ({some_of(down, 8)})"
        yield RAILS_DOWN.fault(evidence, "fabric ports", len(down))


def _bond_faults(port: Port, alike: list[Port]) -> Iterator[Fault]:
    """A bond whose like do not show that it should be whole may only be there to fail over."""
    whole = sum(bool(other.bonded) and all(other.bonded.values()) for other in alike)
    why = _HALF_BOND if 2 * whole > len(alike) else replace(_HALF_BOND, verdict="warn")
    for name in (name for name, is_up in port.bonded.items() if not is_up):
        yield why.fault(f"{name} is down, and {whole} of the {len(alike)} bonds like it are whole", port.name, 0, name)


def _down_faults(port: Port, alike: list[Port]) -> Iterator[Fault]:
    active = sum(other.is_active for other in alike)
    evidence = f"it is {port.state} ({port.physical_state}), and {active} of the {len(alike)} ports like it are active"
    if port.state in _COMING_UP:
        yield _WAITING.fault(evidence, port.name)
    elif 2 * active > len(alike):
        yield RAIL_DOWN.fault(evidence, port.name)
    elif port.has_received:
        why = RAIL_DOWN if sum(other.has_received for other in alike) > 2 else _UNUSED_NOW
        yield why.fault(f"{evidence}; it has carried data", port.name)


def _rate_faults(port: Port, alike: list[Port], declared: float | None) -> Iterator[Fault]:
    rates = Counter(other.gbit_per_s for other in alike if other.is_active)
    usual = max(rates, key=lambda rate: (rates[rate], rate))
    if 0 < port.gbit_per_s < min(usual, declared or usual) and rates[usual] > 1:
        evidence = f"{port.gbit_per_s:g} Gb/s, where {rates[usual]} ports like it have {usual:g}"
        yield _SLOW.fault(evidence, port.name, usual - port.gbit_per_s)


def _full_counters(port: Port) -> Iterator[Fault]:
    for name, value in port.counters.items():
        if (limit := _GROWTH.get(name)) and limit.bits and value == 2**limit.bits - 1:
            yield _FULL.fault(f"{name} is at its ceiling of {value:,}", port.name)


CHECK = Check(
    name="ports",
    position=3,
    read=lambda access: read_ports(access.root),
    judge=_judge,
    counters=lambda facts: {port.name: port.counters for port in facts.ports},
    why_skipped=lambda facts: None if facts.ports else "sysfs shows no InfiniBand or RoCE port",
    columns=_columns,
)
