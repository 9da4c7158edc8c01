"""Sums up a run's rows for each device, as `observations` takes them, and finds the rows that speak for themselves."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.checks.under_load import SELF_TEST
from orchestrator.judge import row_findings
from orchestrator.judge.observations import MEMORY_COUNTERS
from orchestrator.judge.row_findings import Flagged
from orchestrator.judge.tables import first_of_each
from orchestrator.model import ALL_CASES, ANY_RATE, HEALTH, INVENTORY, OWN_RATE
from orchestrator.store.database import Database, one_of
from orchestrator.store.schema import Row

POWER_LIMIT, LINK_WIDTH = "the power limit under load", "the link's width under load"  # sources
SITTING_GAP_MINUTES = 3  # between two rows of a host, after which they are two observations

_IS_CHECK = "(status = 'ok' and unit = '' and value is null)"  # which has neither a rate nor a unit
_MINUTE = "epoch_us(measured_at) // 60000000"

# The minutes that are not of their host's first sitting.
_SITTINGS = f"""
select host, minute, count(*) filter (gap > {SITTING_GAP_MINUTES}) over (partition by host order by minute) as sitting
from (
    select *, minute - lag(minute) over (partition by host order by minute) as gap
    from (select distinct host, {_MINUTE} as minute from run_stored))
qualify sitting > 0"""

_SAT = f"""
select * replace (coalesce(sitting, 0) as sitting), family <> '{HEALTH}' as is_work,
    has_rate or {_IS_CHECK} or (status = 'wrong' and is_stated) as has_looked
from (select *, {_MINUTE} as minute from run) left join sittings using (host, minute)"""

# A clock falls and a link narrows while they idle, so the highest reading counts. Most devices have looked at the
# same cases, so those are listed once for each `look`.
_SUMMARIES = f"""
select host, device_id, sitting, epoch(min(measured_at)) as began_at, epoch(max(measured_at)) as at,
    if(bool_and(subject = 'host'), 'host', 'device') as subject,
    min(accelerator) as accelerator, min(device_index) as device_index, any_value(device_kind) as device_kind,
    bool_or(family = '{INVENTORY}' and device_kind is null) as is_stand_in, bool_or(on_cpu) as on_cpu,
    any_value(serial) as serial, any_value(pci_address) as pci_address,
    min(device_memory_bytes) as device_memory_bytes,
    any_value(driver_version) as driver_version, any_value(firmware_version) as firmware_version,
    min(withheld_devices) as withheld_devices, min(power_limit_w) as power_limit_w,
    max(pcie_generation) as pcie_generation, max(pcie_width) as pcie_width,
    bool_or(if(is_work, has_rate and subject = 'device', case_name = '{SELF_TEST}' and status = 'ok')) as is_loaded,
    min(if(is_work, power_limit_w, null)) as working_limit_w, max(default_power_limit_w) as default_power_limit_w,
    max(if(is_work, pcie_width, null)) as working_width, max(max_pcie_width) as max_pcie_width,
    max(designed_lanes) as designed_lanes, max(sm_clock_mhz) as sm_clock_mhz, max(max_sm_clock_mhz) as max_sm_clock_mhz,
    max(ecc_uncorrected) as ecc_uncorrected, bool_or(remap_pending) as remap_pending,
    bool_or(remap_failed) as remap_failed, min(if(is_work, kind, null)) as kind,
    hash(sum(if(has_looked, hash(kind, port, has_rate, is_network), 0))) as look
from ({_SAT}) group by host, device_id, sitting"""

# A summary has only those of these that were read.
_RARE_READINGS = f"""
select host, device_id, sitting,
    min(active_ports) as active_ports, min(port_gbit_per_s) as port_gbit_per_s, max(details) as details,
    arg_max(rails, attempt) as rails, arg_max(rails_down, attempt) as rails_down,
    sum(ecc_corrected_new)::double as ecc_corrected_new, sum(ecc_uncorrected_new)::double as ecc_uncorrected_new,
    sum(remapped_rows_new)::double as remapped_rows_new,
    arg_min(family, erring_kind) as family, arg_min(planned_name, erring_kind) as case_name
from (
    select *, if(is_work and greatest(ecc_corrected_new, ecc_uncorrected_new) > 0, kind, null) as erring_kind
    from ({_SAT}) where rare is not null)
group by host, device_id, sitting"""

# A row that stands for an interval which did not run cannot say that it is of a series, so both names count.
_LOOKS = f"""
select distinct look, unnest([source, if(series is null, source, family || ' ' || planned_name)]), family,
    subject = 'host' or is_network, has_rate
from ({_SAT})
join (select distinct on (look) look, host, device_id, sitting from summaries) using (host, device_id, sitting)
where has_looked"""

# The skipped rows of a device that has no others. A check stands for it only where no rate was asked of it.
_UNSEEN = f"""(
    from run semi join (select host from summaries group by host, device_id having not bool_or(is_loaded)) using (host)
    qualify status = 'skipped' and bool_and(status = 'skipped' or {_IS_CHECK}) over (partition by host, device_id)
        and (unit <> '' or (not bool_or({_IS_CHECK}) over (partition by host)
            and (subject <> 'host' or bool_and(status = 'skipped') over (partition by host)))))"""


def summarise(db: Database, origin: str) -> list[dict[str, Any]]:
    """Each also has the `family` and `case_name` of one of its benchmarks: one that met memory errors, if any did."""
    db.create("sittings", _SITTINGS)
    db.create("summaries", _SUMMARIES)
    of_devices, of_hosts = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)  # sources, by look
    for look, source, family, is_of_host, has_rate in db.tuples(_LOOKS):
        (of_hosts if is_of_host else of_devices)[look].update([source, _on_any_hosts(source)])
        if has_rate:
            of_devices[look].update([family, ANY_RATE, OWN_RATE] if origin == "run" else [family, ANY_RATE])
        if source == f"{HEALTH} gpu":
            of_devices[look].add(MEMORY_COUNTERS)

    @functools.cache
    def sources(look: int, readings: tuple[str, ...]) -> frozenset[str]:
        return frozenset(of_devices[look].union(readings))

    summaries = db.rows("""
        select summaries.*, family, case_name from summaries left join kinds using (kind)
        order by host, sitting, device_id""")
    of_what = operator.itemgetter("host", "device_id", "sitting")
    rare = {of_what(readings): readings for readings in db.rows(_RARE_READINGS)}
    for summary in summaries:
        summary |= {name: value for name, value in rare.get(of_what(summary), {}).items() if value is not None}
        summary["sources"] = sources(summary["look"], _readings_in(summary))
        summary["host_sources"] = of_hosts[summary["look"]]
    return summaries


def _on_any_hosts(source: str) -> str:
    """A case's name holds how many hosts ran it together. That sets its rate, but a fault must end with any number."""
    if source.startswith("storage "):  # whose names end with a path
        return re.sub(r"-(alone|\d+hosts)(?=-)", "", source, count=1)
    return re.sub(r"-\d+hosts(-\d+domains)?$", "", source)


def _readings_in(summary: Row) -> tuple[str, ...]:
    read = {POWER_LIMIT: "working_limit_w", LINK_WIDTH: "working_width", MEMORY_COUNTERS: "ecc_uncorrected"}
    return tuple(source for source, column in read.items() if summary[column] is not None)


def plain_findings(db: Database) -> Iterator[Flagged]:
    """No later attempt clears a wrong result, a crash or a hang."""
    rows, is_flagged = [], "status not in ('ok', 'skipped') or is_stated"
    if db.has(f"run_stored where {is_flagged}"):
        keys = """host, device_id, status, part, cause, if(status = 'wrong' and not is_stated, '', message),
            if(is_stated, source, ''), if(subject = 'link' and status <> 'unavailable', row_id, -1)"""
        rows += first_of_each(db, f"run where {is_flagged}", keys)
    if db.has("run_stored where status = 'skipped'") and db.has("summaries where not is_loaded"):
        rows += first_of_each(db, _UNSEEN, "host, device_id")
    for row in rows:
        row["sources"] = [*map(_on_any_hosts, row["sources"])]
        yield from ((row, finding) for finding in row_findings.findings_of(row))

    is_invalid = "status = 'ok' and not has_rate and (unit <> '' or not isnan(value))"
    if db.has(f"run_stored join kinds using (kind) where {is_invalid}"):
        for row in first_of_each(db, f"run where {is_invalid}", "host, device_id, near, peer_host, peer_device_id"):
            value = "nan" if row["value"] is None else f"{row['value']:g}"
            yield row, row_findings.on_row(row_findings.INVALID, row, "invalid", f" gave {value}")


def skipped_sources(db: Database) -> list[tuple[str, str, str, str]]:
    """Host, family, case and reason of each check that could not look, and of each family that skipped all cases."""
    families = db.tuples("select distinct family from run where status = 'skipped'")
    return db.tuples(f"""
        with described as (
            select host, family, case_name, status, coalesce(message, '') as reason,
                family in (select family from kinds where unit <> '') as is_benchmark
            from run_stored join kinds using (kind) where family in {one_of(family for (family,) in families)})
        select distinct host, family, case_name, reason from described where status = 'skipped' and not is_benchmark
        union all select host, family, '{ALL_CASES}', min(reason) from described where is_benchmark
        group by host, family having bool_and(status = 'skipped')""")
