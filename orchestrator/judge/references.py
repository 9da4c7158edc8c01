"""What a rate is set against: its peers, its own past, what its model is known to reach, and what `expect` asks."""

from collections.abc import Mapping

from orchestrator.expect import SPEED_KEYS, speed_limits
from orchestrator.hardware import expectations, peaks
from orchestrator.judge import rule
from orchestrator.model import Expectations
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.database import Database, at_most, values_of

REFERENCES = ("peer", "past", "model", "floor", "least")  # each has a column `…_rate`

_HEALTHY_END = rule.healthy_end_sql("rising", "luck")
# To fail a subject takes more than to warn it: peers with its software, if another host has that; and a peak to vouch
# for the fastest, or else the median. For that a port counts once, since a bad one meets the most partners.
_PEERS = f"""
with works as (
    select work, sqrt(max(peer_noise) ** 2 + {rule.DEVICES_DIFFER_BY**2}) as luck,
        count(ceiling) < count(*) as lacks_peak
    from noisy group by work),
pool as not materialized (
    select work, who, setup, value, host_id from measured
    union all select work, who, setup, value, null from stored_peers),
setups as (
    select work, setup, count(host_id) as like_size, min(host_id) <> max(host_id) as is_rolled_out
    from pool group by work, setup),
everyone as (
    select work, len(rising) - 1 as peers, {_HEALTHY_END} as near_rate, least(near_rate, far_rate) as rate
    from (select work, list_sort(list(value)) as rising from pool group by work)
    join works using (work) left join routes using (work)),
alike as (
    select work, setup, {_HEALTHY_END} as like_rate
    from (
        select work, setup, list_sort(list(value)) as rising
        from pool semi join (select work from setups group by work having count(*) > 1) using (work) group by all)
    join works using (work)),
middles as (
    select work, -quantile_disc(-best, 0.5) as median_rate  -- the higher of two
    from (select work, max(value) as best from pool semi join (from works where lacks_peak) using (work)
        group by work, who)
    group by work)
select work, setup, peers, like_size, median_rate, near_rate, if(peers > 0, rate, null) as peer_rate,
    if(is_rolled_out, least(rate, like_rate), peer_rate) as like_peer_rate
from everyone join setups using (work) left join alike using (work, setup) left join middles using (work)"""

# The table of expectations is of a subject's best like case.
_MODELLED = """
select kind, hash(model_work, timing is not distinct from 'burst') as model_case, model_share, model_doubt,
    floor_factor, bound_by = 'pcie' as is_over_pcie
from kinds where model_work is not null"""
_BESTS = f"select subject_id, model_case, max(value) as best from measured join ({_MODELLED}) using (kind) group by all"

# A ring that has one row for all of its ranks is taken to have all the host's cards.
_RINGS = """
select row_id, accelerator, if(subject = 'host' and ranks > 1, ranks, cards) as gpus
from measured join (from kinds where model_work = 'nvlink') using (kind) left join combined using (row_id)
join (select hash(host) as host_id, accelerator, count(distinct device_id) as cards from run where has_rate
    group by all) using (host_id, accelerator)"""


def add_standards(db: Database, expected: Mapping[str, Expectations]) -> None:
    """The references that need no other subject and no earlier run."""
    db.create("bests", _BESTS)
    db.execute("create table rings (row_id bigint, ring_rate double)")
    db.execute("create table least_rates (host_id ubigint, kind ubigint, least_rate double)")
    if db.has("kinds semi join measured using (kind) where model_work = 'nvlink'"):
        _add_rings(db)
    if asking := {host: entry for host, entry in expected.items() if any(map(entry.get, SPEED_KEYS))}:
        _add_least_rates(db, asking)


def add_peers(db: Database) -> None:
    db.create("peers", _PEERS)


def referenced(thresholds: Thresholds, where: str = "true") -> str:
    """A query that gives each measurement with its references. Only `expect` asks for more than the accepted rate."""
    return f"""
        select * replace (
            {at_most("peer_rate", "least(accepted_rate, near_rate * usual_route_share)")} as peer_rate,
            {at_most("proven_peer_rate", "least(accepted_rate, near_rate * route_share)")} as proven_peer_rate,
            {at_most("model_rate", "accepted_rate")} as model_rate,
            if(model_rate is null, {at_most("floor_rate", f"{1 - thresholds.fail_below} * accepted_rate")}, null)
                as floor_rate,
            coalesce(past_runs, 0) as past_runs)
        from (
            select *, if(ceiling is null, {at_most("like_peer_rate", "median_rate")}, like_peer_rate)
                    as proven_peer_rate,
                coalesce(expected_rate, if(value = best, coalesce(peak * model_share, ring_rate), null))
                    * allowed_share as model_rate,
                greatest(spread, if(expected_rate is null, model_doubt, null)) as model_noise,
                if(value = best, peak * {thresholds.floor_share} * floor_factor * floor_share, null) as floor_rate
            from (from noisy join peers using (work, setup) where {where}) left join pasts using (row_id)
            left join ({_MODELLED}) using (kind) left join bests using (subject_id, model_case)
            left join rings using (row_id) left join least_rates using (host_id, kind)
            left join lone_routes using (work, host_id))"""


def _add_rings(db: Database) -> None:
    """The rate of a ring over NVLink depends on how many GPUs are in it."""
    db.create("ring_sizes", _RINGS)
    sizes = db.rows("select distinct accelerator, gpus from ring_sizes")
    for size in sizes:
        model = peaks.resolve(size["accelerator"]).accelerator
        size["ring_rate"] = expectations.all_reduce_gb_per_s(model, size["gpus"])
    rates = values_of(sizes, {"accelerator": "varchar", "gpus": "bigint", "ring_rate": "double"})
    db.execute(f"insert into rings select row_id, ring_rate from ring_sizes join {rates} using (accelerator, gpus)")


def _add_least_rates(db: Database, asking: Mapping[str, Expectations]) -> None:
    """For each host and kind of row, the highest of the rates that `expect` asks of it."""
    cases, least = db.tuples("select kind, family || '/' || work_name, unit from kinds"), []
    for host, entry in asking.items():
        for kind, case, unit in cases:
            if asked := [limit.rate(unit) for limit in speed_limits(entry) if limit.applies(case, unit)]:
                least.append({"host": host, "kind": kind, "least_rate": max(asked)})
    listed = values_of(least, {"host": "varchar", "kind": "ubigint", "least_rate": "double"})
    db.execute(f"insert into least_rates select hash(host), kind, least_rate from {listed}")
