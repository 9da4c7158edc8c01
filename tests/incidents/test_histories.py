"""Random histories of a small site, held against a ledger that knows the true order of things.

FLEETMARK_HISTORIES=200 tries more of them.
"""

import os
import random
import shutil
from dataclasses import dataclass

import pytest

from orchestrator.errors import UsageError
from orchestrator.state.compacting import compact
from orchestrator.state.now import fleet_status
from orchestrator.store.dataset import Dataset
from tests.incidents.site import DAY, HOUR, RAILS, Run, Site

STEPS = 45


@dataclass(frozen=True)
class Sighting:
    """A part was seen to have a fault of some kind, or to be free of it. A part is a card, a rail or a slot."""

    host: str
    part: object
    kind: str
    at: float
    is_fault: bool


class Ledger:
    """What has been stored, by the true clock."""

    def __init__(self):
        self.sightings, self.resolved, self.accepted, self.successors = [], {}, set(), {}

    def owed(self, host):
        """The failures that lack the evidence which ends them."""
        faults = (each for each in self.sightings if each.is_fault and each.host == host)
        return [each for each in faults if each.at > self.resolved.get(host, 0) and not self._has_ended(each)]

    def _has_ended(self, fault):
        passes = [each for each in self.sightings if not each.is_fault and each.host == fault.host]
        later = [each for each in passes if each.kind == fault.kind and each.at >= fault.at]
        if any(each.part in self.successors.get(fault.part, ()) for each in later):
            return True
        if fault.kind == "wrong":
            return False
        if fault.kind == "slow" and fault.part in self.accepted:
            return True
        return any(each.part == fault.part and each.at >= fault.at + DAY * (fault.kind == "drops") for each in later)


class Story:
    def __init__(self, site, seed):
        self.site, self.random, self.ledger = site, random.Random(seed), Ledger()
        self.has_overlaps, self.has_wrong_clocks = seed % 3 > 0, seed % 3 == 2
        self.host_at_rest = site.hosts[-1]  # nothing ever goes wrong with it
        self.going_on, self._seen_events = [], set()

    def step(self):
        weights = {self.spoil: 5, self.mend: 4, self.check: 7, self.run: 2, self.decide: 2, self.wait: 2}
        weights |= {self.compact: 0.5, self.overlap: 4 * self.has_overlaps, self.set_clock: 1.5 * self.has_wrong_clocks}
        (action,) = self.random.choices(list(weights), list(weights.values()))
        action(self.random.choice(self.site.hosts[:-1]))

    def spoil(self, host):
        site, card = self.site, self.random.choice(self.site.cards[host])
        match self.random.choice(["slow", "wrong", "xid", "rail", "drops"]):
            case "slow":
                site.speed[card] = 0.7
            case "wrong":
                site.wrong.add(card)
            case "xid":
                site.wait(1)
                site.log(card)
            case "rail":
                site.rails_down[host] = {RAILS[1]}
            case "drops":
                site.drops[host] = 3

    def mend(self, host):
        site = self.site
        match self.random.choice(["all", "all", "reboot", "scroll", "swap"]):
            case "all":
                site.rails_down.pop(host, None)
                site.wrong.difference_update(site.cards[host])
                site.speed |= dict.fromkeys(site.cards[host], 1)
            case "reboot":
                site.reboot(host)
            case "scroll":
                site.logged = {card: event for card, event in site.logged.items() if card not in site.cards[host]}
            case "swap" if not self.going_on:
                old = site.cards[host][0]
                new = site.swap(host, 0)
                for card in [old, *(card for card, later in self.ledger.successors.items() if old in later)]:
                    self.ledger.successors.setdefault(card, set()).add(new)

    def wait(self, host):
        self.site.wait(self.random.choice([HOUR, HOUR, DAY + HOUR]))

    def set_clock(self, host):
        self.site.clocks[host] = self.random.choice([0, -2 * DAY, -HOUR, HOUR, 2 * DAY])

    def compact(self, host):
        compact(self.site.dataset)

    def check(self, host):
        is_active = self.random.random() < 0.3
        self.ledger.sightings += self.sightings(host, is_loaded=is_active, has_rates=False)
        checked, status = self.site.check(host, is_active), self.site.status()
        in_check, in_status = failures(checked, host), failures(status, host)
        assert in_check <= in_status
        assert self.going_on or in_check == in_status

    def run(self, host):
        hosts = self.random.choice([self.site.hosts, [host]])
        self.ledger.sightings += [each for name in hosts for each in self.sightings(name)]
        audit, status = self.site.run(hosts), self.site.status()
        assert all(failures(audit, name) <= failures(status, name, with_shared=True) for name in hosts)

    def overlap(self, host):
        """Takes a run one step on. Its rows may arrive long after they were measured, and it may be resumed."""
        if not self.going_on or (len(self.going_on) < 2 and self.random.random() < 0.2):
            clock = self.random.choice([0, 0, -HOUR, HOUR]) if self.has_wrong_clocks else 0
            self.going_on.append(self._steps_of(Run(self.site, clock=clock)))
        steps = self.random.choice(self.going_on)
        if next(steps, "ended") == "ended":
            self.going_on.remove(steps)

    def _steps_of(self, run):
        for hosts in (self.site.hosts[:2], self.site.hosts[2:]):
            seen = [each for name in hosts for each in self.sightings(name)]
            run.measure(hosts)
            yield
            run.store()
            self.ledger.sightings += seen
        run.finish()

    def decide(self, host):
        try:
            match self.random.choice(["ack", "resolve", "accept"]):
                case "ack":
                    self.site.ack(host)
                case "resolve":
                    self.site.resolve(host)
                    self.ledger.resolved[host] = self.site.now
                case "accept":
                    accepted = self.site.accept(hosts=[host]).runs.values()
                    self.ledger.accepted.update(card for devices in accepted for _, card in devices)
        except UsageError:  # there is nothing to decide on
            pass

    def sightings(self, host, is_loaded=True, has_rates=True):
        """What a look at the host is about to see."""
        site = self.site
        seen = [(RAILS[1], "rail", bool(site.rails_down.get(host))), (RAILS[0], "drops", host in site.drops)]
        for card in site.cards[host]:
            if card in site.logged and (card, site.logged[card]) not in self._seen_events:
                self._seen_events.add((card, site.logged[card]))
                seen.append((card, "xid", True))
            if is_loaded:
                seen.append((card, "wrong", card in site.wrong))
            if is_loaded and card not in site.wrong:
                seen.append((card, "xid", False))
            if has_rates and card not in site.wrong:
                seen.append((card, "slow", site.speed.get(card, 1) < 1))
        return [Sighting(host, part, kind, site.now, is_fault) for part, kind, is_fault in seen]

    def hold_against_the_ledger(self):
        status = self.site.status(max_age_s=365 * DAY)
        for host in (each.host for each in status.hosts):  # `accept` may have retired one
            if owed := self.ledger.owed(host):
                assert host not in status.hosts_to_undrain(), owed
                shown = (f for device in status.devices if device.host == host for f in device.findings)
                assert any(finding.verdict in ("fail", "untested") for finding in shown), owed
        assert not failures(status, self.host_at_rest, with_shared=True)

    def repair_everything(self):
        site = self.site
        for steps in self.going_on:
            list(steps)
        site.speed, site.wrong, site.rails_down, site.drops, site.clocks = {}, set(), {}, {}, {}
        site.wait(4 * DAY)
        for host in site.hosts:
            site.reboot(host)
            site.check(host)
        site.run()
        site.run()  # the first one reports a swap
        left = [(device.host, finding.action) for device in site.status().devices for finding in device.findings]
        assert {action for _, action in left} <= {"replace"}
        for host in dict(left):
            site.resolve(host)


def failures(audit, host, with_shared=False):
    """The ids of the incidents that keep the host out of service."""
    shown = (finding for device in audit.devices if device.host == host for finding in device.findings)
    own = (f for f in shown if f.drains() and not f.acknowledged and (with_shared or f.scope != "fleet"))
    return {incident.id for finding in own for incident in finding.incidents}


def verdicts_without(folder, name):
    """Of a copy of the dataset that lacks one of its folders."""
    copy = folder.with_name(f"without{name}")
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(name))
    status = fleet_status(Dataset(str(copy)), max_age_s=365 * DAY)
    shutil.rmtree(copy)
    return {d.device_id: (d.verdict, sorted(f.cause or f.kind for f in d.findings)) for d in status.devices}


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLEETMARK_HISTORIES", 3))))
def test_the_commands_agree_and_no_host_returns_without_its_evidence(tmp_path, monkeypatch, seed):
    site = Site(tmp_path / "results", monkeypatch, hosts=5)
    story = Story(site, seed)
    site.run()
    for _ in range(STEPS):
        story.step()
        story.hold_against_the_ledger()

    whole = verdicts_without(site.folder, "nothing")
    assert verdicts_without(site.folder, "_cache") == whole
    if not story.has_overlaps:  # else only the logs know the order
        assert verdicts_without(site.folder, "_events") == whole

    story.repair_everything()
    assert site.troubles() == {}
