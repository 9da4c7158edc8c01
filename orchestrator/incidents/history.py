"""Folds one host's observations, and the decisions about it, into its incidents."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.causes import EVENTS_TO_FAIL
from orchestrator.groups import grouped
from orchestrator.incidents import order
from orchestrator.incidents.endings import Evidence, evidence_on, is_acceptable
from orchestrator.incidents.events import Events, Key, key_of
from orchestrator.incidents.expectations import with_expectations
from orchestrator.incidents.named import is_no_worse, named, names_in, under_name
from orchestrator.incidents.roster import Profile, Roster, Update
from orchestrator.model import (
    ANY_RATE,
    VERDICTS,
    Decision,
    Ending,
    Expectations,
    Finding,
    Incident,
    Moment,
    Named,
    Observation,
    OpenFinding,
    Part,
    incident_id,
)

Stay = tuple[str, float]  # a card's id, and the order of its arrival in a host


@dataclass(frozen=True)
class Elsewhere:
    """What only other hosts' histories tell."""

    brought: Mapping[Stay, Sequence[Incident]] = field(default_factory=dict)  # by cards that came from there
    moved: Mapping[Stay, Moment] = field(default_factory=dict)  # when each card that went there turned up


class History:
    def __init__(
        self,
        log: Sequence[Observation],
        decisions: Sequence[Decision],
        now: float,
        expected: Expectations | None = None,
        thresholds: Mapping[str, Any] | None = None,
        elsewhere: Elsewhere = Elsewhere(),
    ) -> None:
        """`expected` and `thresholds` take the place of those that each observation was made under."""
        self.name, self.log = log[-1].host, log
        self.decisions = [under_name(self.name, {each.host for each in log}, decision) for decision in decisions]
        self.thresholds = {
            **next((o.thresholds for o in reversed(log) if o.origin not in ("check", "scan")), {}),
            **(thresholds or {}),
        }
        self.roster = Roster(elsewhere.moved)
        self.incidents: list[Incident] = []  # with those that have ended
        self.profiles: list[tuple[Moment, Profile]] = []  # each since when it has held
        self.accepted_profile: Profile | None = None
        self.answered: Moment | None = None  # when a case or a check last ran on it
        self.last = Moment(0, 0)
        self.expected: Expectations = {}  # its latest entry in `expect`
        self.devices_in: dict[str, set[str]] = defaultdict(set)  # by run
        self.runs_showing: dict[Incident, set[str]] = defaultdict(set)
        # By the keys of observations: those that made a difference, and those that each other one's effect rests on.
        self.eventful: set[tuple[str, float]] = set()
        self.rests_on: dict[tuple[str, float], list[tuple[str, float]]] = defaultdict(list)
        self._open: dict[Key, Incident] = {}
        self._numbers: Counter[Key] = Counter()
        self._events = Events()
        self._config_with_expect = ""
        self._normal: dict[Key, list[Named]] = {}
        self._expected, self._brought = expected, elsewhere.brought
        resolves, name = sorted((d for d in self.decisions if d.type == "resolve"), key=self._order_of), log[0].host
        for seen, (began_at, at) in zip(log, order.spans(log, now), strict=True):
            while resolves and self._order_of(resolves[0]) < seen.order:
                self._resolve(resolves.pop(0))
            if seen.host != name:  # the machine has a new name
                self.eventful.add(seen.key)
            name = seen.host
            self.last = Moment(seen.order, at, seen.run_id)
            self._observe(seen, began_at)
        for decision in resolves:
            self._resolve(decision)
        self._follow_cards(self.roster.part_with_moved())

    @property
    def is_only_scanned(self) -> bool:
        """A fabric also has hosts that are no part of the fleet, such as its storage."""
        return all(seen.origin == "scan" for seen in self.log)

    @property
    def open_incidents(self) -> list[Incident]:
        return [each for each in self.incidents if not each.ended]

    def resolves_of(self, incident: Incident) -> list[Decision]:
        return [each for each in self.decisions if each.type == "resolve" and names_in(each, incident)]

    def _order_of(self, decision: Decision) -> float:
        return decision.order_on(self.name)

    def _resolve(self, decision: Decision) -> None:
        for key, incident in list(self._open.items()):
            if names_in(decision, incident):
                self._end(key, "resolve", Moment(self._order_of(decision), decision.at), decision.who)

    def _observe(self, seen: Observation, began_at: float) -> None:
        expected = self._expected_of(seen)
        if expected is not None:
            self.expected = expected
        acceptances = [d for d in self.decisions if any(h == seen.host for h, _ in d.runs.get(seen.run_id, ()))]
        is_accepted = any(not each.devices_only for each in acceptances)
        update = self.roster.update(seen, self.last, expected or {}, is_accepted)
        self._note_sighting(seen, update, expected or {}, is_accepted)
        seen = with_expectations(seen, expected, update.is_counted)
        if acceptances or update.arrived or update.left:
            self.eventful.add(seen.key)
            self._follow_cards(update)
        if not (self._open or seen.findings or update.findings or self._events.shown):
            return
        seen = self.roster.by_known_parts(seen, update)
        before = self._state()
        new, repeated = self._events.read(seen)
        for key in self._open.keys() & map(key_of, repeated):
            self._show(self._open[key])
        found = grouped((f for f in new if not is_no_worse(f, self._normal.get(key_of(f), ()))), key_of)
        for key, incident in list(self._open.items()):
            evidence = evidence_on(incident, seen, began_at, self.roster, self.last)
            if evidence.is_withdrawn(incident):
                self._end(key, "config")
            elif key in found and all(map(evidence.was_reset, incident.findings)):  # it is back after the reset
                self._end(key, "recurrence")
            else:
                self._weigh(key, evidence, found.get(key, ()))
        for key, findings in found.items():
            self._raise(key, findings, seen)
        self._end_by_load_test(seen, began_at)
        for acceptance in acceptances:
            self._accept(acceptance, seen, began_at)
        if self._state() != before:
            self.eventful.add(seen.key)

    def _expected_of(self, seen: Observation) -> Expectations | None:
        """A config that no longer has the host's entry has been corrected. Another without one says nothing of it."""
        if self._expected is not None:
            return self._expected
        if seen.expected is not None:
            self._config_with_expect = seen.config
        elif seen.config and seen.config == self._config_with_expect:
            return {}
        return seen.expected

    def _state(self) -> object:
        """All but what a later observation of the same would say again."""
        of_open = [
            (key, each.has_left, {*each.places}, {*map(_summary, each.findings)}, self._events.counted(key))
            for key, each in self._open.items()
        ]
        return len(self.incidents), of_open, set(self._events.shown)

    def _note_sighting(self, seen: Observation, update: Update, expected: Expectations, is_accepted: bool) -> None:
        failing = {finding.part.device_id for finding in seen.findings if finding.verdict == "fail"}
        for device in seen.inventory.devices:
            card = self.roster.cards.get(update.ids.get(device.device_id, device.device_id))
            looked = seen.looked.get(device.device_id, ())
            for each in [card] if card else self.roster.cards.values():  # the host's own rows stand for all
                self.devices_in[seen.run_id].add(each.device.device_id)
                has_answered = looked or "" in seen.looked or failing.intersection(["", device.device_id])
                if has_answered and seen.origin != "scan":  # an adapter answers a scan by itself
                    each.seen_at, self.answered = self.last.at, self.last
                if ANY_RATE in looked:
                    each.measured_at = self.last.at
            if card and not card.tested and device.device_id in seen.loaded:
                card.tested = self.last
                self.eventful.update([seen.key] if self.roster.former else ())
        profile = self.roster.profile(expected)
        if profile and not (self.profiles and self.profiles[-1][1] == profile):
            self.profiles.append((self.last, profile))
            self.eventful.add(seen.key)
        if is_accepted:
            self.accepted_profile = profile

    def _follow_cards(self, update: Update) -> None:
        """A card takes its incidents along. What failed holds its old host until the card in its place has passed."""
        for card in update.left:
            device_id = card.device.device_id
            for key, incident in [(key, each) for key, each in self._open.items() if key[0] == device_id]:
                if card.became and incident.first.ending not in (Ending.READING, Ending.FASTER):
                    self._rename(key, card.became)
                    continue
                is_fault = card.is_card and incident.cause != "missing"
                incident.has_left = is_fault and (incident.failed is not None or incident.first.verdict == "warn")
                if not (is_fault and incident.is_failing):
                    self._end(key, Ending.REPLACEMENT)
            if successor := card.became or card.successor:
                self._events.pass_on(device_id, successor)
        for device_id in update.arrived:
            here = [each for each in self.incidents if each.has_left and each.part.device_id == device_id]
            for incident in self._brought.get((device_id, self.last.order), here):
                self._take_over(incident)

    def _rename(self, key: Key, device_id: str) -> None:
        """For a card that now answers under another id."""
        if (device_id, *key[1:]) in self._open:
            self._end(key, "recurrence")
        else:
            incident = self._open[device_id, *key[1:]] = self._open.pop(key)
            part = Part(self.name, device_id)
            incident.first, incident.findings = replace(incident.first, part=part), _moved_to(part, incident)

    def _take_over(self, incident: Incident) -> None:
        part = Part(self.name, incident.part.device_id)
        key, since = (part.device_id, "", incident.cause), incident.opened._replace(order=self.last.order)
        if key in self._open:
            self._end(key, Ending.REPLACEMENT)
        findings = [
            replace(held, raised=held.raised._replace(order=0), is_shared=False) for held in _moved_to(part, incident)
        ]
        first, failed = replace(incident.first, part=part), incident.failed and self.last
        self._open[key] = Incident(
            id=incident.id, first=first, findings=findings, opened=since, seen=incident.seen, failed=failed
        )
        self.incidents.append(self._open[key])

    def _weigh(self, key: Key, evidence: Evidence, new: Sequence[Finding]) -> None:
        """Keeps the findings that this observation neither ends nor says anew."""
        incident, kept = self._open[key], []
        for held in incident.findings:
            if evidence.passed & held.finding.sources and held.by and not new:
                self.rests_on[evidence.seen.key].append(held.by.key)
            if not incident.has_left and evidence.is_no_faster(held):
                self._show(incident)
            is_still_logged = self._events.still_shows(key, held.finding)
            if left := evidence.what_is_left(held, new, incident.has_left, is_still_logged):
                kept.append(left)
        if kept or new:
            incident.findings = kept
        else:
            self._end(key, Ending.REPLACEMENT if incident.has_left else incident.findings[0].finding.ending)

    def _raise(self, key: Key, findings: Sequence[Finding], seen: Observation) -> None:
        if seen.host != self.name:
            findings = [replace(finding, part=finding.part._replace(host=self.name)) for finding in findings]
        if key not in self._open:
            self._numbers[key] += 1
            name = incident_id(Part(seen.host, *key[:2]), key[2], self._numbers[key])
            if findings[0].blames:  # each of the part's hosts gives it the same id
                name = incident_id(Part("", *key[:2]), key[2], seen.run_id)
            self._open[key] = Incident(id=name, first=findings[0], findings=[], opened=self.last, seen=self.last)
            self.incidents.append(self._open[key])
        incident = self._open[key]
        for finding in findings:
            if finding.events:
                finding = self._counted(key, finding)
            incident.findings.append(OpenFinding(finding, self.last, seen))
            if finding.drains and not incident.failed:
                incident.first, incident.failed = finding, self.last
        incident.findings.sort(key=lambda held: (VERDICTS.index(held.finding.verdict), -(held.finding.shortfall or 0)))
        places = {
            place for held in incident.findings if held.finding.is_stated for place in held.finding.extent if place
        }
        incident.places = {place: incident.places.get(place, self.last.order) for place in places}
        self._show(incident)

    def _counted(self, key: Key, finding: Finding) -> Finding:
        """Three in a day are a failure, and each further one prolongs that."""
        incident = self._open[key]
        has_failed, incident.findings = incident.is_failing, []
        if has_failed or finding.verdict == "fail":
            return replace(finding, verdict="fail")
        events = self._events.count_in_a_day(key, finding, self.last.at)
        if events < EVENTS_TO_FAIL:
            return finding
        return replace(finding, verdict="fail", detail=f"{finding.detail.rstrip('.')}, which makes {events} in a day")

    def _show(self, incident: Incident) -> None:
        incident.seen = self.last
        self.runs_showing[incident].add(self.last.run_id)

    def _end_by_load_test(self, seen: Observation, began_at: float) -> None:
        """While any state on a part asks for a reset, no test counts. Nor is a card's test evidence of another part
        whose event the log still shows."""
        waiting = {
            key: incident
            for key, incident in self._open.items()
            if seen.loaded and not incident.has_left and incident.findings[0].finding.ending is Ending.LOAD_TEST
        }
        asking = {
            key[:2]
            for key, each in waiting.items()
            if any(not (h.finding.occurrence or h.is_reset) for h in each.findings)
        }
        for key, incident in waiting.items():
            evidence = evidence_on(incident, seen, began_at, self.roster, self.last)
            is_later = all(
                evidence.follows(h) or (h.by is seen and h.finding.during_run is False) for h in incident.findings
            )
            if evidence.is_loaded and is_later and key[:2] not in asking and (key[0] or key not in self._events.shown):
                self._end(key, Ending.LOAD_TEST)

    def _accept(self, acceptance: Decision, seen: Observation, began_at: float) -> None:
        chosen = {device_id for host, device_id in acceptance.runs[seen.run_id] if host == seen.host}
        for key, incident in list(self._open.items()):
            if key[0] and not incident.has_left:
                is_chosen = key[0] in chosen
            else:
                concerned = {each for held in incident.findings for each in held.finding.concerns}
                is_chosen = not acceptance.devices_only and concerned.intersection(self.roster.cards) <= chosen
            if is_chosen and is_acceptable(incident, evidence_on(incident, seen, began_at, self.roster, self.last)):
                if incident.cause != "slow":
                    self._normal[key] = list(named(incident))
                self._end(key, "accept", who=acceptance.who)

    def _end(self, key: Key, how: str, moment: Moment | None = None, who: str = "") -> None:
        incident = self._open.pop(key)
        incident.end(moment or self.last, how, who)
        incident.has_left &= how == Ending.REPLACEMENT  # what a person has ended does not follow the card
        self._events.forget_count(key)
        self.eventful.update(held.by.key for held in incident.findings if held.by)


def _moved_to(part: Part, incident: Incident) -> list[OpenFinding]:
    return [replace(held, finding=replace(held.finding, part=part)) for held in incident.findings]


def _summary(held: OpenFinding) -> object:
    finding = held.finding
    return finding.kind, finding.verdict, held.is_reset, finding.is_stated and tuple(sorted(finding.extent.items()))
