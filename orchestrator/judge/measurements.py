"""From a run's rows to one measurement for each subject and case: the table `measured`.

`suspects` has the rows that are too fast to be true, and `repeats` those of each measurement that has several. Of such
a measurement, `combined` has the `worst` attempt's rate and the number of its `ranks`.
"""

from orchestrator.judge import rule
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.database import Database

_GENERATION_SHARE = "coalesce(pow(2, pcie_generation - max_pcie_generation), 0.25)"
_LANE_SHARE = "coalesce(pcie_width / nullif(max_pcie_width, 0), 1)"

# `who` is what has a past of its own. A port's past is its best, whoever its partner was.
_RATED = f"""
select row_id, kind, work, setup, value, 1::smallint as attempts,
    hash(host) as host_id, subject_id, hash(subject_id, peer_device_id) as who,
    hash(place, subject_id, peer_host, peer_device_id, peer_port, work) as measurement,
    peak, is_estimate, if(is_estimate, null, coalesce(peak, table_ceiling)) as ceiling,
    expected_rate, allowed_share::float as allowed_share,
    -- An older or narrower slot may be by design, so a link's floor follows what it runs at.
    if(model_work = 'pcie', greatest({_GENERATION_SHARE} * {_LANE_SHARE}, 0.25), allowed_share)::float as floor_share,
    is_cpu_bound or coalesce(bound_by = 'host', false) as is_shared,  -- its rate depends on what else uses the host
    if(is_cpu_bound, greatest(spread, {rule.SHARED_NOISE}), spread) as spread,
    -- A little scatter among the samples averages away, most of all a power controller's swing under sustained load.
    -- Much scatter is interference, which does not.
    least(if(timing = 'sustained', greatest(scatter / 6, scatter - 0.04), greatest(scatter / 2, scatter - 0.02)),
        {rule.SHARED_NOISE})::float as error,
    coalesce(other_processes > 0, false) as is_disturbed
from (
    select *, hash(host, near) as subject_id, coalesce(stated_peak, table_peak) as peak,
        on_cpu or coalesce(peak_is_estimate, false) as is_estimate,
        on_cpu and port is null as is_cpu_bound,  -- a port goes at the pace of its wire
        if(isfinite(noise), abs(noise), 0) as scatter
    from run where has_rate)"""

# The intervals of a resumed series are no second attempt.
_TURNS = """
select row_id, device_id, series, if(series is null, attempt, 1) as attempt,
    if(series is null, 0, coalesce(elapsed_s, 0)) as elapsed_s
from run"""

# A process on one device disturbs all who work with it. Undisturbed attempts or intervals go before the others.
_DISTURBED = f"""
update measured set is_disturbed = true where row_id in (
    select row_id from measured semi join (from measured where is_disturbed) using (measurement)
    join ({_TURNS}) using (row_id)
    qualify bool_or(is_disturbed) over (partition by measurement, attempt, elapsed_s));
delete from measured where is_disturbed and measurement in (select measurement from measured where not is_disturbed)"""

_WIDE = f"""
select work from measured group by work
having count(ceiling) < count(*) and max(value) > {rule.IMPLAUSIBLE} * min(value)"""

# Most subjects have the same works as thousands of others, so one of them shows whether any work repeats.
_REPEATS = f"""
with subjects as materialized (select subject_id, sum(work) as works from measured group by subject_id),
repeating as (
    select works from measured join (select distinct on (works) * from subjects) using (subject_id)
    group by works having count(*) > count(distinct work)),
repeated as (
    select measurement from measured semi join (from subjects semi join repeating using (works)) using (subject_id)
    group by measurement having count(*) > 1)
select row_id, measurement, value, is_shared, is_disturbed, turns.* exclude (row_id)
from measured semi join repeated using (measurement)
join ({_TURNS}) as turns using (row_id)"""

# Rows of one attempt are repeats, or a collective's ranks: their median counts, and the middle one is the row.
_BEST_ATTEMPTS = f"""
insert into combined
select first(row_id order by value desc, attempt) as row_id, max(value) as best, min(value) as worst,
    count(*) as attempts, max(ranks) as ranks
from (
    select measurement, attempt, median(value) as value, count(distinct device_id) as ranks,
        list(row_id order by value, device_id, elapsed_s) as row_ids, {rule.higher_median_sql("row_ids")} as row_id
    from repeats group by measurement, attempt)
group by measurement;

delete from measured where row_id in (select row_id from repeats anti join combined using (row_id));
update measured set value = best, attempts = combined.attempts from combined where measured.row_id = combined.row_id"""


def measure(db: Database, thresholds: Thresholds) -> None:
    db.create("measured", _RATED)
    if db.has("measured where is_disturbed"):
        db.execute(_DISTURBED)
    db.create("wide", _WIDE)
    if db.create("suspects", _suspects(thresholds)):
        db.execute("delete from measured where row_id in (select row_id from suspects)")
    db.execute("create table combined (row_id bigint, best double, worst double, attempts int, ranks int)")
    if db.create("repeats", _REPEATS):
        db.execute(_BEST_ATTEMPTS)


def _suspects(thresholds: Thresholds) -> str:
    """Rates far above their peak or, where none is known, their peers."""
    is_above_peak = f"value > {thresholds.suspect_above_peak} * ceiling"
    return f"""
        with levels as (
            select work, median(value) as level from measured semi join wide using (work)
            where not coalesce({is_above_peak}, false) group by work, measurement),
        peers as (
            select work, {rule.healthy_end_sql("rising", "0")} as usual
            from (select work, list_sort(list(level)) as rising from levels group by work))
        select row_id, ceiling as usual, true as is_above_peak from measured where {is_above_peak}
        union all select row_id, usual, false from measured join peers using (work)
        where ceiling is null and value > {max(thresholds.suspect_above_peers, rule.IMPLAUSIBLE)} * usual"""
