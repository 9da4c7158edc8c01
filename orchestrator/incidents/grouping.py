"""Groups open findings to show them: a root cause with its symptoms, a host's devices, a fault of the whole fleet.

A group is never stored.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.causes import drasticness
from orchestrator.groups import grouped
from orchestrator.incidents.endings import ends_when
from orchestrator.incidents.fleet_wide import trouble_of
from orchestrator.incidents.history import History
from orchestrator.model import (
    ANY_RATE,
    HEALTH,
    INVENTORY,
    VERDICTS,
    Ending,
    Finding,
    Incident,
    OpenFinding,
    Part,
    worst_of,
)
from orchestrator.words import count

SIMILAR = 0.1  # shortfalls further apart than this are two troubles
_MOST_ALSO = 4  # further findings of checks that one message names
_LOG = "kernel-log"
_OF_THE_LEAD = ("verdict", "kind", "family", "case_name", "shortfall", "is_common")
_STRUCK = ("error", "timeout", "wrong", "slow")  # kinds of finding that name a case which a fault has struck
_RESETS = ("reset-gpu", "reboot", "replace")  # until which a part is of no use
# What slows a whole chip, the deepest cause first. It explains the chip's vaguer symptoms too.
_ROOT_CAUSES = ("thermal", "power-limit", "hardware-slowdown", "clocks", "software")
_VAGUE_CAUSES = ("clocks", "software", "unknown")
# These only say again, or say less exactly, what another cause says of their part.
_RESTATEMENTS = ("xid-154", "gpu-off-bus", "amdgpu-reset")
# For a cause that a check states: the causes under which the audit would find the same again.
_ALSO_SHOWS_AS = {
    "driver": ("software",),
    "odd-driver": ("software",),
    "pcie-narrow": ("pcie",),
    "pcie-slow": ("pcie",),
    "port-down": ("ports", "odd-ports", "rails-down"),
    "rail-missing": ("ports", "odd-ports"),
    "port-slow": ("port-rate",),
    "ecc-corrected": ("ecc",),
}


@dataclass(frozen=True, eq=False)
class Item:
    """An open finding as it is shown."""

    finding: Finding
    incident: Incident
    is_shared: bool

    @property
    def category(self) -> tuple[bool, bool, str]:
        """Only items that agree in this are shown as one."""
        blame = self.incident.blame
        return self.is_shared, bool(self.incident.acknowledged_by), blame.incident if blame else ""


@dataclass(frozen=True)
class Group:
    """What has one cause on one part. The first item is that cause."""

    items: Sequence[Item]
    finding: Finding  # all of them in one
    cases: int
    ends_when: str

    @property
    def incident(self) -> Incident:
        return self.items[0].incident

    @property
    def is_shared(self) -> bool:
        return self.items[0].is_shared

    @property
    def trouble(self) -> Hashable:
        return trouble_of(replace(self.finding, is_common=False)), self.items[0].category


def groups_of(host: History, incidents: Sequence[Incident]) -> list[Group]:
    """The worst first."""
    items = [Item(_as_shown(host, each, held), each, held.is_shared) for each in incidents for held in each.findings]
    items.sort(key=lambda item: _rank(item.finding))
    roots = _roots(items)

    def key(item: Item) -> Hashable:
        root = roots[item].finding
        return root.part, root.label or trouble_of(replace(root, is_common=False)), item.category

    groups = [_joined(sorted(own, key=lambda item: roots[item] is not item)) for own in grouped(items, key).values()]
    return sorted(groups, key=lambda group: (VERDICTS.index(group.finding.verdict), -(group.finding.shortfall or 0)))


def _roots(items: Sequence[Item]) -> dict[Item, Item]:
    """For each the item that explains it, or that explains that one in turn."""
    roots = {}
    for item in items:
        rivals = (other for other in items if other.category == item.category)
        roots[item] = next((other for other in rivals if explains(other.finding, item.finding)), item)
    for item in items:
        for _ in items:
            roots[item] = roots[roots[item]]
    return roots


def alike(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Those of one host's devices that have the same trouble, about as badly."""
    for rest in grouped(groups, lambda group: (group.finding.part.name, group.trouble)).values():
        while rest:
            worst, same, others = rest[0].finding.shortfall or 0, list[Group](), list[Group]()
            for group in rest:
                (same if abs(worst - (group.finding.shortfall or 0)) < SIMILAR else others).append(group)
            yield same
            rest = others


def _as_shown(host: History, incident: Incident, held: OpenFinding) -> Finding:
    if incident.has_left:
        return _as_replaced(host, held.finding)
    if held.is_reset:
        what = f"{_fault_in(held.finding)}, which no longer shows, but it has not been tested under load since"
        cure = "run `check --active` or `run` there"
        return replace(held.finding, verdict="untested", action="retest", what=what, cure=cure)
    return held.finding


def _as_replaced(host: History, finding: Finding) -> Finding:
    """The fault of a card that has left holds its place, until another has passed there."""
    if successor := host.roster.successor_of(finding.part.device_id):
        part, what = Part(host.name, successor), "swapped for a new card, which has yet to pass"
    else:
        part, what = Part(host.name, name="host"), "a card that failed here has been taken out"
    families = sorted({source.partition(" ")[0] for source in finding.sources - {ANY_RATE}} - {HEALTH})
    test = f"`run --family {' --family '.join(families)}`" if families else "`check --active`"
    return replace(
        finding,
        part=part,
        kind="replaced",
        label=None,
        action="retest",
        what=what,
        cure=f"test it with {test}",
        evidence="",
        detail=f"{finding.part.device_id} had failed: {_fault_in(finding)}",
        is_stated=False,
        signature=host.name,
    )


def _fault_in(finding: Finding) -> str:
    """A check's own words go on to the cure."""
    return finding.what.partition(";")[0]


def _rank(finding: Finding) -> tuple[object, ...]:
    """The lowest leads: the worst verdict, a check before a case, a log before a reading, the most drastic."""
    if finding.is_stated:
        directness = finding.case_name != _LOG, finding.cause in _RESTATEMENTS, -drasticness(finding.action)
    else:
        directness = True, True, 0
    is_of_case = finding.kind != "check"
    return VERDICTS.index(finding.verdict), is_of_case, *directness, -(finding.shortfall or 0), _depth(finding)


def _depth(finding: Finding) -> int:
    return _ROOT_CAUSES.index(finding.label) if finding.label in _ROOT_CAUSES else len(_ROOT_CAUSES)


def explains(fault: Finding, symptom: Finding) -> bool:
    """A harmless cause never explains a failure."""
    is_harmless = fault.action == "none"
    if fault is symptom or (is_harmless and symptom.verdict == "fail"):
        return False
    if fault.part == symptom.part and symptom.kind == "replaced":
        return fault.kind == "replaced" and _rank(fault) < _rank(symptom)
    if fault.is_stated and fault.label:
        return _stated_fault_explains(fault, symptom)
    return not symptom.is_stated and _is_deeper_cause(fault, symptom)


def _stated_fault_explains(fault: Finding, symptom: Finding) -> bool:
    """Each kind of symptom has its own rule."""
    if symptom.label in _ALSO_SHOWS_AS.get(fault.label or "", ()):
        return _reaches(fault, symptom.part)
    if symptom.is_stated and symptom.kind == "check":
        return _is_one_fault(fault, symptom) and _rank(fault) <= _rank(symptom)

    is_same_part, has_failed = fault.part == symptom.part, fault.verdict == "fail"
    arose_under_load = is_same_part and bool(fault.during_run)
    is_fatal = has_failed and fault.action in _RESETS
    if symptom.kind in ("error", "timeout", "missing") or (symptom.kind, symptom.family) == ("unavailable", INVENTORY):
        stops_work = (has_failed and arose_under_load) or (is_fatal and _reaches(fault, symptom.part))
        return stops_work and _rank(fault) < _rank(symptom)
    if symptom.kind == "wrong":
        return has_failed and arose_under_load
    if symptom.label in ("unknown", "interconnect", "network"):
        return arose_under_load
    if symptom.label == "ecc":
        return is_fatal and is_same_part
    return _is_deeper_cause(fault, symptom)


def _is_deeper_cause(fault: Finding, symptom: Finding) -> bool:
    return fault.part == symptom.part and symptom.label in _VAGUE_CAUSES and _depth(fault) < _depth(symptom)


def _is_one_fault(first: Finding, second: Finding) -> bool:
    """One check's findings on a part are, and so is a failure that both the log and the driver tell of."""
    if first.part != second.part or first.kind != "check":
        return False
    is_logged_too = first.case_name == _LOG and first.verdict == second.verdict != "warn"
    return first.sources == second.sources or is_logged_too


def _reaches(fault: Finding, part: Part) -> bool:
    """A fault of the host reaches its other parts, and the devices that it concerns."""
    if fault.part.device_id:
        return fault.part == part
    return not part.device_id or not fault.concerns or part.device_id in fault.concerns


def _joined(items: Sequence[Item]) -> Group:
    """The cause gives the words, and the worst case that it struck the evidence."""
    findings = [item.finding for item in items]
    root, verdict = findings[0], worst_of(finding.verdict for finding in findings)
    worst = [finding for finding in findings if finding.verdict == verdict]
    if struck := [finding for finding in worst if finding.kind in _STRUCK]:
        lead = max(struck, key=lambda finding: finding.shortfall or 0)
    else:
        lead = min(worst, key=lambda finding: finding.kind == "sensor")
    shown_by = [finding for finding in findings if (finding.kind == "sensor") == (lead.kind == "sensor")]
    cases = len({source for finding in shown_by for source in finding.sources}) or 1

    evidence = _evidence(findings, lead, cases)
    also = [f for f in findings[1:] if f.is_stated and f.kind == "check" and f.detail.rstrip(".") not in evidence]
    for other in also[:_MOST_ALSO]:
        evidence += f". Also: {_fault_in(other)}: {other.detail.rstrip('.')}"
    drastic = max([root, *(f for f in also if f.verdict == verdict)], key=lambda f: drasticness(f.action))
    if drastic is not root:
        cure = drastic.cure or drastic.what.partition("; ")[2]
        root = replace(root, what=_fault_in(root), cure=cure, action=drastic.action)

    of_lead: dict[str, Any] = {name: getattr(lead, name) for name in _OF_THE_LEAD}
    lasting = max(worst, key=lambda f: (f.ending is Ending.REPLACEMENT, f.ending is Ending.LOAD_TEST, f is lead))
    if blame := items[0].incident.blame:  # nothing that is done to a host cures it
        root = replace(root, what=_fault_in(root), cure=blame.cure, action="inspect") if blame.cure else root
    return Group(items, replace(root, evidence=evidence, detail="", **of_lead), cases, ends_when(lasting))


def _evidence(findings: Sequence[Finding], lead: Finding, cases: int) -> str:
    """The lead's, then that of the first finding of each other kind, and what bears out the cause."""
    more = f" (and {count(cases - 1, 'more case')})" if cases > 1 and lead.evidence else ""
    kinds = grouped(findings, lambda finding: finding.kind)
    of_other_kinds = [own[0].evidence for kind, own in kinds.items() if kind != lead.kind]
    return "; ".join(filter(None, [lead.evidence + more, *of_other_kinds, findings[0].detail.rstrip(".")]))
