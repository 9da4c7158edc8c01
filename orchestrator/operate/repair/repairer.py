"""Takes the planned steps. Each is stored first, so that a `repair` that is killed leaves nothing in doubt."""

import contextlib
import getpass
import os
import shlex
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from orchestrator.errors import UsageError
from orchestrator.incidents.fleet import Fleet
from orchestrator.incidents.verdicts import Status
from orchestrator.operate.repair import turns
from orchestrator.operate.repair.health import Health, healths
from orchestrator.operate.repair.load_test import LoadTest
from orchestrator.operate.repair.steps import CURES, Step, most_out, outcome_of, plan, unless_held
from orchestrator.operate.scheduler import Node, Scheduler, nodes_by_host
from orchestrator.plan.overrides import Overrides
from orchestrator.state.now import MAX_AGE_S, fleet_now, remember, status_of
from orchestrator.store.dataset import Dataset, without_secrets
from orchestrator.store.holds import EVERY_HOST, held_hosts, store_time
from orchestrator.store.repairs import LIMITS_S, Action, load_repairs, path_of, save_actions

_WAIT_S = 120  # for another `repair`
_LOOK_EVERY_S = 300


@dataclass(frozen=True)
class Policy:
    allowed: Collection[str] = ()
    max_out: Fraction = Fraction(1, 10)
    strict: bool = False
    max_age_s: float = MAX_AGE_S
    overrides: Overrides = Overrides()  # noqa: RUF009 (frozen)


class Notice(NamedTuple):
    """A step, or how one has ended."""

    node: str
    step: str
    note: str
    incidents: Sequence[str] = ()
    is_trouble: bool = False  # a host that fails stays in service, or the scheduler has refused


@dataclass(frozen=True)
class _State:
    nodes: list[Node]
    healths: Mapping[str, Health]
    actions: dict[str, list[Action]]
    steps: list[Step]
    limit: int
    troubles: list[Notice]


class Repairer:
    def __init__(
        self, scheduler: Scheduler, dataset: Dataset, policy: Policy, tester: LoadTest, tell: Callable[[Notice], None]
    ) -> None:
        self._scheduler, self._dataset, self._policy, self._tester = scheduler, dataset, policy, tester
        self._tell = tell
        self._work: list[threading.Thread] = []  # tests and resets
        self._looked_at: dict[str, float] = {}

    def show_plan(self) -> None:
        state = self._read()
        for step in state.steps:
            self._tell(_notice_of(step, state.limit))
        for trouble in state.troubles:
            self._tell(trouble)

    def take_steps(self, only: Collection[str] | None = None) -> None:
        """Tests and resets go on after it has returned."""
        if only is None:
            self._look_at_waiting_nodes()
        with turns.turn(self._dataset, _WAIT_S) as confirm:
            state = self._read()
            stored = load_repairs(self._dataset).actions
            for name, actions in state.actions.items():
                if actions != stored.get(name):
                    save_actions(self._dataset, name, actions)
            asked: set[str] = set()  # to drain. A request that got no answer may yet be carried out
            for planned in (step for step in state.steps if only is None or step.name in only):
                step = self._as_things_stand(planned, state.limit, asked)
                confirm()
                self._take(step, state)
                if step.name == "drain":
                    asked.add(step.node.name)
        for trouble in state.troubles if only is None else ():
            self._tell(trouble)

    def finish(self) -> None:
        """Waits for the tests and resets, and resumes the nodes that have passed."""
        if work := self._work:
            self._work = []
            for thread in work:
                thread.join()
            self.take_steps(only=("resume",))

    def _as_things_stand(self, step: Step, limit: int, asked: Collection[str]) -> Step:
        """People and hooks take no turns, and may have drained or resumed a node since the plan was made."""
        if step.name not in ("drain", "resume", "test", *CURES):
            return step
        nodes = {node.name: node for node in self._scheduler.nodes()}
        node = nodes.get(step.node.name)
        if not node or node.is_theirs or node.is_ours != step.node.is_ours:
            return replace(step, name="leave", note="it has just been drained or resumed by someone else")
        out = sum(each.is_ours or each.name in asked for each in nodes.values())
        return replace(step, name="alert") if not node.is_ours and out >= limit else step

    def _read(self) -> _State:
        verdicts = self._verdicts()
        if not (nodes := self._scheduler.nodes()):
            raise UsageError("the scheduler lists no node of the fleet, so none was drained or resumed")
        of_nodes, troubles, policy = {}, [], self._policy
        if verdicts:
            status, fleet = verdicts
            names = {host: node.name for host, node in nodes_by_host(fleet.hosts, nodes).items()}
            of_nodes = healths(status, fleet, names, policy.strict)
            for host, finding in status.reasons_to_drain(policy.strict).items():
                if host not in names:
                    note = f"it fails, and is no node of this fleet. {finding.message}"
                    troubles.append(Notice(host, "alert", note, is_trouble=True))
        actions, damaged = load_repairs(self._dataset)
        for node in nodes:
            if (own := actions.get(node.name)) and not own[-1].outcome:
                actions[node.name] = [*own[:-1], _settled(own[-1], node)]
        unknown = [node for node in nodes if path_of(node.name) in damaged]
        for node in unknown:
            path = path_of(node.name)
            troubles.append(Notice(node.name, "leave", f"cannot read {path}: {damaged[path]}", is_trouble=True))
        limit = most_out(len(nodes), policy.max_out)
        room = limit - sum(node.is_ours for node in unknown)
        known = [node for node in nodes if node not in unknown]
        steps = plan(known, of_nodes, actions, policy.allowed, room, time.time(), self._held(nodes))
        return _State(nodes, of_nodes, actions, steps, limit, troubles)

    def _held(self, nodes: Sequence[Node]) -> set[str]:
        hosts = held_hosts(self._dataset, store_time(self._dataset, turns.FOLDER))
        return {node.name for node in (nodes if EVERY_HOST in hosts else nodes_by_host(hosts, nodes).values())}

    def _verdicts(self) -> tuple[Status, Fleet] | None:
        """None of a dataset that is still empty. A hook may have drained a node all the same."""
        policy, memory = self._policy, remember(self._dataset)
        if not (any(memory.observations.values()) or memory.damaged):
            return None
        fleet = fleet_now(memory, policy.overrides, policy.max_age_s)
        return status_of(memory, fleet, (), policy.max_age_s), fleet

    def _look_at_waiting_nodes(self) -> None:
        now, actions = time.monotonic(), load_repairs(self._dataset).actions
        waiting = {
            name
            for name, own in actions.items()
            if own and own[-1].step == "person" and now - self._looked_at.get(name, -_LOOK_EVERY_S) >= _LOOK_EVERY_S
        }
        nodes = self._scheduler.nodes() if waiting else []
        due = [node for node in nodes if node.name in waiting and node.is_ours and node.is_up and not node.is_theirs]
        self._looked_at |= {node.name: now for node in due}

        def look(node: Node) -> None:
            with contextlib.suppress(UsageError):
                self._tester.look(node)

        self._dataset.each(look, due, local_threads=32)

    def _take(self, step: Step, state: _State) -> None:
        node, earlier = step.node, state.actions.get(step.node.name, [])
        is_repeated = bool(earlier) and (earlier[-1].step, earlier[-1].incidents) == (step.name, _ids(step))
        # A wait is stored only after `person`, since `status` would otherwise go on asking for one.
        is_passive = step.name in ("wait", "leave") and not (earlier and earlier[-1].step == "person")
        if is_passive or (step.name in ("person", "alert") and is_repeated):
            if is_repeated and earlier[-1].note != step.note:
                save_actions(self._dataset, node.name, [*earlier[:-1], replace(earlier[-1], note=step.note)])
            self._tell(_notice_of(step, state.limit))
            return
        if is_repeated and step.name in ("drain", "resume") and earlier[-1].outcome == "failed":
            earlier = earlier[:-1]  # or each refusal would lengthen the record
        action = Action(
            step=step.name,
            at=time.time(),
            note=step.note,
            hosts=state.healths.get(node.name, Health()).hosts,
            incidents=_ids(step),
            cards=step.cards,
            boot=node.boot,
            who=os.environ.get("SUDO_USER") or getpass.getuser(),
            process=turns.this_process(),
        )
        save_actions(self._dataset, node.name, [*earlier, action])
        if step.name in LIMITS_S and node.name in self._held(state.nodes):  # a run began too early to see the action
            save_actions(self._dataset, node.name, earlier)
            self._take(unless_held(step, [node.name]), state)
            return
        if step.name in ("test", "reset-gpu"):
            self._tell(_notice_of(step, state.limit))
            thread = threading.Thread(target=self._work_on, args=(step, action, state), daemon=True)
            thread.start()
            self._work = [*(each for each in self._work if each.is_alive()), thread]  # `--every` never joins them
            return
        try:
            action = self._command(step, action)
            self._tell(_notice_of(step, state.limit))
        except UsageError as error:
            action = _ended(action, "failed", str(error))
            self._tell(Notice(node.name, step.name, f"refused: {error}", action.incidents, is_trouble=True))
        save_actions(self._dataset, node.name, [*earlier, action])

    def _command(self, step: Step, action: Action) -> Action:
        if step.name == "reboot":
            self._scheduler.reboot(step.node)
            return replace(action, detail="the scheduler has the request")
        if step.name == "drain" and not step.node.is_ours:
            self._scheduler.drain(step.node, step.note)
        elif step.name == "resume":
            self._scheduler.resume(step.node)
        return _ended(action, "done")

    def _work_on(self, step: Step, action: Action, state: _State) -> None:
        node, health = step.node, state.healths.get(step.node.name, Health())
        try:
            if step.name == "test":
                outcome, detail = self._tester.test(node, step.incidents, _partners(node, state))
            else:
                ended = self._scheduler.reset_gpus(node, _reset(step.cards, health), LIMITS_S["reset-gpu"] - 60)
                outcome, detail = ("done", "") if ended.status == 0 else ("failed", ended.last_words)
        except UsageError as error:
            outcome, detail = "unclear" if step.name == "test" else "failed", str(error)
        detail = without_secrets(detail, self._dataset.uri)
        self._tell(Notice(node.name, step.name, f"{outcome}: {detail}" if detail else outcome, action.incidents))
        try:
            with turns.turn(self._dataset, _WAIT_S):
                actions = load_repairs(self._dataset).actions.get(node.name, [])
                if action in actions:
                    actions[actions.index(action)] = _ended(action, outcome, detail)
                    save_actions(self._dataset, node.name, actions)
        except UsageError as error:  # it will count as cut short
            self._tell(Notice(node.name, step.name, f"its outcome was not stored: {error}", is_trouble=True))


def _settled(action: Action, node: Node) -> Action:
    ending = outcome_of(action, node, turns.is_alive(action.process), time.time())
    return _ended(action, *ending) if ending else action


def _ended(action: Action, outcome: str, detail: str = "") -> Action:
    return replace(action, outcome=outcome, detail=detail, ended_at=time.time())


def _ids(step: Step) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.id for each in step.incidents))


def _notice_of(step: Step, limit: int) -> Notice:
    if step.name == "alert":
        note = f"it fails and STAYS IN SERVICE, since --max-out lets no more than {limit} be out. {step.note}"
        return Notice(step.node.name, step.name, note, _ids(step), is_trouble=True)
    return Notice(step.node.name, step.name, step.note, _ids(step))


def _partners(node: Node, state: _State) -> list[Node]:
    """Nodes of its model that are in service and do not fail, the idle ones first. If it can, none is untested."""

    def models(of: Node) -> set[str]:
        return {device.accelerator for device in state.healths.get(of.name, Health()).devices.values()}

    in_service = [each for each in state.nodes if each.is_up and not each.is_out]
    alike = {each: state.healths[each.name] for each in in_service if models(each) & models(node)}
    sound = [each for each, health in alike.items() if not (health.faults or health.excused)]
    return sorted([each for each in sound if alike[each].is_fit] or sound, key=lambda each: bool(each.jobs))


def _reset(cards: Sequence[str], health: Health) -> str:
    if any(device.kind == "rocm" for device in health.devices.values()):
        return shlex.join(["amd-smi", "reset", "--gpureset", "--gpu", *cards])
    return shlex.join(["nvidia-smi", "--gpu-reset", f"--id={','.join(cards)}"])
