"""Pure: puts a host's rows and findings together as observations. It needs no DuckDB, so a check can use it.

A *summary* stands for some rows of one device. It has their columns, and also:
`sources` that looked at the device and `host_sources` that looked at its host; `began_at` and `at`; `is_stand_in`,
`on_cpu` and `is_loaded`; and the `sitting`, since a run that was resumed has looked at a host several times.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.checks.registry import built_in
from orchestrator.checks.under_load import SELF_TEST
from orchestrator.groups import grouped
from orchestrator.judge import row_findings
from orchestrator.model import (
    ANY_ANSWER,
    HEALTH,
    INVENTORY,
    UNCOUNTED,
    UNKNOWN_MODEL,
    Device,
    Finding,
    Inventory,
    Observation,
    source_of,
)
from orchestrator.store.schema import Row
from tasks.spec import GIB

MEMORY_COUNTERS = "the memory's counters"  # a source that both the `gpu` check and a benchmark's telemetry are
ANY_CPU = "CPU"  # the model of a host whose devices cannot be asked what they are
_RATE_KINDS = ("slow", "fading", "unsteady", "sensor")  # their source did run, and found nothing else


def observe_check(rows: Sequence[Row], devices: Iterable[Row] = (), **more: Any) -> Observation:
    """Of the rows of one check on one host. `devices` has the columns that name each, since a CPU may have no row."""
    described = [{**row, "sources": [source_of(row["family"], row["case_name"])]} for row in rows]
    flagged = [row for row in described if row["status"] not in ("ok", "skipped") or row_findings.is_stated(row)]
    if all(row["status"] == "skipped" for row in rows):
        unread = {"status": "unavailable", "message": "no source of this host could be read", "sources": [ANY_ANSWER]}
        flagged = [described[0] | unread]
    findings = [finding for row in flagged for finding in row_findings.findings_of(row)]
    if any(row["case_name"] == SELF_TEST for row in rows):  # which came after the log was read
        findings = [replace(finding, during_run=False) if finding.occurrence else finding for finding in findings]
    timed = [(finding, 0.0) for finding in findings]
    summaries, named = [_summary(row) for row in described], {row["device_id"] for row in rows}
    shared = {name: rows[0].get(name) for name in ("host", "measured_at", "withheld_devices")}
    unused = shared | {"family": HEALTH, "case_name": "", "status": "skipped", "sources": ()}
    summaries += [_summary(unused | dict(device)) for device in devices if device["device_id"] not in named]
    (observation,) = observe_host(summaries, timed, run_id=rows[0]["run_id"], origin="check")
    return replace(observation, **more)


def _summary(row: Row) -> Row:
    sources = [*row["sources"]] if row["status"] in ("ok", "wrong") else []
    if sources and (row["family"], row["case_name"]) == (HEALTH, "gpu"):
        sources.append(MEMORY_COUNTERS)
    is_hosts, at = row.get("subject") == "host" or not row_findings.is_of_device(row), row["measured_at"].timestamp()
    own = {"withheld_devices": UNCOUNTED} if row["accelerator"] == ANY_CPU else {}  # no driver was asked
    return {
        **row,
        **own,
        "sources": [] if is_hosts else sources,
        "host_sources": sources if is_hosts else [],
        "began_at": at,
        "at": at,
        "sitting": 0,
        "is_stand_in": row["family"] == INVENTORY and not row.get("device_kind"),
        "on_cpu": row.get("device_kind") == "cpu" or row["device_id"].endswith(":cpu"),
        "is_loaded": (row["family"], row["case_name"], row["status"]) == (HEALTH, SELF_TEST, "ok"),
        "details": row.get("details") if row["case_name"] == "kernel-log" else None,
    }


def observe_host(summaries: Sequence[Row], findings: Iterable[tuple[Finding, float]], **more: Any) -> list[Observation]:
    """One for each sitting. Each finding comes with the time of its last row, and goes with the last sitting that has
    that row or any of its sources."""
    sittings = [own for _, own in sorted(grouped(summaries, lambda summary: summary["sitting"]).items())]
    inventories, looks = [_inventory(own) for own in sittings], [_looked(own) for own in sittings]
    if len(sittings) > 1:  # one of them stands for the whole run, so that no device seems to come and go
        whole, fullest = _inventory(summaries), max(range(len(sittings)), key=lambda n: len(inventories[n].devices))
        for n, own in enumerate(inventories):
            if len(own.devices) < len(whole.devices) or own.devices[0].is_stand_in:
                inventories[n] = own._replace(withheld=UNCOUNTED)
        inventories[fullest] = inventories[fullest]._replace(devices=whole.devices, withheld=whole.withheld)
    placed: list[list[Finding]] = [[] for _ in sittings]
    for finding, at in findings:
        has_begun = [n for n, own in enumerate(sittings) if min(summary["began_at"] for summary in own) <= at]
        has_source = [n for n, look in enumerate(looks) if any(finding.sources & each for each in look.values())]
        placed[max([0, *has_begun, *has_source])].append(finding)
    merged = [_merged(own) for own in placed]
    everything = [finding for own in merged for finding in own]
    return [
        Observation(
            host=own[0]["host"],
            began_at=min(summary["began_at"] for summary in own),
            at=max(summary["at"] for summary in own),
            inventory=inventory,
            looked=_without_blinded(look, everything),
            findings=found,
            loaded=_loaded(own, everything),
            **_restarts(own),
            **more,
        )
        for own, inventory, look, found in zip(sittings, inventories, looks, merged, strict=True)
    ]


def _inventory(summaries: Sequence[Row]) -> Inventory:
    """A host that has only rows of its own gets a stand-in for a device."""
    described = [summary for summary in summaries if row_findings.is_of_device(summary)]
    devices = [
        _device(own, not described) for own in grouped(described or summaries, lambda s: s["device_id"]).values()
    ]
    devices.sort(key=lambda device: (device.index is None, device.index, device.device_id))
    withheld = min(summary.get("withheld_devices") or 0 for summary in summaries)
    ports = next((summary for summary in reversed(summaries) if summary.get("active_ports") is not None), {})
    rails = next((summary for summary in reversed(summaries) if summary.get("rails") is not None), {})
    is_declared = rails.get("rails") == 0 and ports.get("active_ports")  # or its ports are no rails
    return Inventory(
        tuple(devices),
        withheld or max(summary.get("withheld_devices") or 0 for summary in summaries),
        ports.get("active_ports"),
        ports.get("port_gbit_per_s"),
        None if is_declared else rails.get("rails"),
        tuple(filter(None, (rails.get("rails_down") or "").split(","))),
    )


def _device(summaries: Sequence[Row], is_stand_in: bool) -> Device:
    read = summaries[0] if len(summaries) == 1 else {k: v for s in summaries for k, v in s.items() if v is not None}
    memory = read.get("device_memory_bytes")
    if read["accelerator"] == UNKNOWN_MODEL and (numbered := re.search(r":(gpu|tpu)-(\d{1,9})$", read["device_id"])):
        read = {**read, "device_kind": numbered[1], "device_index": int(numbered[2])}  # it could not say so itself
    return Device(
        device_id=read["device_id"],
        accelerator=read["accelerator"],
        index=read.get("device_index"),
        kind=read.get("device_kind"),
        is_stand_in=is_stand_in or read["accelerator"] == UNKNOWN_MODEL or any(s["is_stand_in"] for s in summaries),
        is_cpu=read["on_cpu"],
        serial=read.get("serial"),
        pci_address=read.get("pci_address"),
        memory_gib=round(memory / GIB, 1) if memory else None,
        driver=read.get("driver_version"),
        firmware=read.get("firmware_version"),
        power_limit_w=read.get("power_limit_w"),
        pcie_generation=read.get("pcie_generation"),
        pcie_width=read.get("pcie_width"),
    )


def _looked(summaries: Sequence[Row]) -> dict[str, frozenset[str]]:
    looked: dict[str, frozenset[str]] = {}
    for summary in summaries:
        for key, sources in ((summary["device_id"], summary["sources"]), ("", summary["host_sources"])):
            if sources:
                looked[key] = looked[key].union(sources) if key in looked else frozenset(sources)
    return looked


def _without_blinded(looked: dict[str, frozenset[str]], findings: Sequence[Finding]) -> dict[str, frozenset[str]]:
    """A source that crashed, hung or was disturbed has passed nothing, whatever its other attempts gave."""
    for finding in findings:
        if finding.kind not in _RATE_KINDS and row_findings.is_blinding(finding):
            for key in looked.keys() & {"", finding.part.device_id, *finding.concerns}:
                looked[key] -= finding.sources
    return looked


def _loaded(summaries: Sequence[Row], findings: Sequence[Finding]) -> frozenset[str]:
    """Those whose load raised no failure, and was not disturbed. What a check says of them is judged by itself."""
    passive = {source_of(HEALTH, check.name) for check in built_in()}
    unfit = {
        finding.part.device_id
        for finding in findings
        if (finding.verdict == "fail" or finding.label == "other-process") and not finding.sources <= passive
    }
    return frozenset(summary["device_id"] for summary in summaries if summary["is_loaded"]) - unfit


def _restarts(summaries: Sequence[Row]) -> dict[str, Any]:
    for details in filter(None, (summary.get("details") for summary in summaries)):
        try:
            stored = json.loads(details)
            return {"boot_id": str(stored["boot_id"]), "restarted": tuple(map(str, stored["restarted"]))}
        except (ValueError, TypeError, KeyError):  # another tool's
            continue
    return {}


def _merged(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Those that say the same of one part become one, with the evidence of the worst."""

    def key(f: Finding) -> tuple[object, ...]:
        return f.part, f.cause, f.kind, f.label, f.verdict, f.is_common, f.signature, f.what, f.is_stated and f.sources

    merged = []
    for lead, *others in grouped(sorted(findings, key=lambda f: -(f.shortfall or 0)), key).values():
        for other in others:
            lead = replace(
                lead,
                sources=lead.sources | other.sources,
                concerns=tuple(sorted({*lead.concerns, *other.concerns})) if lead.concerns and other.concerns else (),
                extent={**other.extent, **lead.extent},
                to_beat={**other.to_beat, **lead.to_beat},
                events=lead.events + other.events,
                during_run=lead.during_run or other.during_run,
                occurrence=f"{lead.occurrence} {other.occurrence}".strip(),
                detail=_with_more(lead.detail, other.detail) if lead.is_stated else lead.detail,
            )
        merged.append(lead)
    return tuple(merged)


def _with_more(detail: str, more: str) -> str:
    return detail if more in detail or len(detail) > 600 else f"{detail.rstrip('.')}; {more}"
