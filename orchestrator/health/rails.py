"""Judges InfiniBand and RoCE ports. A port is compared with its kin: those that the host has for the same purpose."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from orchestrator.hardware.ports import Port
from orchestrator.health.facts import HostFacts
from orchestrator.health.growth import Growth, at_ceiling
from orchestrator.health.rule import Rule, Sign, as_one
from tasks.spec import Fault

_COMING_UP = ("INIT", "ARMED")
_RECABLE = "look at its cable, its optics and the switch's port"
DEAD = Rule("port-down", "fail", "inspect", "the rail is down", _RECABLE)
_DROPPED = Rule("port-down", "warn", "inspect", "the port was in use and is down", _RECABLE)
_WAITING = Rule("port-init", "warn", "fix-config", "the link is up but not configured", "check the subnet manager")
_SLOW = Rule("port-slow", "fail", "inspect", "the link is slower than its like", _RECABLE)
_FULL = Rule("counter-full", "warn", "fix-config", "a full error counter hides new errors", "clear it: perfquery -R")


def kin_groups(facts: HostFacts) -> list[list[Port]]:
    """Ports are kin if they agree in adapter, link layer, place on the card, and in sharing a switch with a GPU."""
    beside_gpus = _beside_gpus(facts)
    groups: dict[Hashable, list[Port]] = defaultdict(list)
    for port in facts.ports:
        function = port.address and port.address[-1]
        groups[port.model, port.link_layer, port.number, function, port.address in beside_gpus].append(port)
    return list(groups.values())


def _beside_gpus(facts: HostFacts) -> set[str]:
    above_gpus = {f.address for path in facts.paths if path.is_gpu for f in path.functions}
    return {path.card.address for path in facts.paths if path.functions[0].address in above_gpus}


def rail_columns(facts: HostFacts, declared: int | None) -> dict[str, int | str]:
    """By these the fleet can tell whether they should be up. Rails are the ports beside GPUs or, where the bus does not
    show that, those with the most kin. A port with none may serve anything. A `declared` number decides alone."""
    if declared is not None:
        return {"rails": 0, "rails_down": ""}
    groups, beside_gpus = kin_groups(facts), _beside_gpus(facts)
    most = max([2, *map(len, groups)])
    rails = [port for port in facts.ports if port.address in beside_gpus]
    rails = rails or [port for kin in groups if len(kin) == most for port in kin]
    down = (port.name for port in rails if not port.is_active and port.state not in _COMING_UP)
    return {"rails": len(rails), "rails_down": ",".join(down)}


def fabric_ports(facts: HostFacts) -> list[Port]:
    """The active ports of the kind that carries the most, so that a storage port does not stand in for a lost rail."""
    kinds: dict[Hashable, list[Port]] = defaultdict(list)
    for kin in kin_groups(facts):
        if active := [port for port in kin if port.is_active]:
            kinds[kin[0].link_layer, max(port.gbit_per_s for port in active)] += active
    return max(kinds.values(), key=lambda ports: sum(port.gbit_per_s for port in ports), default=[])


def port_faults(facts: HostFacts, growth: Growth, ports: int | None, gbit_per_s: float | None) -> Iterator[Fault]:
    """`ports` and `gbit_per_s` are what the operator declares."""
    has_enough = ports is not None and len(fabric_ports(facts)) >= ports
    for kin in kin_groups(facts):
        for port in kin:
            if port.is_active:
                signs = [*_rate_signs(port, kin, gbit_per_s), *growth.signs(port.name), *_ceiling_signs(port)]
            else:
                signs = [] if has_enough else [*_down_signs(port, kin), *growth.signs(port.name)]
            yield from as_one(signs, port.name)


def _down_signs(port: Port, kin: list[Port]) -> Iterator[Sign]:
    active = sum(other.is_active for other in kin)
    evidence = f"it is {port.state} ({port.physical_state}), and {active} of the {len(kin)} ports like it are active"
    if port.state in _COMING_UP:
        yield _WAITING, evidence
    elif 2 * active > len(kin):
        yield DEAD, evidence
    elif port.has_received:
        yield DEAD if sum(other.has_received for other in kin) > 2 else _DROPPED, f"{evidence}; it has carried data"


def _rate_signs(port: Port, kin: list[Port], declared: float | None) -> Iterator[Sign]:
    rates = Counter(other.gbit_per_s for other in kin if other.is_active)
    usual = max(rates, key=lambda rate: (rates[rate], rate))
    if 0 < port.gbit_per_s < min(usual, declared or usual) and rates[usual] > 1:
        evidence = f"{port.gbit_per_s:g} Gb/s, where {rates[usual]} ports like it have {usual:g}"
        yield _SLOW.at(usual - port.gbit_per_s), evidence


def _ceiling_signs(port: Port) -> Iterator[Sign]:
    for name, value in at_ceiling(port.counters).items():
        yield _FULL, f"{name} is at its ceiling of {value:,}"
