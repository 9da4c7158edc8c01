"""Holds incidents against the switch, rack or other part that their hosts share.

A finding of a scan, or of a link between hosts, may name that part itself. For heat, power, slowness and a port's
troubles, it follows from which hosts have the same trouble at the same time.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from orchestrator.groups import grouped
from orchestrator.incidents.fleet_wide import Peers, model_of
from orchestrator.incidents.grouping import explains
from orchestrator.incidents.history import History
from orchestrator.incidents.verdicts import Audit
from orchestrator.model import IN_DOUBT, INVENTORY, LEAST_HOSTS, Blame, Incident, SharedPart
from orchestrator.plan.host_lists import fold_hosts
from orchestrator.topology.wiring import Topology
from orchestrator.words import naturally

_POWER, _SWITCH = "check its power supply", "check it before you change any host's cable"
# The troubles that a shared part can cause, each with its cure. The deeper ones are first.
_OF_PORTS = dict.fromkeys(
    ("port-down", "port-flapping", "port-errors", "port-slow", "port-congestion", "unreachable", "network"), _SWITCH
)
_ABSENT = "absent"  # from a run that `expect` wanted it in
_CURES = {
    _ABSENT: "check its power, and the network of its hosts",
    "thermal": "check its cooling",
    "hardware-slowdown": _POWER,
    "power-limit": f"{_POWER}, and what sets its hosts' limits",
    **_OF_PORTS,
    "interconnect": "check its NVSwitches and their fabric manager",
    "clocks": "check its power and its cooling",
    "unknown": "check its power and its cooling",
}
# A part must have the trouble on this share of its hosts. Those that nearly all have it on are blamed first.
_SHARES = (7 / 8, 2 / 3)


def trouble_in(incident: Incident) -> str | None:
    """Of those that a shared part can cause."""
    if (incident.first.family, incident.first.case_name, incident.cause) == (INVENTORY, "host", "unavailable"):
        return _ABSENT
    labels = {held.finding.label for held in incident.findings if held.finding.kind != "unsteady"}
    return next((trouble for trouble in _CURES if trouble in labels), None)


def blame_shared_parts(hosts: Sequence[History], topology: Topology, peers: Peers) -> None:
    incidents = [each for host in hosts for each in host.incidents]
    named = [each for each in incidents if each.first.blames]
    for (parts, _), own in grouped(named, lambda each: (each.findings[0].finding.blames, each.cause)).items():
        for incident in own:
            incident.was_shared = True
        if still_open := [each for each in own if not each.ended]:
            _blame(still_open, parts, "")
    if topology:
        cover = _Cover(topology, peers.hosts)
        others = grouped((each for each in incidents if not each.first.blames), trouble_in)
        for trouble in (trouble for trouble in _CURES if trouble in others):
            _blame_in_time([each for each in others[trouble] if not each.blame], trouble, cover)
            for host in hosts:
                _include_symptoms(host)
    _spare_most(hosts, peers)


def _blame(incidents: Sequence[Incident], parts: tuple[SharedPart, ...], cure: str) -> None:
    """The part's incident has the id that the oldest had at first, and its hosts take the worst verdict."""
    oldest = min(incidents, key=lambda each: (each.opened.at, each.id))
    so_far = (each.blame.incident for each in incidents if each.blame and each.blame.parts == parts)
    blame = Blame(parts, tuple(sorted({each.part.host for each in incidents})), next(so_far, oldest.id), cure)
    has_failed = any(each.is_failing for each in incidents)
    for incident in incidents:
        incident.blame, incident.was_shared = blame, True
        if has_failed and not incident.ended:
            lead = incident.findings[0]
            lead.finding, incident.failed = replace(lead.finding, verdict="fail"), incident.failed or incident.opened


class _Cover:
    """Finds the fewest parts that explain some incidents of one trouble, and that their other hosts do not clear."""

    def __init__(self, topology: Topology, hosts: set[str]) -> None:
        self._topology, self._hosts, self._sizes = topology, hosts, Counter[SharedPart]()

    def _size(self, part: SharedPart) -> int:
        if not self._sizes:  # which a fleet without such troubles never needs
            self._sizes.update(part for host in self._hosts for part in self._topology.parts_of(host))
        return self._sizes[part]

    def _suspects(self, incident: Incident, trouble: str) -> Iterator[tuple[SharedPart, bool]]:
        """Each with whether it is a leaf. A switch heats no host, and only a leaf can drop a host's link."""
        place = self._topology.place(incident.part.host, incident.part.name if trouble in _OF_PORTS else "")
        yield from ((part, False) for part in place.others)
        yield from ((leaf, True) for leaf in place.switches[:1] if trouble in _OF_PORTS)

    def of(
        self, incidents: Sequence[Incident], trouble: str
    ) -> Iterator[tuple[tuple[SharedPart, ...], list[Incident]]]:
        under: dict[tuple[SharedPart, bool], list[Incident]] = {}
        for incident in incidents:
            for suspect in self._suspects(incident, trouble):
                under.setdefault(suspect, []).append(incident)
        for least in _SHARES:
            while ranks := {key: rank for key, own in under.items() if (rank := self._rank(*key, own, least))}:
                best = max(ranks, key=ranks.__getitem__)
                explained, taken = under[best], set(under[best])
                ties = [key[0] for key in ranks if ranks[key] == ranks[best] and under[key] == explained]
                yield tuple(sorted(ties)), explained
                under = {key: [each for each in own if each not in taken] for key, own in under.items()}

    def _rank(self, part: SharedPart, is_leaf: bool, own: Sequence[Incident], least: float) -> tuple | None:
        """A part that every host has tells nothing that "the fleet" does not."""
        hosts = len({each.part.host for each in own})
        if hosts < 2:
            return None
        size = max(self._size(part), hosts)
        is_enough = hosts == size or (hosts >= LEAST_HOSTS and hosts >= least * size)
        return (len(own), hosts / size, is_leaf) if is_enough and (is_leaf or size < len(self._hosts)) else None


def _blame_in_time(incidents: Sequence[Incident], trouble: str, cover: _Cover) -> None:
    """Looks at each moment at which the most were open, and at the present. The hosts of a mended part are looked at
    one after the other: the last have no fault of their own for that, unless they show it again."""
    events = [(each.opened.at, False, each) for each in incidents]
    events += [(max(each.ended.at, each.opened.at), True, each) for each in incidents if each.ended]
    events.sort(key=lambda event: event[:2])
    still_open: dict[Incident, None] = {}
    of_fleet = {each for each in incidents if each.was_shared or any(held.is_shared for held in each.findings)}

    def look(until: float) -> None:
        found = list(cover.of(list(still_open), trouble))
        if not (found and of_fleet.intersection(still_open) <= set(found[0][1])):  # that is one fault, and no part's
            found = list(cover.of([each for each in still_open if each not in of_fleet], trouble))
        for parts, own in found:
            own = _without_lone_failure(own)
            for incident in own:
                incident.was_shared = True
            if unchanged := [each for each in own if each.ended or each.seen.at <= until]:
                _blame(unchanged, parts, _CURES[trouble])

    for are_endings, run in itertools.groupby(events, lambda event: event[1]):
        for number, (at, _, incident) in enumerate(run):
            if not are_endings:
                still_open[incident] = None
                continue
            if not number:
                look(at)
            del still_open[incident]
    look(float("inf"))


def _without_lone_failure(incidents: Sequence[Incident]) -> list[Incident]:
    """One host that fails, where the others only warn, has a fault of its own, and must not have them drained."""
    failing = {each.part.host for each in incidents if each.is_failing}
    others = [each for each in incidents if each.part.host not in failing]
    if len(failing) != 1:
        return list(incidents)
    return others if len({each.part.host for each in others}) > 1 else []


def _include_symptoms(host: History) -> None:
    """What a blamed fault explains, such as a hot card's low clock, is the shared part's too."""
    for fault in [each for each in host.incidents if each.blame and not each.first.blames]:
        for other in host.incidents:
            if other.blame or not _are_together(fault, other):
                continue
            if all(any(explains(a.finding, b.finding) for a in fault.findings) for b in other.findings):
                other.blame, other.was_shared = fault.blame, True


def _are_together(a: Incident, b: Incident) -> bool:
    if a.ended and b.ended:
        return a.opened <= b.ended and b.opened <= a.ended
    return not (a.ended or b.ended)


def _spare_most(hosts: Sequence[History], peers: Peers) -> None:
    """Parts that have the same trouble count together, since that may be how they were built. One that is spared by
    itself, such as the only spine, excuses no other."""

    def is_most(own: Sequence[tuple[History, Incident]]) -> bool:
        return peers.is_most(model_of(own[0][0], own[0][1].first), {host.name for host, _ in own})

    still_open = [(host, each) for host in hosts for each in host.open_incidents if each.blame]
    spared = set[Incident]()
    troubles: dict[tuple[str, bool], list[tuple[History, Incident]]] = defaultdict(list)
    for blame, own in grouped(still_open, lambda each: each[1].blame).items():
        if is_most(own) or all(each.findings[0].finding.signature == IN_DOUBT for _, each in own):
            spared.update(each for _, each in own)
        elif blame:
            troubles[blame.cure or own[0][1].cause, any(each.failed for _, each in own)] += own
    spared.update(each for own in troubles.values() if is_most(own) for _, each in own)
    for _, incident in still_open:
        for held in incident.findings:
            held.is_shared = incident in spared


def hints(audit: Audit, topology: Topology) -> Iterator[str]:
    """Where no topology could tell, neighbours by name that have one trouble probably share its cause."""
    having: dict[tuple[str, str], set[str]] = {}
    for device in audit.devices:
        for finding in device.findings:
            if finding.scope != "fleet" and finding.cause in _CURES and finding.kind != "unsteady":
                port = finding.part if finding.cause in _OF_PORTS else ""
                place = topology.place(device.host, port)
                if not (place.switches if port else place.others):
                    having.setdefault((finding.cause, port), set()).add(device.host)
    names = sorted((host.host for host in audit.hosts), key=naturally) if having else []
    for (trouble, port), hosts in having.items():
        runs = (list(run) for has_it, run in itertools.groupby(names, hosts.__contains__) if has_it)
        if neighbours := [host for run in runs if len(run) >= LEAST_HOSTS for host in run]:
            symptom, part = (f"{trouble} on {port}", "a switch") if port else (trouble, "a rack or its power")
            source = "the output of `ibnetdiscover` or Slurm's topology.conf" if port else "Kubernetes' node labels"
            yield (
                f"{fold_hosts(neighbours)} have neighbouring names and the same symptom ({symptom}), so they may share "
                f"{part}. To have that part blamed, import {source}, or give `topology` in the config file."
            )
