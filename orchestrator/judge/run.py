"""Judges one stored run: reads it and its history, grades its rates, and gives its observations."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.groups import grouped
from orchestrator.judge import absent_rows, earlier_runs, grading, links, past, references, summaries, tables
from orchestrator.judge.crossings import ACROSS, Crossings
from orchestrator.judge.headlines import Work, headline_rates, headline_works
from orchestrator.judge.measurements import measure
from orchestrator.judge.observations import observe_host
from orchestrator.judge.rate_findings import rate_findings
from orchestrator.judge.row_findings import Flagged
from orchestrator.judge.scatter import add_scatter
from orchestrator.judge.sensors import sensor_findings
from orchestrator.judge.votes import vote_findings, vote_notes
from orchestrator.model import HEALTH, Decision, Expectations, Finding, Headline, Observation
from orchestrator.plan.criteria import Criteria
from orchestrator.plan.overrides import Overrides
from orchestrator.store.database import Database, one_of
from orchestrator.store.runs import Catalog, Run
from orchestrator.store.schema import Row
from orchestrator.topology import layers
from orchestrator.topology.known import with_entries
from orchestrator.topology.wiring import Topology
from orchestrator.words import count, part_name

_RETESTED = """
select count(*), count(distinct subject_id), count(*) filter (grade > 0)
from notable semi join (from kinds where subject <> 'link') using (kind) where attempts > 1"""
_LINKS_TRIED = """
select host, device_id, family, case_name, is_network, near, peer_host, peer_port, peer_device_id, status,
    max(value) filter (has_rate) as value, min(value) filter (has_rate) as worst
from run where subject = 'link' and status not in ('skipped', 'unavailable') group by all order by all"""
_RECENT_RUNS = 30
_MEASURED = tables.with_rows("(select row_id, value from measured)", ["value"])


@dataclass
class EverSlow:
    """The hosts, cards and sources that have been slow. Their rates are kept, so that they can show to be faster."""

    subjects: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in (finding for finding in findings if finding.to_beat):
            self.subjects.update([finding.part.host, finding.part.device_id])
            self.sources.update(finding.to_beat)


@dataclass
class JudgedRun:
    run: Run
    db: Database
    criteria: Criteria
    expected: Mapping[str, Expectations]  # by host
    topology: Callable[[], Topology] = Topology  # which few runs need
    fleet: Sequence[Run] = ()  # the latest runs, whose hosts are the fleet
    has_history: bool = False

    @functools.cached_property
    def headlines(self) -> list[Work]:
        return headline_works(self.db)

    @property
    def has_links(self) -> bool:
        return self.db.has("kinds semi join measured using (kind) where subject = 'link'")

    def intervals(self) -> Any:
        """A pandas DataFrame of the rows of each series."""
        return self.db.frame("""
            select host, device_id, accelerator, series, elapsed_s, value, unit, sm_clock_mhz, power_w, temperature_c
            from run anti join suspects using (row_id) where series is not null and has_rate""")

    def earlier_rates(self, measurements: Iterable[tuple[int, int]]) -> past.Pasts:
        return past.earlier_rates(self.db, measurements) if self.has_history else {}

    def measurements(self, columns: str = "*", where: str = "true") -> Any:
        """A pandas DataFrame of them, with their references, their grades and the columns of their rows."""
        graded = grading.all_graded(self.criteria.thresholds)
        order = "host, device_id, source, peer_host, peer_device_id"
        return self.db.frame(f"select {columns} from {graded} where {where} order by {order}")

    def observations(self, ever_slow: EverSlow) -> list[Observation]:
        summed = summaries.summarise(self.db, self.run.origin)
        hosts, findings = grouped(summed, lambda summary: summary["host"]), defaultdict(list)
        flagged, across = self._findings(summed, ever_slow)
        for row, finding in flagged:
            findings[finding.part.host].append((finding, row["last_at"]))
        rates, best, observed = self._rates(ever_slow), headline_rates(self.db, self.headlines), []
        origin = "scan" if self.run.is_scan else self.run.origin
        shared = {"run_id": self.run.run_id, "origin": origin, "run_hosts": len(hosts)}
        shared |= {"thresholds": self.criteria.changed_thresholds(), "config": self.run.plan.get("config_file", "")}
        for host, own in hosts.items():
            expected = self.expected.get(host)
            *earlier, last = observe_host(own, findings[host], expected=expected, rates=rates[host], **shared)
            ids = [device.device_id for device in last.inventory.devices]
            headlines = (
                Headline(*case, [*map(values.get, ids)]) for case, values in sorted(best.get(host, {}).items())
            )
            if across:
                looked = {**last.looked, "": last.looked.get("", frozenset()).union(across)}
                last = replace(last, looked=looked, rates={**last.rates, "": {**last.rates.get("", {}), **across}})
            observed += [*earlier, replace(last, headlines=tuple(headlines))]
        return observed

    def lowest_rates(self) -> dict[str, dict[tuple[str, str], float]]:
        """By host, FAMILY/CASE and unit, of the cases that `expect` names."""
        lowest: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
        for host, case, unit, value in self.db.tuples(f"""
                select host, family || '/' || case_name, unit, min(value)
                from {_MEASURED} where (hash(host), kind) in (select host_id, kind from least_rates) group by all"""):
            lowest[host][case, unit] = value
        return lowest

    def notes(self) -> Iterator[str]:
        if uncompared := grading.uncompared(self.db, self.criteria.thresholds):
            yield (
                f"The speed of {' and of '.join(uncompared)} had no peer, earlier run or expectation. "
                "The next run is compared with this one."
            )
        yield from vote_notes(self.db)
        ((cases, devices, slow),) = self.db.tuples(_RETESTED)
        if cases:
            retested = f"{count(cases, 'case')} on {count(devices, 'device')}"
            yield f"Retested: {retested}, of which {slow:,} stayed slow. The best attempt counts."

    def _findings(self, summed: Sequence[Row], ever_slow: EverSlow) -> tuple[list[Flagged], dict[str, float]]:
        """With the rate across each shared part that has been blamed."""
        db, widths = self.db, "select distinct host, device_id, pcie_width from history_stored where pcie_width > 0"
        found = [*summaries.plain_findings(db), *vote_findings(db), *rate_findings(db, self.criteria.thresholds)]
        found += sensor_findings(db, summed, db.tuples(widths) if self.has_history else ())
        others = [each for each in found if not links.is_of_either_end(*each)]
        of_links = [each for each in found if links.is_of_either_end(*each)]
        blamed = [source for source in ever_slow.sources if ACROSS in source]
        if not (of_links or blamed):
            return others, {}
        tried, fleet = db.rows(_LINKS_TRIED), {host for run in self.fleet for host in run.hosts.values()}
        crossings = Crossings(tried, of_links, self.topology(), fleet)
        if of_ends := [each for each in of_links if not crossings.explains(*each)]:
            names = {
                (own["host"], own["device_id"]): part_name(own["device_kind"], own["device_index"], own["device_id"])
                for own in summed
            }
            tried = [row for row in tried if row["status"] != "timeout" or not crossings.explains(row)]
            telling = [each for each in of_ends if not crossings.is_crowded(*each)]
            others += links.Links(tried, telling, names, ignores=crossings.is_crowded).blamed()
            if crowded := [each for each in of_ends if crossings.is_crowded(*each)]:
                others += ((row, links.as_doubt(f)) for row, f in links.Links(tried, crowded, names).blamed())
        return crossings.without_symptoms(others) + crossings.findings, crossings.rates_across(blamed)

    def _rates(self, ever_slow: EverSlow) -> Mapping[str, dict[str, dict[str, float]]]:
        """A port counts at its best, and the links within a host at their worst."""
        rates: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        if not ever_slow.sources:
            return rates
        subjects = one_of(ever_slow.subjects)
        for host, key, source, value in self.db.tuples(f"""
                select host, if(subject = 'device', device_id, ''), source,
                    if(bool_or(is_network), max(value), min(value))
                from {_MEASURED} where source in {one_of(ever_slow.sources)}
                    and host in (select host from summaries where host in {subjects} or device_id in {subjects})
                group by all order by all"""):
            rates[host].setdefault(key, {})[source] = value
        return rates


def judge_run(
    catalog: Catalog, run: Run, overrides: Overrides, acceptances: Sequence[Decision], host: str | None = None
) -> JudgedRun:
    """With a `host`, only its own rows are read, and no earlier run."""
    db, criteria = tables.new_database(), Criteria.of(run.run_id, run.plan, overrides)
    tables.load(db, catalog, "run_stored", {run: [host] if host else None}, tables.RUN_COLUMNS)
    if not host:
        _complete(db, catalog, run, criteria)
    names = _hosts_in(db) if criteria.expect else ()
    expected = {name: entry for name in names if (entry := criteria.expected_of(name)) is not None}
    tables.describe(db, "run", expected)
    absent_rows.drop_outdated(db)
    measure(db, criteria.thresholds)
    add_scatter(db)
    references.add_standards(db, expected)

    def topology() -> Topology:
        return with_entries(Topology(layers.load(catalog.dataset, catalog.files)[0]), overrides.topology)

    measured = [other for other in catalog.runs if not other.is_scan]
    judged = JudgedRun(run, db, criteria, expected, functools.cache(topology), [*measured[-_RECENT_RUNS:], run])
    so_far = catalog.runs[: catalog.runs.index(run) + 1] if run in catalog.runs and not host else []
    _grade(judged, catalog, so_far, acceptances)
    return judged


def _hosts_in(db: Database) -> list[str]:
    return [name for (name,) in db.tuples("select distinct host from run_stored")]


def _complete(db: Database, catalog: Catalog, run: Run, criteria: Criteria) -> None:
    """Adds a row for each planned case and each expected host that has none."""
    if run.manifest:
        damaged = catalog.damaged
        why = "the run did not get this far"
        if any(path.startswith("host=") for path in catalog.listing.closed_folders):
            why = "its row may be in a folder that this user may not list"
        elif damaged and any(file.path in damaged for file in catalog.files_of(run)):
            why = "its row may be in a damaged file"
        absent_rows.add_planned(db, run, run.manifest, f"{why}: finish it with `run --resume {run.run_id}`")
    absent_rows.mark_uncounted(db, catalog, run)
    if criteria.replaces_expect:  # the hosts' own checks held them to other terms
        of_expect = f"select kind from kinds where family = '{HEALTH}' and case_name = 'expect'"
        db.execute(f"delete from run_stored where kind in ({of_expect})")
    if criteria.expect and not run.is_narrowed:
        absent_rows.add_absent_hosts(db, run, criteria.absent_hosts(_hosts_in(db)))


def _grade(judged: JudgedRun, catalog: Catalog, so_far: Sequence[Run], acceptances: Sequence[Decision]) -> None:
    """`so_far` are the stored runs up to this one."""
    db, run, earlier, thresholds = judged.db, judged.run, so_far[:-1], judged.criteria.thresholds
    cases = frozenset(db.tuples("select family, case_name from kinds semi join measured using (kind)"))

    def learn_from(chosen: earlier_runs.Chosen) -> None:
        tables.add_history(db, catalog, chosen, is_first=not judged.has_history)
        tables.describe(db, "history", judged.expected)
        past.learn(db, thresholds, {other.run_id: place for place, other in enumerate(so_far)}, acceptances)
        judged.has_history = True

    past.start(db)
    of_devices = earlier_runs.own_pasts(earlier, run, cases, set(run.hosts.values()))
    if read := earlier_runs.joined(
        of_devices, earlier_runs.stored_peers(earlier, run), earlier_runs.accepted(so_far, acceptances)
    ):
        learn_from(read)
    if slow_hosts := grading.grade(db, thresholds):
        # A large fleet can afford few earlier runs, so the hosts that look slow get a closer look.
        wanted = earlier_runs.joined(read, earlier_runs.own_pasts(earlier, run, cases, slow_hosts))
        if more := {other: hosts for other, hosts in wanted.items() if hosts != read.get(other)}:
            learn_from(more)
            grading.grade(db, thresholds)
