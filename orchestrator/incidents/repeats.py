"""Counts how often a part has begun to fail. A third time in 30 days is damage, whatever cleared the first two."""

import math
from collections.abc import Iterable
from dataclasses import replace

from orchestrator.causes import cause
from orchestrator.groups import grouped
from orchestrator.incidents.history import History
from orchestrator.model import ANY_RATE, DAY_S, Ending, Finding, Incident, Moment, incident_id
from orchestrator.words import some_of

TIMES, WITHIN_S = 3, 30 * DAY_S
REPEAT = cause(
    "repeat-failure",
    "fail",
    "replace",
    Ending.REPLACEMENT,
    "its third failure in 30 days",
    "have it repaired or replaced",
)


def failures(incidents: Iterable[Incident]) -> list[tuple[Moment, Incident]]:
    """When each unbroken time out of service began, and with what. To fail with the whole fleet does not count."""
    own = [(each.failed, each) for each in incidents if each.failed and not each.was_shared]
    firsts, until = list[tuple[Moment, Incident]](), -math.inf
    for began, incident in sorted(own, key=lambda each: each[0].order):
        if began.order > until or (began.order == until and firsts[-1][1].opened.order < until):
            firsts.append((began, incident))
        until = max(until, incident.ended.order if incident.ended else math.inf)
    return firsts


def add_repeats(host: History) -> None:
    counted = [each for each in host.incidents if each.ended_by not in ("config", "accept")]
    for part, own in grouped(counted, lambda each: each.part).items():
        recent, repaired = list[tuple[Moment, Incident]](), -math.inf
        for number, (failed, failure) in enumerate(failures(own)):
            if failed.order > repaired:
                recent = [(moment, each) for moment, each in recent if failed.at - moment.at <= WITHIN_S]
                recent.append((failed, failure))
            if len(recent) >= TIMES:
                finding = _repeat(host, [each for _, each in recent])
                incident = _add_until_repaired(host, incident_id(part, REPEAT.name, number), finding, failed)
                recent, repaired = [], incident.ended.order if incident.ended else math.inf


def _repeat(host: History, recent: list[Incident]) -> Finding:
    detail = f"the causes were: {some_of(list(dict.fromkeys(each.cause for each in recent)))}"
    more = {"label": REPEAT.name, "sources": frozenset([ANY_RATE]), "concerns": recent[-1].first.concerns}
    return REPEAT.finding(recent[0].part, "repeat", "", detail=detail, signature=host.name, **more)


def carry_over(host: History, incident: Incident, arrived: Moment) -> None:
    finding = replace(incident.first, part=incident.part._replace(host=host.name), signature=host.name)
    _add_until_repaired(host, incident.id, finding, arrived)


def _add_until_repaired(host: History, name: str, finding: Finding, moment: Moment) -> Incident:
    part, incident = finding.part, Incident.of(name, finding, moment, moment)
    host.incidents.append(incident)
    host.runs_showing[incident].add(moment.run_id)
    endings = [(Moment(each.order_on(host.name), each.at), "resolve", each.who) for each in host.resolves_of(incident)]
    stays = (card for card in host.roster.former if card.device.device_id == part.device_id and not card.became)
    if left := min((card.left for card in stays if card.left and card.left > moment), default=None):
        successor = host.roster.cards.get(host.roster.successor_of(part.device_id) or "")
        if passed := successor.tested if successor else left:
            endings.append((passed, Ending.REPLACEMENT, ""))
    if endings:
        incident.end(*min(endings))
    incident.has_left = bool(left) and incident.ended_by != "resolve"
    return incident
