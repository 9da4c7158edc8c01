"""Joins a kernel log's events into incidents: one for each part that began one."""

from collections import defaultdict
from dataclasses import dataclass, replace

from orchestrator.hardware.gpu_facts import GpuFacts
from orchestrator.hardware.kernel_log import Event
from orchestrator.health.facts import HostFacts
from orchestrator.health.log_rules import DAY_S, ECHOES, LEAST_IN_A_DAY, name_of, rule_for, set_off_by
from orchestrator.health.rule import Rule, as_one, drasticness
from orchestrator.words import count, some_of
from tasks.spec import Fault

_FOLLOWS_WITHIN_S = 120
_PRECEDES_WITHIN_S = 5  # a neighbour may notice a failure before the part itself has logged it
_MOST_LEADS = 64  # among which a follower's is looked for
_PARTS = {"nvlink": "NVLink", "nic": "network adapter", "memory": "memory"}  # by a kind's first word, for want of one

_Judged = tuple[Event, Rule]


@dataclass(frozen=True)
class Incident:
    fault: Fault
    address: str | None  # of the part, where it has one


def incidents(facts: HostFacts) -> list[Incident]:
    judged = [(event, rule) for event in _standing(facts) if (rule := rule_for(event))]
    judged = [(event, rule) for event, rule in judged if _still_counts(event, rule, facts)]
    leads = sorted(judged, key=lambda pair: (bool(set_off_by(pair[0])), pair[1].verdict != "fail"))[:_MOST_LEADS]
    own: dict[str, list[_Judged]] = defaultdict(list)
    followers: dict[str, list[_Judged]] = defaultdict(list)
    for event, rule in judged:
        lead = next((other for other, its_rule in leads if _set_off(other, its_rule, event, rule)), None)
        (followers if lead else own)[_part(lead or event)].append((event, rule))
    harmless: dict[str, list[Event]] = defaultdict(list)
    for event in facts.log.events:
        if not rule_for(event):
            harmless[_part(event)].append(event)
    return [_incident(part, own[part], followers[part], harmless[part], facts) for part in {**own, **followers}]


def log_notes(facts: HostFacts) -> list[str]:
    """What the log holds beside its incidents."""
    harmless = [f"{_title(e)} on {_part(e)}" for e in facts.log.events if not rule_for(e)]
    notes = [f"Logged, but no fault of the hardware: {some_of(harmless)}."] if harmless else []
    if facts.log.outdated:
        notes.append(f"Left out, since a boot or a reset came later: {count(facts.log.outdated, 'logged event')}.")
    return notes


def _standing(facts: HostFacts) -> list[Event]:
    """The events, each on the card that it concerns, without those that the host's present state shows to be over."""
    events = [replace(e, part=facts.card_below(e.part)) if e.part else e for e in facts.log.events]
    return [event for event in events if not (facts.log.is_live and _is_over(event, facts))]


def _is_over(event: Event, facts: HostFacts) -> bool:
    gpu = next((gpu for gpu in facts.gpus if event.part and gpu.address == event.part and not gpu.trouble), None)
    if event.kind == "xid":
        return gpu is not None and _was_reset_since(event, gpu, facts)
    if event.kind == "gpu-init-failed":  # the driver tries again for each program that opens the card
        return gpu is not None
    if event.kind == "nic-pcie-narrow":
        return any(path.card.address == event.part and path.card.width for path in facts.paths)
    # A virtual function's link goes down whenever a container or a guest gives it back.
    return event.kind == "link-lost" and event.part in facts.machine.virtual_functions


def _was_reset_since(event: Event, gpu: GpuFacts, facts: HostFacts) -> bool:
    """A reset leaves no line, but it clears the recovery action that Xid 154 set and the count that Xid 48 raised.
    That ends their own incident, and says nothing of one that began later."""
    if gpu.recovery_action or gpu.volatile_uncorrected:
        return False
    readings = {"xid-154": gpu.recovery_action, "xid-48": gpu.volatile_uncorrected}
    cleared = [e for e in facts.log.events if e.part == gpu.address and readings.get(name_of(e)) == 0]
    return any(not (e.times and event.times) or event.times[0] <= e.times[-1] + _FOLLOWS_WITHIN_S for e in cleared)


def _still_counts(event: Event, rule: Rule, facts: HostFacts) -> bool:
    """A failure lasts. A warning does not, nor does what is a fault only for being frequent."""
    if not (facts.log.is_live and event.times) or (rule.verdict == "fail" and event.kind not in LEAST_IN_A_DAY):
        return True
    return facts.read_at - event.times[-1] <= DAY_S


def _set_off(lead: Event, lead_rule: Rule, event: Event, rule: Rule) -> bool:
    is_as_bad = lead_rule.verdict == "fail" or rule.verdict == "warn"
    if not (name_of(lead).startswith(set_off_by(event)) and is_as_bad):
        return False
    delays = [event.times[0] - time for time in lead.times] if event.times else []
    return not delays or any(-_PRECEDES_WITHIN_S <= delay <= _FOLLOWS_WITHIN_S for delay in delays)


def _incident(
    part: str, own: list[_Judged], followers: list[_Judged], harmless: list[Event], facts: HostFacts
) -> Incident:
    if not own:  # its own events follow another part's in turn
        own, followers = followers, []
    (first, lead), *others = sorted(own, key=lambda pair: _leads_first(pair[1]))
    aside = replace(lead, verdict="warn", action="none")  # adds evidence, and nothing else
    signs = [(lead, f'"{first.line[:200]}"' + f" ({first.count:,} times)" * (first.count > 1))]
    signs += [(rule, _title(event)) for event, rule in others]
    signs += [(aside, _title(event)) for event in harmless if event.kind == first.kind]
    signs += [(aside, f"then {_title(event)} on {facts.name_at(_part(event))}") for event, _ in followers]
    (fault,) = as_one(signs, facts.name_at(part))
    return Incident(fault, first.part)


def _leads_first(rule: Rule) -> tuple[bool, bool, int]:
    return rule.verdict != "fail", rule.cause in ECHOES, -drasticness(rule.action)


def _part(event: Event) -> str:
    return event.part or _PARTS.get(event.kind.partition("-")[0], "host")


def _title(event: Event) -> str:
    name = {"xid": f"Xid {event.code}", "sxid": f"SXid {event.code}"}.get(event.kind, event.kind)
    return name + f" ({event.count:,} times)" * (event.count > 1)
