"""Loads rows into DuckDB, and says of each what it is about: a card, a host or a link.

What millions of rows have in common is stored once, in the table `kinds`. The tables `run_stored` and `history_stored`
have the rest, and the views `run` and `history` put the two together.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.expect import SAME_POWER
from orchestrator.judge.traits import TRAITS, declared
from orchestrator.model import HEALTH, Expectations
from orchestrator.store.database import Database, at_most, literal, values_of
from orchestrator.store.reader import checked
from orchestrator.store.runs import Catalog, Run, Selection
from orchestrator.store.schema import COLUMNS
from orchestrator.units import rate_sql

# A query keeps a little of each file until it ends. Those scraps fragment the heap, which slows each further file.
_FILES_AT_ONCE = 1000

# Rows that agree in these columns and tests are of one kind.
_OF_A_KIND = (
    *("accelerator", "device_kind", "family", "case_name", "family_version", "unit", "subject"),
    *("spread", "bound_by", "expectation", "series", "driver_version", "firmware_version", "software"),
)
_TESTS = {
    "have_elapsed": "coalesce(isfinite(elapsed_s), false)",
    "have_peer": "peer_host is not null",
    "have_cpu_ids": "ends_with(device_id, ':cpu')",
}
_KIND = f"hash({', '.join([*_OF_A_KIND, *_TESTS.values()])})"
# These follow from the case, so they are read on one host only.
_OF_A_CASE = ("dtype", "implementation", "timing", "m", "n", "k", "chart", "baseline_case")
_KIND_TYPES = {name: COLUMNS[name] for name in (*_OF_A_KIND, *_OF_A_CASE)} | TRAITS
_KIND_TYPES |= {"kind": "ubigint", "began": "timestamptz"}

READINGS = ("temperature_c", "power_w", "power_limit_w", "sm_clock_mhz", "pcie_generation", "pcie_width")
HISTORY_COLUMNS = (
    *("run_id", "measured_at", "host", "device_id", "status", "value", "attempt", "elapsed_s"),
    *("port", "peer_host", "peer_device_id", *READINGS, *_OF_A_KIND),
)
RUN_COLUMNS = (
    *(*HISTORY_COLUMNS, "peer_port", "noise", "expected_rate", "speedup", "other_processes", "waited_share", "digest"),
    *("peak_tflops", "peak_gb_per_s", "share_of_peak", "peak_is_estimate"),
    *("message", "severity", "part", "action", "cause", "short_by", "signs", "occurrence", "during_run", "details"),
    *("active_ports", "port_gbit_per_s", "rails", "rails_down", "withheld_devices"),
    *("device_index", "device_memory_bytes", "serial", "pci_address"),
    *("max_pcie_generation", "max_pcie_width", "max_sm_clock_mhz", "default_power_limit_w"),
    *("memory_clock_mhz", "throttle_reasons", "remap_pending", "remap_failed"),
    *("ecc_corrected_new", "ecc_uncorrected", "ecc_uncorrected_new", "remapped_rows_new"),
)

_IS_NETWORK = """coalesce(subject = 'link', peer_host is not null)
    and peer_host is distinct from host and coalesce(peer_host, port) is not null"""
_IS_STATED = """coalesce(severity = 'warn' or (
    status in ('wrong', 'error', 'timeout') and coalesce(action, cause, severity) is not null), false)"""
_NEW_ERRORS = ("ecc_corrected_new", "ecc_uncorrected_new", "remapped_rows_new")
_REWRITTEN = {
    **{name: f"nullif({name}, 0)" for name in _NEW_ERRORS},
    "value": rate_sql("value"),
    "expected_rate": rate_sql("nullif(expected_rate, 'nan'::double)"),
    "attempt": "coalesce(attempt, 1)",
    "peer_device_id": f"if({_IS_NETWORK}, null, peer_device_id)",
    "details": f"if(family = '{HEALTH}' and case_name = 'kernel-log', details, null)",
}
# An empty column takes as much memory as a full one. Few rows have any of these, so they are stored as one.
_RARE = (
    *("severity", "part", "action", "cause", "short_by", "signs", "occurrence", "during_run", "details"),
    *("active_ports", "port_gbit_per_s", "rails", "rails_down", *_NEW_ERRORS),
)
_RARE_TYPES = literal(json.dumps({name: COLUMNS[name] for name in _RARE}))
_SMALLER = {  # types, for a large fleet's memory
    **dict.fromkeys(("pcie_generation", "pcie_width", "max_pcie_generation", "max_pcie_width"), "smallint"),
    **dict.fromkeys(("attempt", "other_processes", "withheld_devices"), "smallint"),
    **dict.fromkeys(("sm_clock_mhz", "max_sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c"), "float"),
    **dict.fromkeys(("noise", "speedup", "waited_share"), "float"),
    "device_index": "integer",
}
_PEAKS = ("peak_tflops", "peak_gb_per_s", "share_of_peak")  # which are stored as one
_STATED_PEAK = f"""case
    when unit = 'TFLOP/s' and peak_tflops > 0 and isfinite(peak_tflops) then peak_tflops
    when unit = 'GB/s' and peak_gb_per_s > 0 and isfinite(peak_gb_per_s) then peak_gb_per_s
    when share_of_peak > 0 and isfinite(share_of_peak) then {rate_sql("value")} / share_of_peak end"""

_DECLARED_KEYS = ("power_limit_w", "pcie_generation", "pcie_width")
# What the operator has declared is not held against a host. A rate shares its `allowance` with its peers and its past,
# and its model's rate shrinks by the `allowed_share`: a chip loses speed no faster than power.
_ALLOWED = f"""
    select *,
        unit = 'GB/s' and coalesce(bound_by in ('pcie', 'host'), false) as over_pcie,
        not over_pcie and power_limit_w >= {SAME_POWER} * declared_power_limit_w
            and power_limit_w < {SAME_POWER} * full_power_limit_w as is_capped,
        over_pcie and pcie_generation >= declared_pcie_generation and pcie_generation < full_generation as is_older,
        over_pcie and pcie_width >= declared_pcie_width and pcie_width < full_width as is_narrower,
        if(is_capped, format(' at {{:.0f}} W', power_limit_w), '')
            || if(is_older, ' on PCIe ' || pcie_generation, '')
            || if(is_narrower, ' on ' || pcie_width || ' lanes', '') as allowance,
        if(is_capped, power_limit_w / full_power_limit_w, 1)
            * if(is_older, pow(2, pcie_generation - full_generation), 1)
            * if(is_narrower, pcie_width / full_width, 1) as allowed_share
    from typed left join declared using (host) left join fullest using (accelerator)"""
_AS_BUILT = f"""
    select * replace (
        {at_most("default_power_limit_w", "declared_power_limit_w")} as default_power_limit_w,
        {at_most("max_pcie_width", "declared_pcie_width")} as max_pcie_width)
    from ({_ALLOWED})"""
_NOTHING_ALLOWED = "select *, '' as allowance, 1 as allowed_share from typed"
_FULLEST = """
    select accelerator, max(greatest(power_limit_w, default_power_limit_w)) as full_power_limit_w,
        max(greatest(pcie_generation, max_pcie_generation)) as full_generation,
        max(greatest(pcie_width, max_pcie_width)) as full_width
    from run_stored join kinds using (kind) group by accelerator"""


def new_database() -> Database:
    db = Database()
    db.execute("set preserve_insertion_order = false")  # which would double the time to load many files
    columns = ", ".join(f"{name} {kind}" for name, kind in _KIND_TYPES.items())
    db.execute(f"create table kinds ({columns}, case_id ubigint, setup ubigint)")
    return db


def load(db: Database, catalog: Catalog, table: str, runs: Selection, columns: Sequence[str]) -> None:
    """Each row gets its run's `place` among the stored runs."""
    places = {run: place for place, run in enumerate(catalog.runs) if run in runs}
    by_place = {places.get(run, -1): run for run in runs}
    place = f"case run_id {' '.join(f'when {literal(run.run_id)} then {n}' for n, run in by_place.items())} end"

    def store(first: str, *others: str) -> None:
        db.create(table, _stored(first, columns, place))
        for rows in others:
            db.execute(f"insert into {table} {_stored(rows, columns, place)}")

    while True:
        catalog.read(db, runs, store, columns, _FILES_AT_ONCE)
        damaged, examples = catalog.damaged, defaultdict[Run, set[str]](set)
        for number, host in db.tuples(f"""
                select distinct arg_min(place, host), min(host) from {table} anti join kinds using (kind)
                group by kind"""):
            examples[by_place[number]].add(host)
        if examples:
            catalog.read(db, examples, lambda rows: _add_kinds(db, rows), (*HISTORY_COLUMNS, *_OF_A_CASE))
        if catalog.damaged == damaged:  # or some rows may have no kind
            return


def add_history(db: Database, catalog: Catalog, runs: Selection, is_first: bool) -> None:
    """They take the place of what had been read of the same runs."""
    load(db, catalog, "history_stored" if is_first else "more", runs, HISTORY_COLUMNS)
    if not is_first:
        db.execute("""
            delete from history_stored where place in (select distinct place from more);
            insert into history_stored from more; drop table more""")


def add_to_run(db: Database, rows: str, given: Sequence[str]) -> None:
    """Adds rows that have only the `given` columns."""
    lacking = ", ".join(f"null::{COLUMNS[name]} as {name}" for name in {*RUN_COLUMNS, *_OF_A_CASE}.difference(given))
    db.execute(f"create or replace view added as select *, {lacking} from ({rows})")
    _add_kinds(db, "from added")
    place = "(select coalesce(max(place), 0) from run_stored)"
    db.execute(f"insert into run_stored {_stored('from added', RUN_COLUMNS, place)}")


def _stored(rows: str, columns: Sequence[str], place: str) -> str:
    """A reading that is not a number counts as absent."""
    stored = {
        "place": place,
        "kind": _KIND,
        "has_rate": "status = 'ok' and coalesce(value > 0 and isfinite(value), false)",
        "is_network": _IS_NETWORK,
    }
    for name in columns:
        if name in _PEAKS:
            stored["stated_peak"] = _STATED_PEAK
        elif name not in ("run_id", *_OF_A_KIND):
            value = _REWRITTEN.get(name, f"nullif({name}, 'nan'::double)" if COLUMNS[name] == "double" else name)
            stored[name] = f"try_cast({value} as {_SMALLER[name]})" if name in _SMALLER else value
    if rare := {name: stored.pop(name) for name in _RARE if name in stored}:
        has_any = " or ".join(f"{value} is not null" for value in rare.values())
        members = ", ".join(f"{name}: {value}" for name, value in rare.items())
        stored |= {"rare": f"if({has_any}, to_json({{{members}}}), null)", "is_stated": _IS_STATED}
    listed = ", ".join(f"{value} as {name}" for name, value in stored.items())
    return f"select {listed} from (select {checked(columns)} from ({rows}))"


def _add_kinds(db: Database, rows: str) -> None:
    tests = ", ".join(f"{test} as {name}" for name, test in _TESTS.items())
    of_cases = ", ".join(f"max({name}) as {name}" for name in _OF_A_CASE)
    found = db.rows(f"""
        from (select {_KIND} as kind, {", ".join(_OF_A_KIND)}, {tests}, {of_cases}, min(measured_at) as began
            from ({rows}) group by all)
        anti join kinds using (kind)""")
    for kind in found:
        if kind["spread"] and math.isnan(kind["spread"]):
            kind["spread"] = None
    db.execute(f"""
        insert into kinds
        select *, hash(family, work_name, family_version, unit, subject), hash(driver_version, software)
        from {values_of(map(declared, found), _KIND_TYPES)}""")


def describe(db: Database, name: str, expected: Mapping[str, Expectations]) -> None:
    """Makes the view of that name. `expected` is by host."""
    entries = [
        {"host": host} | {f"declared_{key}": entry.get(key) for key in _DECLARED_KEYS}
        for host, entry in expected.items()
        if any(key in entry for key in _DECLARED_KEYS)
    ]
    allowed = _NOTHING_ALLOWED
    if entries:
        allowed = _AS_BUILT if name == "run" else _ALLOWED
        db.add("declared", entries, dict.fromkeys(entries[0], "double") | {"host": "varchar"})
        db.create("fullest", _FULLEST)
    columns = f"*, unnest(from_json(rare, {_RARE_TYPES}))" if name == "run" else "*"
    db.execute(f"""
        create or replace view {name} as
        with typed as (select {name}_stored.rowid as row_id, {columns} from {name}_stored join kinds using (kind))
        select * replace (if(is_brief, null, power_w) as power_w, work_name as case_name),  -- a series is one case
            allowed.case_name as planned_name,
            -- What tells a host's subjects apart.
            case when is_network then coalesce(port, '') when subject = 'host' then '' else device_id end as near,
            case when is_network then ''
                when pcie_width = designed_lanes and unit = 'GB/s' and bound_by is distinct from 'device'
                    then accelerator || ' on fewer lanes' || allowance
                else accelerator || allowance end as peer_model,
            hash(peer_model, case_id) as work,  -- which peers share
            concat_ws(' on ', family || ' ' || work_name, if(is_network, port, null)) as source
        from ({allowed}) as allowed""")


def with_rows(table: str, own: Sequence[str] = ()) -> str:
    """A table that has a `row_id`, with the columns of those rows of the run, but for those that are its `own`."""
    theirs = f"* exclude ({', '.join(own)})" if own else "*"
    return f"(from {table} join (select {theirs} from run) using (row_id))"


def first_of_each(db: Database, rows: str, keys: str, order: str = "family") -> list[dict[str, Any]]:
    """The first row of each group, with the `sources` of all its rows and the time of the last, as `last_at`."""
    return db.rows(f"""
        select * exclude (measured_at, began)
        from (from {rows}) join (
            select first(row_id order by {order}, planned_name, attempt, value, device_id) as row_id,
                list(distinct source) as sources, epoch(max(measured_at)) as last_at
            from {rows} group by {keys}) using (row_id)
        order by host, device_id, source, peer_host, peer_device_id, status, attempt, cause, part, message, value""")
