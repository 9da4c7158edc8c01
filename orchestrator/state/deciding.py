"""Turns `ack`, `resolve` and `accept` into decisions, from the incidents that are open at that moment."""

import getpass
import os
import secrets
from collections.abc import Sequence
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.incidents.fleet import Fleet
from orchestrator.incidents.named import named
from orchestrator.incidents.verdicts import DeviceStatus, ShownFinding, Status
from orchestrator.incidents.views import as_time
from orchestrator.model import DAY_S, HEALTH, Decision, Incident, Observation, host_id
from orchestrator.plan.host_lists import expand, fold_hosts, is_glob, matches_any, names_of
from orchestrator.plan.overrides import Overrides
from orchestrator.state.catch_up import Observer
from orchestrator.state.memory import Memory
from orchestrator.state.now import MAX_AGE_S, fleet_now, remember, status_of
from orchestrator.store.dataset import Dataset
from orchestrator.store.decisions import load_decisions, record
from orchestrator.store.runs import Catalog, Run
from orchestrator.words import device_label, is_device, some_of

ACK_LASTS_S = 30 * DAY_S


def acknowledge(
    memory: Memory, target: str, reason: str, kind: str | None, until: float | None, overrides: Overrides
) -> Decision:
    if until and until <= memory.now:
        raise UsageError(f"--until {as_time(until):%Y-%m-%d %H:%M} UTC has passed: give a later date")
    return _about_incidents("ack", memory, target, reason, kind, overrides, until=until or memory.now + ACK_LASTS_S)


def resolve(memory: Memory, target: str, reason: str, kind: str | None, overrides: Overrides) -> Decision:
    return _about_incidents("resolve", memory, target, reason, kind, overrides)


def remove_ack(dataset: Dataset, ack_id: str, reason: str, now: float) -> None:
    if ack_id not in (decision.id for decision in load_decisions(dataset)[0] if decision.type == "ack"):
        raise UsageError(f"{dataset.location} has no acknowledgement {ack_id!r}: `ack --list` lists them")
    record(dataset, _decision("removal", now, reason, ack_id=ack_id))


def _about_incidents(
    type_: str, memory: Memory, target: str, reason: str, kind: str | None, overrides: Overrides, **more: Any
) -> Decision:
    """An incident's id stands for the symptoms that are shown with it on its part."""
    fleet = fleet_now(memory, overrides)
    status, verb = status_of(memory, fleet), {"ack": "acknowledge"}.get(type_, type_)
    wanted = target.strip().lower()
    found = [f for device in status.devices for f in device.findings if _is_called(f, wanted)]
    if not found and any(each.id == wanted for each in fleet.incidents()):
        raise UsageError(f"the incident {wanted} has ended, so there is nothing to {verb}")
    found = found or [finding for device in _devices_named(target, status, fleet) for finding in device.findings]
    found = [finding for finding in found if type_ == "ack" or finding.kind != "stale"]  # no one repairs silence
    chosen = [
        each for f in found for each in f.incidents if not kind or kind.lower() in _kinds_of(each, f.kind, f.cause)
    ]
    if not chosen:
        kinds = f", only {some_of(sorted({finding.kind for finding in found}))}" if found else ""
        raise UsageError(f"{target} has no finding{f' of the kind {kind!r}' if kind else ''} to {verb}{kinds}")
    incidents = tuple(name for each in dict.fromkeys(chosen) for name in named(each))
    orders = {name.part.host: fleet.history_of(name.part.host).last.order for name in incidents}
    decision = _decision(type_, memory.now, _given(reason), target=target, incidents=incidents, orders=orders, **more)
    record(memory.dataset, decision)
    return decision


def _is_called(finding: ShownFinding, name: str) -> bool:
    """By an incident's id, or by the name of a shared part."""
    of_parts = (text.lower() for part in finding.blames for text in (part.name, part.label))
    return name in (finding.incident, *(each.id for each in finding.incidents), *of_parts)


def _kinds_of(incident: Incident, *shown: str | None) -> set[str | None]:
    return {incident.cause, incident.first.kind, incident.first.label, *shown}


def _devices_named(target: str, status: Status, fleet: Fleet) -> list[DeviceStatus]:
    """A card that has been taken out stands for the one in its place."""
    successors = {
        (host.name, host.roster.successor_of(card.device.device_id))
        for host in fleet.hosts.values()
        for card in host.roster.former
        if is_device(target, host.name, card.device.device_id, None, card.device.serial)
    }
    devices = [d for d in status.devices if is_device(target, d.host, d.device_id, d.device_index, d.serial)]
    devices = devices or [device for device in status.devices if (device.host, device.device_id) in successors]
    devices = devices or [
        device for device in status.devices if matches_any(names_of(device.host), expand([target]) or [target])
    ]
    if not devices:
        raise UsageError(f"{target!r} is no host, device or open incident: `status --format json` lists them")
    return devices


def accept(
    memory: Memory,
    reason: str,
    run_id: str | None = None,
    hosts: Sequence[str] = (),
    accelerators: Sequence[str] = (),
    devices: Sequence[str] = (),
) -> Decision:
    """Makes a run the new normal of the chosen devices, and retires hosts that it lacks."""
    reason, observer, fleet = _given(reason), Observer(memory), fleet_now(memory, Overrides())
    status, catalog = status_of(memory, fleet, hosts), observer.catalog
    narrowed = [device for device in status.devices if matches_any([device.accelerator], accelerators)]
    narrowed = [device for device in narrowed if not devices or _is_among(device, devices)]
    run = catalog.find(run_id) if run_id else _latest_for(catalog, {device.host for device in narrowed}, status)
    observations = observer.judge(run, Overrides())[1]
    present = _answering(observations)
    chosen = [device for device in narrowed if (device.host, device.device_id) in present]
    failing = set() if devices else _with_own_failures(status, hosts)
    left_out = [device for device in chosen if (device.host, device.device_id) in failing]
    pairs = {(device.host, device.device_id) for device in chosen} - failing
    accepted = {host for host, _ in pairs}
    pairs |= present & {(host, host_id(host)) for host in accepted}

    came_later = {host for later in _after(run, catalog.everything) for host in later.hosts.values()}
    lacking = set() if devices else {device.host for device in narrowed} - {host for host, _ in present}
    # A list that takes in hosts of the run chooses whose rates to accept, and sends none away.
    retired = [host for host in sorted(lacking - came_later) if _may_retire(host, status, bool(hosts) and not chosen)]
    if not (accepted or retired):
        raise UsageError(_why_nothing(run, left_out, lacking if hosts else set()))
    decision = _decision(
        "accept",
        memory.now,
        reason,
        runs=({} if devices else _losses(fleet, hosts, accepted)) | ({run.run_id: frozenset(pairs)} if pairs else {}),
        devices_only=bool(devices),
        retired=tuple(retired),
        orders={host: fleet.history_of(host).last.order for host in retired},
        left_out=_labels(left_out, accepted),
        drained=tuple(sorted(accepted & {*status.hosts_to_drain(), *status.hosts_spared()})),
    )
    record(memory.dataset, decision)
    memory.decide(decision)
    # The accepted run may have been pruned from a log, and the runs after it were judged against an older past.
    logged = {(each.host, each.run_id) for log in memory.observations.values() for each in log}
    memory.add(each for each in observations if (each.host, each.run_id) not in logged)
    observer.observe({later: accepted for later in _after(run, catalog.runs) if accepted})
    memory.save()
    return decision


def _after(run: Run, runs: Sequence[Run]) -> Sequence[Run]:
    return runs[runs.index(run) + 1 :] if run in runs else []


def _losses(fleet: Fleet, hosts: Sequence[str], accepted: set[str]) -> dict[str, frozenset[tuple[str, str]]]:
    """The checks that first missed a part of a host that is named outright, since the run may be older than they."""
    named_hosts = [fleet.hosts[name] for name in accepted if _is_named_outright(name, hosts)]
    return {
        incident.opened.run_id: frozenset([(host.name, host_id(host.name))])
        for host in named_hosts
        for incident in host.open_incidents
        if incident.first.kind == "missing"
        if any(each.run_id == incident.opened.run_id and each.origin == "check" for each in host.log)
    }


def _answering(observations: Sequence[Observation]) -> set[tuple[str, str]]:
    return {
        (each.host, device.device_id)
        for each in observations
        for device in each.inventory.devices
        if device.device_id in each.looked
        or "" in each.looked
        or any(f.part.device_id == device.device_id and f.verdict == "fail" for f in each.findings)
    }


def _is_among(device: DeviceStatus, names: Sequence[str]) -> bool:
    listed = (name for text in names for name in text.split(","))
    return any(is_device(name, device.host, device.device_id, device.device_index, device.serial) for name in listed)


def _is_named_outright(host: str, hosts: Sequence[str]) -> bool:
    names = [name for name in expand(hosts) if not is_glob(name)]
    return bool(names) and matches_any(names_of(host), names)


def _with_own_failures(status: Status, hosts: Sequence[str]) -> set[tuple[str, str]]:
    """Whoever accepts a change of the whole fleet may not know of them. A missing card counts against its host."""
    own = [
        (d, finding) for d in status.devices for finding in d.findings if finding.scope != "fleet" and finding.drains()
    ]
    short = {device.host for device, finding in own if finding.kind == "missing"}
    failing = [device for device, _ in own] + [device for device in status.devices if device.host in short]
    return {(device.host, device.device_id) for device in failing if not _is_named_outright(device.host, hosts)}


def _labels(left_out: Sequence[DeviceStatus], accepted: set[str]) -> tuple[str, ...]:
    labels = (device_label(d.host, d.device_kind, d.device_index) if d.host in accepted else d.host for d in left_out)
    return tuple(dict.fromkeys(labels))


def _why_nothing(run: Run, left_out: Sequence[DeviceStatus], lacking: set[str]) -> str:
    if left_out:
        return "each chosen device has a failure of its own: to accept it too, name it with --host or --device"
    why = f"; {some_of(sorted(lacking))} gave a wrong result lately, or was seen later" if lacking else ""
    return f"run {run.run_id} has none of the chosen devices, and no host can be retired{why}"


def _latest_for(catalog: Catalog, names: set[str], status: Status) -> Run:
    """The latest finished one that was meant to cover any of those hosts that still answer."""
    names = names - {host.host for host in status.hosts if host.is_silent}
    measured = [run for run in catalog.runs if list(run.families) != [HEALTH] and not run.is_scan]
    whole = [run for run in measured if not run.is_unfinished]
    for run in reversed(whole or catalog.runs):
        is_meant = run.manifest and any(matches_any([name], run.plan.get("hosts", ())) for name in names)
        if is_meant or not names.isdisjoint(run.hosts.values()):
            return run
    latest = catalog.find(None)
    return next((run for run in reversed(catalog.everything) if not names.isdisjoint(run.hosts.values())), latest)


def _may_retire(name: str, status: Status, is_named: bool) -> bool:
    """A drained host takes no part in runs either, so one that has failed leaves only if it is named."""
    (host,) = (host for host in status.hosts if host.host == name)
    findings = [finding for device in status.devices if device.host == name for finding in device.findings]
    is_gone = host.age_s is None or host.age_s > MAX_AGE_S
    if is_named:
        return is_gone or all(finding.kind != "wrong" for finding in findings)
    return is_gone and all(finding.verdict != "fail" for finding in findings)


def described(acceptance: Decision) -> str:
    parts = [
        f"run {run_id} on {fold_hosts(host for host, _ in devices)}" for run_id, devices in acceptance.runs.items()
    ]
    if acceptance.retired:
        parts.append(f"retired {fold_hosts(acceptance.retired)}")
    if acceptance.left_out:
        parts.append(f"left out {some_of(acceptance.left_out, 20)}, for a failure of its own")
    return "; ".join(parts)


def listed(dataset: Dataset) -> list[dict[str, Any]]:
    """The decisions that have not been withdrawn, the oldest first."""
    memory = remember(dataset)
    fleet_now(memory, Overrides())  # refuses a place that is no dataset

    def state(decision: Decision) -> str:
        if decision.type == "ack":
            return "active" if decision.until > memory.now else "expired"
        return "accepted" if decision.type == "accept" else "resolved"

    return [
        {"id": each.id, "type": each.type, "state": state(each), "target": each.target or described(each)}
        | {
            "kinds": sorted({name.kind for name in each.incidents}) or None,
            "until": as_time(each.until) if each.until else None,
        }
        | {"who": each.who, "at": as_time(each.at), "reason": each.reason}
        for each in memory.decisions
    ]


def _decision(type_: str, now: float, reason: str, **fields: Any) -> Decision:
    who = os.environ.get("SUDO_USER") or getpass.getuser()
    return Decision(type=type_, id=secrets.token_hex(4), who=who, at=now, reason=reason, **fields)


def _given(reason: str) -> str:
    if not reason.strip():
        raise UsageError("--reason is empty: say why, for whoever reads this later")
    return reason.strip().encode(errors="backslashreplace").decode()
