"""Pure: from a host's facts to each check's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from orchestrator.causes import cause
from orchestrator.checks.counters import Counters, growth_between
from orchestrator.checks.facts import Check, HostFacts
from orchestrator.checks.registry import built_in
from orchestrator.hardware.found import Found
from orchestrator.model import HEALTH, Ending, Expectations
from orchestrator.store.outcome import Checked, Outcome
from tasks.spec import Fault

HUNG = cause("hung", "fail", "reboot", Ending.LOAD_TEST, "a driver hangs", is_blinding=True)
_SOURCES = {"gpu": "the GPUs' driver", "ports": "the network adapters", "pcie": "the PCI bus", "host": "the mounts"}


def counters_of(facts: HostFacts) -> Counters:
    values: dict[str, dict[str, int]] = {}
    for check in built_in():
        if check.counters and facts.is_read(check.name):
            values |= {part: dict(own) for part, own in check.counters(facts).items() if own}
    return Counters(facts.read_at, facts.machine.boot_id, values)


def judge_host(facts: HostFacts, before: Counters | None = None, expected: Expectations | None = None) -> list[Checked]:
    """Every check has a result for the host, and some for each device too, so that a later pass shows a fault gone.

    `before` is an earlier reading, without which the growth of counters is not judged.
    """
    facts = replace(facts, growth=growth_between(before, counters_of(facts)), expected=expected or {})
    return [result for check in built_in() if check.applies(facts) for result in _results(check, facts)]


def _results(check: Check, facts: HostFacts) -> Iterator[Checked]:
    def result(found: Found | None, faults: Sequence[Fault], skipped: str | None = None) -> Checked:
        outcomes = tuple(map(Outcome.of_fault, faults)) or (Outcome("skipped" if skipped else "ok", skipped),)
        columns = dict(check.columns(facts, found)) if facts.is_read(check.name) else {}
        details = columns.pop("details", {})
        outcomes = tuple(replace(outcome, details=details) for outcome in outcomes)
        return Checked(HEALTH, check.name, found.device.device_id if found else None, outcomes, columns)

    if check.name in facts.hung:
        yield result(
            None, [HUNG.fault(f"{_SOURCES.get(check.name, check.name)} gave {facts.hung[check.name]}", "host")]
        )
        return
    if check.name in facts.unread:
        unread = result(None, [], facts.unread[check.name])
        fault = check.if_unread(facts)
        yield replace(unread, outcomes=(*unread.outcomes, Outcome.of_fault(fault))) if fault else unread
        return
    faults, skipped = list(check.judge(facts)), check.why_skipped(facts)
    yield result(None, [fault for fault in faults if not fault.device_id], skipped)
    for found in check.devices(facts):
        own = [fault for fault in faults if fault.device_id == found.device.device_id]
        if own or not skipped:
            yield result(found, own)
