"""From the fleet's incidents to the verdicts of one run, of one check, or of the fleet now."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from orchestrator.groups import grouped
from orchestrator.incidents import grouping, repeats
from orchestrator.incidents.fleet import Fleet
from orchestrator.incidents.fleet_wide import model_of, trouble_of
from orchestrator.incidents.grouping import Group
from orchestrator.incidents.history import History
from orchestrator.incidents.verdicts import (
    Audit,
    DeviceStatus,
    DeviceVerdict,
    FleetFinding,
    HostStatus,
    HostVerdict,
    ShownFinding,
    Status,
)
from orchestrator.model import UPLINKS, VERDICTS, Device, Incident, host_id, worst_of
from orchestrator.units import in_unit
from orchestrator.words import count, part_name, parts_named


class _Shown(NamedTuple):
    """What a view takes of one host."""

    host: History
    device_ids: Collection[str]
    incidents: Sequence[Incident]


def of_run(fleet: Fleet, run_id: str) -> Audit:
    """What the run itself showed. The fleet must have been folded up to that run, and no further."""
    shown = []
    for host in (host for host in fleet.hosts.values() if run_id in host.devices_in):
        own = [each for each in host.open_incidents if run_id in host.runs_showing.get(each, ())]
        shown.append(_Shown(host, host.devices_in[run_id].union(each.part.device_id for each in own), own))
    return _audit(run_id, shown)


def of_check(fleet: Fleet, name: str, run_id: str) -> Audit:
    """All that is open on the host, but for devices that were left out. What most of the fleet shares only warns, so
    that one cause does not fail every prolog."""
    host = fleet.history_of(name)
    left_out = {i for i, card in host.roster.cards.items() if i not in host.devices_in[run_id] and not card.is_missing}
    if host.log[-1].inventory.withheld <= 0:  # none on purpose: this check could not see them
        left_out = set()
    own = [each for each in host.open_incidents if _device_of(host, each) not in left_out]
    return _audit(run_id, [_Shown(host, host.roster.cards.keys() - left_out, own)], shared_only_warns=True)


def of_fleet(fleet: Fleet, run_id: str, max_age_s: float, names: Collection[str] | None = None) -> Status:
    hosts = [host for name, host in fleet.hosts.items() if names is None or name in names]
    audit = _audit(run_id, [_Shown(h, h.roster.cards, h.open_incidents) for h in hosts])
    rates = {host.name: _latest_rates(host) for host in hosts}
    devices = [_device_status(each, fleet.hosts[each.host], rates[each.host]) for each in audit.devices]
    devices.sort(key=lambda d: (VERDICTS.index(d.verdict), d.host, d.device_index or 0, d.device_id))
    states = [_host_status(each, fleet.hosts[each.host], fleet.now, max_age_s) for each in audit.hosts]
    states.sort(key=lambda host: (VERDICTS.index(host.verdict), host.host))
    return Status(run_id=run_id, devices=devices, hosts=states, fleet=audit.fleet, now=as_time(fleet.now))


def as_time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _device_of(host: History, incident: Incident) -> str | None:
    return host.roster.successor_of(incident.part.device_id) if incident.has_left else incident.part.device_id


def _audit(run_id: str, shown: Sequence[_Shown], shared_only_warns: bool = False) -> Audit:
    devices: dict[str, dict[str, Device]] = {}
    groups: dict[str, list[Group]] = {}
    for host, device_ids, incidents in shown:
        devices[host.name] = {i: card.device for i, card in host.roster.cards.items() if i in device_ids}
        groups[host.name] = grouping.groups_of(host, incidents) if incidents else []
    writer = _Writer(devices)
    shared = [(host, group) for host, _, _ in shown for group in groups[host.name] if _is_fleets(group)]
    if shared_only_warns:
        shared = [(host, _as_warning(group) if group.is_shared else group) for host, group in shared]
    troubles = grouped(shared, lambda each: _fleet_trouble(*each))
    fleet = [writer.of_fleet([group for _, group in own]) for own in troubles.values()]
    of_hosts = {name: writer.of_host([g for g in own if not _is_fleets(g)]) for name, own in groups.items()}
    judged = [
        _verdict(name, device, writer.findings.get((name, i), []))
        for name, own in devices.items()
        for i, device in own.items()
    ]
    sizes = {host.name: host.expected.get("devices", 1) for host, _, _ in shown}
    for whole in [d for d in judged if d.device_id == host_id(d.host) and len(devices[d.host]) == 1]:
        # A host that has never shown its cards stands for as many as `expect` gives it.
        judged += [replace(whole, device_id=f"{whole.host}:missing-{n + 1}") for n in range(1, sizes[whole.host])]
    judged.sort(key=_worst_first)
    hosts = [
        HostVerdict(name, own[0].verdict, of_hosts[name]) for name, own in grouped(judged, lambda d: d.host).items()
    ]
    return Audit(run_id=run_id, devices=judged, hosts=hosts, fleet=fleet)


def _is_fleets(group: Group) -> bool:
    return group.is_shared or bool(group.incident.blame)


def _as_warning(group: Group) -> Group:
    return replace(group, finding=replace(group.finding, verdict="warn"))


def _fleet_trouble(host: History, group: Group) -> object:
    if group.incident.blame:
        return group.items[0].category
    return group.finding.is_common and model_of(host, group.finding), trouble_of(group.finding), group.items[0].category


class _Writer:
    """Words each group once, and notes it in `findings` for each device that it holds for."""

    def __init__(self, devices: Mapping[str, dict[str, Device]]) -> None:
        self._devices = devices
        self.findings: dict[tuple[str, str], list[ShownFinding]] = defaultdict(list)

    def of_fleet(self, groups: Sequence[Group]) -> FleetFinding:
        typical = max(grouped(groups, lambda group: group.trouble).values(), key=len)
        lead, hosts = typical[len(typical) // 2], sorted({group.finding.part.host for group in groups})
        where = f" of {count(len(hosts), 'host')}" if len(hosts) > 1 else ", as on most hosts"
        lead_in = f"On {lead.finding.part.host}, " if len(hosts) > 1 else "Evidence: "
        if blame := lead.incident.blame:
            where = f", which {len(blame.hosts):,} hosts share" if len(blame.hosts) > 1 else ""
            lead_in = "Evidence: " if lead.finding.blames else f"On {lead.finding.part.host} {self._name(lead)}, "
        return FleetFinding(**vars(self._told(lead, groups, "fleet", where, lead_in)), hosts=hosts)

    def of_host(self, groups: Sequence[Group]) -> list[ShownFinding]:
        """Gives those that are not of one device."""
        told = []
        for alike in grouping.alike(groups):
            scope = "host" if len(alike) > 1 or not alike[0].finding.part.device_id else "device"
            lead_in = f"On {self._name(alike[0])}, " if len({*map(self._name, alike)}) > 1 else "Evidence: "
            told.append(self._told(alike[0], alike, scope, "", lead_in))
        return sorted((each for each in told if each.scope == "host"), key=_open_first)

    def _told(self, lead: Group, groups: Sequence[Group], scope: str, of_hosts: str, lead_in: str) -> ShownFinding:
        finding, part = lead.finding, parts_named(map(self._name, groups))
        subject, blame = part, lead.incident.blame
        if blame:
            subject = " or ".join(each.label for each in blame.parts)
            part = " or ".join(each.label if each.kind == UPLINKS else each.name for each in blame.parts)
        told = ShownFinding(
            **{name: getattr(finding, name) for name in ("kind", "family", "case_name", "action")},
            message=f"{subject}{of_hosts}: {finding.advice}. {lead_in}{finding.evidence.rstrip('.')}.",
            cause=finding.label,
            part=part,
            scope=scope,
            acknowledged=bool(lead.incident.acknowledged_by),
            is_of_most=lead.is_shared,
            blames=blame.parts if blame else (),
            **_own_fields(lead, groups),
        )
        for group in groups:  # each device keeps its own verdict, so that none is blamed for another
            own = told if len(groups) == 1 else replace(told, **_own_fields(group, [group]))
            for device_id in self._unfit(group):
                self.findings[group.finding.part.host, device_id].append(own)
        return told

    def _unfit(self, group: Group) -> list[str]:
        """A card that has never given its id gets a place of its own. What concerns a host makes its devices unfit."""
        finding, devices = group.finding, self._devices[group.finding.part.host]
        if finding.part.device_id in devices:
            return [finding.part.device_id]
        if (finding.cause, finding.part.name) == ("missing", "devices"):
            model = next(iter(devices.values())).accelerator
            names = [
                f"{finding.part.host}:missing" + (f"-{n + 1}" if n else "") for n in range(int(finding.extent[""]))
            ]
            devices.update({name: Device(name, model, is_stand_in=True) for name in names})
            return names
        concerned = {each for item in group.items for each in (item.finding.part.device_id, *item.finding.concerns)}
        return [each for each in devices if finding.concerns and each in concerned] or list(devices)

    def _name(self, group: Group) -> str:
        part = group.finding.part
        device = self._devices[part.host].get(part.device_id)
        return part_name(device.kind, device.index, device.device_id) if device else part.name or part.device_id


def _own_fields(lead: Group, groups: Sequence[Group]) -> dict[str, Any]:
    incidents = list(dict.fromkeys(item.incident for group in groups for item in group.items))
    opened, seen = min((each.opened for each in incidents), key=lambda m: m.at), max(each.seen for each in incidents)
    first = lead.incident
    return {
        "verdict": worst_of(group.finding.verdict for group in groups),
        "cases": lead.cases,
        "shortfall": lead.finding.shortfall,
        "incident": first.blame.incident if first.blame else first.id,
        "ends_when": lead.ends_when,
        "since": as_time(opened.at),
        "since_run": opened.run_id,
        "seen_at": as_time(seen.at),
        "run_id": seen.run_id,
        "incidents": incidents,
    }


def _open_first(finding: ShownFinding) -> tuple[object, ...]:
    return finding.acknowledged, VERDICTS.index(finding.verdict), finding.scope == "fleet"


def _verdict(host: str, device: Device, findings: list[ShownFinding]) -> DeviceVerdict:
    findings.sort(key=_open_first)
    verdict = findings[0].verdict if findings and not findings[0].acknowledged else "pass"
    return DeviceVerdict(host, device.accelerator, device.device_id, device.index, verdict, findings, device.kind)


def _worst_first(device: DeviceVerdict) -> tuple[object, ...]:
    # A finding with no shortfall, such as a wrong result, is worse than any slowness if it fails, and milder if not.
    worst = max((f.shortfall or float(f.verdict == "fail") for f in device.findings), default=0)
    return VERDICTS.index(device.verdict), -round(worst, 2), device.host, device.device_index or 0, device.device_id


def _latest_rates(host: History) -> dict[str, dict[str, dict[str, Any]]]:
    """By device id and family."""
    rates: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for seen in host.log:
        for family, case_name, unit, values in seen.headlines:
            for device, value in zip(seen.inventory.devices, values, strict=True):
                if value is not None:
                    case = {"family": family, "case_name": case_name, "unit": unit}
                    rates[device.device_id][family] = case | {"value": in_unit(value, unit)}
    return rates


def _failures(incidents: Sequence[Incident]) -> int:
    """To fail with the whole fleet counts only as a first time."""
    failed = [each for each in incidents if each.failed]
    return max(len(repeats.failures(failed)), 1) if failed else 0


def _device_status(verdict: DeviceVerdict, host: History, rates: Mapping[str, Mapping[str, Any]]) -> DeviceStatus:
    card = host.roster.cards.get(verdict.device_id)
    own = [each for each in host.incidents if each.part.device_id in ("", verdict.device_id)]
    return DeviceStatus(
        **vars(verdict),
        serial=card.device.serial if card else None,
        seen_at=as_time(card.seen_at) if card and card.seen_at else None,
        measured_at=as_time(card.measured_at) if card and card.measured_at else None,
        failures=_failures(own),
        rates=list(rates.get(verdict.device_id, {}).values()),
    )


def _host_status(verdict: HostVerdict, host: History, now: float, max_age_s: float) -> HostStatus:
    cards = [card for card in host.roster.cards.values() if not card.is_missing] or host.roster.cards.values()
    seen_at = min((card.seen_at for card in cards if card.seen_at), default=None)
    measured_at = min((card.measured_at for card in cards if card.measured_at), default=None)
    was_drained = any(host.name in decision.drained for decision in host.decisions)
    return HostStatus(
        **vars(verdict),
        seen_at=as_time(seen_at) if seen_at else None,
        age_s=max(now - seen_at, 0) if seen_at else None,
        rates_age_s=max(now - measured_at, 0) if measured_at else None,
        is_silent=any(each.cause == "stale" for each in host.incidents),
        has_old_rates=bool(measured_at and now - measured_at > max_age_s),
        failures=max(_failures(host.incidents), was_drained),
        has_warned=any(each.first.verdict == "warn" for each in host.incidents),
    )
