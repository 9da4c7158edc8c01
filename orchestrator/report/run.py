"""A run's audit on the terminal: the headline rates, the devices that need attention, and the coverage."""

from collections.abc import Sequence

from rich.console import Console

from orchestrator import units, words
from orchestrator.groups import grouped
from orchestrator.incidents.verdicts import Audit
from orchestrator.judge.headlines import Work
from orchestrator.judge.run import JudgedRun
from orchestrator.report import text
from orchestrator.report.entries import (
    MAX_ENTRIES,
    MAX_FILES,
    Entry,
    causes_line,
    coverage_line,
    entries,
    label,
    print_damage_and_notes,
    print_entry,
    skipped_lines,
)

MAX_MODELS = 4
_OF_ONE = ("family", "best case", "rate", "", "of peak")
_OF_SEVERAL = ("family", "best case", "median", "", "of peak", "slowest")


def print_summary(console: Console, audit: Audit, judged: JudgedRun, everything: bool = False) -> None:
    _print_rates(console, judged.headlines)
    if judged.has_links:
        from orchestrator.report import fabric  # with pandas, which a run without links need not wait for

        fabric.print_grids(console, audit, judged.measurements(fabric.COLUMNS, "subject = 'link'"), everything)
    is_cut = _print_entries(console, audit, everything)
    print_damage_and_notes(console, audit, everything)
    if is_cut or (len(audit.damaged_files) > MAX_FILES and not everything):
        console.print(text.plain("`audit --all` lists everything, and `audit --drain` the hosts to drain."))
    if sum(audit.causes().values()) > MAX_ENTRIES["pass"]:
        console.print(text.plain(causes_line(audit)))
    for line in (*skipped_lines(audit, everything), coverage_line(audit)):
        console.print(text.plain(line))
    tally = ", ".join(f"{number:,} {verdict}" for verdict, number in audit.counts().items() if number)
    console.print(text.plain(f"Run {audit.run_id}: {words.count(len(audit.devices), 'device')}: {tally}", "bold"))


def _print_entries(console: Console, audit: Audit, everything: bool) -> bool:
    """Says whether any were left out."""
    is_cut, told = False, entries(audit)
    passed = [device for device in audit.devices if not device.findings]
    if len(passed) > MAX_ENTRIES["pass"] and not everything:
        told.append(Entry("pass", words.count(len(passed), "device"), [], passed))
    else:
        told += [Entry("pass", f"{label(device)}  {device.accelerator}", [], [device]) for device in passed]
    for verdict in MAX_ENTRIES:
        listed = [entry for entry in told if entry.verdict == verdict]
        most = len(listed) if everything else MAX_ENTRIES[verdict]
        for entry in listed[:most]:
            print_entry(console, entry, everything, with_endings=len(listed) <= most)
        if rest := {(device.host, device.device_id): None for entry in listed[most:] for device in entry.devices}:
            hosts = words.some_of(list(dict.fromkeys(host for host, _ in rest)))
            console.print(text.with_verdict(verdict, f"{words.count(len(rest), 'more device')}, on {hosts}"))
        is_cut |= len(listed) > most
    return is_cut


def _print_rates(console: Console, headlines: Sequence[Work]) -> None:
    models = grouped(headlines, lambda work: work.accelerator)
    sizes = {model: max(work.devices for work in works) for model, works in models.items()}
    for model in sorted(models, key=lambda model: (not model, -sizes[model], model))[:MAX_MODELS]:
        console.print(text.plain(f"{sizes[model]:,} × {model}" if model else "Between hosts", "bold"))
        headers = _OF_SEVERAL if sizes[model] > 1 else _OF_ONE
        lines = [_rate_line(work)[: len(headers)] for work in models[model]]
        table = text.new_table(headers, lines, right=("median", "rate", "of peak", "slowest"))
        console.print(text.indented(table))
        console.print()
    if len(models) > MAX_MODELS:
        console.print(text.plain(f"`report` has the rates of {words.count(len(models) - MAX_MODELS, 'more model')}.\n"))


def _rate_line(work: Work) -> tuple[str, ...]:
    share = words.share(work.share, work.peak_is_estimate)
    median, slowest = (units.figure(rate, work.unit) for rate in (work.median, work.lowest))
    return work.family, work.case_name, median, work.unit, share, slowest
