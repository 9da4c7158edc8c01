"""What evidence ends a finding, and the sentence that says so."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.expect import RATE_KEYS
from orchestrator.incidents.roster import Roster
from orchestrator.model import (
    AGAINST_EXPECT,
    ANY_ANSWER,
    COMMANDS,
    DAY_S,
    HEALTH,
    INVENTORY,
    VERDICTS,
    Ending,
    Finding,
    Incident,
    Moment,
    Observation,
    OpenFinding,
    source_of,
)
from orchestrator.words import some_of

_LOG = source_of(HEALTH, "kernel-log")
# What `accept` can make normal, besides rates and the inventory.
_SETTINGS = {"power-limit", "clocks", "pcie-narrow", "pcie-slot", "pcie-slow", "odd-firmware", "odd-memory", "replaced"}
_SETTINGS |= {"rails-down", "slow-path"}
_ALSO = {
    "stale": "It ends when a run or a check sees the host, or `accept` retires it.",
    "missing": "It ends when the host has as many again, or `accept` is given the host by name.",
    "odd": "It ends when the host agrees with its like, `expect` declares what it has, or `accept` takes it as normal.",
}


@dataclass(frozen=True)
class Evidence:
    """One observation, as it bears on the findings of one part."""

    seen: Observation
    began_at: float  # at the earliest
    passed: frozenset[str]  # the sources that looked at the part
    rates: Mapping[str, float]
    is_loaded: bool
    names: Collection[str | None]  # what a log may call the part

    def follows(self, held: OpenFinding) -> bool:
        """Whether it is known to have begun after the finding was made."""
        return held.raised.order <= self.seen.follows or self.began_at > held.raised.at

    def what_is_left(
        self, held: OpenFinding, new: Sequence[Finding], has_left: bool, is_still_logged: bool
    ) -> OpenFinding | None:
        """Of a finding, where the observation has these `new` ones of its part and cause. None if it has ended, or a
        new one takes its place. For a card that `has_left`, the one in its place must pass what it failed."""
        finding = held.finding
        as_bad = [each for each in new if VERDICTS.index(each.verdict) <= VERDICTS.index(finding.verdict)]
        if has_left and finding.ending is Ending.LOAD_TEST and not self.is_loaded:
            return held
        if has_left or finding.ending in (Ending.READING, Ending.FASTER):
            pending = self._pending(held).difference(*(each.sources for each in as_bad))
            if pending == finding.sources:
                return held if pending else None
            return replace(held, finding=replace(finding, sources=pending)) if pending else None
        if finding.ending is Ending.QUIET_DAY and self._is_quiet_since(held):
            return None
        if any(each.kind == finding.kind and each.sources >= finding.sources for each in as_bad):
            return None
        if finding.ending is Ending.LOAD_TEST and self.follows(held) and not new and not is_still_logged:
            held.is_reset |= self._shows_reset(held)
        return held

    def was_reset(self, held: OpenFinding) -> bool:
        return held.is_reset or (held.finding.ending is Ending.LOAD_TEST and self._has_booted_since(held))

    def is_withdrawn(self, incident: Incident) -> bool:
        """Whether a corrected config no longer raises it."""
        is_unraised = any(
            (part[1:], cause) == (incident.part[1:], incident.cause) for part, cause in self.seen.withdrawn
        )
        return is_unraised or all(map(self._lacks_its_check, incident.findings))

    def is_no_faster(self, held: OpenFinding) -> bool:
        """Whether it has measured a slow case again, and that still stands."""
        measured = held.finding.to_beat.keys() & self.rates.keys()
        return bool(measured and measured & self._pending(held))

    def _pending(self, held: OpenFinding) -> frozenset[str]:
        """The sources that have yet to pass."""
        finding = held.finding
        if not self.follows(held):
            return finding.sources
        no_faster = {source for source, least in finding.to_beat.items() if self.rates.get(source, 0) < least}
        return finding.sources - (self.passed if self._has_other_settings(held) else self.passed - no_faster)

    def _is_quiet_since(self, held: OpenFinding) -> bool:
        """What a check found is timed by the host's clock, which a run's time says nothing about."""
        is_same_clock = not held.by or held.by.origin != "check" or self.seen.origin == "check"
        return is_same_clock and bool(self.passed & held.finding.sources) and self.began_at >= held.raised.at + DAY_S

    def _has_booted_since(self, held: OpenFinding) -> bool:
        return bool(held.by and held.by.boot_id and self.seen.boot_id and held.by.boot_id != self.seen.boot_id)

    def _shows_reset(self, held: OpenFinding) -> bool:
        """A state has gone, or a boot or a reset has followed an event."""
        finding, seen = held.finding, self.seen
        if not finding.occurrence:
            return bool(self.passed & finding.sources)
        is_logged = _LOG in finding.sources and not {"host", *self.names}.isdisjoint(seen.restarted)
        return is_logged or self._has_booted_since(held)

    def _has_other_settings(self, held: OpenFinding) -> bool:
        """A rate need not rise if the config was corrected, and the run that passes it knows no less."""
        terms = rate_settings(self.seen)
        return bool(
            held.by and any(terms) and terms != rate_settings(held.by) and self.seen.run_hosts >= held.by.run_hosts
        )

    def _lacks_its_check(self, held: OpenFinding) -> bool:
        """The config file that had a check of the user's own no longer has it. A run may leave out a family, but never
        a command."""
        seen, finding = self.seen, held.finding
        if not (held.by and seen.config and seen.config == held.by.config and seen.inventory.withheld <= 0):
            return False
        are_checks = seen.origin == held.by.origin == "check"
        is_users = finding.family == COMMANDS or (are_checks and finding.family not in (HEALTH, INVENTORY))
        tried = frozenset[str]().union(*seen.looked.values(), *(other.sources for other in seen.findings))
        return is_users and bool(seen.looked) and self.follows(held) and not tried & finding.sources


def evidence_on(incident: Incident, seen: Observation, began_at: float, roster: Roster, moment: Moment) -> Evidence:
    """A part of the host goes by the devices that it concerns, and a card that has left by the one in its place."""
    finding, device_id = incident.findings[0].finding, incident.part.device_id
    if incident.has_left:
        device_id = roster.successor_of(device_id) or ""
    card, none = roster.cards.get(device_id), frozenset[str]()
    if device_id:
        passed = seen.looked.get(device_id, none)
        if card and card.listed == moment:  # else it was left out, or has not answered
            passed |= seen.looked.get("", none)
    else:
        concerned = [each for each in finding.concerns if each in roster.cards] or roster.working_cards()
        of_each = [seen.looked.get(each, none) for each in concerned]
        passed = seen.looked.get("", none) | (frozenset.intersection(*of_each) if of_each else none)
        if any(ANY_ANSWER in sources for sources in seen.looked.values()):
            passed |= {ANY_ANSWER}
    if incident.has_left:
        failing = [f for f in seen.findings if f.verdict == "fail" and device_id in ("", f.part.device_id)]
        passed = passed.difference(*(f.sources for f in failing))
    if finding.verdict == "untested" and finding.kind != "missing":  # any outcome shows that it could be tried
        passed = passed.union(*(f.sources for f in seen.findings if f.part == finding.part))
    rates = {**seen.rates.get("", {}), **seen.rates.get(device_id, {})}
    tested = [device_id] if device_id else roster.working_cards()
    is_loaded = bool(seen.loaded) and seen.origin != "import" and seen.loaded.issuperset(tested)
    names = ["gpus", card.device.pci_address] if card else [incident.part.name]
    return Evidence(seen, began_at, passed, rates, is_loaded, names)


def is_acceptable(incident: Incident, evidence: Evidence) -> bool:
    """`accept` excuses no wrong result, error, shortfall against `expect` or check of the user's own, nor a slow case
    that the run lacks."""
    findings = [held.finding for held in incident.findings]
    if incident.cause == "slow":
        return all(f.sources <= evidence.passed and f.signature != AGAINST_EXPECT for f in findings)
    is_users = any("expect" in f.case_name or (f.is_stated and f.family != HEALTH) for f in findings)
    return incident.cause in _SETTINGS and not is_users


def rate_settings(seen: Observation) -> tuple[Mapping[str, object], Mapping[str, object]]:
    """All of a config that bears on how the rates were judged."""
    return seen.thresholds, {key: value for key, value in (seen.expected or {}).items() if key in RATE_KEYS}


def ends_when(finding: Finding) -> str:
    sources = some_of(sorted(finding.sources), 2)
    if finding.kind in _ALSO:
        return _ALSO[finding.kind]
    if finding.kind == "replaced":
        return f"It ends when the new card has passed {sources}."
    if finding.ending is Ending.FASTER:
        faster = ", faster than it was" if any(finding.to_beat.values()) else ""
        verb = "have" if len(finding.sources) > 1 else "has"
        return f"It ends when {sources} {verb} passed{faster}, or with `accept`."
    if finding.ending is Ending.LOAD_TEST:
        tested = "the card passes" if finding.part.device_id else "it no longer shows, and the host passes"
        return (
            f"It ends when {tested} `check --active` or a `run` while the driver asks for nothing, or with `resolve`."
        )
    if finding.ending is Ending.QUIET_DAY:
        return "It ends when a check finds that it has not happened for a day, or with `resolve`."
    if finding.ending is Ending.REPLACEMENT and finding.part.device_id:
        return "It ends when a new card has taken its place and passed, or with `resolve`."
    if finding.ending is Ending.REPLACEMENT:
        return "It ends when you run `resolve`, after the repair."
    return f"It ends when a later reading of {sources} shows it gone, or with `resolve`."
