"""Prints an audit or the fleet's status in each format."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from orchestrator.cli.options import Format
from orchestrator.cli.output import print_damage, print_json, print_notes, print_records
from orchestrator.incidents.verdicts import Audit, Status
from orchestrator.report import status as status_report
from orchestrator.report.entries import marked_message
from orchestrator.report.text import new_console
from orchestrator.words import count, printable, some_of

if TYPE_CHECKING:  # `check` has no time to import it
    from orchestrator.state.review import Review


def print_audit(review: "Review", output: Format, everything: bool = False) -> None:
    if output is Format.table:
        from orchestrator.report.run import print_summary

        return print_summary(new_console(sys.stdout), review.audit, review.judged, everything)
    return print_verdicts(review.audit, review.rows_by_status(), output)


def print_verdicts(audit: Audit, rows_by_status: Mapping[str, int], output: Format) -> None:
    """As JSON or CSV."""
    if output is Format.json:
        coverage: dict[str, object] = {**audit.coverage()}
        coverage |= {"rows": rows_by_status}
        coverage |= {"skipped": [vars(source) for source in audit.skipped]} if audit.skipped else {}
        rest = {"coverage": coverage, "damaged_files": audit.damaged_files, "notes": audit.notes}
        print_json({"run_id": audit.run_id} | audit.as_json() | rest)
    else:
        records = [
            vars(device) | {"run_id": audit.run_id, "findings": " | ".join(f.message for f in device.findings)}
            for device in audit.devices
        ]
        print_records(records, ("run_id", "host", "accelerator", "device_id", "verdict", "findings"), output)
        print_notes(audit.notes)
    return print_damage(audit.damaged_files)


def print_status(fleet: Status, output: Format, everything: bool) -> None:
    if output is Format.table:
        return status_report.print_status(new_console(sys.stdout), fleet, everything)
    if output is Format.json:
        rest = {"coverage": fleet.coverage(), "damaged_files": fleet.damaged_files, "notes": fleet.notes}
        print_json({"now": fleet.now, "latest_run_id": fleet.run_id} | fleet.as_json() | rest)
    else:
        records = [vars(d) | {"findings": " | ".join(map(marked_message, d.findings))} for d in fleet.devices]
        columns = ("host", "accelerator", "device_id", "device_index", "serial", "verdict", "seen_at", "failures")
        print_records(records, (*columns, "findings"), output)
        print_notes(fleet.notes)
    return print_damage(fleet.damaged_files)


def print_undrain(fleet: Status, strict: bool, output: Format) -> None:
    _print_hosts(fleet.hosts_to_undrain(strict), output)
    print_damage(fleet.damaged_files)


def print_drain(audit: Audit, strict: bool, output: Format, with_reasons: bool = False) -> None:
    if with_reasons and output is Format.csv:
        records = [{"host": host, "reason": printable(f.message)} for host, f in audit.reasons_to_drain(strict).items()]
        print_records(records, ("host", "reason"), output)
    else:
        _print_hosts(audit.hosts_to_drain(strict), output)
    if spared := audit.hosts_spared(strict):
        shared = " ".join(f.message for f in audit.fleet if f.is_of_most and f.drains(strict) and not f.acknowledged)
        hosts = f"{count(len(spared), 'host')} ({some_of(spared)})"
        print_notes([f"Left out {hosts}, whose fault is the fleet's. {shared}"])
    print_notes(audit.notes)
    print_damage(audit.damaged_files)


def _print_hosts(hosts: list[str], output: Format) -> None:
    if output is Format.json:
        print_json(hosts)
    elif output is Format.csv:
        print_records([{"host": host} for host in hosts], ["host"], output)
    else:
        sys.stdout.writelines(f"{printable(host)}\n" for host in hosts)
