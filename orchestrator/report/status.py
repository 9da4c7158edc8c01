"""The fleet's status on the terminal: what needs attention and since when, and the rest as one folded list."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console

from orchestrator.groups import grouped
from orchestrator.incidents.verdicts import HostStatus, Status
from orchestrator.model import VERDICTS
from orchestrator.plan.host_lists import fold_hosts
from orchestrator.report import text
from orchestrator.report.entries import MAX_ENTRIES, Entry, coverage_line, entries, print_damage_and_notes, print_entry
from orchestrator.words import age, count

_LONGEST_LIST = 120  # characters
REPAIR_STEPS = {
    "alert": "Failing and in service, since `repair` is at its limit",
    "person": "Drained, and waiting for a person",
    "drain": "Drained by `repair`",
    "wait": "Drained, and waiting for a job or a run to end",
    "reset-gpu": "Being reset by `repair`",
    "reboot": "Being rebooted by `repair`",
    "test": "Being tested by `repair`",
}


def print_status(console: Console, status: Status, everything: bool = False) -> None:
    told = [*entries(status, now=status.now), *_passed(status, None if everything else console.width)]
    for verdict in MAX_ENTRIES:
        listed = [entry for entry in told if entry.verdict == verdict]
        most = len(listed) if everything else MAX_ENTRIES[verdict]
        for entry in listed[:most]:
            print_entry(console, entry, everything)
        if others := {device.host for entry in listed[most:] for device in entry.devices}:
            print_entry(console, Entry(verdict, f"Also {text.host_list(others)}: see `status --all`", [], []), False)
    print_damage_and_notes(console, status, everything)
    for line in (*remarks(status), coverage_line(status)):
        console.print(text.plain(line))
    hosts = grouped(status.hosts, lambda host: host.verdict)
    tally = ", ".join(f"{len(hosts[verdict]):,} {verdict}" for verdict in VERDICTS if verdict in hosts)
    console.print(text.plain(f"{count(len(status.hosts), 'host')}: {tally}", "bold"))


def _passed(status: Status, width: int | None) -> Iterator[Entry]:
    """A line for each model, within the width if one is given."""
    sound = {host.host for host in status.hosts if host.verdict == "pass"}
    for model, devices in grouped((d for d in status.devices if d.host in sound), lambda d: d.accelerator).items():
        hosts, held = {device.host for device in devices}, f"{len(devices):,} × {model}"
        names = fold_hosts(hosts)
        if width and len(names) > (room := min(width - len(f"PASS    {held}"), _LONGEST_LIST)):
            names = text.host_list(hosts, max(room - len(f",… ({count(len(hosts), 'host')})"), 0)).lstrip(",")
        yield Entry("pass", f"{names}  {held}", [], devices[:1])


def remarks(status: Status) -> Iterator[str]:
    yield from _repair_lines({host.host: host.repair for host in status.hosts if host.repair})
    if offenders := grouped((host for host in status.hosts if host.failures > 1), lambda host: host.failures):
        lists = (f"{_names(offenders[times])} ({times} times)" for times in sorted(offenders, reverse=True))
        yield f"Failed, cleared and failed again: {'; '.join(lists)}"
    if silent := [host for host in status.hosts if host.is_silent]:
        yield f"Silent: {_names(silent)}"
    if old := [host for host in status.hosts if host.has_old_rates and not host.is_silent]:
        yield f"Benchmarks are older than --max-age on {_names(old)}: {_span([host.rates_age_s or 0 for host in old])}"
    measured = [host.rates_age_s for host in status.hosts if host.rates_age_s is not None]
    if measured and (never := [host for host in status.hosts if host.rates_age_s is None and host.age_s is not None]):
        yield f"Never benchmarked: {_names(never)}"
    if ages := [host.age_s for host in status.hosts if host.age_s is not None]:
        rates = f"; rates {_span(measured)}" if measured else "; no rate has been measured"
        yield f"Evidence is {_span(ages)}{'' if measured and _span(measured) == _span(ages) else rates}"


def _repair_lines(repairs: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """A person is told why they are needed. That is a note's first sentence, and the rest repeats a finding."""
    for step, words in REPAIR_STEPS.items():
        hosts = [host for host, last in repairs.items() if last["step"] == step]
        if step == "person":
            for why, own in grouped(hosts, lambda host: repairs[host]["note"].partition(". ")[0]).items():
                yield f"{words}: {text.host_list(own)} ({why})"
        elif hosts:
            yield f"{words}: {text.host_list(hosts)}"


def _names(hosts: Sequence[HostStatus]) -> str:
    return text.host_list(host.host for host in hosts)


def _span(ages: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys([age(min(ages)), age(max(ages))])) + " old"
