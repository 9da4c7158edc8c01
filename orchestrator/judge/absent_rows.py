"""Work that did not happen: adds an `unavailable` row for each, and drops those that have been made up for."""

from collections.abc import Iterable, Sequence

from orchestrator.judge import tables
from orchestrator.model import INVENTORY, UNCOUNTED, UNKNOWN_MODEL, host_id
from orchestrator.plan.host_lists import matches_any
from orchestrator.store.database import Database, literal, one_of
from orchestrator.store.manifest import Manifest
from orchestrator.store.runs import Catalog, Run
from orchestrator.store.schema import COLUMNS, Row

_SUBJECT = ("host", "accelerator", "device_id", "device_index", "subject")
_ABSENT = "`expect` names this host, and it took no part in the run: check that it is up and runs Ray"

# A resumed run has measured it since, or it was a retest.
_OUTDATED = """
    select row_id from (
        select *, max(attempt) over of_link as latest, bool_or(status = 'ok') over of_link as has_run,
            max(attempt) over (partition by place, host, device_id, family, planned_name) as latest_of_case
        from run semi join (from run where status = 'unavailable') using (place, host, device_id, family, planned_name)
        window of_link as (partition by place, host, device_id, family, planned_name, port, peer_device_id))
    where status = 'unavailable'
        and (has_run or attempt < if(port is null and peer_device_id is null, latest_of_case, latest))"""

Cases = Iterable[tuple[str, str]]  # families and case names


def add_planned(db: Database, run: Run, manifest: Manifest, message: str) -> None:
    """Most devices have the same plan and the same cases, so those are set against each other only once."""
    cases = {kind: (family, name) for kind, family, name in db.tuples("select kind, family, case_name from kinds")}
    stored: dict[str, frozenset[tuple[str, str]]] = {}
    for kinds, device_ids in db.tuples("""
            with alike as (
                select min(device_id) as device_id, list(device_id) as device_ids
                from (select device_id, sum(kind) as kinds from run_stored group by device_id) group by kinds)
            select kinds, device_ids from alike join (
                select device_id, list(kind) as kinds from run_stored semi join alike using (device_id) group by all
            ) using (device_id)"""):
        stored |= dict.fromkeys(device_ids, frozenset(cases[kind] for kind in kinds))
    alike: dict[tuple[int, frozenset], tuple[list[Row], Cases]] = {}
    for subject, worklist in manifest.subjects():
        has = stored.get(subject["device_id"], frozenset())
        if (id(worklist), has) not in alike:
            planned = {(family, name) for family, names in worklist.items() for name in names}
            alike[id(worklist), has] = [], planned - has
        alike[id(worklist), has][0].append(subject)
    _add(db, run, [(subjects, lacking) for subjects, lacking in alike.values() if lacking], message)


def add_absent_hosts(db: Database, run: Run, names: Iterable[str]) -> None:
    if subjects := [{"host": name, "accelerator": UNKNOWN_MODEL, "device_id": host_id(name)} for name in names]:
        _add(db, run, [(subjects, [(INVENTORY, "host")])], _ABSENT)


def mark_uncounted(db: Database, catalog: Catalog, run: Run) -> None:
    """The hosts that may have more devices than their rows show, so that none is taken for missing."""
    hosts = set[str | None]()
    if not run.manifest and (damaged := catalog.damaged):  # only a record could show that no device is in such a file
        hosts = {
            file.host for file in catalog.files if (file.is_data or file.is_closed_folder) and file.path in damaged
        }
    elif (globs := run.plan.get("accelerators")) and db.has("run_stored where withheld_devices is null"):
        # Format 1 does not count the devices that `--accelerator` left out. Other runs show which hosts have any.
        places = {(d["host"], d["accelerator"]) for other in catalog.runs for d in other.record.devices.values()}
        hosts = {host for host, model in places if not matches_any([model], globs)}
    if hosts:
        where = "true" if None in hosts else f"host in {one_of(filter(None, hosts))}"
        db.execute(f"update run_stored set withheld_devices = {UNCOUNTED} where {where}")


def drop_outdated(db: Database) -> None:
    if db.has("run_stored where status = 'unavailable'"):
        db.execute(f"delete from run_stored where rowid in ({_OUTDATED})")
    if db.has(f"kinds where family = '{INVENTORY}'"):
        of_inventory = f"select kind from kinds where family = '{INVENTORY}'"
        db.execute(f"delete from run_stored where status = 'skipped' and kind in ({of_inventory})")


def _add(db: Database, run: Run, groups: Sequence[tuple[Sequence[Row], Cases]], message: str) -> None:
    """A row for each subject and case of each group, which bears the time of its host's last row."""
    if not groups:
        return
    subjects = ({**subject, "number": n} for n, (own, _) in enumerate(groups) for subject in own)
    cases = ({"number": n, "family": f, "case_name": name} for n, (_, own) in enumerate(groups) for f, name in own)
    db.add("subjects", subjects, {name: COLUMNS[name] for name in _SUBJECT} | {"number": "int"})
    db.add("cases", cases, {"number": "int", "family": "varchar", "case_name": "varchar"})
    rows = f"""
        select {", ".join(_SUBJECT)}, family, case_name, {literal(run.run_id)} as run_id, 'unavailable' as status,
            {literal(message)} as message, coalesce(last_at, '{run.started_at}'::timestamptz) as measured_at
        from subjects join cases using (number)
        left join (select host, max(measured_at) as last_at from run_stored group by host) using (host)"""
    tables.add_to_run(db, rows, (*_SUBJECT, "family", "case_name", "run_id", "status", "message", "measured_at"))
