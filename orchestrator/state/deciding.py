"""Turns `ack` and `resolve` into decisions, from the incidents that are open at that moment; lists all decisions."""

import getpass
import os
import secrets
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.incidents.fleet import Fleet
from orchestrator.incidents.named import named
from orchestrator.incidents.verdicts import DeviceStatus, ShownFinding, Status
from orchestrator.incidents.views import as_time
from orchestrator.model import DAY_S, Decision, Incident
from orchestrator.plan.host_lists import expand, fold_hosts, matches_any, names_of
from orchestrator.plan.overrides import Overrides
from orchestrator.state.memory import Memory
from orchestrator.state.now import fleet_now, remember, status_of
from orchestrator.store.dataset import Dataset
from orchestrator.store.decisions import load_decisions, record
from orchestrator.words import is_device, some_of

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
    record(dataset, new_decision("removal", now, reason, ack_id=ack_id))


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
    decision = new_decision(
        type_, memory.now, given_reason(reason), target=target, incidents=incidents, orders=orders, **more
    )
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


def new_decision(type_: str, now: float, reason: str, **fields: Any) -> Decision:
    who = os.environ.get("SUDO_USER") or getpass.getuser()
    return Decision(type=type_, id=secrets.token_hex(4), who=who, at=now, reason=reason, **fields)


def given_reason(reason: str) -> str:
    if not reason.strip():
        raise UsageError("--reason is empty: say why, for whoever reads this later")
    return reason.strip().encode(errors="backslashreplace").decode()
