"""Compares each host with its like: in its number of cards, its rails, its ports, its driver, firmware and memory.

A check sees one host and a run may see few, so only here do all like hosts meet.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from orchestrator.causes import Cause, cause
from orchestrator.checks.identity import ODD_FIRMWARE, ODD_MEMORY, odd_against
from orchestrator.checks.ports import RAIL_DOWN, RAILS_DOWN
from orchestrator.expect import shown
from orchestrator.incidents.history import History
from orchestrator.incidents.roster import Profile, missing_devices
from orchestrator.model import HEALTH, Ending, Finding, Incident, Moment, Part, incident_id
from orchestrator.words import count

SOLD_SIZES = (1, 2, 4, 8)  # a host with so many devices may simply be a smaller one
_READING = Ending.READING
_SMALLER = cause("smaller", "warn", "inspect", _READING, "fewer devices than its peers", "see whether it was built so")
_ODD_PORTS = cause(
    "odd-ports", "warn", "inspect", _READING, "another number of active ports than its peers", "check its cables"
)
_ODD_DRIVER = cause("odd-driver", "warn", "fix-config", _READING, "another driver than its peers", "install theirs")


class _Trait(NamedTuple):
    """What cards of one model should agree in."""

    why: Cause
    place: int  # in each of a profile's cards
    voter: str  # a driver is its host's
    unit: str = ""

    def cards_by_value(self, profile: Profile) -> dict[tuple[str, Any], list[str]]:
        """Their ids, by model and value."""
        ids = defaultdict(list)
        for card in profile.cards:
            ids[card[1], card[self.place]].append(card[0])
        return ids


_TRAITS = (_Trait(_ODD_DRIVER, 2, "host"), _Trait(ODD_FIRMWARE, 3, "device"), _Trait(ODD_MEMORY, 4, "device", " GiB"))

Votes = dict[tuple[object, ...], Counter]  # how many have each value, by what is compared among which


def add_oddities(hosts: Sequence[History]) -> None:
    """A profile that has since changed is set against the fleet as it was just before."""
    votes: Votes = defaultdict(Counter)
    changes = [(moment, n, host) for host in hosts for n, (moment, _) in enumerate(host.profiles)]
    for moment, number, host in sorted(changes, key=lambda change: change[0].order):
        profile = host.profiles[number][1]
        if number:
            _add(host, number - 1, votes, ended=moment, lasting=_identities(host, profile, votes))
            _vote(votes, host.profiles[number - 1][1], -1)
        _vote(votes, profile, 1)
    for host in hosts:
        if host.profiles:
            _add(host, len(host.profiles) - 1, votes, ended=None, lasting=set())
            if _is_cabled_like_most(host.profiles[-1][1], votes):
                host.incidents = [each for each in host.incidents if each.ended or each.cause != RAILS_DOWN.name]


def _is_cabled_like_most(profile: Profile, votes: Votes) -> bool:
    """Its own check warns of rails that are down, for want of peers. To have no rail at all is no design."""
    alike = votes[profile.model, "rails", profile.rails]
    same = alike[profile.rails_down]
    return 0 < len(profile.rails_down) < (profile.rails or 0) and same > 1 and 2 * same >= alike.total()


def _vote(votes: Votes, profile: Profile, weight: int) -> None:
    def cast(among: tuple[object, ...], value: object, voters: int = 1) -> None:
        if value is not None:
            votes[among][value] += weight * voters
            if not votes[among][value]:
                del votes[among][value]

    cast((profile.model, "size"), profile.size)
    cast((profile.model, "ports"), profile.ports)
    cast((profile.model, "rails", profile.rails), profile.rails_down if profile.rails else None)
    for trait in _TRAITS:
        for (model, value), device_ids in trait.cards_by_value(profile).items():
            cast((model, trait.why.name), value, 1 if trait.voter == "host" else len(device_ids))


def _add(host: History, number: int, votes: Votes, ended: Moment | None, lasting: set[object]) -> None:
    """The incidents of one of the host's profiles, but for those that are `lasting` into its next."""
    if not (found := list(_oddities(host, host.profiles[number][1], votes))):
        return
    accepted = _identities(host, host.accepted_profile, votes) if host.accepted_profile else set()
    seen = ended or host.last
    known = {(each.part, each.cause) for each in host.incidents if each.opened <= seen <= (each.ended or seen)}
    for finding in found:
        if _identity(finding) in lasting | accepted or (finding.part, finding.cause) in known:
            continue
        first = number
        while first and _identity(finding) in _identities(host, host.profiles[first - 1][1], votes):
            first -= 1
        opened = host.profiles[first][0]
        incident = Incident.of(incident_id(finding.part, finding.cause, opened.run_id), finding, opened, seen)
        if ended:
            incident.end(ended, Ending.READING)
        for decision in host.resolves_of(incident):  # it holds only until the next look at the host
            if decision.order_on(host.name) >= seen.order:
                incident.end(Moment(seen.order, decision.at), "resolve", decision.who)
        host.incidents.append(incident)
        host.runs_showing[incident].add(seen.run_id)


def _identities(host: History, profile: Profile, votes: Votes) -> set[object]:
    return set(map(_identity, _oddities(host, profile, votes)))


def _identity(finding: Finding) -> object:
    return finding.part, finding.cause, tuple(finding.extent.items())


def _oddities(host: History, profile: Profile, votes: Votes) -> Iterator[Finding]:
    if host.thresholds.get("expect_equal_hosts", True):
        yield from _fewer_cards(host, profile, votes[profile.model, "size"])
    if profile.rails_down:
        yield from _rails_down(host.name, profile, votes[profile.model, "rails", profile.rails])
    if usual := odd_against(profile.ports, votes[profile.model, "ports"]):
        yield _odd(_ODD_PORTS, Part(host.name, name="host"), profile.ports, usual, "host", "")
    for trait in _TRAITS:
        for (model, value), device_ids in trait.cards_by_value(profile).items():
            if usual := odd_against(value, votes[model, trait.why.name]):
                for device_id in device_ids:
                    yield _odd(trait.why, Part(host.name, device_id), value, usual, trait.voter, trait.unit)


def _odd(why: Cause, part: Part, value: object, usual: tuple[object, int], noun: str, unit: str) -> Finding:
    detail = f"it has {shown(value)}{unit}, and {count(usual[1], f'other {noun}')} {shown(usual[0])}{unit}"
    more = {"label": why.name, "case_name": "odd", "extent": {str(value): 0}, "is_stated": True}
    return why.finding(part, "odd", "", detail=detail, **more)


def _fewer_cards(host: History, profile: Profile, sizes: Counter) -> Iterator[Finding]:
    """Unless hosts of its own size are over twice as many."""
    size = profile.size
    if size is None or not (larger := [other for other in sizes if other > size]):
        return
    usual = max(larger, key=lambda other: (sizes[other], other))
    if 2 * sizes[usual] < sizes[size] or _once_had(host, profile, usual):
        return
    others = f"{count(sizes[usual], 'other host')} {'has' if sizes[usual] == 1 else 'have'}"
    evidence = f"it has {size}, where {others} {usual}"
    if size not in SOLD_SIZES or profile.has_gap:
        yield missing_devices(host.name, usual - size, evidence)
    elif sizes[size] == 1 and sizes[usual] > 1:
        yield _SMALLER.finding(Part(host.name, name="devices"), "missing", evidence, extent={"": usual - size})


def _once_had(host: History, profile: Profile, size: int) -> bool:
    """Its own roster then tells a card that it lost from one that it gave to another host."""
    ids = {card[0] for card in profile.cards}
    earlier = itertools.takewhile(lambda other: other is not profile, (other for _, other in host.profiles))
    return any((other.size or 0) >= size and any(card[0] in ids for card in other.cards) for other in earlier)


def _rails_down(host: str, profile: Profile, alike: Counter) -> Iterator[Finding]:
    """Alone, a host cannot tell a rail that is down from one with no cable. Hosts are alike if they have the same model
    and as many rails, and more than half of them must have fewer down."""
    better, fitted = 0, profile.rails or 0
    for usual in sorted(alike, key=lambda down: (len(down), down)):
        if 2 * (better := better + alike[usual]) > alike.total():
            break
    else:
        return
    if len(profile.rails_down) > len(usual):
        own = f"{fitted - len(profile.rails_down)} of its {fitted} rails are up"
        theirs = f"{count(better, 'like host')} have at least {fitted - len(usual)}"
        detail = f"{own}, where {theirs}; if it is cabled so, give its `ports` in `expect`"
        more = {"label": RAIL_DOWN.name, "detail": detail, "family": HEALTH, "case_name": "ports", "is_stated": True}
        for port in profile.rails_down:
            if port not in usual:
                yield RAIL_DOWN.finding(Part(host, name=port), "odd", "", **more)
