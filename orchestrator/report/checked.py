"""What `check` found on one host, for the terminal or as one line for a scheduler."""

from collections.abc import Sequence

from rich.console import Console

from orchestrator.incidents.verdicts import Audit, ShownFinding
from orchestrator.model import VERDICTS
from orchestrator.report.entries import ending_line
from orchestrator.report.text import indented, plain, with_verdict
from orchestrator.words import count, printable, some_of


def print_checked(console: Console, audit: Audit, passed: Sequence[str]) -> None:
    """`passed` names the checks that looked and found nothing."""
    for finding in _findings(audit):
        console.print(with_verdict("acknowledged" if finding.acknowledged else finding.verdict, finding.message))
        for line in ending_line(finding):
            console.print(indented(plain(line)))
    if passed:
        console.print(with_verdict("pass", ", ".join(passed)))
    for source in audit.skipped:
        console.print(plain(f"Skipped {source.case_name}: {source.reason}"))
    for note in audit.notes:
        console.print(plain(note))
    console.print(plain(f"{_subject(audit)}: {audit.hosts[0].verdict}", "bold"))


def one_line(audit: Audit, verdict: str) -> str:
    """The verdict and the worst finding come first, since a reader may keep only 80 characters."""
    findings = [finding for finding in _findings(audit) if not finding.acknowledged]
    line = f"{verdict.upper()} {findings[0].message if findings else f'{_subject(audit)}.'}"
    if others := findings[1:]:
        line += f" Also: {_named(others)}."
    if known := [finding for finding in _findings(audit) if finding.acknowledged]:
        line += f" Acknowledged: {_named(known)}."
    if skipped := list(dict.fromkeys(source.case_name for source in audit.skipped)):
        line += f" Skipped: {', '.join(skipped)}."
    return printable(line.replace("|", "/"))  # Nagios takes what follows a bar for performance data


def _named(findings: Sequence[ShownFinding]) -> str:
    return some_of([f"{finding.part} ({finding.cause or finding.kind})" for finding in findings])


def _findings(audit: Audit) -> list[ShownFinding]:
    own = (finding for device in audit.devices for finding in device.findings if finding.scope == "device")
    return sorted(
        [*own, *audit.hosts[0].findings, *audit.fleet], key=lambda f: (f.acknowledged, VERDICTS.index(f.verdict))
    )


def _subject(audit: Audit) -> str:
    models = ", ".join(dict.fromkeys(device.accelerator for device in audit.devices))
    return f"{audit.hosts[0].host}, {count(len(audit.devices), 'device')} ({models})"
