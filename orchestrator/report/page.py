"""Writes the fleet's page: what needs doing, and the data from which its script draws any host or device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.causes import drasticness
from orchestrator.groups import grouped
from orchestrator.incidents.verdicts import Audit, DeviceVerdict, HostVerdict, ShownFinding, Status
from orchestrator.incidents.views import as_time
from orchestrator.model import VERDICTS, Device
from orchestrator.report import charts, fabric, tables
from orchestrator.report.entries import coverage_line, label, skipped_lines
from orchestrator.report.files import write_page
from orchestrator.report.rates import STEPS, Rates, rates_of
from orchestrator.report.status import REPAIR_STEPS, remarks
from orchestrator.report.text import host_list
from orchestrator.report.topology import picture_of
from orchestrator.state.overview import Overview
from orchestrator.words import naturally, part_name

MAX_RAIL_HOSTS, MAX_MATRICES = 256, 12
MAX_ENDED = 5  # incidents of a host
ROOM_FOR_MESSAGES = 2_000_000  # characters, which are shared out where a large fleet has very many


@dataclass
class Item:
    """A finding as the page lists it: once, with all that it holds for."""

    finding: ShownFinding
    devices: list[DeviceVerdict] = field(default_factory=list)
    number: int = 0  # by which the page's data names it

    @property
    def hosts(self) -> list[str]:
        return sorted({device.host for device in self.devices})

    @property
    def incident_ids(self) -> list[str]:
        copies = (f for device in self.devices for f in device.findings if f.message == self.finding.message)
        return list(dict.fromkeys(incident.id for copy in copies for incident in copy.incidents))

    @property
    def heading(self) -> str:
        return "acknowledged" if self.finding.acknowledged else self.finding.action


def write_report(path: Path, overview: Overview) -> None:
    audit, judged, verdicts = overview.review.audit, overview.review.judged, overview.verdicts
    status = verdicts if isinstance(verdicts, Status) else None
    rates, items, intervals = rates_of(judged, overview.earlier, verdicts), _items(verdicts), judged.intervals()
    measured, series = rates.of_run, set(intervals.series)
    picked = sorted(audit.devices, key=lambda d: not any(name in f.message for f in d.findings for name in series))
    labels = {(d.host, d.device_id): label(d) for d in picked if d.verdict in ("fail", "warn")}
    repairs = {host.host: host.repair for host in status.hosts if host.repair} if status else {}
    write_page(
        path,
        "fleet.html",
        run=judged.run,
        audit=audit,
        verdicts=verdicts,
        status=status,
        families=list(dict.fromkeys(measured.sort_values("measured_at").family)),
        coverage=coverage_line(audit),
        notes=[*skipped_lines(audit), *dict.fromkeys([*audit.notes, *verdicts.notes])],
        remarks=list(remarks(status)) if status else [],
        to_do=grouped(items, lambda item: item.heading),
        longest_message=max(ROOM_FOR_MESSAGES // max(len(items), 1), 120),
        repair_of=lambda item: list(_repair_lines(item, repairs)) if status else [],
        data=_data(overview, items, rates),
        steps=STEPS,
        marks=fabric.MARKS,
        grids=fabric.grids(audit, measured[measured.subject == "link"], MAX_RAIL_HOSTS, MAX_MATRICES),
        topology=picture_of(verdicts, overview.fleet.topology if overview.fleet else overview.review.topology),
        spread=tables.spread(measured, judged.headlines),
        side_by_side=tables.side_by_side(judged.headlines),
        sweep=charts.sweeps(measured),
        ladder=tables.kernel_ladder(measured),
        speedups=tables.speedups(measured),
        training=tables.training(measured),
        burn_in=list(charts.burn_in(intervals, labels)),
        cases=tables.all_cases(measured),
    )


def _items(verdicts: Audit) -> list[Item]:
    """A device has its own copy of a finding that others share, with the same message. Hosts that have been silent
    for as long are listed as one, lest they bury all else."""

    def key(host: str, finding: ShownFinding) -> tuple[object, ...]:
        is_joint = finding.scope == "fleet" or finding.kind == "stale"
        return "" if is_joint else host, finding.message, finding.acknowledged

    whole = {key("", finding): finding for finding in verdicts.fleet}
    shared = whole | {key(host.host, finding): finding for host in verdicts.hosts for finding in host.findings}
    items: dict[tuple[object, ...], Item] = {}
    for device in verdicts.devices:
        for finding in device.findings:
            own = key(device.host, finding)
            items.setdefault(own, Item(shared.get(own, finding))).devices.append(device)
    return [replace(item, number=n) for n, item in enumerate(sorted(items.values(), key=_most_urgent_first))]


def _most_urgent_first(item: Item) -> tuple[object, ...]:
    finding = item.finding
    return finding.acknowledged, VERDICTS.index(finding.verdict), -drasticness(finding.action)


def _repair_lines(item: Item, repairs: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    hosts = item.hosts
    for step, own in grouped((host for host in hosts if host in repairs), lambda host: repairs[host]["step"]).items():
        said, last = REPAIR_STEPS.get(step, f"At the step {step} of `repair`"), repairs[own[0]]
        outcome = f" ({last['outcome']})" if last["outcome"] not in (None, "done") else ""
        note = f": {last['note'].rstrip('.')}" if last["note"] else ""
        yield (
            f"{said}: {host_list(own)}." if hosts[1:] else f"{said}, since {last['at']:%Y-%m-%d %H:%M}{outcome}{note}."
        )
    if item.finding.drains() and not item.finding.acknowledged and repairs.keys().isdisjoint(hosts):
        yield "`repair` has taken no step."


def _data(overview: Overview, items: list[Item], rates: Rates) -> dict[str, Any]:
    """What fleet.js reads."""
    identities, numbers = overview.identities(), dict[tuple[str, str], list[int]]()
    for item in items:
        for device in item.devices:
            numbers.setdefault((device.host, device.device_id), []).append(item.number)

    def card(host: str, device: Device, verdict: str) -> dict[str, Any]:
        place = host, device.device_id
        fields = {
            "id": device.device_id,
            "name": part_name(device.kind, device.index, device.device_id),
            "index": device.index,
            "model": device.accelerator,
            "verdict": verdict,
            "serial": device.serial,
            "pci": device.pci_address,
            "firmware": device.firmware,
            "driver": device.driver,
            "items": numbers.get(place),
            "rates": rates.lines.get(place),
            "map": rates.distances.get(place),
        }
        return {name: value for name, value in fields.items() if value is not None}

    cards: dict[str, list[dict[str, Any]]] = {}
    for d in sorted(overview.verdicts.devices, key=lambda d: (d.device_index is None, d.device_index, d.device_id)):
        known = identities.get((d.host, d.device_id), Device(d.device_id, d.accelerator))
        cards.setdefault(d.host, []).append(card(d.host, known, d.verdict))
    present = {device.device_id for device in overview.verdicts.devices}
    for (host, device_id), known in identities.items():
        if overview.fleet and host in cards and not known.is_stand_in and device_id not in present:
            cards[host].append(card(host, known, "removed"))
    hosts = [
        {"name": host.host, "verdict": host.verdict, "cards": cards[host.host], "ended": _ended(overview, host)}
        | {"rates": rates.lines.get((host.host, ""), [])}
        for host in sorted(overview.verdicts.hosts, key=lambda host: naturally(host.host))
    ]
    return {"hosts": hosts, "works": rates.works, "views": rates.views, "steps": STEPS}


def _ended(overview: Overview, host: HostVerdict) -> list[dict[str, str]]:
    """The latest first."""
    incidents = overview.fleet.hosts[host.host].incidents if overview.fleet else []
    ended = [
        {"id": each.id, "device": each.part.device_id, "part": each.part.name, "verdict": each.first.verdict}
        | {"what": each.first.what.partition(";")[0].replace("`", ""), "how": each.ended_by}
        | {"from": f"{as_time(each.opened.at):%Y-%m-%d %H:%M}", "to": f"{as_time(each.ended.at):%Y-%m-%d %H:%M}"}
        for each in incidents
        if each.ended
    ]
    return sorted(ended, key=lambda each: each["to"], reverse=True)[:MAX_ENDED]
