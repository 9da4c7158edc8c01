"""What earlier runs show: each subject's past rate, the noise between runs, and peers that this run lacks."""

from collections.abc import Iterable, Mapping

from orchestrator.judge import rule
from orchestrator.judge.earlier_runs import FEW_HOSTS
from orchestrator.model import Decision
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.database import Database
from orchestrator.words import follows_card

_TWO_IN_FIVE, _QUARTILE = 0.524, 0.6745  # deviations: so many normal steps are smaller; a quarter fall further
_STEADY_FALLS = 5  # noise makes a rate fall so many times in a row once in 720

# All that the rest of the audit takes from here. Until there is an earlier run, the tables are empty.
_TABLES = f"""
create table noises (work ubigint, seen double, shown double);
create table pasts (row_id bigint, past_runs int, accepted_rate double, past_rate double, proven_rate double);
create table stored_peers (row_id bigint, work ubigint, who ubigint, setup ubigint, value double);

create view noisy as
select measured.*,
    greatest(least(shown, {rule.UNKNOWN_NOISE}), coalesce(spread, seen), {rule.LEAST_NOISE}) as past_noise,
    if(spread is null, greatest(least(most_scatter, past_noise), scatter, seen, {rule.LEAST_NOISE}),
        greatest(spread, scatter)) as peer_noise
from measured left join noises using (work) left join scatters using (work)"""

# A card's past follows it to the host that had it last, unless one run had its id on several hosts.
_HOMES = """
select device_id, arg_max(host, place) as home
from (select distinct place, host, device_id from history_stored union select place, host, device_id from run_stored)
group by device_id having count(distinct host) > 1 and count(*) = count(distinct place)"""

# For each subject, earlier run and work of this run: the rate of the best attempt.
_LEVELS = """
with works as (select work, {suspect_above_peak} * max(ceiling) as most from measured group by work),
earlier as materialized (
    select work, hash(hash(coalesce(home, host), near), peer_device_id) as who, place, row_id, setup, value,
        most is null as lacks_peak, (place - accepted_place)::int as since_accepted,
        if(series is null, attempt, 1)::int as attempt
    from history join works using (work) left join homes using (device_id) left join accepted using (host, device_id)
    where has_rate and not coalesce(value > most, false)),
repeated as materialized (select work, who, place from earlier group by all having count(*) > 1),
attempts as (
    select work, who, place, arg_max(row_id, value) as row_id, min(setup) as setup, median(value) as value,
        bool_or(lacks_peak) as lacks_peak, min(since_accepted) as since_accepted
    from earlier semi join repeated using (work, who, place) group by work, who, place, attempt)
select * exclude (attempt) from earlier anti join repeated using (work, who, place)
union all by name
from attempts qualify row_number() over (partition by work, who, place order by value desc) = 1"""

# Where no peak vouches for a rate, one that is far above the fleet's or its own usual is not believed.
_IMPLAUSIBLE = f"""
select row_id from levels
semi join (select work from levels where lacks_peak group by work having max(value) > {rule.IMPLAUSIBLE} * min(value))
    using (work)
qualify value > {rule.IMPLAUSIBLE} * least(
    median(value) over (partition by work, place), quantile_disc(value, 0.5) over (partition by work, who))"""

# What came before an accepted run is no past. Only runs with the same software can prove that the hardware has failed.
_RATES = """
select measured.row_id, list(levels.value) as rates, arg_min(levels.value, place) as first_rate,
    arg_max(levels.value, place) as latest_rate, max(levels.value) filter (since_accepted = 0) as accepted_rate,
    list(levels.value) filter (levels.setup = measured.setup) as like_rates,
    arg_min(levels.value, place) filter (levels.setup = measured.setup) as first_like_rate
from measured join levels using (work, who) where coalesce(since_accepted, 0) >= 0
group by all"""

# The noise between runs is the usual step between a work's earlier runs, which a lasting drop does not widen. A few
# steps may be small by chance: those of one case all the more, if the model's other cases move. After one run there is
# no step yet, but a fleet shows how far the lower quarter of its subjects have fallen. A rate that has only
# ever fallen is declining, and its noise is what its steps differ by.
_NOISES = f"""
with works as (
    from (select work, min(row_id) as row_id, count(*) as size, count(spread) > 0 as has_spread
        from measured group by work)
    join (select row_id, peer_model from run) using (row_id)),
well as (
    from levels join works using (work)
    join (select work, who, max(value) as best from levels group by all having count(*) > 1) using (work, who)
    where value >= {rule.NO_NOISE_BELOW} * best or not has_spread),
changes as (
    select work, who, setup, ln(value / lag(value) over (partition by work, who, setup order by place)) as change
    from well),
steps as (
    select work, quantile_cont(step, 0.4) / {_TWO_IN_FIVE} as seen, count(step) as steps
    from (select work, abs(change - if(count(*) over own >= {_STEADY_FALLS} and max(change) over own < 0,
            avg(change) over own, 0)) as step
        from changes where change is not null window own as (partition by work, who, setup))
    group by work),
models as (
    select peer_model, median(seen) as usual
    from (select peer_model, seen, unnest(range(size)) from steps join works using (work)) group by all),
falls as (
    select work, list_sort(list(ln(latest_rate / value)))[1 + 3 * (count(*) - 1) // 4] / {_QUARTILE} as fallen
    from measured anti join steps using (work) join rates using (row_id)
    group by work having count(*) >= {rule.ENOUGH_TO_SHOW_NOISE})
select work, least(seen, {rule.SHARED_NOISE}), greatest(seen, usual) * (1 + 3 / (steps - 0.5))
from steps join works using (work) join models using (peer_model)
union all select work, null, fallen from falls"""

# The first run counts by itself, since the subject may have been slow ever since.
_PASTS = f"""
select row_id, len(rates), accepted_rate,
    greatest(first_rate, {rule.healthy_end_sql("rising", "past_noise", rule.FEW_RUNS)}),
    if(like_rates is null, null,
        greatest(first_like_rate, {rule.healthy_end_sql("like_rising", "past_noise", rule.FEW_RUNS)}))
from (
    select *, list_sort(list_append(rates, value)) as rising, list_sort(list_append(like_rates, value)) as like_rising
    from noisy join rates using (row_id))"""

_STORED_PEERS = f"""
select row_id, work, who, setup, value
from levels semi join (select work from measured group by work having count(distinct host_id) < {FEW_HOSTS})
    using (work)
anti join measured using (who)
qualify row_number() over (partition by work, who order by place desc) = 1"""


Pasts = dict[tuple[int, int], tuple[list[float], list[float]]]  # by `work` and `who`: when runs began, and their rates


def earlier_rates(db: Database, measurements: Iterable[tuple[int, int]]) -> Pasts:
    """In the runs that were read, the oldest first."""
    db.add("asked", ({"work": work, "who": who} for work, who in measurements), {"work": "ubigint", "who": "ubigint"})
    listed = db.tuples("""
        select work, who, list(began_at order by place), list(value order by place)
        from levels semi join asked using (work, who)
        join (select place, epoch(min(measured_at)) as began_at from history_stored group by place) using (place)
        where coalesce(since_accepted, 0) >= 0 group by work, who""")
    return {(work, who): (times, rates) for work, who, times, rates in listed}


def start(db: Database) -> None:
    db.execute(_TABLES)


def learn(db: Database, thresholds: Thresholds, places: Mapping[str, int], acceptances: Iterable[Decision]) -> None:
    """From the view `history`. `places` has those of its runs, by id."""
    _add_accepted(db, places, acceptances)
    db.create("homes", _HOMES)
    db.create("levels", _LEVELS.format(suspect_above_peak=thresholds.suspect_above_peak))
    db.execute(f"delete from levels where row_id in ({_IMPLAUSIBLE})")
    db.create("rates", _RATES)
    for table, query in (("noises", _NOISES), ("pasts", _PASTS), ("stored_peers", _STORED_PEERS)):
        db.execute(f"truncate {table}; insert into {table} {query}")
    db.execute("drop table rates")


def _add_accepted(db: Database, places: Mapping[str, int], acceptances: Iterable[Decision]) -> None:
    """The place of each device's accepted run. A later decision overrides an earlier one."""
    accepted: dict[tuple[str, str], int] = {}
    for acceptance in acceptances:
        for run_id in filter(places.__contains__, acceptance.runs):
            accepted |= dict.fromkeys(acceptance.runs[run_id], places[run_id])
    of_cards = {device_id: place for (_, device_id), place in accepted.items() if follows_card(device_id)}
    seen = db.tuples("select distinct host, device_id from history_stored") if accepted else []
    listed = ({"host": h, "device_id": d, "accepted_place": accepted.get((h, d), of_cards.get(d))} for h, d in seen)
    db.add("accepted", listed, {"host": "varchar", "device_id": "varchar", "accepted_place": "int"})
