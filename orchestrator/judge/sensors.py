"""What a benchmark's telemetry shows to be plainly abnormal, whatever the speed.

A reading that a check takes too has that check's cause, and so its verdict. What all of a model's cards have in common
is by design.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.causes import Cause
from orchestrator.checks import gpu, pcie, throttling
from orchestrator.groups import grouped
from orchestrator.judge import reasons
from orchestrator.judge.observations import MEMORY_COUNTERS
from orchestrator.judge.row_findings import Flagged, on_row
from orchestrator.judge.summaries import LINK_WIDTH, POWER_LIMIT
from orchestrator.judge.tables import first_of_each
from orchestrator.model import HEALTH
from orchestrator.store.database import Database
from orchestrator.store.schema import Row
from orchestrator.words import follows_card

_THROTTLE_WORDS = ("thermal", "power_brake", "hw_slowdown")
_MEMORY_CAUSES = {
    "remap_failed": gpu.REMAP_FAILED,
    "ecc_uncorrected_new": gpu.ECC_UNCORRECTED,
    "ecc_uncorrected": gpu.ECC_UNCORRECTED,
    "remap_pending": gpu.REMAP_PENDING,
    "remapped_rows_new": gpu.REMAPPED_ROWS,
    "ecc_corrected_new": gpu.ECC_CORRECTED,
}


def sensor_findings(
    db: Database, summaries: Sequence[Row], widths: Iterable[tuple[str, str, int]]
) -> Iterator[Flagged]:
    """`widths` has the host, the device id and the lanes of each link in the earlier runs."""
    working = [summary for summary in summaries if summary["family"]]
    yield from _under_load(db)
    for summary in working:
        yield from _memory(summary)
    widest = {_card(host, device_id): width for host, device_id, width in sorted(widths, key=lambda each: each[2])}
    for peers in grouped(working, lambda summary: summary["accelerator"]).values():
        yield from _lanes(peers, widest)
        yield from _power_limits(peers)


def _card(host: str, device_id: str) -> tuple[str, str]:
    return "" if follows_card(device_id) else host, device_id


def _sensed(why: Cause, row: Row, source: str, detail: str, **more: Any) -> Flagged:
    row = {"last_at": row.get("at"), **row, "sources": [source]}
    return row, on_row(why, row, "sensor", "", **{"label": why.name, "detail": detail} | more)


def _under_load(db: Database) -> Iterator[Flagged]:
    """These show only while it works, so the family that showed one must run again."""
    is_hot, is_braked, is_slowed = (f"contains(lower(throttle_reasons), '{word}')" for word in _THROTTLE_WORDS)
    suspected, throttles = [], db.tuples("select distinct throttle_reasons from run_stored")
    if any(word in text.lower() for (text,) in throttles if text for word in _THROTTLE_WORDS):
        suspected.append((reasons.heat, f"run where {is_hot}"))
        suspected.append((reasons.power_brake, f"run where {is_braked} or ({is_slowed} and not {is_hot})"))
    if db.has(f"summaries where sm_clock_mhz < {reasons.STUCK} * max_sm_clock_mhz"):
        stuck = f"""(
            select host, device_id from summaries group by all
            having max(sm_clock_mhz) < {reasons.STUCK} * max(max_sm_clock_mhz))"""
        working = f"run semi join {stuck} using (host, device_id) where has_rate and bound_by = 'device'"
        suspected.append((reasons.clocks, working))
    for rule, rows in suspected:
        order = "temperature_c desc, family" if rule is reasons.heat else "family"
        for row in first_of_each(db, rows, "host, device_id", order):
            if found := rule(row, {}):
                is_clock = found.cause is reasons.CLOCKS
                extent = {"": row["max_sm_clock_mhz"] - row["sm_clock_mhz"]} if is_clock else {}
                yield _sensed(found.cause, row, row["family"], found.detail, extent=extent)


def _memory(summary: Row) -> Iterator[Flagged]:
    told = set()
    for column, least, words in reasons.MEMORY_READINGS:
        why = _MEMORY_CAUSES[column]
        if (summary.get(column) or 0) >= least and why not in told:
            told.add(why)
            extent = {"in a run": summary["ecc_uncorrected"] or summary[column]} if why is gpu.ECC_UNCORRECTED else {}
            own = {"label": "ecc", "extent": extent, "signature": summary["host"] if why.verdict == "fail" else ""}
            yield _sensed(why, summary, MEMORY_COUNTERS, words.format(summary[column]), **own)


def _lanes(peers: Sequence[Row], widest: Mapping[tuple[str, str], int]) -> Iterator[Flagged]:
    read = [summary for summary in peers if summary["working_width"]]
    has_peers = len({(summary["host"], summary["device_id"]) for summary in read}) > 1
    of_peers = max((summary["working_width"] for summary in read), default=0)
    for summary in read:
        width, most = summary["working_width"], summary["max_pcie_width"] or 0
        before = widest.get(_card(summary["host"], summary["device_id"]), 0)
        designed = summary["designed_lanes"] or (max(of_peers, most / 2) if has_peers else most)
        usual = min(max(designed, before), most or math.inf)
        if width < usual:
            # Nothing shows that a lone card ever had more, and the bus says that its slot has no more.
            is_slot = not has_peers and width >= before and f"{HEALTH} pcie" in summary["sources"]
            detail, extent = f"the link is x{width} instead of x{usual:.0f}", {"in a run": usual - width}
            why = pcie.NARROW_SLOT if is_slot else pcie.NARROW
            yield _sensed(why, summary, LINK_WIDTH, detail, label="pcie", extent=extent)


def _power_limits(peers: Sequence[Row]) -> Iterator[Flagged]:
    read = [summary for summary in peers if summary["working_limit_w"]]
    of_peers = statistics.median(summary["working_limit_w"] for summary in read) if len(read) > 1 else None
    for summary in read:
        limit = summary["working_limit_w"]
        if usual := throttling.usual_limit_w(limit, summary["default_power_limit_w"], of_peers):
            detail = f"its limit is {limit:.0f} W against {usual:.0f} W"
            yield _sensed(throttling.POWER_LIMIT, summary, POWER_LIMIT, detail, extent={"": usual - limit})
