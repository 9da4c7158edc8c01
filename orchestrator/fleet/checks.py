"""A run's checks: each host's health before and after the load, and the user's own. They reserve nothing, and so
reach a host whose devices are busy or unknown."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from orchestrator.checks.family import Look, Settings
from orchestrator.fleet.hosts import Host
from orchestrator.model import host_id
from orchestrator.plan.expect import expected_of
from orchestrator.plan.families import HEALTH, HEALTH_FAMILY
from orchestrator.plan.model import Plan
from orchestrator.store.manifest import Manifest
from orchestrator.store.outcome import Checked, Outcome
from orchestrator.store.recorder import Recorder
from orchestrator.worker.examination import examine
from orchestrator.worker.own_checks import OwnCheck, planned_checks, run_own_checks

AFTER_LOAD = "after-load"  # the case that shows that a host was looked at again

# Makes each call on its host, all at once and within a time limit. Where there is no answer, an outcome says why.
Ask = Callable[[Sequence[tuple[Host, Callable[[], Any]]], float], list[Any]]


class Checks:
    def __init__(
        self, plan: Plan, hosts: Sequence[Host], recorder: Recorder, ask: Ask, env: Mapping[str, str | None]
    ) -> None:
        self._plan, self._recorder, self._ask, self._env = plan, recorder, ask, env
        self._hosts, self._own = [host for host in hosts if host.node_id], planned_checks(plan)
        self._health = next((Settings(**p.settings) for p in plan.families if p.family == HEALTH_FAMILY), None)

    def record_intent(self, manifest: Manifest) -> None:
        """Adds to the devices' work, which the manifest must have already."""
        for host in self._hosts:
            of_host: dict[str, list[str]] = defaultdict(list, {HEALTH: [AFTER_LOAD]} if self._health else {})
            for check in self._own:
                if check.per == "host":
                    of_host[check.family].append(check.case_name)
                for device_id in filter(None, _subjects(check, host)):
                    manifest.expect_also(device_id, check.family, check.case_name)
            if of_host:
                manifest.host_checks[host.name] = dict(of_host)

    @contextmanager
    def around_load(self, working: Collection[str], lost: Mapping[str, str]) -> Iterator[None]:
        """Does the checks that the run lacks. `working` hosts get a load; `lost` says why one is gone after it."""
        due = [
            h for h in self._hosts if self._health and (h.name in working or self._lacks(h, None, HEALTH, AFTER_LOAD))
        ]
        first, last = self._look(due, {}), {}
        try:
            self._run_own()
            yield
            last = self._look([host for host in due if host.name not in lost], first)
        finally:  # what the first look found counts even if the run is stopped
            for host in due:
                self._record_health(host, first[host.name], last.get(host.name), lost.get(host.name))
            self._recorder.store_older_than(0)

    def _lacks(self, host: Host, device_id: str | None, family: str, case_name: str) -> bool:
        return self._recorder.status(device_id or host_id(host.name), family, case_name) in (
            None,
            "unavailable",
        )

    def _look(self, hosts: Sequence[Host], earlier: Mapping[str, Look | Outcome]) -> dict[str, Look | Outcome]:
        limit_s = self._plan.limits.discovery_timeout_s
        calls = []
        for host in hosts:
            assert self._health
            before, expected = earlier.get(host.name), expected_of(host.name, self._plan.expect)
            known = before if isinstance(before, Look) else None
            calls.append((host, partial(examine, self._health, host.name, host.devices, expected, known, limit_s)))
        return {host.name: answer for host, answer in zip(hosts, self._ask(calls, limit_s), strict=True)}

    def _record_health(
        self, host: Host, first: Look | Outcome, last: Look | Outcome | None, why_lost: str | None
    ) -> None:
        results = [*next((look.results for look in (last, first) if isinstance(look, Look)), ())]
        if why_lost:
            last = Outcome("unavailable", why_lost)
        if last:
            results.append(Checked(HEALTH, AFTER_LOAD, None, (last if isinstance(last, Outcome) else Outcome("ok"),)))
        self._record(host, results)

    def _run_own(self) -> None:
        def lacking(host: Host) -> list[OwnCheck]:
            return [
                c for c in self._own if any(self._lacks(host, s, c.family, c.case_name) for s in _subjects(c, host))
            ]

        due = [(host, checks) for host in self._hosts if (checks := lacking(host))]
        calls = [(host, partial(run_own_checks, own, host.name, host.devices, self._env)) for host, own in due]
        for (host, own), answer in zip(due, self._ask(calls, sum(c.limit_s for c in self._own)), strict=True):
            if isinstance(answer, Outcome):
                answer = [Checked(c.family, c.case_name, s, (answer,)) for c in own for s in _subjects(c, host)]
            self._record(host, answer)
        self._recorder.store_older_than(0)

    def _record(self, host: Host, results: Sequence[Checked]) -> None:
        versions = {planned.family.name: planned.family.version for planned in self._plan.families}
        for checked in results:
            self._recorder.add_checked(host.name, host.devices, checked, versions.get(checked.family))


def _subjects(check: OwnCheck, host: Host) -> list[str | None]:
    return [f.device.device_id for f in host.devices if f.is_identified] if check.per == "device" else [None]
