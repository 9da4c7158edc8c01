"""The fleet now, from all that its dataset remembers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.groups import grouped
from orchestrator.incidents import order, shared_parts, views
from orchestrator.incidents.endings import rate_settings
from orchestrator.incidents.fleet import Fleet, FoldSettings, fold
from orchestrator.incidents.moves import Logs
from orchestrator.incidents.verdicts import Status
from orchestrator.model import DAY_S, Device, Inventory, Observation, Part, host_id
from orchestrator.plan.host_lists import fold_hosts, matches_any, names_of
from orchestrator.plan.overrides import Overrides
from orchestrator.state.catch_up import Observer
from orchestrator.state.memory import Memory
from orchestrator.store.dataset import Dataset, no_runs
from orchestrator.store.layout import strays_note
from orchestrator.store.repairs import current, load_repairs
from orchestrator.topology.known import with_entries
from orchestrator.words import some_of

MAX_AGE_S = 7 * DAY_S


def remember(dataset: Dataset, now: float | None = None) -> Memory:
    """Up to date with the dataset's files."""
    Observer(memory := Memory(dataset, now)).catch_up()
    return memory


def settings_of(memory: Memory, overrides: Overrides, max_age_s: float | None = None) -> FoldSettings:
    expected_of = None if overrides.expect is None else overrides.expected_of
    return FoldSettings(
        expected_of, overrides.thresholds, max_age_s, topology=with_entries(memory.topology, overrides.topology)
    )


def fleet_now(memory: Memory, overrides: Overrides, max_age_s: float = MAX_AGE_S) -> Fleet:
    logs = _under(overrides, memory) if overrides else memory.observations
    if not any(logs.values()):
        raise no_runs(memory.dataset, memory.damaged)
    unread = memory.unread_hosts
    never_seen = [host for host in unread if not logs.get(host)]
    if overrides.expect:
        from orchestrator.plan.expect import absent_hosts

        never_seen += absent_hosts(overrides.expect, logs)
    for host in never_seen:
        stand_in = Inventory((Device(host_id(host), is_stand_in=True),))
        logs[host] = [Observation(host=host, run_id="", origin="check", began_at=0, at=0, inventory=stand_in)]
    return fold(logs, memory.decisions, memory.now, replace(settings_of(memory, overrides, max_age_s), unread=unread))


def status_of(memory: Memory, fleet: Fleet, hosts: Sequence[str] = (), max_age_s: float = MAX_AGE_S) -> Status:
    """Narrowed to the `hosts` only now, since what is the fleet's depends on all of it."""
    names = {name for name in fleet.hosts if matches_any(names_of(name), hosts)}
    if hosts and not names:
        raise UsageError(f"--host {fold_hosts(hosts)!r} matches none of: {some_of(sorted(fleet.hosts), 20)}")
    if not hosts:  # a host that only a scan has seen is listed while it has a fault
        names = {name for name, host in fleet.hosts.items() if host.open_incidents or not host.is_only_scanned} or names
    everything = [each for log in memory.observations.values() for each in log]
    is_ahead = {each.key: each.at > memory.now + order.CLOCKS_AGREE_S for each in everything}
    latest = max(
        everything, key=lambda each: (each.origin not in ("check", "scan"), not is_ahead[each.key], each.order)
    )
    notes = []
    if ahead := {name for name, host in fleet.hosts.items() if is_ahead.get(host.log[-1].key)}:
        notes.append(
            f"A clock is wrong, here or where they were made: the latest results of {fold_hosts(ahead)} are dated ahead"
        )
    notes += strays_note(memory.unreadable)
    damaged = memory.damaged
    unread = frozenset(file.host for file in memory.files if file.path in damaged)
    status = views.of_fleet(fleet, latest.run_id, max_age_s, names)
    notes += shared_parts.hints(status, fleet.topology)
    repairs = _repairs(memory)
    states = [replace(host, repair=repairs.get(host.host)) for host in status.hosts]
    return replace(status, hosts=states, damaged_files=damaged, notes=notes, unread=unread)


def _repairs(memory: Memory) -> dict[str, dict[str, Any]]:
    """By host, the last step of each that goes on."""
    lasts = [last for own in load_repairs(memory.dataset, memory.files).actions.values() for last in current(own)[-1:]]
    return {
        host: {"step": last.step, "outcome": last.outcome or None, "at": views.as_time(last.at), "note": last.note}
        for last in lasts
        for host in last.hosts
    }


def fleet_status(
    dataset: Dataset,
    hosts: Sequence[str] = (),
    max_age_s: float = MAX_AGE_S,
    overrides: Overrides = Overrides(),  # noqa: B008
    now: float | None = None,
) -> Status:
    memory = remember(dataset, now)
    return status_of(memory, fleet_now(memory, overrides, max_age_s), hosts, max_age_s)


def judged_anew(logs: Logs, observations: Sequence[Observation], now: float) -> dict[str, list[Observation]]:
    """With these in the place of what their run showed under other settings. What it no longer raises is withdrawn."""
    replaced = {host: list(log) for host, log in logs.items()}
    for host, own in grouped(observations, lambda each: each.host).items():
        log = replaced.get(host, [])
        withdrawn = _raised(each for each in log if each.run_id == own[0].run_id) - _raised(own)
        replaced[host] = order.added(log, [replace(each, withdrawn=withdrawn) for each in own], now)
    return replaced


def _raised(observations: Iterable[Observation]) -> frozenset[tuple[Part, str]]:
    return frozenset((finding.part, finding.cause) for each in observations for finding in each.findings)


def _under(overrides: Overrides, memory: Memory) -> dict[str, list[Observation]]:
    """Judges those runs again, in memory, that have the last word on a rate and were judged by other settings."""
    logs, due = memory.observations, set()
    kept = [entry for layer in memory.topology.layers for entry in layer.entries]
    is_rewired = overrides.topology is not None and list(overrides.topology) != kept
    for name, host in memory.fleet().hosts.items():
        raising = [held.by for each in host.open_incidents for held in each.findings if held.by]
        for seen in (*raising, *(each for each in host.log if each.headlines)):
            expected = seen.expected if overrides.expect is None else overrides.expected_of(name)
            given = replace(seen, expected=expected, thresholds=overrides.laid_over(seen.thresholds))
            if seen.origin != "check" and (is_rewired or rate_settings(seen) != rate_settings(given)):
                due.add(seen.run_id)
    if due:
        observer = Observer(memory)
        for run in (run for run in observer.catalog.runs if run.run_id in due):
            logs = judged_anew(logs, observer.judge(run, overrides)[1], memory.now)
    return logs
