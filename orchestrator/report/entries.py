"""Verdicts as entries to list: each finding once, with the devices that it holds for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from rich.console import Console

from orchestrator import words
from orchestrator.incidents.verdicts import Audit, DeviceVerdict, ShownFinding
from orchestrator.model import ALL_CASES, worst_of
from orchestrator.report import text
from orchestrator.words import age

MAX_ENTRIES = {"fail": 20, "untested": 8, "warn": 10, "acknowledged": 8, "pass": 8}
MAX_FINDINGS, MAX_FILES = 4, 10


@dataclass(frozen=True)
class Entry:
    """What is said in one place: of the fleet, of a host, or of devices that have the same findings."""

    verdict: str
    subject: str
    findings: Sequence[ShownFinding]
    devices: Sequence[DeviceVerdict]


def entries(audit: Audit, now: datetime | None = None) -> list[Entry]:
    """Each finding once, the worst first. Given the time, each says since when it stands."""

    def told(subject: str, findings: Sequence[ShownFinding], devices: Sequence[DeviceVerdict]) -> Entry:
        verdict = worst_of(finding.verdict for finding in findings if not finding.acknowledged)
        findings = [replace(finding, message=_in_full(finding, now)) for finding in findings]
        return Entry("acknowledged" if verdict == "pass" else verdict, subject, findings, devices)

    listed = [
        told(f"{'A shared part' if each.blames else 'The fleet'}: {text.host_list(each.hosts)}", [each], [])
        for each in audit.fleet
    ]
    of_hosts = {host.host: host.findings for host in audit.hosts}
    groups: dict[tuple[object, ...], tuple[Sequence[ShownFinding], list[DeviceVerdict]]] = {}
    for device in audit.devices:
        for scope in {finding.scope for finding in device.findings} - {"fleet"}:
            own = of_hosts[device.host] if scope == "host" else [f for f in device.findings if f.scope == scope]
            key = scope, device.accelerator, *((finding.verdict, _in_full(finding, now)) for finding in own)
            groups.setdefault(key, (own, []))[1].append(device)
    for (whose, model, *_), (findings, devices) in sorted(groups.items(), key=lambda group: group[0][0] == "host"):
        names = text.host_list(d.host for d in devices) if whose == "host" else words.some_of([*map(label, devices)], 4)
        listed.append(told(f"{names}  {model}", findings, devices))
    return sorted(listed, key=lambda entry: list(MAX_ENTRIES).index(entry.verdict))


def marked_message(finding: ShownFinding) -> str:
    return f"Acknowledged: {finding.message}" if finding.acknowledged else finding.message


def _in_full(finding: ShownFinding, now: datetime | None) -> str:
    said = marked_message(finding)
    if not now or finding.kind == "stale":
        return said
    return f"{said} Since {finding.since:%Y-%m-%d}, last seen {age((now - finding.seen_at).total_seconds())} ago."


def causes_line(audit: Audit) -> str:
    return "Devices by cause: " + ", ".join(f"{number:,} {cause}" for cause, number in audit.causes().items())


def skipped_lines(audit: Audit, everything: bool = False) -> Iterator[str]:
    """One for each check or family, with its commonest reasons."""
    for family, case_name in dict.fromkeys((source.family, source.case_name) for source in audit.skipped):
        sources = [source for source in audit.skipped if (source.family, source.case_name) == (family, case_name)]
        hosts = sorted({host for source in sources for host in source.hosts})
        reasons = [source.reason for source in sorted(sources, key=lambda source: -len(source.hosts))]
        why = words.some_of(reasons, len(reasons) if everything else 3)
        name = family if case_name == ALL_CASES else f"{family} {case_name}"
        yield f"Skipped {name} on {words.some_of(hosts, 3)}: {why}"


def coverage_line(audit: Audit) -> str:
    line = "Coverage: " + ", ".join(f"{number:,} {name}" for name, number in audit.coverage().items())
    damaged = len(audit.damaged_files)
    return f"{line}; incomplete, since {words.count(damaged, 'file')} could not be read" if damaged else line


def label(device: DeviceVerdict) -> str:
    if device.device_index is None and device.device_kind != "cpu":
        has_host = device.device_id.startswith(f"{device.host}:")
        return device.device_id if has_host else f"{device.host} {device.device_id}"
    return words.device_label(device.host, device.device_kind, device.device_index)


def print_entry(console: Console, entry: Entry, everything: bool, with_endings: bool = True) -> None:
    console.print(text.with_verdict(entry.verdict, entry.subject))
    shown = entry.findings[: None if everything else MAX_FINDINGS]
    lines = []
    for finding in shown:
        lines += [finding.message, *ending_line(finding)] if with_endings else [finding.message]
    if len(shown) < len(entry.findings):
        lines.append(f"and {words.count(len(entry.findings) - len(shown), 'more finding')}, which `--all` lists")
    if everything and len(names := [*map(label, entry.devices)] or _hosts_of(entry)) > 1:
        lines.append(f"This holds for {', '.join(names)}.")
    for line in lines:
        console.print(text.indented(text.plain(line)))


def print_damage_and_notes(console: Console, audit: Audit, everything: bool) -> None:
    console.print()
    for path, cause in list(audit.damaged_files.items())[: None if everything else MAX_FILES]:
        console.print(text.plain(f"Cannot read {path}: {cause}", "red"))
    for note in audit.notes:
        console.print(text.plain(note))


def ending_line(finding: ShownFinding) -> list[str]:
    """For what keeps a host out of service."""
    is_holding = finding.drains() or any(held.is_reset for each in finding.incidents for held in each.findings)
    others = 0 if finding.blames else len({each.part for each in finding.incidents}) - 1
    more = f", and {others:,} more on other parts" if others else ""
    return [f"Incident {finding.incident}{more}. {finding.ends_when}"] if is_holding else []


def _hosts_of(entry: Entry) -> list[str]:
    return [host for finding in entry.findings for host in getattr(finding, "hosts", ())]
