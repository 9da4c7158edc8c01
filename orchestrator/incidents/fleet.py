"""The one fold: from all hosts' observations and people's decisions to the fleet's incidents."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.causes import cause
from orchestrator.incidents import fleet_wide, moves, odd_hosts, repeats, shared_parts
from orchestrator.incidents.history import Elsewhere, History
from orchestrator.incidents.moves import Logs
from orchestrator.incidents.named import covers
from orchestrator.model import (
    DAY_S,
    Decision,
    Ending,
    Expectations,
    Incident,
    Moment,
    Observation,
    Part,
    incident_id,
)
from orchestrator.topology.wiring import Topology
from orchestrator.words import age

_SILENT = cause(
    "stale", "untested", "retest", Ending.READING, "silent", "run an audit or a check there, or retire it with `accept`"
)
_UNREAD = cause("unread-history", "untested", "retest", Ending.READING, "its stored history cannot be read")
_OBSTACLE_LASTS_S = 7 * DAY_S


@dataclass(frozen=True)
class FoldSettings:
    """What a command is given in the place of what the observations were made under."""

    expected_of: Callable[[str], Expectations] | None = None
    thresholds: Mapping[str, Any] = field(default_factory=dict)
    max_age_s: float | None = None  # older evidence is no pass
    was_shared: Collection[str] = ()  # incidents that a fold of more hosts has shown to be the fleet's
    unread: Mapping[str, str] = field(default_factory=dict)  # the cure for each host whose history cannot be read
    topology: Topology = field(default_factory=Topology)


@dataclass(frozen=True)
class Fleet:
    hosts: dict[str, History]  # that are in service
    retired: list[History]
    now: float
    topology: Topology

    @property
    def all_hosts(self) -> list[History]:
        return [*self.retired, *self.hosts.values()]

    def history_of(self, name: str) -> History:
        """Under any name that the machine has had, the present ones first."""
        if name in self.hosts:
            return self.hosts[name]
        return next(host for host in self.all_hosts if any(o.host == name for o in host.log))

    def incidents(self) -> Iterator[Incident]:
        return (incident for host in self.all_hosts for incident in host.incidents)


def fold(logs: Logs, decisions: Sequence[Decision], now: float, settings: FoldSettings = FoldSettings()) -> Fleet:
    about: dict[str, list[Decision]] = defaultdict(list)
    for decision in decisions:
        accepted = (host for devices in decision.runs.values() for host, _ in devices)
        for name in {*(each.part.host for each in decision.incidents), *accepted, *decision.retired}:
            about[name].append(decision)

    def history(log: Sequence[Observation], elsewhere: Elsewhere) -> History:
        names = dict.fromkeys(each.host for each in log)
        own = list({decision.id: decision for name in names for decision in about.get(name, ())}.values())
        expected = settings.expected_of(log[-1].host) if settings.expected_of else None
        return History(log, own, now, expected, settings.thresholds, elsewhere)

    hosts = {name: history(log, Elsewhere()) for name, log in moves.with_former_names(logs).items()}
    moves.follow_moves(hosts, history)
    retired = [hosts.pop(name) for name, host in list(hosts.items()) if _retire(host)]
    odd_hosts.add_oddities(list(hosts.values()))
    counted = fleet_wide.Peers(list(hosts.values()))
    fleet_wide.mark_shared(list(hosts.values()), counted)
    shared_parts.blame_shared_parts(list(hosts.values()), settings.topology, counted)
    for host in hosts.values():
        for incident in host.incidents:
            incident.was_shared |= incident.id in settings.was_shared
        repeats.add_repeats(host)
    moves.follow_repeats(hosts)
    for host in hosts.values():
        if settings.max_age_s != math.inf:  # where evidence never grows old, neither does the lack of it
            _forget_obstacles(host)
        if host.name in settings.unread:
            part, cure = Part(host.name, name="host"), settings.unread[host.name]
            finding = _UNREAD.finding(part, "unavailable", "", cure=cure, detail="a fault may be in it")
            host.incidents.append(Incident.of(incident_id(part, _UNREAD.name), finding, host.last, host.last))
        if settings.max_age_s is not None and not host.is_only_scanned:
            _add_silence(host, now, settings.max_age_s)
        acknowledge(host, now)
    return Fleet(hosts, retired, now, settings.topology)


def acknowledge(host: History, now: float) -> None:
    acks = [decision for decision in host.decisions if decision.type == "ack" and decision.until > now]
    for incident in host.open_incidents:
        incident.acknowledged_by = next((ack.id for ack in reversed(acks) if covers(ack, incident)), "")


def _retire(host: History) -> bool:
    """Until it is seen again."""
    for decision in host.decisions:
        if host.name in decision.retired and (host.answered or Moment(0, 0)).order <= decision.order_on(host.name):
            for incident in host.open_incidents:
                incident.end(Moment(host.last.order, decision.at), "accept", decision.who)
            return True
    return False


def _add_silence(host: History, now: float, max_age_s: float) -> None:
    cards = {name: card for name, card in host.roster.cards.items() if not card.is_missing}
    silent = {
        name: card.seen_at for name, card in cards.items() if card.seen_at is None or now - card.seen_at > max_age_s
    }
    times = [seen_at for seen_at in silent.values() if seen_at is not None]
    if times or (silent and not host.open_incidents):
        part, at = Part(host.name, name="host"), min(times, default=now)
        detail = f"its latest evidence is {age(now - at)} old" if times else "it has never been seen"
        finding = _SILENT.finding(part, "stale", "", detail=detail, concerns=tuple(silent))
        since, name = Moment(0, at + max_age_s if times else now), incident_id(part, "stale", times and round(at))
        host.incidents.append(Incident.of(name, finding, since, Moment(0, at)))


def _forget_obstacles(host: History) -> None:
    """That a case once could not run is no news for ever, if other work has run since. A case that ran and left
    a doubt is no such obstacle."""
    for incident in host.open_incidents:
        if incident.cause in ("unavailable", "skipped") and all(
            held.finding.action == "retest" for held in incident.findings
        ):
            card = host.roster.cards.get(incident.part.device_id)
            seen_at = card.seen_at if card else host.answered and host.answered.at
            if seen_at and seen_at - incident.seen.at > _OBSTACLE_LASTS_S:
                incident.end(host.last, Ending.READING)
