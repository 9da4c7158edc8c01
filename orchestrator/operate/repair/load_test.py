"""Tests a drained node under load: a quick run, the cases that it failed, and `check --active`."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.model import CABLING, COMMANDS, HEALTH, INVENTORY, Finding, Incident, source_of
from orchestrator.operate.commands import Ended
from orchestrator.operate.scheduler import Node, Scheduler
from orchestrator.plan.families import BUILT_IN, PRESETS
from orchestrator.store import records
from orchestrator.store.dataset import Dataset
from orchestrator.store.repairs import LIMITS_S, TEST_TAG

_CHECKS = (HEALTH, COMMANDS, INVENTORY, CABLING)  # families that no run repeats: `check` or a scan looks again
_WITHIN_A_HOST = ("host", "interconnect")  # any other part that a benchmark blames is a path, or a link to other hosts
_CHECK = ("check", "--exit-codes=npd")  # 0 passes and 1 fails
_LOOK_S = 120


@dataclass(frozen=True)
class Run:
    arguments: Sequence[str]
    needs_partners: bool = False


@dataclass(frozen=True)
class LoadTest:
    scheduler: Scheduler
    dataset: Dataset
    config: Path | None = None
    overrides: Sequence[str] = ()

    def look(self, node: Node) -> None:
        """A plain check, by which a person's repair shows."""
        self.scheduler.run_on(node, [*_CHECK, *self._shared()], _LOOK_S)

    def test(self, node: Node, incidents: Sequence[Incident], partners: Sequence[Node]) -> tuple[str, str]:
        """Its outcome, and the detail. The last check gives the verdict of all that the runs have found or left."""
        deadline, doubt = time.monotonic() + LIMITS_S["test"] - 60, None
        runs = [Run(["--preset", "quick"]), *self._failed_cases(incidents, bool(partners))]
        if not partners and any(run.needs_partners for run in runs):
            return "unclear", "no sound node of its model is in service, so its links cannot be tested"
        for run in runs:
            mark = secrets.token_hex(6)
            ended = self._run(run, mark, node, partners, deadline - time.monotonic())
            if not self._has_finished(mark) or ended.status not in ((0, 1) if run.needs_partners else (0, 1, 3)):
                return self._without_verdict("run", ended)
            if ended.status == 1 and not run.needs_partners:  # else it may be a partner that failed
                return "failed", ""
            doubt = ended if ended.status == 3 else doubt
        ended = self.scheduler.run_on(node, [*_CHECK, "--active", *self._shared()], deadline - time.monotonic())
        if ended.status == 1:
            return "failed", ended.last_words
        if ended.status != 0:
            return self._without_verdict("check --active", ended)
        return self._without_verdict("run", doubt) if doubt else ("passed", "")

    def _run(self, run: Run, mark: str, node: Node, partners: Sequence[Node], limit_s: float) -> Ended:
        arguments = [*run.arguments, f"--tag={TEST_TAG}={mark}", *self._shared()]
        arguments += [f"--set={override}" for override in self.overrides]
        if run.needs_partners:
            return self.scheduler.run_beside(node, partners, arguments, limit_s)
        # A run that is narrowed does not miss the other hosts that the config expects.
        alone = ["--address=local", "--host=*", "--set=expect_hosts="]
        return self.scheduler.run_on(node, ["run", *alone, *arguments], limit_s)

    def _shared(self) -> list[str]:
        results = self.dataset.root if "://" not in self.dataset.uri else self.dataset.uri
        return ["--results", results, *(["--config", str(self.config)] if self.config else [])]

    def _without_verdict(self, command: str, ended: Ended) -> tuple[str, str]:
        if ended.status == 0:
            return "unclear", f"`{command}` stored nothing in {self.dataset.location}: mount that on the node"
        return "unclear", f"`{command}` gave no verdict: {ended.last_words or f'it exited with {ended.status}'}"

    def _has_finished(self, mark: str) -> bool:
        """Python also exits with 1 when it cannot start, and a node that lacks the mount stores its rows elsewhere."""
        return bool(records.tagged(self.dataset, TEST_TAG, mark))

    def _failed_cases(self, incidents: Sequence[Incident], has_partners: bool) -> list[Run]:
        """One run for each that showed a fault, since a case's name depends on that run's settings."""
        shown: dict[str, list[Finding]] = {}
        for incident in incidents:
            shown.setdefault((incident.failed or incident.opened).run_id, []).append(incident.first)
            for held in incident.findings:
                shown.setdefault(held.raised.run_id, []).append(held.finding)
        runs = []
        for run_id, findings in shown.items():
            if measured := [finding for finding in findings if finding.family not in _CHECKS]:
                families = {source.partition(" ")[0] for finding in measured for source in finding.sources}
                arguments = self._as_in(run_id, families | {finding.family for finding in measured})
                runs.append(Run(arguments, any(map(_is_of_link, measured))))
        if has_partners and any(source_of(HEALTH, "ports") in each.first.sources for each in incidents):
            runs.append(Run(["--preset", "standard", "--family", "collectives", "--family", HEALTH], True))
        return runs

    def _as_in(self, run_id: str, families: set[str]) -> list[str]:
        """Code is never run from the dataset, so for a family that is not ours, all those of the config run."""
        manifest = records.manifest_of(self.dataset, run_id)
        plan = manifest.plan if manifest else {}
        stored = {each["family"]["name"]: each.get("settings", {}) for each in plan.get("families", ())}
        arguments = ["--preset", plan["preset"] if plan.get("preset") in PRESETS else "standard"]
        ours = sorted(families.intersection(BUILT_IN) - {HEALTH})
        arguments += [f"--set={name}={json.dumps(stored[name])}" for name in ours if stored.get(name)]
        if families <= set(BUILT_IN):
            arguments += [f"--family={name}" for name in (*ours, HEALTH)]
        return arguments


def _is_of_link(finding: Finding) -> bool:
    part = finding.part
    return not (part.device_id or part.name in _WITHIN_A_HOST or part.name.startswith("/"))
