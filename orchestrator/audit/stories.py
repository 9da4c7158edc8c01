"""One story, one finding: joins the symptoms that one device, one host's devices, or most of the fleet have."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from orchestrator.audit.findings import VERDICTS, DeviceKey, Finding, Symptom, worst_of
from orchestrator.groups import grouped
from orchestrator.health.rule import drasticness
from orchestrator.words import count, parts_named

LEAST_HOSTS = 3  # that share a finding of the fleet
SIMILAR = 0.1  # shortfalls further apart than this are two stories
# What slows a whole chip, the deepest cause first. It explains the chip's vaguer symptoms too.
_ROOT_CAUSES = ("thermal", "power-limit", "hardware-slowdown", "clocks", "software")
_VAGUE_CAUSES = ("clocks", "software", "unknown")


def tell(
    symptoms: Sequence[Symptom], parts: Mapping[DeviceKey, str], models: Mapping[DeviceKey, str]
) -> Iterator[tuple[Finding, list[Symptom]]]:
    """Each finding, with a symptom for each device that it holds for. `parts` and `models` describe the devices."""

    def part(s: Symptom) -> str:
        return s.part or parts[s.device]

    def in_fleet(s: Symptom) -> Hashable:
        return (models[s.device], s.kind) if s.is_common else _story(s)

    comparable = Counter(model for _, model in {(host, model) for (host, _), model in models.items()})
    comparable["unknown"] = len({host for host, _ in models})  # one that could not be identified is like any other
    places = {key: n for keys in grouped(sorted(parts), lambda key: key[0]).values() for n, key in enumerate(keys)}
    slots = {key: places[key] if name == key[1] else name for key, name in parts.items()}  # where it has no number
    shared, own = list[Symptom](), list[Symptom]()
    keyed = (replace(s, story=f"{in_fleet(s)}@{s.is_common or s.part or slots[s.device]}") for s in symptoms)
    for (model, _), group in grouped(keyed, lambda s: (models[s.device], s.story)).items():
        (shared if is_of_fleet(len({s.host for s in group}), comparable[model]) else own).extend(group)

    for group in grouped(_by_subject(shared), in_fleet).values():
        typical = max(grouped(group, _story).values(), key=len)
        lead = replace(typical[len(typical) // 2], verdict=worst_of(s.verdict for s in group))
        where = f" of {count(len({s.host for s in group}), 'host')}"
        yield _finding(lead, "fleet", parts_named(map(part, group)), where, f"On {lead.host}, "), group

    for rest in grouped(_by_subject(own), lambda s: (s.host, s.part, _story(s))).values():
        while rest:
            lead = rest[0]
            is_alike = [abs((lead.shortfall or 0) - (s.shortfall or 0)) < SIMILAR for s in rest]
            group, rest = ([s for s, alike in zip(rest, is_alike, strict=True) if alike is b] for b in (True, False))
            names, scope = parts_named(map(part, group)), "host" if lead.part or len(group) > 1 else "device"
            yield _finding(lead, scope, names, "", "Evidence: " if names == part(lead) else f"On {part(lead)}, "), group


def is_of_fleet(hosts: int, comparable: int) -> bool:
    return hosts >= LEAST_HOSTS and 2 * hosts > comparable


def _story(symptom: Symptom) -> Hashable:
    return symptom.kind, symptom.cause.name or symptom.cause.what, symptom.signature


def _by_subject(symptoms: Sequence[Symptom]) -> list[Symptom]:
    """One for each subject and cause, the worst first."""
    joined = []
    for found in grouped(sorted(symptoms, key=_worst_first), lambda s: (s.device, s.part)).values():
        if root := next((s.cause for name in _ROOT_CAUSES for s in found if s.cause.name == name), None):
            found = [replace(s, cause=root) if s.cause.name in _VAGUE_CAUSES else s for s in found]
        for story in grouped(found, lambda s: s.cause.name or _story(s)).values():
            lead, kinds = story[0], list(grouped(story, lambda s: s.kind).values())
            shown_by = [s for s in story if (s.kind == "sensor") == (lead.kind == "sensor")]
            cases = frozenset().union(*(s.cases or [(s.row["family"], s.row["case_name"])] for s in shown_by))
            more = f" (and {count(len(cases) - 1, 'more case')})" * (len(cases) > 1 and bool(lead.evidence))
            evidence = "; ".join(filter(None, [lead.evidence + more, *(other[0].evidence for other in kinds[1:])]))
            joined.append(reduce(_with_signs_of, story, replace(lead, cases=cases, evidence=evidence)))
    return sorted(joined, key=_worst_first)


def _with_signs_of(lead: Symptom, other: Symptom) -> Symptom:
    """Two checks may find different things under one cause. Both are told, and the more drastic cure is asked."""
    if other.verdict != lead.verdict or other.signs <= lead.signs:
        return lead
    why, more = lead.cause, other.cause
    if more != why:
        evidence = f"{why.evidence.rstrip('.')}. Also: {more.what}. Evidence: {more.evidence}"
        why = why._replace(action=max(why.action, more.action, key=drasticness), evidence=evidence)
    return replace(lead, cause=why, signs=lead.signs | other.signs)


def _worst_first(s: Symptom) -> tuple[object, ...]:
    return VERDICTS.index(s.verdict), -(s.shortfall or 0), s.kind == "sensor", s.device


def _finding(s: Symptom, scope: str, part: str, of_hosts: str, lead_in: str) -> Finding:
    evidence = "; ".join(filter(None, [s.evidence, s.cause.evidence])).rstrip(".")
    message = f"{part}{of_hosts}: {'; '.join(filter(None, [s.cause.what, s.cause.cure]))}. {lead_in}{evidence}."
    case = s.kind, s.row["family"], s.row["case_name"]
    return Finding(*case, message, s.verdict, s.cause.name, len(s.cases), s.shortfall, part, s.cause.action, scope)
