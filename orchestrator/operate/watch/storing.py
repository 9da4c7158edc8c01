"""Moves the spool's entries to the dataset, as `check` would have stored them. It runs in a child process."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from orchestrator.host_check.host_incidents import HostIncidents, previous_counters
from orchestrator.host_check.mounted import require_mounted
from orchestrator.host_check.record import Record
from orchestrator.incidents import views
from orchestrator.incidents.verdicts import Audit
from orchestrator.operate.watch.spool import SUMMARY, Spool, kind_of
from orchestrator.report.checked import one_line
from orchestrator.report.prometheus import metrics
from orchestrator.store import telemetry
from orchestrator.store.dataset import Dataset, Vanished
from orchestrator.store.manifest import record_path

_LATE_S = 30  # after which other commands may have looked at the host, and stored what they found


@dataclass(frozen=True)
class Verdict:
    """The host's, by all of its open incidents."""

    line: str
    incidents: frozenset[tuple[str, str, bool]]  # each with its verdict, and whether it is acknowledged
    awaits_reset: bool
    metrics: str


@dataclass(frozen=True)
class Stored:
    names: list[str]  # of entries
    verdict: Verdict | None = None


def store(results: str, host: str, spool: Spool) -> Iterator[Stored]:
    """The looks in their order, and then the summaries."""
    dataset = Dataset(results)
    dataset.require_folder()
    require_mounted(dataset, host)
    summaries = [name for name in spool.sizes if kind_of(name) == SUMMARY]
    for name in [name for name in spool.sizes if kind_of(name) != SUMMARY]:
        record = spool.record(name)
        is_due = record is not None and not _is_stored(dataset, record)
        yield Stored([name], _verdict(_store_record(dataset, record)) if record and is_due else None)
    if summaries:
        telemetry.save(dataset, host, filter(None, map(spool.summary, summaries)))
        telemetry.expire(dataset, time.time(), host)
        yield Stored(summaries)


def _is_stored(dataset: Dataset, record: Record) -> bool:
    """A `watch` that was killed may have stored it, and not struck it off."""
    try:
        return bool(dataset.read(record_path(record.seen.run_id)))
    except Vanished:
        return False


def _store_record(dataset: Dataset, record: Record) -> Audit:
    """The dataset's counters are what the next `check` goes by, and it must not count a rise that we have reported."""
    seen, now = record.seen, time.time()
    is_late = now - seen.at > _LATE_S
    counters, stored = record.counters, previous_counters(dataset, seen.host)
    if counters and stored and counters.read_at < stored.read_at <= now:
        counters = None
    remembered = HostIncidents(dataset, seen, 0, late_at=now if is_late else 0)
    remembered.store(record.rows, record.manifest, counters)
    return replace(views.of_check(remembered.fleet, seen.host, seen.run_id), damaged_files=remembered.damaged)


def _verdict(audit: Audit) -> Verdict:
    findings = [finding for device in audit.devices for finding in device.findings]
    incidents = [each for finding in findings if not finding.acknowledged for each in finding.incidents]
    held = [own for incident in incidents for own in incident.findings]
    return Verdict(
        line=one_line(audit, audit.hosts[0].verdict),
        incidents=frozenset((finding.incident, finding.verdict, finding.acknowledged) for finding in findings),
        awaits_reset=any(each.drains and each.finding.action == "reset-gpu" for each in held),
        metrics=metrics(audit, "watch"),
    )
