"""The loop of `watch`. It keeps time and passes things on. Only its children touch drivers, mounts and the dataset."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checks.counters import Counters
from orchestrator.errors import UsageError
from orchestrator.hardware.machine import read_machine
from orchestrator.host_check.child_process import call_in_child
from orchestrator.host_check.examination import refuse_bad_paths
from orchestrator.host_check.host_incidents import previous_counters
from orchestrator.host_check.record import Record
from orchestrator.operate.children import Child
from orchestrator.operate.watch import polling, sampling, spool, storing
from orchestrator.operate.watch.changes import Changes
from orchestrator.operate.watch.follower import Follower
from orchestrator.operate.watch.metrics import Metrics, serve
from orchestrator.operate.watch.summaries import Summaries
from orchestrator.store.dataset import Dataset
from orchestrator.store.telemetry import Summary

if TYPE_CHECKING:
    from orchestrator.host_check.config import Config

POLL_S, SAMPLE_S = 60, 10
_TICK_S = 0.25  # also the time that the lines of one fault get to arrive
_AFTER_NEWS_S = 2  # until the poll that follows an event
_RETRY_S = 10
_MOST_STUCK = 3  # samplers
_POLL_LIMIT_S, _LIMIT_S = 900, 60  # a poll's sources and the user's checks have shorter limits of their own


class Service:
    def __init__(self, results: str, root: Path, config: Path | None) -> None:
        refuse_bad_paths(root, None)
        self._results, self._root, self._config_file = results, root, config
        self._host = read_machine(root).name
        self._last: polling.Poll | None = None
        if (given := self._config()) and given.trouble:
            raise UsageError(given.trouble.removesuffix(". Only the built-in checks were done"))
        location = results if "://" in results else Dataset(results).root
        self._spool = spool.Spool(spool.folder_for(self._host, location))
        self._counters = self._latest_counters()
        self._follower, self._changes, self._summaries = Follower(root / "dev/kmsg"), Changes(), Summaries()
        self.metrics = Metrics(self._host, self._spool, max_age_s=3 * SAMPLE_S, polled_at=time.time())

        self._poller = Child(_POLL_LIMIT_S, self._on_poll, lambda why: self._say("poll", f"A poll failed: {why}"))
        self._reader = Child(_LIMIT_S, self._keep, lambda why: self._say("log", f"Cannot judge the log: {why}"))
        self._storer = Child(_LIMIT_S, self._on_stored, self._on_unstored)
        self._sampler = Child(_LIMIT_S, self._on_sample, lambda why: self._say("samples", f"Sampling failed: {why}"))
        self._children = (self._reader, self._poller, self._storer, self._sampler)
        self._poll_due, self._log_due, self._store_due, self._forget_due = 0.0, math.inf, 0.0, 0.0
        self._silent: dict[int, set[str]] = {}  # the sources that gave no answer, by a poll's process group
        self._events: set[object] = set()  # NVML's recent ones
        self._sampled: tuple[list[str], list[str]] = [], []  # the ids of cards, and the names of ports
        self._sampler_due = 0.0
        self._verdict: storing.Verdict | None = None
        self._said: dict[str, object] = {}

    def run(self, listen: str | None = None) -> None:
        """Until it is interrupted."""
        served = f" Metrics: http://{listen.rpartition(':')[0]}:{serve(listen, self.metrics)}/metrics" if listen else ""
        self._say("start", f"Watching {self._host}.{served}")
        try:
            while True:
                self.step()
        finally:
            self.stop()

    def step(self) -> None:
        wait([child.pipe for child in self._children if child.pipe], _TICK_S)
        for child in self._children:
            child.attend()
        now = time.monotonic()
        if now >= self._forget_due:
            self._follower.forget_recent()
            self._events.clear()
            self._forget_due = now + POLL_S
        if self._follower.has_news():
            self._log_due = min(self._log_due, now + _TICK_S)
            self._poll_due = min(self._poll_due, now + _AFTER_NEWS_S)
        if now >= self._log_due and (last := self._last) and self._reader.is_gone:
            self._log_due, lines = math.inf, self._follower.take_lines()
            self._reader.start(lambda: [polling.look_at_log(self._root, last, lines)])
        if now >= self._poll_due and not self._poller.pipe:
            self._poll_due = now + POLL_S
            self._silent = {group: own for group, own in self._silent.items() if group in self._poller.groups}
            self._poller.start(self._poll)
        if now >= self._store_due and self._spool.sizes and self._storer.is_gone:
            self._storer.start(lambda: storing.store(self._results, self._host, self._spool))
        self._attend_sampler(now)

    def stop(self) -> None:
        for child in self._children:
            child.stop()
        self._keep_summary(self._summaries.end())

    def _config(self) -> "Config | None":
        """It is read for each poll, or we would reopen what a `check` with a corrected file has ended."""
        if not self._config_file:
            return None
        from orchestrator.host_check.config import read_config  # pydantic is large

        return read_config(self._config_file, self._host, self._last.expected if self._last else None)

    def _latest_counters(self) -> Counters | None:
        """Checks may have looked at the host while we were away."""
        own = self._spool.counters()
        with contextlib.suppress(TimeoutError, ChildProcessError, RuntimeError):
            stored = call_in_child(4, lambda: previous_counters(Dataset(self._results), self._host))
            if stored and not (own and own.read_at >= stored.read_at):
                return replace(stored, rises=own.rises if own and own.boot_id == stored.boot_id else {})
        return own

    def _poll(self) -> Iterator[tuple[polling.Poll, str | None]]:
        config, summaries = self._config(), self._summaries.of_last_hour(time.time())
        stuck = set[str]().union(*self._silent.values())
        yield polling.poll(self._root, config, self._counters, self._last, summaries, stuck), config and config.trouble

    def _on_poll(self, answer: tuple[polling.Poll, str | None]) -> None:
        self._last, trouble = answer
        self._say("config", f"Error: {trouble}" if trouble else "")
        self._say("poll", "" if self._last.record else "The host is booting, so only its kernel log is judged.")
        self._keep(self._last.record)
        self._counters, self.metrics.polled_at = self._last.counters, time.time()
        self._spool.keep_counters(self._counters)
        self._silent[self._poller.groups[-1]] = self._last.silent_sources

    def _keep(self, record: Record | None) -> None:
        if record:
            record = replace(record, seen=self._changes.steadied(record.seen))
            self._spool.add(kind := self._changes.kind_of(record.seen), spool.encoded(record))
            if kind == spool.FAILURE:
                self._store_due = 0
                if not self.metrics.can_store:
                    causes = ", ".join(sorted({finding.cause for finding in record.seen.findings if finding.drains}))
                    self._say("unstored", f"Found, and not stored yet: {causes}")

    def _keep_summary(self, summary: Summary | None) -> None:
        if summary:
            self._spool.add(spool.SUMMARY, summary.as_bytes())

    def _on_stored(self, stored: storing.Stored) -> None:
        for name in stored.names:
            self._spool.remove(name)
        self.metrics.can_store = True
        if self._said.pop("dataset", None):
            print("The dataset can be reached again.", flush=True)
        if verdict := stored.verdict:
            self._say("verdict", verdict.line, verdict.incidents)
            self._verdict, self.metrics.verdicts = verdict, verdict.metrics
            self._say("reset", "The GPUs are not sampled, so that one can be reset." if verdict.awaits_reset else "")

    def _on_unstored(self, why: str) -> None:
        """Only the dataset knows what people have acknowledged or resolved, so without it there is no verdict."""
        self.metrics.can_store, self.metrics.verdicts = False, ""
        self._store_due = time.monotonic() + _RETRY_S
        self._say("dataset", f"Results wait on this host until they can be stored: {why}")

    def _attend_sampler(self, now: float) -> None:
        """The driver refuses to reset a GPU that any process has open, and NVML may open them all."""
        if not self._last:
            return
        awaits_reset = self._verdict and self._verdict.awaits_reset
        cards, ports = {} if awaits_reset else sampling.cards_of(self._last.facts), self._last.facts.ports
        parts = [found.device.device_id for found in cards.values()], [port.name for port in ports]
        if parts != self._sampled:
            self._sampler.stop()
            self._keep_summary(self._summaries.end())  # the minutes before a fault, which no later sample may end
            self._sampled, self._sampler_due = parts, now
        may_start = now >= self._sampler_due and not self._sampler.pipe and len(self._sampler.groups) < _MOST_STUCK
        if may_start and (cards or ports):
            self._sampler_due = now + POLL_S
            self._sampler.start(lambda: sampling.sample(self._root, cards, ports, SAMPLE_S))

    def _on_sample(self, news: object) -> None:
        if isinstance(news, sampling.Sample):
            self.metrics.samples[news.part] = news
            self._keep_summary(self._summaries.add(news))
        elif news and news not in self._events:
            self._events.add(news)
            self._poll_due = min(self._poll_due, time.monotonic() + _TICK_S)

    def _say(self, topic: str, line: str, content: object = None) -> None:
        """Only what has changed."""
        content = line if content is None else content
        if line and self._said.get(topic) != content:
            print(line, flush=True)
        self._said[topic] = content
