"""Pure: the next step for each node, from its state in the scheduler, its health, and what has been done to it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from orchestrator.incidents.repeats import TIMES, WITHIN_S
from orchestrator.incidents.verdicts import ShownFinding
from orchestrator.model import Incident
from orchestrator.operate.repair.health import Health
from orchestrator.operate.scheduler import Node
from orchestrator.store.repairs import LIMITS_S, Action, current
from orchestrator.words import age, count, some_of

CURES = ("reset-gpu", "reboot")
FRESH_S = 3600  # older evidence justifies neither a cure nor a return to service
JOBS_WAIT_S = 86400  # after the drain. A person is then told of the jobs that still run
ATTEMPTS = 3  # of a cure that is cut short; and of tests, before they are an hour apart


@dataclass(frozen=True)
class Step:
    """An action to take. `wait` and `leave` are none."""

    node: Node
    name: str
    note: str
    incidents: Sequence[Incident] = ()
    cards: tuple[str, ...] = ()


def most_out(nodes: int, share: Fraction) -> int:
    return max(math.floor(nodes * share), 1) if share else 0


def plan(
    nodes: Sequence[Node],
    healths: Mapping[str, Health],
    actions: Mapping[str, Sequence[Action]],
    allowed: Collection[str],
    limit: int,
    now: float,
    held: Collection[str] = (),
) -> list[Step]:
    """In the order in which they must be taken: a node that is resumed makes room for another.

    `held` are the nodes that a run is using.
    """
    steps = []
    for node in nodes:
        repair = _Repair(node, healths.get(node.name, Health()), actions.get(node.name, ()), allowed, now)
        if step := repair.next_step():
            steps.append(unless_held(step, held))
    new = [step for step in steps if step.name == "drain" and not step.node.is_ours]
    steps = [step for step in steps if step not in new]
    out = sum(node.is_ours for node in nodes) - sum(step.name == "resume" for step in steps)
    for step in sorted(new, key=lambda step: healths.get(step.node.name, Health()).badness, reverse=True):
        steps.append(step if out < limit else Step(step.node, "alert", step.note, step.incidents))
        out += 1
    return steps


def unless_held(step: Step, held: Collection[str]) -> Step:
    if step.name in LIMITS_S and step.node.name in held:
        return Step(step.node, "wait", f"its {step.name} follows a run that is using it", step.incidents)
    return step


def outcome_of(action: Action, node: Node, is_alive: bool, now: float) -> tuple[str, str] | None:
    """And its detail, for an action that has none stored. None while it goes on. `is_alive` is of its process."""
    limit_s = LIMITS_S.get(action.step, 0)
    is_overdue = now - action.at > limit_s
    if action.step == "reboot":
        if node.has_booted_since(action.boot) and node.is_up and not node.is_rebooting:
            return "done", ""
        if is_overdue:
            return "failed", f"it was not back after {age(limit_s)}"
        if action.detail or node.is_rebooting or not node.is_up:  # the scheduler has the request
            return None
        return "interrupted", ""
    if action.step == "resume" and not node.is_ours:
        return "done", ""
    return None if is_alive and not is_overdue else ("interrupted", "")


class _Repair:
    """One node's. It lasts from the drain until the node is given back."""

    def __init__(
        self, node: Node, health: Health, actions: Sequence[Action], allowed: Collection[str], now: float
    ) -> None:
        self._node, self._actions, self._allowed, self._now = node, actions, allowed, now
        self._all = current(actions)
        self._taken = [each for each in self._all if each.step not in ("person", "alert", "wait", "leave")]
        self._began_at = self._taken[0].at if self._taken else now
        self._health = health = health.without(self._tolerated(health))
        resolved = [each.ended.at for each in health.incidents if each.ended and each.ended_by == "resolve"]
        self._resolved_at = max(resolved, default=0)
        named = {name for each in self._taken for name in each.incidents}
        self._incidents = [
            each
            for each in health.incidents
            if not each.ended or each.id in named or (not self._taken and now - each.ended.at < FRESH_S)
        ]
        # What did not cure an incident counts even if someone has given the node back since.
        still_open = {each.id for each in health.incidents if not each.ended}
        self._cures = [
            each for each in actions if each.step in CURES and (each in self._all or still_open & {*each.incidents})
        ]

    def _tolerated(self, health: Health) -> list[Incident]:
        """What had been acknowledged before another fault took the node out of service does not keep it out."""
        if not self._taken:
            return health.acknowledged if health.faults else []
        older = [each for each in health.acknowledged if (each.failed or each.opened).at < self._began_at]
        return [each for each in older if each.id not in self._taken[0].incidents]

    def next_step(self) -> Step | None:
        node, faults = self._node, self._health.faults
        if node.is_theirs:
            if self._all and self._all[-1].step == "alert":
                return self._step("release", "someone else has taken it out of service")
            return self._step("leave", "someone else has taken it out of service") if faults or node.is_ours else None
        if not node.is_ours:
            return self._in_service()
        if not self._taken:  # a hook has drained it
            return self._step("drain", faults[0].message if faults else "it has yet to pass under load")
        if not (last := self._taken[-1]).outcome:
            return self._step("wait", f"its {last.step} began {age(self._now - last.at)} ago")
        return self._while_busy() if node.jobs else self._once_idle(last)

    def _while_busy(self) -> Step:
        jobs = f"{count(len(self._node.jobs), 'job')}: {some_of(self._node.jobs)}"
        if self._now - self._began_at < JOBS_WAIT_S:
            return self._step("wait", f"it runs {jobs}")
        cure = "It counts towards --max-out, and its repair goes on once it is idle. `repair` ends no job."
        return self._step("person", f"over {JOBS_WAIT_S // 3600} hours after its drain it still runs {jobs}. {cure}")

    def _in_service(self) -> Step | None:
        if faults := self._health.faults:
            return self._step("drain", faults[0].message)
        if self._taken and self._taken[-1].step == "reboot":  # and not a person has put it back
            return self._step("drain", "it came back from its reboot untested")
        if self._all:
            return self._step("release", "someone has resumed it" if self._taken else "it no longer fails")
        return None

    def _once_idle(self, last: Action) -> Step:
        health = self._health
        if health.damage:
            return self._person(health.damage[0], "no reset or reboot cures this")
        if not health.faults and health.excused:
            why = "resume it by hand to use it" if health.excused[0].acknowledged else "most of the fleet has this"
            return self._person(health.excused[0], why)
        if self._has_passed(last) and self._node.is_up:
            return self._step("resume", "it has passed under load")
        if not health.unrepaired:
            return self._test("nothing that fails is left")
        telling = [each for each in self._taken if each.step in CURES or each.outcome in ("passed", "failed")]
        last = telling[-1] if telling else self._taken[0]
        if last.step in CURES and last.outcome == "done":
            return self._test(f"after its {last.step}")
        if self._node.has_booted_since(last.boot):
            return self._test("it has been rebooted")
        if not any(each.step == "test" for each in telling):
            if all(fault.action == "retest" for fault in health.unrepaired):
                return self._test("to confirm its fault")
            if self._curable() and all(f.seen_at.timestamp() < self._began_at - FRESH_S for f in self._curable()):
                return self._test("its fault was last seen long ago, and may have been cured")
        return self._cure()

    def _has_passed(self, last: Action) -> bool:
        """A fault that has come and gone since the test began voids it, though the test's last check has ended it."""
        if last.step == "resume":  # which was cut short, or refused
            last = next(each for each in reversed(self._taken) if each.step != "resume")
        is_recent = self._now - last.ended_at < FRESH_S and not self._node.has_booted_since(last.boot)
        is_complete = not any(
            each.failed and (each.failed.at > last.at or each.seen.at > last.ended_at)
            for each in self._health.incidents
        )
        return last.outcome == "passed" and is_recent and is_complete and self._health.is_fit

    def _test(self, why: str) -> Step:
        if not self._node.is_up:
            return self._step("person", "it does not answer the scheduler, so it cannot be tested")
        tests: list[Action] = []
        for each in self._taken:
            if each.step in CURES:
                tests = []
            elif each.step == "test" and each.outcome != "interrupted" and each.at > self._resolved_at:
                tests.append(each)
        of_earlier_boots = [each for each in tests if self._node.has_booted_since(each.boot)]
        if len({each.boot for each in of_earlier_boots if each.outcome == "unclear"}) >= ATTEMPTS:
            cure = "Repair it, and then `resolve` its incidents or resume it by hand."
            return self._step("person", f"it has restarted after each of {ATTEMPTS} tests that gave no verdict. {cure}")
        tests = [each for each in tests if each not in of_earlier_boots]
        if len(tests) >= ATTEMPTS and self._now - tests[-1].at < FRESH_S:
            last_words = tests[-1].detail or f"the last was {tests[-1].outcome}"
            return self._step("person", f"its tests have not cleared it, and are now an hour apart: {last_words}")
        return self._step("test", why)

    def _curable(self) -> list[ShownFinding]:
        return [fault for fault in self._health.unrepaired if fault.action in CURES]

    def _cure(self) -> Step:
        """A card is reset once and a host rebooted once, and a reboot counts as a reset."""
        if not (faults := self._curable()):
            return self._person(self._health.unrepaired[0], "no reset or reboot cures this")
        if self._earlier_repairs() >= TIMES - 1:
            return self._person(faults[0], "it has needed a reset or a reboot twice before in 30 days")
        is_given_up = sum(each.outcome == "interrupted" for each in self._cures) >= ATTEMPTS
        tried = [each for each in self._cures if each.outcome != "interrupted" or is_given_up]
        cards = {card for fault in faults for card in self._health.cards_of(fault)}
        is_resettable = all(fault.action == "reset-gpu" and self._health.cards_of(fault) for fault in faults)
        untried = []
        if is_resettable and cards.isdisjoint(card for each in tried for card in each.cards):
            untried.append("reset-gpu")
        if not any(each.step == "reboot" for each in tried):
            untried.append("reboot")
        if cure := next((each for each in untried if each in self._allowed), None):
            return self._step(cure, faults[0].message, tuple(sorted(cards)))
        if untried:
            return self._person(faults[0], f"--allow does not permit the {untried[0]} that it needs")
        if tried[-1].outcome == "done":
            return self._person(faults[0], f"the {tried[-1].step} did not cure it")
        return self._person(faults[0], f"the {tried[-1].step} failed, since {tried[-1].detail or 'it was cut short'}")

    def _earlier_repairs(self) -> int:
        """Those with a cure, since a person last repaired the host. Incidents count each part's failures apart, so a
        board that drops one card after another would be rebooted twice for each."""
        since, repairs, has_cure = max(self._now - WITHIN_S, self._resolved_at), 0, False
        for each in self._actions:
            has_cure |= each.step in CURES and each.at > since
            if has_cure and each.ends_repair:
                repairs, has_cure = repairs + 1, False
        return repairs

    def _person(self, fault: ShownFinding, why: str) -> Step:
        return self._step("person", f"{why}. {fault.message} {fault.ends_when}")

    def _step(self, name: str, note: str, cards: tuple[str, ...] = ()) -> Step:
        return Step(self._node, name, note, self._incidents, cards)
