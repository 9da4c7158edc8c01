"""The `health` family: the examination of `check`, on each host before and after a run's load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.hardware.found import Found
from orchestrator.model import HEALTH, Expectations
from orchestrator.store.outcome import Checked, Outcome
from tasks.settings import BaseSettings
from tasks.spec import Fault

if TYPE_CHECKING:  # a plan needs only the settings, and the readers import the vendors' libraries
    from orchestrator.checks.counters import Counters
    from orchestrator.checks.facts import HostFacts

VERSION = 1


class Settings(BaseSettings):
    root: str = "/"  # holds the host's sys/, proc/ and dev/kmsg: a container may have them elsewhere
    kernel_log: str | None = None  # a file on each host, to judge in place of the live log


@dataclass(frozen=True)
class Look:
    counters: "Counters"
    results: tuple[Checked, ...]

    def faults(self) -> set[tuple[str | None, ...]]:
        return {_identity(r.case_name, r.device_id, fault) for r in self.results for fault in r.faults}


def look(
    settings: Settings, host: str, devices: Sequence[Found], expected: Expectations | None, before: Look | None
) -> Look:
    """`devices` are the run's on this host. A fault that the look `before` did not show arose during the run."""
    from orchestrator.checks.judging import counters_of, judge_host
    from orchestrator.checks.reading import read_host

    facts = read_host(Path(settings.root), Path(settings.kernel_log) if settings.kernel_log else None)
    known = before.faults() if before else set()
    ids, is_surveyed = _ids_in_the_run(facts, host, devices), any(found.is_identified for found in devices)
    at = {found.device.pci_address: found.device.device_id for found in devices if found.device.pci_address}
    subjects: dict[tuple[str, str | None], list[Outcome]] = {}
    columns: dict[tuple[str, str | None], Mapping[str, Any]] = {}
    for result in judge_host(facts, before.counters if before else None, expected):
        device_id = ids.get(result.device_id) if result.device_id else None
        if result.device_id and not device_id and (is_surveyed or not result.faults):
            continue  # the run was not given this device
        columns.setdefault((result.case_name, device_id), result.columns)
        for outcome in result.outcomes:
            owner = device_id
            if fault := outcome.fault:
                owner = device_id or at.get(fault.part or "")  # a card that has gone since is known by its address
                fault = fault if owner == device_id else replace(fault, part=None)
                is_new = bool(before) and _identity(result.case_name, owner, fault) not in known
                outcome = replace(outcome, fault=fault, during_run=is_new)
            subjects.setdefault((result.case_name, owner), []).append(outcome)
        subjects.setdefault((result.case_name, device_id), [Outcome("ok", details=result.outcomes[0].details)])
    results = (Checked(HEALTH, *key, tuple(own), columns.get(key, {})) for key, own in subjects.items())
    return Look(counters_of(facts), tuple(results))


def _identity(case_name: str, device_id: str | None, fault: Fault) -> tuple[str | None, ...]:
    return case_name, device_id, fault.part, fault.cause, fault.occurrence


def _ids_in_the_run(facts: "HostFacts", host: str, devices: Sequence[Found]) -> dict[str, str]:
    """By the id that discovery gives now. A card that has stopped answering since is known by its number."""
    ours = {found.device.device_id for found in devices}
    numbered = {(found.resource, found.device.index): found.device.device_id for found in devices}
    ids = {}
    for found in facts.devices:
        own = found.device.device_id
        by_number = None if found.is_identified else numbered.get((found.resource, found.device.index))
        if match := next((name for name in (own, f"{host}:{own}") if name in ours), by_number):
            ids[own] = match
    return ids
