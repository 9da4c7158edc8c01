"""The findings of rates: too slow, slow for a while, falling over a burn-in or with size, or too fast to be true."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.causes import Cause, cause
from orchestrator.judge import grading, past, rule
from orchestrator.judge.reasons import Reason, explain
from orchestrator.judge.row_findings import Flagged, on_row
from orchestrator.judge.rule import FAIL, FINE, Limit
from orchestrator.judge.tables import READINGS, first_of_each, with_rows
from orchestrator.model import AGAINST_EXPECT, DAY_S, Ending, Part
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.database import Database
from orchestrator.store.schema import Row
from orchestrator.units import amount, figure, is_latency, shown_unit
from orchestrator.words import count
from tasks.spec import MIB

WARM_UP_LOSS = 0.02  # what a healthy card loses as it reaches its working temperature
MIN_INTERVALS = 3
MIN_DECLINING_RUNS, LEAST_DECLINE = 4, 0.02
EXPLAINS = 2 / 3  # of a shortfall. If ranks lost this much to a slow one, only that one is blamed
COLLAPSE = 0.5  # of the rate of smaller messages
# Under this size a library may change its algorithm, with a dip from which larger messages recover.
SETTLED_MIB = 128
_READING = Ending.READING
_BUSY = cause(
    "other-process", "untested", "retest", _READING, "disturbed by another process", "stop it, then run again"
)
_UNSTEADY = cause("unsteady", "warn", "none", _READING, "slowness that did not repeat", "watch it in later runs")
_SUSPECT = cause(
    "suspect",
    "warn",
    "retest",
    _READING,
    "a suspect reading that was left out",
    "run it again, and check the timer and the device's name",
)
_COLLAPSED = cause(
    "collapse",
    "warn",
    "inspect",
    _READING,
    "bandwidth that collapses as messages grow",
    "check the links and switches for errors and congestion, and the library's settings",
)

_COLLAPSES = f"""
select row_id, value, max(value) over smaller as smaller_rate, 1 - value / smaller_rate as shortfall
from measured join (
    select row_id, sweep, message_bytes, peer_model, peer_host, peer_device_id from run where sweep is not null
) using (row_id)
where not is_disturbed
window sweeps as (partition by subject_id, peer_host, peer_device_id, peer_model, sweep),
    smaller as (sweeps order by message_bytes)
qualify value < {COLLAPSE} * smaller_rate and message_bytes >= {MIB}
    and message_bytes >= least({SETTLED_MIB * MIB}, max(message_bytes) over sweeps)"""

_MEDIANS = ", ".join(f"-quantile_disc(-{name}, 0.5) as {name}" for name in (*READINGS, "memory_clock_mhz"))
_HEALTHY_PEERS = f"""
with sizes as (select work, min(peers) + 1 - count(*) as size from notable where grade > {FINE} group by work),
healthy as materialized (
    select work, {", ".join(READINGS)}, memory_clock_mhz, driver_version, firmware_version, software from run
    where row_id in (
        select row_id from measured join sizes using (work) anti join slow using (row_id)
        where {grading.is_sampled("who", "size")})),
commonest as (
    select distinct on (work) work, driver_version, firmware_version, software from healthy
    group by all order by count(*) desc, driver_version desc, firmware_version desc, software desc)
from commonest join (select work, {_MEDIANS} from healthy group by work) using (work)"""

# For each slow measurement the earlier run that is nearest its past rate, and for each work the best stored peer.
_EARLIER = f"""
select key, is_own, {", ".join(READINGS)}, driver_version, software from history join (
    select notable.row_id as key, true as is_own,
        first(levels.row_id order by abs(levels.value - past_rate), place) as row_id
    from notable join levels using (work, who) where grade > {FINE} and coalesce(since_accepted, 0) >= 0 group by all
    union all select work, false, arg_max(row_id, value) from stored_peers group by all
) using (row_id)"""


def rate_findings(db: Database, thresholds: Thresholds) -> Iterator[Flagged]:
    if db.has(f"notable where grade > {FINE}"):
        yield from _slow(db)
    if db.has("notable where is_disturbed"):  # such work can show only that its subject is fast
        unproven = f"{grading.NOTABLE} where is_disturbed and (grade > {FINE} or not has_reference)"
        for own in first_of_each(db, unproven, "host, near"):
            yield _of_rate(_BUSY, own, "unavailable", "did not run alone")
    if db.has(f"notable where attempts > 1 and grade = {FINE}"):
        for own in first_of_each(db, grading.unsteady(thresholds), "row_id"):
            evidence = f"was {1 - own['worst'] / own['value']:.0%} slower in one of {own['attempts']} attempts"
            yield _of_rate(_UNSTEADY, own, "unsteady", evidence, label="unknown")
    if db.has("suspects"):
        yield from _suspect(db)
    if db.has("repeats where series is not null") and db.create("faded", _faded(thresholds)):
        yield from _fading(db)
    if db.has("kinds group by sweep having count(distinct message_bytes) > 1") and db.create("collapses", _COLLAPSES):
        yield from _collapsing(db)


def _of_rate(why: Cause, row: Row, kind: str, evidence: str, **more: Any) -> Flagged:
    if row["subject"] == "host":
        more["part"] = Part(row["host"], name="interconnect" if row["bound_by"] == "fabric" else "host")
    return row, on_row(why, row, kind, f" {evidence}", **{"cause": kind, "label": why.name} | more)


def _explained(reason: Reason, row: Row, kind: str, evidence: str, **more: Any) -> Flagged:
    more |= {"verdict": "fail" if row["grade"] == FAIL else "warn", "shortfall": row["shortfall"]}
    return _of_rate(reason.cause, row, kind, evidence, detail=reason.detail, **more)


def _slow(db: Database) -> Iterator[Flagged]:
    """The cases of a family and timing are slow for one reason, which the worst of them shows best."""
    keys = "host, near, family, timing, bound_by, is_common, if(subject = 'link', row_id, -1)"
    has_waited = f"coalesce(waited_share >= {EXPLAINS} * shortfall and least_grade = {FINE}, false)"
    unexplained = f"{grading.SLOW} where not is_disturbed and not {has_waited}"
    worst = first_of_each(db, unexplained, keys, "grade desc, shortfall desc")
    peers = {row["work"]: row for row in db.rows(_HEALTHY_PEERS)}
    has_history = any(own["past_runs"] for own in worst) or db.has("stored_peers")
    earlier = {(row["key"], row["is_own"]): row for row in db.rows(_EARLIER)} if has_history else {}
    steady = [(own["work"], own["who"]) for own in worst if own["past_runs"] and not own["is_shared"]]
    pasts = past.earlier_rates(db, steady) if steady else {}
    for own in worst:
        times, rates = pasts.get((own["work"], own["who"]), ([], []))
        decline = _decline([*times, own["last_at"]], [*rates, own["value"]], own["shortfall"])
        usual = [peers.get(own["work"]) or earlier.get((own["work"], False)), earlier.get((own["row_id"], True))]
        if own["past_grade"] > own["peer_grade"]:
            usual.reverse()
        yield _explained(
            explain(own, [*filter(None, usual)]),
            own,
            "slow",
            _shortfall(own) + decline,
            is_common=own["is_common"],
            ending=Ending.FASTER,
            to_beat={own["source"]: _to_beat(own)} if own["grade"] == FAIL else {},
            signature=AGAINST_EXPECT if own["least_grade"] else "",
        )


def _decline(times: Sequence[float], rates: Sequence[float], shortfall: float) -> str:
    """Words for a rate that has lost much of its shortfall a little at a time. One drop is no decline, and neither is
    noise: most steps must fall, and the middle one must account for the loss."""
    falls = [1 - after / before for before, after in itertools.pairwise(rates)]
    spans = [max(after - before, 1) for before, after in itertools.pairwise(times)]
    for first in range(len(rates) - MIN_DECLINING_RUNS + 1):  # the longest stretch first
        loss, own = 1 - rates[-1] / rates[first], falls[first:]
        pace = statistics.median(fall / span for fall, span in zip(own, spans[first:], strict=True))
        has_begun = own[0] / spans[first] >= pace / 2
        is_steady = sum(fall > 0 for fall in own) >= 0.8 * len(own) and pace * sum(spans[first:]) >= loss / 2
        if has_begun and is_steady and loss >= max(LEAST_DECLINE, shortfall / 2):
            days = sum(spans[first:]) / DAY_S
            if days < 2:
                return f", and its rate is declining: it has lost {loss:.1%} over its last runs"
            return f", and its rate is declining: by {pace * DAY_S:.1%} a day for {days:.0f} days"
    return ""


def _to_beat(own: Row) -> float:
    """The least rate that is better beyond noise. Suspects that are run alone agree with each other."""
    reference = own["value"] / (1 - own["shortfall"])
    faster = own["value"] + min(rule.FASTER_BY, own["shortfall"] / 2) * reference
    return max(faster, own["least_rate"] or 0)


def _suspect(db: Database) -> Iterator[Flagged]:
    for own in first_of_each(db, with_rows("suspects"), "host, device_id"):
        usual = "its peak" if own["is_above_peak"] else "its peers' rate"
        evidence = f" read {amount(own['value'], own['unit'])}, {own['value'] / own['usual']:.1f} times {usual}"
        yield own, on_row(_SUSPECT, own, "suspect", evidence)


def _faded(limits: Thresholds) -> str:
    """A series' end is set against its start, and its lowest interval against its median. The jitter is taken from
    second differences, so that a steady decline is not taken for noise."""
    warn = Limit("start", f"if(is_shared, {limits.shared_fail_below}, {WARM_UP_LOSS + limits.past_warn_below})")
    fail = Limit("start", f"if(is_shared, null, {limits.fail_below})")
    return f"""
        with series as (
            select list(value order by elapsed_s) as rates, bool_or(is_shared) as is_shared,
                arg_min(row_id, elapsed_s) as first_row, arg_max(row_id, elapsed_s) as last_row,
                first(row_id order by value, elapsed_s) as lowest_row,
                first(row_id order by value desc, elapsed_s) as highest_row, 1 - min(value) / median(value) as dip
            from repeats where series is not null and not is_disturbed
            group by measurement having count(*) >= {MIN_INTERVALS}),
        ends as (
            select *, greatest(len(rates) // 4, 1) as quarter,
                list_median(rates[:least(quarter, 3)]) as start, list_median(rates[-least(quarter, 6):]) as finish,
                if(len(rates) > 5, list_median(
                    [abs(ln(rates[n] * rates[n + 2] / rates[n + 1] ** 2)) for n in range(1, len(rates) - 1)]
                ) / 1.65, 0) as jitter
            from series)
        select grade, is_shared, if(grade > {FINE}, 1 - finish / start, dip) as shortfall,
            if(grade > {FINE}, last_row, lowest_row) as row_id, if(grade > {FINE}, first_row, highest_row) as usual_row
        from (select *, {rule.grade_sql("finish", "jitter", warn, fail)} as grade from ends)
        where grade > {FINE} or dip >= if(is_shared, {limits.shared_fail_below}, {limits.fail_below})"""


def _fading(db: Database) -> Iterator[Flagged]:
    usual = {row["row_id"]: row for row in db.rows("from run where row_id in (select usual_row from faded)")}
    for own in first_of_each(db, with_rows("faded"), "row_id"):
        how = "fell by {:.0%} over {:.0f} s of load" if own["grade"] else "dipped by {:.0%} after {:.0f} s of load"
        evidence = how.format(own["shortfall"], own["elapsed_s"] or 0)
        yield _explained(explain(own, [usual[own["usual_row"]]]), own, "fading", evidence)


def _collapsing(db: Database) -> Iterator[Flagged]:
    """It needs no reference. One that a reference has shown to be slow is told as that."""
    unflagged = f"(from collapses anti join (from notable where grade > {FINE}) using (row_id))"
    for own in first_of_each(db, with_rows(unflagged, ["value"]), "host, near, family", "shortfall desc"):
        evidence = f"reached {amount(own['value'], 'GB/s')}, and smaller messages {amount(own['smaller_rate'], 'GB/s')}"
        part = {"part": Part(own["host"], name=own["port"] or "network")} if own["is_network"] else {}
        yield _of_rate(_COLLAPSED, own, "fading", evidence, cause=_COLLAPSED.name, shortfall=own["shortfall"], **part)


def _shortfall(own: Row) -> str:
    unit = shown_unit(own["unit"], own["family"])

    def below(reference: str) -> str:
        share = own["value"] / own[f"{reference}_rate"]
        fraction, side = (1 / share - 1, "above") if is_latency(unit) else (1 - share, "below")
        return f"{fraction:.{0 if 0.095 <= fraction < 0.995 else 1}%} {side}"

    parts, by_others = [], max(own["peer_grade"], own["past_grade"])
    if own["peer_grade"]:
        parts.append(f"{below('peer')} {count(own['peers'], 'peer')}")
    if own["past_grade"]:
        parts.append(f"{below('past')} its own past ({count(own['past_runs'], 'run')})")
    if own["model_grade"] > by_others:
        healthy = figure(own["model_rate"], unit)
        parts.append(f"{below('model')} the {healthy} that a healthy {own['accelerator']} reaches")
    if own["floor_grade"] > by_others:
        peak = "estimated peak" if own["peak_is_estimate"] else "peak"
        parts.append(f"only {own['value'] / own['peak']:.0%} of its {peak}")
    if own["least_grade"]:
        parts.append(f"{below('least')} the {figure(own['least_rate'], unit)} that `expect` asks for")
    retest = f" in the best of {own['attempts']} attempts" if own["attempts"] > 1 else ""
    if own["is_refuted"]:
        retest += ", though the cases that were retested were well"
    return f"at {amount(own['value'], unit)} is {' and '.join(parts)}{retest}"
