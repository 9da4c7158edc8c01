"""The few cases whose rates stand for a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.groups import grouped
from orchestrator.store.database import Database
from orchestrator.units import is_latency, shown_unit

_WORKS = """
with works as (
    select work, min(kind) as kind, min(row_id) as row_id, bool_or(is_estimate) as is_estimate,
        count(*) as subjects, median(value) as median, min(value) as lowest, avg(peak) as peak
    from measured group by work),
links as (
    select work, count(distinct subject_id) as ends
    from measured semi join (from kinds where subject = 'link') using (kind) group by work)
select work, peer_model, family, work_name, unit, dtype, timing, series, chart, is_estimate,
    coalesce(ends, subjects), median, lowest, median / peak
from works join kinds using (kind) join (select row_id, peer_model from run) using (row_id) left join links using (work)
order by began, peer_model, family, work_name"""


class Work(NamedTuple):
    """One case on one model."""

    work: int
    accelerator: str
    family: str
    case_name: str
    unit: str
    dtype: str | None
    timing: str | None
    series: str | None
    chart: str | None
    peak_is_estimate: bool
    devices: int
    median: float
    lowest: float
    share: float | None

    @property
    def variant(self) -> str:
        """A sweep has a headline for each dtype and timing."""
        return f"{self.dtype or ''} {self.timing or ''}".strip() if self.chart == "sweep" else ""


def headline_works(db: Database) -> list[Work]:
    """For each model and family its series, or else its fastest case. A latency is one only where there is no rate."""

    def rank(work: Work) -> tuple[object, ...]:
        # Rates in different units cannot be ranked, so computing goes before bandwidth.
        return not is_latency(work.unit), work.series is not None, work.unit != "GB/s", work.unit, work.median

    works = [work for work in map(Work._make, db.tuples(_WORKS)) if shown_unit(work.unit, work.family) == work.unit]
    rivals = grouped(works, lambda work: (work.accelerator, work.family, work.variant))
    best = {max(own, key=rank) for own in rivals.values()}
    return [work for work in works if work in best]


def headline_rates(db: Database, works: Sequence[Work]) -> Mapping[str, dict[tuple[str, str, str], dict[str, float]]]:
    """By host; by family, case and unit; and by device. Of a sweep's headlines, the first stands for its family."""
    firsts = [own[0] for own in grouped(works, lambda work: (work.accelerator, work.family)).values()]
    cases = grouped(firsts, lambda work: (work.family, work.case_name, work.unit))
    if not cases:
        return {}
    lowest = [  # a device's slowest link counts
        f"min(if(work in ({_numbers(own)}), measured.value, null))" for own in cases.values()
    ]
    rates: dict[str, dict[tuple[str, str, str], dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for host, device_id, *values in db.tuples(f"""
            select host, device_id, {", ".join(lowest)} from measured join run_stored on row_id = run_stored.rowid
            where work in ({_numbers(firsts)}) group by all"""):
        for case, value in zip(cases, values, strict=True):
            if value is not None:
                rates[host][case][device_id] = value
    return rates


def _numbers(works: Sequence[Work]) -> str:
    return ", ".join(f"{work.work}::ubigint" for work in works)
