"""Grades each measurement against each of its references, and chooses what to measure again.

Most are fine, so the table `notable` keeps only those that are slow, were retested or have no reference.
"""

from orchestrator.judge.references import REFERENCES, add_peers, referenced
from orchestrator.judge.rule import FAIL, FINE, WARN, WARN_DEVIATIONS, Limit, grade_sql
from orchestrator.judge.tables import with_rows
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.database import Database
from orchestrator.words import count

RETESTS_PER_FAMILY, RETESTS_PER_DEVICE = 3, 12
SAMPLE_SIZE = 1000  # subjects, which show well enough what is usual among more
_RATES = ", ".join(f"{name}_rate" for name in REFERENCES)
_OF_THE_ROW_TOO = ("kind", "work", "setup", "value", "peak_is_estimate")

NOTABLE = with_rows("notable", _OF_THE_ROW_TOO)
SLOW = with_rows("(from notable join slow using (row_id))", _OF_THE_ROW_TOO)

# Both ends of one link, and all hosts of one job, have a row each. They are no peers of each other.
_ONE_TEST = """
select work from measured join (
    select row_id, is_network, list_sort([host || ' ' || near, peer_host || ' ' || coalesce(peer_port, near)]) as ends
    from run where subject <> 'device' and (is_network or (subject = 'host' and bound_by = 'host'))) using (row_id)
anti join stored_peers using (work)
group by work having if(bool_and(is_network), min(ends) = max(ends), min(value) = max(value))"""


def grade(db: Database, thresholds: Thresholds) -> set[str]:
    """Gives the hosts that have a slow measurement."""
    add_peers(db)
    db.create("notable", f"from ({_graded(thresholds)}) where grade > {FINE} or attempts > 1 or not has_reference")
    if not db.has(f"notable where grade > {FINE}"):
        return set()
    db.create("slow", _slow(thresholds))
    db.execute(f"update notable set grade = {WARN} where row_id in (select row_id from slow where is_doubtful)")
    hosts = db.tuples("select distinct host from run_stored where rowid in (select row_id from slow)")
    return {host for (host,) in hosts}


def all_graded(thresholds: Thresholds) -> str:
    """Each measurement, with the columns of its row."""
    graded = f"""(
        select graded.* replace (coalesce(notable.grade, {FINE}) as grade), graded.value / graded.peak as share_of_peak
        from ({_graded(thresholds)}) as graded left join notable using (row_id))"""
    return with_rows(graded, _OF_THE_ROW_TOO)


def uncompared(db: Database, thresholds: Thresholds) -> list[str]:
    """How many devices and hosts, and the links of how many hosts, had no reference for any of their rates."""
    alone = "select row_id from notable where not has_reference"
    if db.create("one_test", _ONE_TEST):
        others = ", ".join(f"{name}_rate" for name in REFERENCES if name != "peer")
        alone += f""" union select row_id from ({referenced(thresholds)}) semi join one_test using (work)
            where coalesce({others}) is null"""
    if not db.create("alone", alone):
        return []
    counts = db.tuples("""
        select subject, count(*) from (
            select subject from measured join kinds using (kind)
            group by subject, if(subject = 'device', subject_id, host_id) having bool_and(row_id in (from alone)))
        group by subject order by subject""")
    return [f"the links of {count(n, 'host')}" if subject == "link" else count(n, subject) for subject, n in counts]


def unsteady(thresholds: Thresholds) -> str:
    """The measurements that would have failed, had the retest not been well."""
    worst_grade = f"greatest({', '.join(_grades('worst', thresholds).values())})"
    failed = f"""
        select row_id, worst from ({referenced(thresholds, "attempts > 1")}) join combined using (row_id)
        where {worst_grade} = {FAIL}"""
    return f"{NOTABLE} join ({failed}) using (row_id) where grade = {FINE}"


def to_retest(db: Database) -> set[tuple[str, str, str]]:
    """Device id, family and case name of the worst few slow cases of each family that has had no retest."""
    if not db.has(f"notable where grade > {FINE}"):
        return set()
    worst_first = "grade desc, shortfall desc, family, case_name"
    chosen = db.tuples(f"""
        select device_id, family, case_name from (
            select *, row_number() over (partition by subject_id, family order by {worst_first}) as turn
            from {SLOW} where subject <> 'link' and series is null and not was_retested)
        where turn <= {RETESTS_PER_FAMILY}
        qualify row_number() over (partition by host, device_id order by turn, {worst_first})
            <= {RETESTS_PER_DEVICE}""")
    return set(chosen)


def is_sampled(key: str, size: str) -> str:
    """Holds for about `SAMPLE_SIZE` of so many hashes. With a signed divisor, DuckDB would divide in 128 bits."""
    return f"{key} % (1 + {size} // {SAMPLE_SIZE})::ubigint = 0"


def _grades(rate: str, limits: Thresholds) -> dict[str, str]:
    """Whatever else uses a host slows shared work. So that fails only far under two peers, and never by its past."""
    under_peers = f"case when not is_shared then {limits.fail_below} when peers > 1 then {limits.shared_fail_below} end"
    under_past = f"if(is_shared, null, {limits.fail_below})"
    warn_and_fail = {
        "peer": (Limit("peer_rate", limits.warn_below), Limit("proven_peer_rate", under_peers)),
        "past": (Limit("past_rate", limits.past_warn_below), Limit("proven_rate", under_past)),
        "model": (Limit("model_rate", limits.model_warn_below), Limit("model_rate", limits.model_fail_below)),
    }
    grades = {name: grade_sql(rate, f"greatest({name}_noise, error)", *own) for name, own in warn_and_fail.items()}
    grades["floor"] = f"if({rate} <= floor_rate, if(is_over_pcie or is_estimate, {WARN}, {FAIL}), {FINE})"
    grades["least"] = f"if({rate} < least_rate, {FAIL}, {FINE})"  # the operator's figure has its margin in it
    return grades


def _graded(thresholds: Thresholds) -> str:
    grades = ", ".join(f"{grade} as {name}_grade" for name, grade in _grades("value", thresholds).items())
    shortfalls = ", ".join(f"if({name}_grade > {FINE}, 1 - value / {name}_rate, null)" for name in REFERENCES)
    return f"""
        select *, greatest({", ".join(f"{name}_grade" for name in REFERENCES)}) as grade,
            greatest({shortfalls}) as shortfall, coalesce({_RATES}) is not null as has_reference
        from (
            select row_id, kind, work, who, setup, subject_id, value, attempts, peak,
                is_estimate as peak_is_estimate, is_shared, is_disturbed, peer_noise, peers, past_runs,
                {_RATES}, {grades}
            from ({referenced(thresholds)}))"""


def _slow(thresholds: Thresholds) -> str:
    """What is known of each slow measurement beside the others.

    Slowness is common where the middle subject has it too, and this one is no slower than that. A link's end counts
    once, at its best, since the bad ends are those that meet the most partners.

    Only a few of a family's slow cases are retested. If none of them was slow again, the others prove nothing. Nor does
    shared work that was not retested. Partners confirm a link.
    """
    return f"""
        with described as (from notable join (select kind, family, subject, series from kinds) using (kind)),
        flagged as (from described where grade > {FINE}),
        pool as not materialized (
            select work, subject_id, value, 1 - value / greatest({_RATES}) as short,
                kind in (select kind from kinds where subject = 'link') as is_link
            from ({referenced(thresholds, is_sampled("subject_id", "peers"))}) semi join flagged using (work)),
        middles as (
            select work, median(value) as middle, median(short) as middle_short
            from (
                select work, value, short from pool where not is_link
                union all select work, max(value), arg_max(short, value) from pool where is_link
                group by work, subject_id)
            group by work),
        setups as (
            select work, setup, 2 * count(*) < max(like_size) as setup_is_sound
            from flagged join (select work, setup, like_size from peers) using (work, setup) group by work, setup),
        retests as (
            select subject_id, family, max(grade) as worst_retest from described where attempts > 1 group by all)
        select row_id, setup_is_sound, worst_retest is not null as was_retested,
            (1 - greatest({thresholds.warn_below}, {WARN_DEVIATIONS} * peer_noise)) * middle as least_usual,
            coalesce(middle_short >= shortfall / 2 and value > least_usual, false) as is_common,
            worst_retest is not distinct from {FINE} and series is null as is_refuted,
            (is_refuted or (is_shared and attempts = 1)) and subject <> 'link' and least_grade = {FINE} as is_doubtful
        from flagged join setups using (work, setup) left join middles using (work)
        left join retests using (subject_id, family)"""
