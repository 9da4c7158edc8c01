"""One run from end to end, as the driver of a Ray cluster: survey, reserve, record the plan, measure."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from orchestrator import words
from orchestrator.fleet import resume
from orchestrator.fleet.at_once import measure_at_once
from orchestrator.fleet.checks import Checks
from orchestrator.fleet.holding import hold_expected, hold_surveyed
from orchestrator.fleet.hosts import Host, learned
from orchestrator.fleet.intent import is_missing, open_run, record_intent, record_stand_ins, stand_ins
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.fleet.pairs import BetweenHosts, stored_links, takes_other_hosts
from orchestrator.fleet.rails import wired
from orchestrator.fleet.request import Request
from orchestrator.fleet.reserve import reserve
from orchestrator.fleet.schedule import Scheduler, open_mailbox
from orchestrator.fleet.survey import ask_nodes, survey
from orchestrator.fleet.work import Assignment, assign, retests, select
from orchestrator.hardware import peaks
from orchestrator.hardware.found import Found
from orchestrator.report.progress import ProgressRelay
from orchestrator.store import manifest as manifests
from orchestrator.store.dataset import Dataset
from orchestrator.store.holds import Hold
from orchestrator.store.recorder import Recorder
from orchestrator.topology.wiring import Topology
from tasks.spec import Case


def measure_fleet(
    request: Request,
    hold: Hold,
    env: Mapping[str, str | None],
    progress: ProgressRelay,
    interrupts: Interrupts,
    suspects: Callable[[], set[tuple[str, str, str]]],
) -> None:
    """Does what the run still lacks: for a new run, everything. `suspects` judges the stored rows."""
    assert request.run_id
    run_id, plan, dataset = request.run_id, request.plan, Dataset(request.results)
    recorder, mailbox = Recorder(dataset, run_id, plan.tags, progress.row), open_mailbox()
    hold_expected(hold, plan)
    surveyed = survey(plan, request.expected, progress.note, request.begins_with_a_fork())
    surveyed = hold_surveyed(hold, plan, surveyed, dataset, request.under_repair)
    manifest, hosts = open_run(request, dataset, surveyed, recorder)
    earlier = stored_links(dataset, run_id) if any(recorder.cases_with_rows()) else []

    with reserve(hosts, plan.limits, progress.note) as (hosts, options):
        hosts = wired(hosts)
        everything = assign(plan, hosts)
        checks = Checks(plan, hosts, recorder, partial(ask_nodes, grace_s=plan.limits.silence_s), env)
        record_intent(manifest, hosts, everything)
        told = learned(hosts)
        topology = Topology([*request.topology, replace(told, at=math.inf)])
        manifest.learned = {name: value for name, value in vars(told).items() if value}
        checks.record_intent(manifest)
        manifests.save(dataset, manifest)
        resume.retire_unplanned(hosts, manifest, recorder)

        work, unknown = select(everything, partial(is_missing, recorder)), stand_ins(hosts, recorder)
        _announce(run_id, hosts, sum(map(len, work)) + len(unknown), progress)
        record_stand_ins(unknown, recorder)

        scheduler = Scheduler(options, env, plan.limits, recorder, progress, interrupts, mailbox)
        with checks.around_load({assignment.host.name for assignment in work}, scheduler.lost):
            scheduler.measure(select(work, _needs_no_other_host))
            measure_at_once(everything, scheduler, recorder, mailbox)
            BetweenHosts(scheduler, recorder, progress, plan.audit.warn_below, earlier, topology).measure(everything)
            if any(everything):
                _retest(suspects(), everything, scheduler, recorder, progress)

    with interrupts.held():
        gone = "the device was not in the cluster when the run was resumed: bring it back, then resume again"
        recorder.add_missing(manifest, gone)
        recorder.store_older_than(0)
        manifest.finished = True
        manifests.save(dataset, manifest)


def _needs_no_other_host(found: Found, _: str, case: Case) -> bool:
    return bool(found.problem) or not (takes_other_hosts(case) or case.layout == "hosts")


def _retest(
    suspects: set[tuple[str, str, str]],
    everything: Sequence[Assignment],
    scheduler: Scheduler,
    recorder: Recorder,
    progress: ProgressRelay,
) -> None:
    """Measures the slow cases once more, so that one bad moment does not drain a node."""
    again = retests(everything, suspects, recorder) if suspects else []
    if cases := sum(map(len, again)):
        progress.note(
            f"Measuring {words.count(cases, 'case')} once more: the slow ones, and those that ran beside them"
        )
        progress.expect(cases)
        scheduler.measure(again)


def _announce(run_id: str, hosts: Sequence[Host], cases: int, progress: ProgressRelay) -> None:
    devices = [found.device for host in hosts for found in host.devices]
    models = ", ".join(f"{n} × {model}" for model, n in Counter(device.model for device in devices).most_common())
    progress.note(f"Run {run_id}: {words.count(cases, 'case')} on {words.count(len(hosts), 'host')} ({models})")
    unrated = (f.device for host in hosts for f in host.devices if f.is_identified and not f.device.peak_tflops)
    for name in sorted({device.name for device in unrated}):
        progress.note(f"The peak of {name} is unknown, so its rates have no share: {peaks.how_to_supply(name)}")
    barred = [(f.problem.message, h.name) for h in hosts for f in h.devices if f.problem and f.problem.bars_every_case]
    for message in dict(barred):
        names = list(dict.fromkeys(name for why, name in barred if why == message))
        where = ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more hosts"
        progress.note(f"Not measuring the GPUs of {where}: {message}")
    progress.expect(cases, len(devices))
