"""The two kinds of look at the host. Both use `check`'s readers and rules, and run in a child process."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checks import kernel_log, mounts, under_jobs
from orchestrator.checks.counters import Counters, with_rises
from orchestrator.checks.facts import Access, HostFacts
from orchestrator.checks.judging import counters_of, judge_host
from orchestrator.checks.reading import LIMIT_S
from orchestrator.host_check.examination import Examination, judged, read_in_child, with_stored_ids
from orchestrator.host_check.record import Record, record_of
from orchestrator.model import UNCOUNTED, Expectations
from orchestrator.store.outcome import Checked
from orchestrator.store.telemetry import Summary

if TYPE_CHECKING:
    from orchestrator.host_check.config import Config

# Ports, mounts and the fabric come up in this time. Otherwise each boot would count as a failure of theirs.
_BOOTING_S = 300


@dataclass(frozen=True)
class Poll:
    record: Record | None  # None for a host that is still booting, and has logged no fault
    facts: HostFacts
    counters: Counters
    expected: Expectations | None

    @property
    def silent_sources(self) -> set[str]:
        """Those that a process may be stuck in."""
        silent, mounted = set(self.facts.hung), self.facts.readings.get(mounts.NAME)
        if any(gpu.trouble for gpu in self.facts.gpus):
            silent.add("gpu")
        if mounted and any(mount.trouble for mount in mounted.mounted):
            silent.add(mounts.NAME)
        return silent


def poll(
    root: Path,
    config: "Config | None",
    earlier: Counters | None,
    last: Poll | None = None,
    summaries: Sequence[Summary] = (),
    stuck: Collection[str] = (),
) -> Poll:
    """All that `check` does, and the comparison of the GPUs by these summaries."""
    plan, began_at = config.plan if config else None, time.time()
    facts, before = read_in_child(root, None, plan, earlier, stuck)
    if last and not facts.is_read("gpu"):  # so that the log's events stay with their cards
        facts = replace(facts, devices=last.facts.devices)
    examined = judged(facts, before, root, config)
    examined.results.extend(under_jobs.compare(with_stored_ids(facts, plan), summaries))
    if (facts.machine.uptime_s or _BOOTING_S) < _BOOTING_S:
        record = _of_log_alone(examined, began_at)
    else:
        record = record_of(examined, began_at, plan.config_file if plan else "")
    return Poll(record, facts, with_rises(before, examined.counters), examined.expected)


def look_at_log(root: Path, last: Poll, followed: Sequence[bytes]) -> Record | None:
    """The faults that have been logged since the last poll. It asks no driver and no mount, so none can delay it.

    The rules take the GPUs' state from that poll. That can only make a new line seem milder, and a poll follows.
    """
    began_at, then = time.time(), with_stored_ids(last.facts, None)
    if not then.is_read(kernel_log.NAME):
        return None
    log = kernel_log.read_log(Access(root, then.machine, LIMIT_S, followed=followed))
    now = replace(then, readings={**then.readings, kernel_log.NAME: log}, read_at=began_at)
    known = {fault.occurrence for fault in kernel_log.CHECK.judge(then)}
    results = judge_host(now, None, last.expected)
    examined = Examination(now.machine.name, list(now.devices), results, counters_of(now), [], UNCOUNTED, last.expected)
    return _of_log_alone(examined, began_at, known)


def _of_log_alone(examined: Examination, began_at: float, known: Collection[object] = ()) -> Record | None:
    """It can open an incident, but passes nothing."""
    logged: list[Checked] = []
    for result in (each for each in examined.results if each.case_name == kernel_log.NAME):
        if new := [each for each in result.outcomes if each.fault and each.fault.occurrence not in known]:
            logged.append(replace(result, outcomes=tuple(new)))
    if not logged:
        return None
    record = record_of(replace(examined, results=logged, withheld=UNCOUNTED, expected=None), began_at, "")
    findings = tuple(finding for finding in record.seen.findings if finding.case_name == kernel_log.NAME)
    return replace(record, seen=replace(record.seen, findings=findings, looked={}, restarted=()), counters=None)
