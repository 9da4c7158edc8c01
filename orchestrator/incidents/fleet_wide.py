"""Tells the fleet's faults from a host's own. Draining cures none that most hosts share."""

import bisect
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from orchestrator.groups import grouped
from orchestrator.incidents.history import History
from orchestrator.model import DAY_S, LEAST_HOSTS, UNKNOWN_MODEL, Ending, Finding, Incident, is_of_fleet

SLOWER_THAN_THE_REST = 0.05  # of the reference: such a subject has a fault of its own besides the fleet's
_COUNTS_FOR_S = 7 * DAY_S  # before the fleet's newest evidence: a host that was last seen earlier may have left


def model_of(host: History, finding: Finding) -> str:
    cards = host.roster.cards
    card = cards.get(finding.part.device_id) or next((c for c in cards.values() if not c.device.is_stand_in), None)
    return card.device.accelerator if card else UNKNOWN_MODEL


def trouble_of(finding: Finding) -> Hashable:
    """The same wherever the same is wrong, on whichever part."""
    return finding.kind if finding.is_common else (finding.kind, finding.label or finding.what, finding.signature)


class Peers:
    """The hosts that count towards "most of the fleet"."""

    def __init__(self, hosts: Sequence[History]) -> None:
        newest = max((host.last.at for host in hosts), default=0)
        recent = [host for host in hosts if newest - host.last.at <= _COUNTS_FOR_S]
        self.hosts = {host.name for host in recent if not host.is_only_scanned}
        self.by_model: dict[str, set[str]] = defaultdict(set)  # a host that could not be identified is like any other
        for host in recent:
            for model in {UNKNOWN_MODEL, *(card.device.accelerator for card in host.roster.cards.values())}:
                self.by_model[model].add(host.name)

    def is_most(self, model: str, names: set[str]) -> bool:
        return is_of_fleet(len(names), len(self.by_model[model]) + len(names - self.by_model[model]))


def mark_shared(hosts: Sequence[History], peers: Peers) -> None:
    still_open = [(host, held) for host in hosts for each in host.open_incidents for held in each.findings]
    for (model, *_), group in grouped(
        still_open, lambda each: _identity_across_hosts(each[0], each[1].finding)
    ).items():
        usual = statistics.median(held.finding.shortfall or 0 for _, held in group) + SLOWER_THAN_THE_REST
        group = [(host, held) for host, held in group if (held.finding.shortfall or 0) <= usual]
        if peers.is_most(model, {host.name for host, _ in group}):
            for _, held in group:
                held.is_shared = True
    failed = [(host, each) for host in hosts for each in host.incidents if each.failed]
    for (model, *_), failures in grouped(failed, lambda each: _identity_across_hosts(each[0], each[1].first)).items():
        if len(failures) >= LEAST_HOSTS:
            joined_at = sorted(host.log[0].at for host in hosts if host.name in peers.by_model[model])
            _mark_past([each for _, each in failures], joined_at)


def _identity_across_hosts(host: History, finding: Finding) -> tuple[Hashable, ...]:
    """Hosts share a fault if they have the same trouble in the same place. A blink of a link is not the same as a link
    that flaps, whereas rates just over and just under a limit are."""
    card = host.roster.cards.get(finding.part.device_id)
    place: object = finding.part.name
    if card:
        place = (
            sorted(host.roster.cards).index(finding.part.device_id) if card.device.index is None else card.device.index
        )
    severity = "" if finding.kind in ("slow", "fading") else finding.verdict
    return model_of(host, finding), trouble_of(finding), severity, "" if finding.is_common else place


def _mark_past(incidents: Sequence[Incident], joined_at: Sequence[float]) -> None:
    """Goes through them in time, and marks those that were open while most hosts had one. Hosts that joined the fleet
    later do not count."""
    events = [(each.failed.at, False, each) for each in incidents if each.failed]
    events += [(max(each.ended.at, each.failed.at), True, each) for each in incidents if each.ended and each.failed]
    hosts, unmarked, shared_until = Counter[str](), set[Incident](), 0.0
    for at, is_end, incident in sorted(events, key=lambda event: event[:2]):
        comparable = bisect.bisect(joined_at, at + DAY_S)
        if is_of_fleet(len(hosts), comparable):
            shared_until = at
        hosts[incident.part.host] += -1 if is_end else 1
        if not hosts[incident.part.host]:
            del hosts[incident.part.host]
        (unmarked.discard if is_end else unmarked.add)(incident)
        while unmarked and is_of_fleet(len(hosts), comparable):
            unmarked.pop().was_shared = True
    # Each host's quiet day ends at its own next check. The last to look have no fault of their own for that.
    for incident in incidents:
        for held in incident.findings if incident.was_shared and not incident.ended else ():
            held.is_shared |= held.finding.ending is Ending.QUIET_DAY and held.raised.at <= shared_until
