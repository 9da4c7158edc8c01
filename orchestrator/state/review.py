"""The audit of one stored run: what it showed, as a view of the incidents up to its end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.expect import speed_limits
from orchestrator.groups import grouped
from orchestrator.incidents import shared_parts, views
from orchestrator.incidents.expectations import Term, terms
from orchestrator.incidents.fleet import Fleet, Logs, fold
from orchestrator.incidents.verdicts import Audit, Skipped, by_source
from orchestrator.judge import grading, summaries
from orchestrator.judge.run import EverSlow, JudgedRun, judge_run
from orchestrator.model import Decision, Observation
from orchestrator.plan.host_lists import fold_hosts, matches_any
from orchestrator.plan.overrides import Overrides
from orchestrator.state.catch_up import Observer
from orchestrator.state.memory import Memory
from orchestrator.state.now import judged_anew, settings_of
from orchestrator.store.dataset import Dataset
from orchestrator.store.decisions import load_decisions
from orchestrator.store.runs import Catalog, Run
from orchestrator.topology.wiring import Topology
from orchestrator.words import count, some_of


@dataclass(frozen=True)
class Review:
    audit: Audit
    judged: JudgedRun
    terms: list[Term]  # of `expect`, for each host
    observations: list[Observation]
    memory: Memory
    topology: Topology

    def rows_by_status(self) -> dict[str, int]:
        return dict(self.judged.db.tuples("select status, count(*) from run_stored group by all order by all"))


def review_run(dataset: Dataset, run_id: str | None, overrides: Overrides, live_since: float | None = None) -> Review:
    """By default of the latest run. `live_since` is when this command began to measure it."""
    memory = Memory(dataset)
    observer = Observer(memory, Catalog(dataset, files=memory.files), live_since)
    run_id = observer.catalog.find(run_id).run_id
    observer.catch_up()
    return review_of(observer, observer.catalog.find(run_id), overrides)


def review_of(observer: Observer, run: Run, overrides: Overrides, with_acks: bool = True) -> Review:
    """The observer must have caught up."""
    memory, catalog, logs = observer.memory, observer.catalog, observer.memory.observations
    if observer.last and observer.last[0].run is run is catalog.runs[-1] and not overrides:
        judged, observations = observer.last
        is_logged = not catalog.damaged
    else:
        observer.last = None  # a large fleet has no room for two
        judged = judge_run(catalog, run, overrides, memory.acceptances)
        observations = judged.observations(_ever_slow(memory.fleet()))
        # What a check observed by itself says more than its rows do.
        is_logged = run.origin == "check" and bool(_ends_of(run, logs))
    if not is_logged:
        logs = judged_anew(logs, observations, memory.now)
    decisions = [decision for decision in memory.decisions if with_acks or decision.type != "ack"]
    fleet = _fleet_at_the_end_of(run, logs, decisions, memory, overrides)
    audit = views.of_run(fleet, run.run_id)

    agreed = _terms(judged, observations)
    notes = [*judged.notes(), *_absent_hosts(catalog, run), *catalog.notes()]
    notes += shared_parts.hints(audit, fleet.topology)
    if not overrides:
        notes += _differences(audit, memory.fleet())
    # Of the files of rows, only those count that this audit has asked for.
    damaged = {path: why for path, why in memory.damaged.items() if path.startswith("_")} | catalog.damaged
    audit = replace(audit, damaged_files=dict(sorted(damaged.items())), notes=notes, skipped=_skipped(judged, agreed))
    return Review(audit, judged, agreed, observations, memory, fleet.topology)


def suspects(dataset: Dataset, run_id: str) -> set[tuple[str, str, str]]:
    """Device id, family and case name of the slow cases that deserve their one retest."""
    catalog, acceptances = Catalog(dataset), [each for each in load_decisions(dataset)[0] if each.type == "accept"]
    return grading.to_retest(judge_run(catalog, catalog.find(run_id), Overrides(), acceptances).db)


def _ever_slow(fleet: Fleet) -> EverSlow:
    """Also what has been cleared since, as it may not have been at the time of the run."""
    ever_slow = EverSlow()
    ever_slow.add(held.finding for incident in fleet.incidents() for held in incident.findings)
    return ever_slow


def _ends_of(run: Run, logs: Logs) -> dict[str, float]:
    """The order of its last observation, on each host that has one."""
    return {host: each.order for host, log in logs.items() for each in log if each.run_id == run.run_id}


def _fleet_at_the_end_of(
    run: Run, logs: Logs, decisions: Sequence[Decision], memory: Memory, overrides: Overrides
) -> Fleet:
    """A host that took no part is followed up to the run's last observation."""
    own = _ends_of(run, logs)
    last = max(own.values(), default=0)
    ends = {host: own.get(host, last) for host in logs}
    so_far = {host: [each for each in log if each.order <= ends[host]] for host, log in logs.items()}
    decisions = [_as_of(decision, ends) for decision in decisions]
    if so_far == memory.observations and decisions == memory.decisions and not overrides:
        return memory.fleet()  # which has been folded already
    return fold(so_far, decisions, memory.now, settings_of(memory, overrides))


def _as_of(decision: Decision, ends: Mapping[str, float]) -> Decision:
    """Without what it ended after the run. Acknowledgements and accepted rates count whenever they were decided."""

    def is_earlier(host: str) -> bool:
        return decision.order_on(host) < ends.get(host, 0)

    if decision.type == "resolve":
        return replace(decision, incidents=tuple(each for each in decision.incidents if is_earlier(each.part.host)))
    return replace(decision, retired=tuple(filter(is_earlier, decision.retired)))


def _terms(judged: JudgedRun, observations: Sequence[Observation]) -> list[Term]:
    """A host that showed nothing of itself is untested already."""
    answered = {each.host for each in observations if each.looked or not each.inventory.devices[0].is_stand_in}
    hosts = grouped((each for each in observations if each.expected and each.host in answered), lambda each: each.host)
    lowest = judged.lowest_rates() if any(map(speed_limits, judged.expected.values())) else {}
    return [term for host, own in hosts.items() for term in terms(own, lowest.get(host, {}))]


def _skipped(judged: JudgedRun, agreed: Sequence[Term]) -> list[Skipped]:
    untold = [
        (term.host, "expect", term.key, "no row of the run tells") for term in agreed if term.verdict == "untested"
    ]
    return by_source([*summaries.skipped_sources(judged.db), *untold])


def _absent_hosts(catalog: Catalog, run: Run) -> Iterator[str]:
    """Notes the hosts of this fleet's previous run that took no part. Fleets shrink on purpose."""
    if run not in catalog.runs or run.plan.get("devices") or run.is_scan:
        return
    here = set(run.hosts.values())
    for previous in reversed([each for each in catalog.runs[: catalog.runs.index(run)] if not each.is_scan]):
        if met := {host for device_id, host in previous.hosts.items() if host in here or device_id in run.hosts}:
            absent = {
                device["host"]
                for device in previous.record.devices.values()
                if device["host"] not in met
                and matches_any([device["host"]], run.plan.get("hosts", ()))
                and matches_any([device["accelerator"]], run.plan.get("accelerators", ()))
            }
            if absent:
                hosts = count(len(absent), "host")
                yield f"{hosts} of the previous run took no part in this one: {some_of(sorted(absent))}"
            return


def _differences(audit: Audit, now: Fleet) -> Iterator[str]:
    """Where the fleet's status differs from what this run showed."""
    here, drained, held = {host.host for host in audit.hosts}, set(audit.hosts_to_drain()), set[str]()
    for name, host in now.hosts.items():
        unacknowledged = (each for each in host.open_incidents if not each.acknowledged_by)
        if any(finding.drains and not finding.is_shared for each in unacknowledged for finding in each.findings):
            held.add(name)
    if others := (here & held) - drained:
        yield f"Other runs or checks still keep {fold_hosts(others)} out of service: see `status`."
    if ended := drained - held:
        yield f"The failures of {fold_hosts(ended)} have ended since this run: see `status`."
