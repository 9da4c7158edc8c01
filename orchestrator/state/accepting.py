"""Turns `accept` into a decision: whose rates become the new normal, who is left out, and which hosts are retired."""

from collections.abc import Sequence

from orchestrator.errors import UsageError
from orchestrator.incidents.fleet import Fleet
from orchestrator.incidents.verdicts import DeviceStatus, Status
from orchestrator.model import HEALTH, Decision, Observation, host_id
from orchestrator.plan.host_lists import expand, is_glob, matches_any, names_of
from orchestrator.plan.overrides import Overrides
from orchestrator.state.catch_up import Observer
from orchestrator.state.deciding import given_reason, new_decision
from orchestrator.state.memory import Memory
from orchestrator.state.now import MAX_AGE_S, fleet_now, status_of
from orchestrator.store.decisions import record
from orchestrator.store.runs import Catalog, Run
from orchestrator.words import device_label, is_device, some_of


def accept(
    memory: Memory,
    reason: str,
    run_id: str | None = None,
    hosts: Sequence[str] = (),
    accelerators: Sequence[str] = (),
    devices: Sequence[str] = (),
) -> Decision:
    """Makes a run the new normal of the chosen devices, and retires hosts that it lacks."""
    reason, observer, fleet = given_reason(reason), Observer(memory), fleet_now(memory, Overrides())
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
    decision = new_decision(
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
