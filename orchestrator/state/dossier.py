"""All that the dataset knows of one device, on whichever host it was."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from orchestrator.checks.registry import built_in
from orchestrator.errors import UsageError
from orchestrator.incidents.fleet import Fleet
from orchestrator.incidents.history import History
from orchestrator.incidents.verdicts import DeviceStatus
from orchestrator.judge.run import judge_run
from orchestrator.model import HEALTH, INVENTORY, Device, Finding, Incident, worst_of
from orchestrator.plan.build import build_plan
from orchestrator.plan.families import BUILT_IN, PRESETS
from orchestrator.plan.overrides import Overrides
from orchestrator.state.now import fleet_now, remember, status_of
from orchestrator.store.database import Database, literal, one_of
from orchestrator.store.dataset import Dataset
from orchestrator.store.reader import checked
from orchestrator.store.runs import Catalog, Run
from orchestrator.store.schema import COLUMNS
from orchestrator.words import follows_card, is_device

MAX_COMPARED = 3  # runs whose rows are set beside the peers'


@dataclass(frozen=True)
class Visit:
    """The device in one run or check."""

    run: Run
    at: datetime
    host: str
    index: int | None
    findings: Sequence[Finding]  # of the incidents that were open then

    @property
    def verdict(self) -> str:
        return worst_of(finding.verdict for finding in self.findings)

    def flags(self, family: str, case_name: str) -> bool:
        return any(f"{family} {case_name}" in finding.sources for finding in self.findings)


@dataclass(frozen=True)
class Dossier:
    device: Device
    visits: list[Visit]  # the oldest first
    status: DeviceStatus | None  # None if it has left the fleet
    last_findings: Sequence[Finding]  # those that it left with
    rows: pd.DataFrame
    beside_peers: list[tuple[Visit, pd.DataFrame]]  # the measurements of the runs that show its findings
    commands: list[str]
    damaged_files: dict[str, str]


def open_dossier(dataset: Dataset, name: str, overrides: Overrides) -> Dossier:
    """`host:index` is the card that was last in that place."""
    memory, catalog = remember(dataset), Catalog(dataset, with_checks=True)
    fleet = fleet_now(memory, overrides)
    device, homes = _find(fleet, name, dataset)
    incidents = [each for home in homes for each in home.incidents if _concerns(each, device)]
    rows = _rows_of(catalog, device, homes)
    if not (visits := list(_visits(catalog, rows, incidents))):
        raise UsageError(f"{dataset.location} no longer has the rows of {name!r}")
    rows["run"] = rows.run_id.map({visit.run.run_id: number for number, visit in enumerate(visits)})

    lasting = [held for each in incidents if not each.ended or each.has_left for held in each.findings]
    raising, rated = {held.raised.run_id for held in lasting}, set(rows.run_id[rows.value > 0])
    shown = [visit for visit in visits if visit.run.run_id in raising and visit.findings][-MAX_COMPARED:]
    shown = shown or [visit for visit in visits if visit.run.run_id in rated][-1:]
    commands = [command for visit in shown or visits[-1:] for command in _commands(visit, device, rows)]
    status, place = status_of(memory, fleet), (homes[-1].name, device.device_id)
    return Dossier(
        device=device,
        visits=visits,
        status=next((each for each in status.devices if (each.host, each.device_id) == place), None),
        last_findings=[held.finding for held in lasting],
        rows=rows,
        beside_peers=[
            (visit, judge_run(catalog, visit.run, overrides, memory.acceptances).measurements())
            for visit in shown
            if visit.run.run_id in rated
        ],
        commands=list(dict.fromkeys(commands)),
        damaged_files=status.damaged_files | catalog.damaged,
    )


def _find(fleet: Fleet, name: str, dataset: Dataset) -> tuple[Device, list[History]]:
    """With the hosts that have had it, the latest last."""
    cards = [(card, host) for host in fleet.all_hosts for card in host.roster.all_cards]
    cards.sort(key=lambda each: (each[0].listed.order, each[0].left is None))
    stays = [(card.device, host) for card, host in cards]
    named = [(d, host) for d, host in stays if is_device(name, host.name, d.device_id, d.index, d.serial)]
    if not named:
        raise UsageError(f"{name!r} is no UUID, serial or host:index in {dataset.location}: see `status --format csv`")
    device_id, home = named[-1][0].device_id, named[-1][1]
    own = [(d, host) for d, host in stays if d.device_id == device_id and (host is home or follows_card(device_id))]
    return own[-1][0], [host for _, host in own]


def _rows_of(catalog: Catalog, device: Device, homes: Sequence[History]) -> pd.DataFrame:
    db, names = Database(), {seen.host for home in homes for seen in home.log}
    columns = [name for name in COLUMNS if name != "samples"]

    def read(rows: str) -> pd.DataFrame:
        own = f"from ({rows}) where device_id = {literal(device.device_id)} and host in {one_of(names)}"
        return db.frame(f"select {checked(columns)} from ({own}) order by measured_at")

    return catalog.read(db, None, read, columns)


def _visits(catalog: Catalog, rows: pd.DataFrame, incidents: Sequence[Incident]) -> Iterator[Visit]:
    runs = {run.run_id: run for run in catalog.everything}
    places = rows.groupby(["run_id", "host"], sort=False)[["measured_at", "device_index"]].last()
    for (run_id, host), at, index in places.itertuples():
        then = [each for each in incidents if _was_open(each, run_id, at.timestamp())]
        findings = [held.finding for each in then for held in each.findings]
        if run_id in runs:
            yield Visit(runs[run_id], at, host, None if pd.isna(index) else int(index), findings)


def _concerns(incident: Incident, device: Device) -> bool:
    concerned = incident.first.concerns or [device.device_id]
    is_of_host = not incident.part.device_id and incident.cause != "stale" and device.device_id in concerned
    return incident.part.device_id == device.device_id or is_of_host


def _was_open(incident: Incident, run_id: str, at: float) -> bool:
    has_begun = incident.opened.run_id == run_id or incident.opened.at <= at
    return has_begun and not (incident.ended and (incident.ended.run_id == run_id or incident.ended.at <= at))


def _commands(visit: Visit, device: Device, rows: pd.DataFrame) -> list[str]:
    """With the run's own preset and settings. Work that needs the host's other devices takes the host."""
    plan, commands = visit.run.plan, []
    if checks := {finding.case_name for finding in visit.findings if finding.family == HEALTH}:
        is_passive = checks <= {check.name for check in built_in()}
        commands.append(["check", *([] if is_passive else ["--active"]), "--device", device.device_id])
    ran = rows[rows.run_id == visit.run.run_id]
    named = {name for f in visit.findings for name in (f.family, *(source.partition(" ")[0] for source in f.sources))}
    families = sorted(named.intersection(ran.family) - {HEALTH, INVENTORY})
    if families or not commands:
        own = ran[ran.family.isin(families)]
        is_alone = own.subject.fillna("device").eq("device").all() and all(f.part.device_id for f in visit.findings)
        hosts = ",".join(sorted({visit.host, *own.peer_host.dropna()}))
        target = ["--device", device.device_id] if is_alone else ["--host", hosts]
        preset = plan["preset"] if plan.get("preset") in PRESETS else "standard"
        chosen = [word for family in families for word in _choosing(family, preset, plan)]
        commands.append(["run", *target, *([] if preset == "standard" else ["--preset", preset]), *chosen])
    return [shlex.join(["fleetmark", *command]) for command in commands]


def _choosing(family: str, preset: str, plan: Mapping[str, Any]) -> list[str]:
    planned: Mapping[str, Any] = next(
        (each for each in plan.get("families", ()) if each["family"]["name"] == family), {}
    )
    if family not in BUILT_IN:
        if "module_name" not in planned.get("family", ()):  # another tool's family is nothing that we could run
            return []
        return ["--family", f"{family}.py" if planned["family"].get("source") else family]
    words, usual = ["--family", family], build_plan(preset=preset, families=[family]).families[0].settings
    for key, value in planned.get("settings", {}).items():
        if usual.get(key, value) != value:
            words += ["--set", f"{family}.{key}={json.dumps(value)}"]
    return words
