"""A scheduler for the made-up site, whose nodes run real checks and runs of made-up hardware."""

import threading
from dataclasses import replace
from fractions import Fraction

from orchestrator.errors import UsageError
from orchestrator.operate.commands import Ended
from orchestrator.operate.repair import turns
from orchestrator.operate.repair.load_test import LoadTest
from orchestrator.operate.repair.repairer import Policy, Repairer
from orchestrator.operate.scheduler import Node
from orchestrator.store import manifest
from orchestrator.store.dataset import Dataset
from orchestrator.store.repairs import FOLDER, load_repairs
from tests.incidents.site import Run

BOTH = ("reset-gpu", "reboot")


class Killed(SystemExit):
    pass


class Cluster:
    def __init__(self, site, monkeypatch):
        self.site, self.state = site, {name: Node(name=name, boot="boot-0") for name in site.hosts}
        self.done, self.commands, self.told = [], [], []
        self.under_load = {}  # by card, the Xid that any load brings back
        self.with_partners = {}  # the same, for a test of links alone
        self.always_measures = False  # else a run with nothing to find leaves only its record, since rows take DuckDB
        self.cured_by = BOTH
        self.is_reachable, self.comes_back, self.refuses = True, True, ()
        self.effects_left = float("inf")  # until the process is killed
        self._lives, self._one_at_a_time = 0, threading.Lock()
        monkeypatch.setattr(turns, "this_process", lambda: str(self._lives))
        monkeypatch.setattr(turns, "is_alive", lambda process: process == str(self._lives))
        for host in site.hosts:
            site.check(host)

    def repairer(self, allowed=BOTH, max_out=Fraction(1, 2), **options):
        dataset = _Mortal(self)
        policy, tester = Policy(allowed, max_out, **options), LoadTest(self, dataset)
        return Repairer(self, dataset, policy, tester, self.told.append)

    def repair(self, calls=1, **options):
        """What it has done to the nodes."""
        before, self.told[:] = len(self.done), []
        for _ in range(calls):
            self._lives += 1
            self.site.wait(60)
            repairer = self.repairer(**options)
            try:
                repairer.take_steps()
            finally:
                repairer.finish()
        return self.done[before:]

    def fail(self, card, xid=79, persists=False):
        self.site.log(card, xid)
        self.site.check(card.split("-")[1])
        if persists:
            self.under_load[card] = xid

    def set(self, name, **state):
        self.state[name] = replace(self.state[name], **state)

    def boot(self, name):
        self.site.reboot(name)
        self.set(name, boot=f"boot-{self.site.boots[name]}", is_rebooting=False)

    def out(self):
        return [name for name, node in self.state.items() if node.is_ours]

    def last_told(self):
        return self.told[-1].step, self.told[-1].note

    def effect(self):
        self.effects_left -= 1
        if self.effects_left < 0:
            raise Killed

    def _do(self, step, node):
        last = load_repairs(self.site.dataset).actions[node.name][-1]
        assert (last.step, last.outcome) == (step, ""), "it was not stored first"
        assert step == "drain" or (self.state[node.name].is_ours and not self.state[node.name].jobs)
        self.effect()
        if step in self.refuses:
            raise UsageError(f"no {step} today")
        self.done.append(f"{step} {node.name}")

    def nodes(self):
        return list(self.state.values())

    def drain(self, node, reason):
        self._do("drain", node)
        self.set(node.name, is_ours=True)

    def resume(self, node):
        self._do("resume", node)
        self.set(node.name, is_ours=False)

    def reboot(self, node):
        self._do("reboot", node)
        self.set(node.name, is_rebooting=True)
        if self.comes_back:
            self.boot(node.name)

    def reset_gpus(self, node, command, limit_s):
        self._do("reset-gpu", node)
        self.commands.append(command)
        return Ended(0, "") if "reset-gpu" in self.cured_by else Ended(255, "the GPU is in use")

    def run_on(self, node, arguments, limit_s, partners=()):
        self.commands.append([*arguments])
        if not self.is_reachable:
            return Ended(255, "No route to host")
        with self._one_at_a_time:
            if arguments[0] == "check":
                audit = self.site.check(node.name, "--active" in arguments)
                return Ended(1 if audit.hosts_to_drain() else {0: 0, 1: 1, 3: 2}[audit.exit_status()], "")
            if "quick" in arguments and not any(word.startswith("--family") for word in arguments):
                self._do("test", node)
            brought_back = self.under_load | (self.with_partners if partners else {})
            for card in brought_back.keys() & set(self.site.cards[node.name]):
                self.site.log(card, brought_back[card])
            tags = dict(word.split("=")[1:] for word in arguments if word.startswith("--tag"))
            if not (self.always_measures or brought_back or self.site.speed or self.site.wrong):
                record = self.site.new_record(self.site.new_id("run"), self.site.now, "quick", [node.name])
                manifest.save(self.site.dataset, replace(record, plan=record.plan | {"tags": tags}, finished=True))
                return Ended(0, "")
            run = Run(self.site, [node.name, *partners])
            run.record.plan["tags"] = tags
            run.measure()
            run.rows = [row | {"during_run": True} if self._is_new(row) else row for row in run.rows]
            run.store()
            return Ended(run.finish().exit_status(), "")

    def _is_new(self, row):
        return row.get("occurrence") and row["device_id"] in self.under_load | self.with_partners

    def run_beside(self, node, partners, arguments, limit_s):
        return self.run_on(node, ["beside", *arguments], limit_s, [each.name for each in partners[:2]])


class _Mortal(Dataset):
    def __init__(self, cluster):
        super().__init__(cluster.site.folder)
        self._cluster = cluster

    def write(self, path, content, is_durable=True):
        if path.startswith(FOLDER):
            self._cluster.effect()
        super().write(path, content, is_durable)
