"""The tables that `query` offers beside `results`: incidents, repairs, and what the audit of each run found."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from orchestrator.errors import UsageError
from orchestrator.groups import grouped
from orchestrator.incidents import views
from orchestrator.incidents.endings import ends_when
from orchestrator.incidents.fleet import fold
from orchestrator.incidents.history import History
from orchestrator.incidents.verdicts import Audit
from orchestrator.judge.stored_checks import observe_checks
from orchestrator.model import Decision, Incident, Observation
from orchestrator.plan.overrides import Overrides
from orchestrator.state.catch_up import Observer, with_progress
from orchestrator.state.now import remember
from orchestrator.state.review import review_of
from orchestrator.store.database import Database, literal, values_of
from orchestrator.store.dataset import Dataset
from orchestrator.store.repairs import load_repairs
from orchestrator.store.runs import Catalog, Run
from orchestrator.topology.layers import is_layer
from orchestrator.words import part_name

_TEXT, _TIME, _WHOLE = "varchar", "timestamptz", "bigint"
_OF_A_DEVICE = {
    "run_id": _TEXT,
    "started_at": _TIME,
    **dict.fromkeys(("host", "accelerator", "device_id"), _TEXT),
    "device_index": _WHOLE,
    "serial": _TEXT,
}
_OF_A_FINDING = {
    **dict.fromkeys(("verdict", "kind", "cause", "part", "action", "scope", "family", "case_name"), _TEXT),
    "cases": _WHOLE,
    "shortfall": "double",
    "message": _TEXT,
    "incident": _TEXT,
}
_VERDICTS = _OF_A_DEVICE | _OF_A_FINDING | {"device_verdict": _TEXT}
_INCIDENTS = {
    **dict.fromkeys(("incident", "host", "device_id", "serial", "part", "kind", "cause", "verdict", "action"), _TEXT),
    **dict.fromkeys(("opened_at", "seen_at", "ended_at"), _TIME),
    **dict.fromkeys(("opened_run", "ended_run", "ended_by", "who", "acknowledged_by", "message", "ends_when"), _TEXT),
    "of_fleet": "boolean",
}
_REPAIRS = {
    **dict.fromkeys(("incident", "host", "node", "step", "note", "outcome", "detail", "who"), _TEXT),
    **dict.fromkeys(("began_at", "ended_at"), _TIME),
}


def add_incidents(db: Database, catalog: Catalog) -> None:
    fleet = remember(catalog.dataset).fleet()
    listed = (_incident(host, each) for host in fleet.all_hosts for each in host.incidents)
    db.add("incidents", sorted(listed, key=lambda row: row["opened_at"]), _INCIDENTS)


def add_repairs(db: Database, catalog: Catalog) -> None:
    """A row for each action and each of its incidents."""
    listed = []
    for node, actions in load_repairs(catalog.dataset).actions.items():
        for action in actions:
            row = vars(action) | {"node": node, "host": action.hosts[0] if action.hosts else node}
            row |= {"outcome": action.outcome or None, "detail": action.detail or None}
            row["began_at"] = views.as_time(action.at)
            row["ended_at"] = views.as_time(action.ended_at) if action.ended_at else None
            listed += [row | {"incident": incident} for incident in action.incidents] or [row]
    db.add("repairs", sorted(listed, key=lambda row: row["began_at"]), _REPAIRS)


def add_verdicts(db: Database, catalog: Catalog) -> None:
    """The tables `devices` and `findings`, before any acknowledgement."""
    catalog.include_checks()
    db.add("__verdicts", (), _VERDICTS)
    _add_runs(db, Observer(remember(catalog.dataset), catalog))
    _add_checks(db, catalog)
    db.execute(f"""
        create view devices as select distinct {", ".join(_OF_A_DEVICE)}, device_verdict as verdict from __verdicts;
        create view findings as select * exclude (device_verdict) from __verdicts where kind is not null""")


def _incident(host: History, incident: Incident) -> dict[str, Any]:
    device = {card.device.device_id: card.device for card in host.roster.all_cards}.get(incident.part.device_id)
    finding, ended = incident.first, incident.ended
    evidence = "; ".join(filter(None, [finding.evidence, finding.detail])).rstrip(".")
    return {
        "incident": incident.id,
        "host": incident.part.host,
        "device_id": incident.part.device_id or None,
        "serial": device and device.serial,
        "part": part_name(device.kind, device.index, device.device_id) if device else incident.part.name,
        "kind": finding.kind,
        "cause": finding.label or finding.cause,
        "verdict": finding.verdict,
        "action": finding.action,
        "opened_at": views.as_time(incident.opened.at),
        "opened_run": incident.opened.run_id,
        "seen_at": views.as_time(incident.seen.at),
        "ended_at": ended and views.as_time(ended.at),
        "ended_run": (ended and ended.run_id) or None,
        "ended_by": incident.ended_by or None,
        "who": incident.who or None,
        "acknowledged_by": next((each.who for each in host.decisions if each.id == incident.acknowledged_by), None),
        "message": f"{finding.advice}. Evidence: {evidence}.",
        "ends_when": ends_when(finding),
        "of_fleet": incident.was_shared,
    }


def _add_runs(db: Database, observer: Observer) -> None:
    """An audit takes seconds, so each run's is kept in `_cache/`."""
    catalog = observer.catalog
    keys = _keys(catalog, observer.memory.decisions)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "verdicts")
        for run in with_progress(catalog.runs, "Auditing stored runs"):
            path = f"_cache/_{quote(run.run_id, safe='')}.verdicts"
            if content := _cached(catalog.dataset, path, keys[run]):
                file.write_bytes(content)
            else:
                review = review_of(observer, run, Overrides(), with_acks=False)
                rows = values_of(_rows(review.audit, run, review.observations), _VERDICTS)
                db.execute(f"copy (from {rows}) to {literal(str(file))} (format parquet)")
                if not catalog.damaged:  # or the audit may change when the file is restored
                    _cache(catalog.dataset, path, keys[run], file.read_bytes())
            db.execute(f"insert into __verdicts from read_parquet({literal(str(file))})")


def _add_checks(db: Database, catalog: Catalog) -> None:
    """Each is judged by itself, which is quick."""
    checks = {run.run_id: run for run in catalog.checks_of(None)}
    hosts = grouped((file for file in catalog.files if file.is_data), lambda file: file.host)
    for files in (files for host, files in hosts.items() if catalog.checks_of(host)):
        rows: list[dict[str, Any]] = []
        for seen in observe_checks(db, catalog, files, each_one=True):
            audit = views.of_run(fold({seen.host: [seen]}, (), seen.at), seen.run_id)
            rows += _rows(audit, checks[seen.run_id], [seen])
        db.execute(f"insert into __verdicts from {values_of(rows, _VERDICTS)}")


def _rows(audit: Audit, run: Run, observations: Sequence[Observation]) -> Iterator[dict[str, Any]]:
    """One for each finding, or for a device that has none."""
    serials = {(each.host, d.device_id): d.serial for each in observations for d in each.inventory.devices}
    for device in audit.devices:
        own = {"run_id": run.run_id, "started_at": run.started_at, "device_verdict": device.verdict}
        own["serial"] = serials.get((device.host, device.device_id))
        for of_finding in [vars(finding) for finding in device.findings] or [{}]:
            yield vars(device) | of_finding | own


def _keys(catalog: Catalog, decisions: Sequence[Decision]) -> dict[Run, bytes]:
    """A run's audit rests on the code, on its rows, on the topology, and on the runs and decisions before it."""
    db, chain, keys = Database(), hashlib.sha256(), {}
    count = "select run_id, count(*) from ({}) group by all".format
    sizes = dict(catalog.read(db, None, lambda rows: db.tuples(count(rows)), ["run_id"]))
    for package in ("orchestrator", "tasks"):
        folder = Path(__file__).parents[2] / package
        for path in sorted((*folder.rglob("*.py"), *folder.rglob("*.csv"))):
            chain.update(path.read_bytes())
    for file in filter(is_layer, catalog.files):
        chain.update(repr(file).encode())
    counted = [decision for decision in decisions if decision.type != "ack"]
    for run in catalog.everything:
        before = [each.id for each in counted if each.at <= run.started_at.timestamp() or run.run_id in each.runs]
        chain.update(repr((run.run_id, sizes.get(run.run_id), run.record.finished, before)).encode())
        keys[run] = chain.digest()
    return keys


def _cached(dataset: Dataset, path: str, key: bytes) -> bytes | None:
    with contextlib.suppress(UsageError):
        stored = dataset.read(path)
        seal, content = stored[: len(key)], stored[len(key) :]
        if seal == _seal(key, content):
            return content
    return None


def _cache(dataset: Dataset, path: str, key: bytes, content: bytes) -> None:
    with contextlib.suppress(UsageError):  # a read-only dataset does without
        dataset.write(path, _seal(key, content) + content, is_durable=False)


def _seal(key: bytes, content: bytes) -> bytes:
    """It shows both a cache that is out of date and one that is damaged."""
    return hashlib.sha256(key + content).digest()
