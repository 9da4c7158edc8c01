"""All that the dataset knows of the hosts that `expect` names, over all of its runs."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.errors import UsageError
from orchestrator.expect import speed_limits
from orchestrator.incidents.delivery import BURN_IN, NETWORK, HostAcceptance, Reason, Tried, of_delivery
from orchestrator.model import COMMANDS, HEALTH, INVENTORY, Device, host_id
from orchestrator.plan.expect import absent_hosts, expected_of
from orchestrator.plan.overrides import Overrides
from orchestrator.state.now import fleet_now, remember, status_of
from orchestrator.store.database import Database, one_of
from orchestrator.store.dataset import Dataset
from orchestrator.store.runs import Catalog, Run
from orchestrator.store.schema import DEVICE
from orchestrator.units import rate_sql
from orchestrator.words import some_of

_COLUMNS = (
    *("run_id", "measured_at", "host", "device_id", "family", "case_name", "status", "message"),
    *("value", "unit", "attempt", "series", "elapsed_s", "other_processes", "peer_host", "accelerator"),
)
_TEST = f"""case
    when starts_with(case_name, '{BURN_IN}') or (family = 'integrity' and elapsed_s is not null) then '{BURN_IN}'
    when peer_host <> host then '{NETWORK}'
    when family in ('{HEALTH}', '{COMMANDS}') then family || ' ' || case_name
    else family end"""
_CASE = "accelerator, family, case_name"
# Few cases ran on one device and not on its like, so those are found first.
_UNEVEN = f"""
select {_CASE} from delivered where family not in ('{HEALTH}', '{COMMANDS}')
group by all having bool_or(status = 'ok') and bool_or(status in ('skipped', 'unavailable'))"""
_LEFT_OUT = f"""
select host, device_id, min(test) as test, case_name from delivered semi join uneven using ({_CASE})
group by host, device_id, family, case_name having bool_and(status in ('skipped', 'unavailable')) order by case_name"""
_TRIED = f"""
select host, if(test = '{NETWORK}', '', device_id) as part, test,
    coalesce(list(distinct run_id) filter (status = 'ok'), []),
    bool_or(status in ('wrong', 'error', 'timeout')),
    coalesce(arg_max(message, (measured_at, case_name)) filter (status in ('skipped', 'unavailable')), ''),
    coalesce(max(elapsed_s) filter (status = 'ok' and test = '{BURN_IN}' and isfinite(elapsed_s)), 0),
    min(family), coalesce(epoch(max(measured_at) filter (status = 'ok')), 0)
from delivered where family <> '{INVENTORY}' group by all"""
_SKIPPED = """
select test, case_name, coalesce(min(message), '') from delivered
group by test, case_name having bool_and(status = 'skipped') order by all"""
# Each device counts with the best attempt of its latest run.
_LOWEST = f"""
with attempts as (
    select host, device_id, family || '/' || coalesce(series, case_name) as name, unit, run_id, attempt,
        median({rate_sql("value")}) as rate, max(measured_at) as ended_at
    from delivered semi join present using (host, device_id)
    where status = 'ok' and value > 0 and isfinite(value) and not coalesce(other_processes > 0, false) group by all),
runs as (
    select host, device_id, name, unit, run_id, max(rate) as best, max(ended_at) as last_at from attempts group by all),
devices as (select host, device_id, name, unit, arg_max(best, last_at) as latest from runs group by all)
select host, name, unit, min(latest) from devices group by all"""


@dataclass(frozen=True)
class Delivery:
    hosts: list[HostAcceptance]
    tried: list[Tried]
    skipped_cases: list[tuple[str, str, str]]  # test, case and reason, of those that ran nowhere
    runs: list[Run]
    other_hosts: list[str]  # of the dataset, which `expect` does not name
    damaged_files: dict[str, str]


def open_delivery(dataset: Dataset, overrides: Overrides) -> Delivery:
    """A delivery's evidence does not grow old: the document gives its dates."""
    memory, catalog, expect = remember(dataset), Catalog(dataset, with_checks=True), overrides.expect or ()
    fleet = fleet_now(memory, overrides, max_age_s=math.inf)
    hosts = [host for name, host in fleet.hosts.items() if expected_of(name, expect) is not None]
    retired = [host.name for host in fleet.retired if expected_of(host.name, expect) is not None]
    retired += absent_hosts(expect, [*fleet.hosts, *retired])
    if not (hosts or retired):
        raise UsageError(f"`expect` names none of the hosts of {dataset.location}: {some_of(sorted(fleet.hosts))}")

    db = Database()
    _load_rows(db, catalog, {seen.host: host.name for host in hosts for seen in host.log})
    tried, lowest = _tried(db), defaultdict[str, dict[tuple[str, str], float]](dict)
    if any(speed_limits(host.expected) for host in hosts):
        present = [(host.name, name) for host in hosts for name in (*host.roster.cards, host_id(host.name))]
        db.add(
            "present", ({"host": host, "device_id": name} for host, name in present), dict.fromkeys(DEVICE, "varchar")
        )
        for host, case, unit, rate in db.tuples(_LOWEST):
            lowest[host][case, unit] = rate
    run_ids = {run_id for (run_id,) in db.tuples("select distinct run_id from delivered")}
    runs = [run for run in catalog.everything if run.run_id in run_ids]

    status = status_of(memory, fleet)
    status = replace(status, unread=status.unread | {f.host for f in catalog.files if f.path in catalog.damaged})
    are_whole = {run.run_id: bool(run.manifest) and not run.is_narrowed for run in runs if run.origin != "check"}
    judged = of_delivery(hosts, status, tried, are_whole, lowest)
    for name in retired:
        cards = [(Device(name, is_stand_in=True), "untested")] * overrides.expected_of(name).get("devices", 1)
        judged.append(HostAcceptance(name, [Reason("untested", "It has been retired with `accept`.")], cards))
    others = sorted(fleet.hosts.keys() - {host.name for host in hosts})
    return Delivery(judged, tried, db.tuples(_SKIPPED), runs, others, status.damaged_files | catalog.damaged)


def _load_rows(db: Database, catalog: Catalog, names: Mapping[str, str]) -> None:
    """`names` has each host's present name, by every name that it has had."""
    db.add("names", ({"host": old, "name": new} for old, new in names.items()), {"host": "varchar", "name": "varchar"})

    def read(rows: str) -> int:
        own = f"(from ({rows}) where host in {one_of(names)}) join names using (host)"
        return db.create("delivered", f"select * exclude (host, name), name as host, {_TEST} as test from {own}")

    catalog.read(db, None, read, _COLUMNS)


def _tried(db: Database) -> list[Tried]:
    db.create("uneven", _UNEVEN)
    left_out = defaultdict(list)
    for host, device_id, test, case_name in db.tuples(_LEFT_OUT):
        left_out[host, "" if test == NETWORK else device_id, test].append(case_name)
    return [Tried._make((*row, left_out.get(row[:3], ()))) for row in db.tuples(_TRIED)]
