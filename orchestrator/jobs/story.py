"""A diagnosis as a short story for a person, and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.groups import grouped
from orchestrator.jobs.diagnosis import Diagnosis, capitalized, named, ranks_named
from orchestrator.jobs.evidence import Evidence
from orchestrator.plan.host_lists import fold_hosts
from orchestrator.words import count

_STATES = {"healthy": "is healthy", "slow": "is slow", "hung": "hung", "crashed": "crashed"}
_BLAMES = {
    "job": "This is the job's own fault, and not the hardware's.",
    "hardware": "This points to the hardware.",
    "unknown": "The evidence does not show whether the hardware is at fault.",
}
_MOST_SUSPECTS = 8


def as_json(found: Diagnosis, evidence: Evidence) -> dict[str, Any]:
    return {
        "state": found.state,
        "blame": found.blame,
        "suspects": [suspect.as_json() for suspect in found.suspects],
        "waiting": found.waiting_ranks,
        "next": next_step(found, evidence),
        "evidence": list(found.evidence),
        "notes": [*evidence.unread, *evidence.notes],
    }


def lines(found: Diagnosis, evidence: Evidence) -> Iterator[str]:
    yield _headline(found, evidence)
    shown = []
    for suspect in found.suspects[:_MOST_SUSPECTS]:
        shown.append(suspect.as_json()["message"].rstrip(".") + ".")
        shown += [f"  The job's code: {suspect.code}"] if suspect.code else []
    if rest := found.suspects[_MOST_SUSPECTS:]:
        shown.append(f"Also {named(each.process for each in rest)}: --format json has all.")
    is_open = found.is_one_of and len(found.suspects) > 1
    yield from _section("Suspects, which the evidence cannot tell apart" if is_open else "Suspects", shown)
    waiting = [f"{capitalized(ranks_named(found.waiting_ranks))} only waited."] if found.waiting_ranks else []
    yield from _section("Evidence", [*found.evidence, *(waiting if found.suspects else ())])
    yield from _section("Notes", [*evidence.unread, *evidence.notes])
    yield from _section("Next", [next_step(found, evidence)])


def _section(title: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield from ("", title, *(f"  {item}" for item in items))


def _headline(found: Diagnosis, evidence: Evidence) -> str:
    job = f"Job {evidence.job.id}" if evidence.job else "The job"
    state = "is hung" if found.state == "hung" and evidence.looked_at else _STATES.get(found.state)
    if not found.suspects:
        caveat = "" if found.state == "healthy" else ", and the evidence names no rank"
        if found.state == "healthy" and evidence.lacks_size():
            caveat = f", if it has only {count(len(evidence.ranks()), 'rank')}"
        return f"{job} {state}{caveat}." if state else f"The evidence cannot tell how {job.lower()} is."
    clauses = []
    by_cause = grouped(found.suspects, lambda each: each.cause.what)
    for what, own in sorted(by_cause.items(), key=lambda each: -len(each[1])):
        who = named(each.process for each in own)
        clauses.append(f"{who} {what}" if len(own) == 1 else f"{'one' if found.is_one_of else 'each'} of {who} {what}")
    told = "; or ".join(clauses) if found.is_one_of else clauses[0]
    return f"{f'{job} {state}: {told}' if state else capitalized(told)}. {_BLAMES[found.blame or 'unknown']}"


def next_step(found: Diagnosis, evidence: Evidence) -> str:
    if found.state == "healthy" and evidence.lacks_size():
        return "Check how many ranks the job had. If it had more, look at their hosts, or add the job's log."
    if found.state == "healthy":
        return "Nothing needs doing."
    steps = list(dict.fromkeys(suspect.cause.next for suspect in found.suspects))[:3]
    is_explained = all(suspect.cause.name == "known-fault" for suspect in found.suspects) and found.suspects
    if found.state == "unknown" and not found.suspects and not found.is_tested:
        return (
            "Give it the job's whole log and the dumps of all ranks, or run it on the job's hosts while the job runs."
        )
    if found.blame == "job" or is_explained:
        return " ".join(steps)
    if found.is_tested:
        return "The hardware has passed, so look at the job's code and data, and at what else ran on its hosts."
    hosts = {suspect.process.host for suspect in found.suspects} or set(evidence.hosts())
    if not hosts or None in hosts:
        return " ".join([*steps, "To test the hardware, run this again with --confirm, and with --job or --host."])
    return " ".join([*steps, f"To test {fold_hosts(map(str, hosts))}, run this again with --confirm."])
