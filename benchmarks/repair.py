"""Replays a real trace of faults through the fold and `repair`'s planner, beside resuming at the first pass.

python benchmarks/repair.py fault_trace.json [--hosts 400]

The trace is that of stepfun-ai/InfiniteHBD-Trace. It has each fault's host, start, end and kind. The rest is assumed:

- A fault is found as it starts, and ends the host's job. Every check and test finds it until its end in the trace.
- No reset or reboot cures it sooner, since the trace does not say what did. At its end a technician runs `resolve`.
- A fault that starts within a day of the last one's end was left by that repair. An idle check never finds it, and a
  test under load does with the chance in the table. The host then stays out until that fault's end in the trace.
- `repair` is called each minute. A reset takes 2 minutes, a reboot 10 and a test 10. The other policy drains at once,
  with no limit, and resumes at a check 5 minutes after the end.
"""

import argparse
import heapq
import itertools
import json
import random
from collections import defaultdict
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

from orchestrator.causes import CAUSES
from orchestrator.checks.registry import built_in
from orchestrator.incidents import views
from orchestrator.incidents.fleet import fold
from orchestrator.incidents.named import named
from orchestrator.model import DAY_S, Decision, Device, Inventory, Observation, Part
from orchestrator.operate.repair.health import Health, healths
from orchestrator.operate.repair.steps import CURES, Step, most_out, plan
from orchestrator.operate.scheduler import Node
from orchestrator.store.repairs import Action

TAKES_S = {"reset-gpu": 120, "reboot": 600, "test": 600}
CHECK_S, SOURCE = 300, frozenset(["health gpu"])
# By a word of the trace's description. Any other fault is a state that a check reads, and that needs a person.
OF_CARDS = {"DBE": "xid-48", "xid": "xid-119", "Silent": "wrong-result"}
OF_CARDS |= dict.fromkeys(("unknow error", "nvidia-smi", "GPU Lost", "not found"), "xid-79")


@dataclass
class Fault:
    host: str
    start: float
    end: float
    kind: str


@dataclass
class Tally:
    out: list[tuple[str, float, float]] = field(default_factory=list)  # a host, and from when to when
    faulty_in_service_s: float = 0

    def line(self, faults: list[Fault]) -> str:
        starts = defaultdict(list)
        for fault in faults:
            starts[fault.host].append(fault.start)
        again = sum(any(0 <= start - back <= DAY_S for start in starts[host]) for host, _, back in self.out)
        changes = sorted([(back, -1) for _, _, back in self.out] + [(since, 1) for _, since, _ in self.out])
        hours = sum(back - since for _, since, back in self.out) / 3600
        most = max(itertools.accumulate(change for _, change in changes))
        returns = f"{len(self.out):>9}{again:>8} ({again / len(self.out):5.1%})"
        return f"{hours:>9,.0f}{returns}{most:>10}{self.faulty_in_service_s / 3600:>26,.0f}"


def read_trace(path: Path) -> list[Fault]:
    faults, begun = [], defaultdict(list)
    for event in json.loads(path.read_text()):
        key, at = (event["node_id"], event["fault_type"]["Desc"]), DAY_S * (1 + event["event_time"])
        if event["event_type"] == "fault_start":
            begun[key].append(at)
        else:
            start = begun[key].pop(0)
            faults.append(Fault(key[0], start, max(at, start + 60), key[1]))
    return sorted(faults, key=lambda fault: fault.start)


def at_first_pass(faults: list[Fault]) -> Tally:
    tally, last = Tally(), {}
    for fault in faults:
        since, back = last.get(fault.host, (fault.start, fault.start))
        if fault.start > back:
            tally.out.append((fault.host, since, back))
            since = fault.start
        last[fault.host] = since, max(back, fault.end + CHECK_S)
    tally.out += [(host, *span) for host, span in last.items()]
    return tally


class Host:
    def __init__(self, name: str, faults: list[Fault]) -> None:
        self.node, self.faults, self.health = Node(name=name, boot="boot-0"), faults, Health()
        self.actions: list[Action] = []
        self._log: list[Observation] = []
        self._decisions: list[Decision] = []

    def present(self, now: float) -> list[Fault]:
        return [fault for fault in self.faults if fault.start <= now < fault.end]

    def observe(self, now: float, is_loaded: bool = False) -> None:
        name, findings = self.node.name, []
        for fault in self.present(now):
            if cause := next((cause for word, cause in OF_CARDS.items() if word in fault.kind), None):
                more = {"sources": SOURCE, "occurrence": f"{fault.start} {self.node.boot}", "during_run": True}
                findings.append(CAUSES[cause].finding(Part(name, "card"), "check", fault.kind, **more))
            else:
                findings.append(CAUSES["port-down"].finding(Part(name, name=fault.kind), "check", "", sources=SOURCE))
        seen = Observation(host=name, run_id=str(len(self._log)), origin="check", began_at=now, at=now)
        more = {"inventory": Inventory((Device("card", "H800", 0, "cuda"),)), "looked": {"": SOURCE, "card": SOURCE}}
        more |= {"loaded": frozenset(["card"] if is_loaded and not findings else []), "boot_id": self.node.boot}
        order = len(self._log)
        self._log.append(replace(seen, order=order + 1, follows=order, findings=tuple(findings), **more))
        self._judge(now)

    def resolve(self, now: float) -> None:
        incidents = tuple(name for each in self.health.incidents if not each.ended for name in named(each))
        more = {"incidents": incidents, "orders": {self.node.name: len(self._log)}}
        self._decisions.append(Decision(type="resolve", id=str(now), who="a technician", at=now, **more))
        self._judge(now)

    def _judge(self, now: float) -> None:
        name = self.node.name
        fleet = fold({name: self._log}, self._decisions, now)
        self.health = healths(views.of_fleet(fleet, "", DAY_S), fleet, {name: name})[name]


class Replay:
    def __init__(self, trace: list[Fault], limit: int, chance: float) -> None:
        self.faults, self.tally = [replace(fault) for fault in trace], Tally()
        self._limit, self._chance, self._random = limit, chance, random.Random(0)
        names = dict.fromkeys(fault.host for fault in trace)
        self._hosts = {name: Host(name, [fault for fault in self.faults if fault.host == name]) for name in names}
        self._since: dict[str, float] = {}
        self._events = [(fault.start, "start", fault.host) for fault in trace]
        self._events += [(fault.end, "end", fault.host) for fault in trace]
        heapq.heapify(self._events)
        before = 0.0
        while self._events:
            now, event, name = heapq.heappop(self._events)
            spared = sum(bool(host.health.faults) and not host.node.is_ours for host in self._hosts.values())
            self.tally.faulty_in_service_s += spared * (now - before)
            before = now
            self._happen(now, event, name)
        assert not self._since, "a host was left out"

    def _happen(self, now: float, event: str, name: str) -> None:
        if event == "call":
            return self._call(now)
        host = self._hosts[name]
        if event == "start":
            host.observe(now)
        elif event == "end" and not host.present(now):
            host.resolve(now)
        elif event == "done":
            self._finish(host, now)
        return self._call_soon(now)

    def _call_soon(self, now: float) -> None:
        if (call := ((now // 60 + 1) * 60, "call", "")) not in self._events:
            heapq.heappush(self._events, call)

    def _call(self, now: float) -> None:
        hosts = {name: host for name, host in self._hosts.items() if host.actions or host.health.faults}
        of_hosts = [{name: getattr(host, key) for name, host in hosts.items()} for key in ("health", "actions")]
        for step in plan([host.node for host in hosts.values()], *of_hosts, CURES, self._limit, now):
            if step.name not in ("wait", "person", "alert"):
                self._take(hosts[step.node.name], step, now)
            elif "an hour apart" in step.note:
                self._call_soon(now + 3600)

    def _take(self, host: Host, step: Step, now: float) -> None:
        name, incidents = host.node.name, tuple(each.id for each in step.incidents)
        action = Action(step=step.name, at=now, incidents=incidents, cards=step.cards, boot=host.node.boot)
        if step.name in TAKES_S:
            host.actions.append(action)
            return heapq.heappush(self._events, (now + TAKES_S[step.name], "done", name))
        host.actions.append(replace(action, outcome="done", ended_at=now))
        host.node = replace(host.node, is_ours=step.name == "drain")
        if step.name == "drain":
            self._since[name] = now
        elif step.name == "resume":
            self.tally.out.append((name, self._since.pop(name), now))
            host.actions = []
        return self._call_soon(now)

    def _finish(self, host: Host, now: float) -> None:
        action, outcome = host.actions[-1], "done"
        if action.step == "reboot":
            host.node = replace(host.node, boot=f"boot-{now}")
        elif action.step == "test":
            if not host.present(now):
                repaired = max(fault.end for fault in host.faults if fault.end <= now)
                left = next((fault for fault in host.faults if now < fault.start <= repaired + DAY_S), None)
                if left and self._random.random() < self._chance:
                    left.start = now
            host.observe(now, is_loaded=True)
            outcome = "failed" if host.present(now) else "passed"
        host.actions[-1] = replace(action, outcome=outcome, ended_at=now)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--hosts", type=int, default=400, help="of the fleet, with those that never failed")
    given = parser.parse_args()
    built_in()  # declares their causes
    trace = read_trace(given.trace)
    print(f"{len(trace)} faults on {given.hosts} hosts")
    print(f"{'':<42}Hours out  Returns  Again in a day  Most out  Hours failing in service")
    print(f"{'Resume at the first pass':<42}{at_first_pass(trace).line(trace)}")
    for percent, chance in ((10, 0), (10, 0.5), (10, 1), (5, 0.5)):
        limit = most_out(given.hosts, Fraction(percent, 100))
        replay = Replay(trace, limit, chance)
        title = f"repair, at most {limit} out, a test finds {chance:.0%}"
        print(f"{title:<42}{replay.tally.line(replay.faults)}", flush=True)


if __name__ == "__main__":
    main()
