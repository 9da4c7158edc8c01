"""A made-up site with a clock of its own. Only the reading of its hardware is faked."""

import json
import time
from dataclasses import replace
from datetime import UTC, datetime

from orchestrator.causes import CAUSES
from orchestrator.host_check.host_incidents import HostIncidents, recall
from orchestrator.host_check.unjudged_runs import catch_up
from orchestrator.incidents import views
from orchestrator.judge.observations import observe_check
from orchestrator.plan.overrides import Overrides
from orchestrator.state import accepting, deciding
from orchestrator.state.now import fleet_status, remember
from orchestrator.state.review import review_run
from orchestrator.store import manifest, parquet
from orchestrator.store.dataset import Dataset
from orchestrator.store.outcome import Outcome

HOUR, DAY = 3600, 86_400
GEMM = {"family": "gemm", "case_name": "bf16-8192x8192x8192-burst", "unit": "TFLOP/s"}
RAILS = [f"mlx5_{number}" for number in range(4)]


class Site:
    def __init__(self, folder, monkeypatch, hosts=4, per_host=2):
        self.folder, self.dataset = folder, Dataset(str(folder))
        self.now, self._skew = datetime(2026, 3, 1, tzinfo=UTC).timestamp(), 0
        monkeypatch.setattr(time, "time", lambda: self.now + self._skew)
        self.hosts = [f"gpu{number}" for number in range(1, hosts + 1)]
        self.cards = {host: [f"GPU-{host}-{index}" for index in range(per_host)] for host in self.hosts}
        self.speed, self.wrong, self.driver = {}, set(), "570.1"  # by card
        self.logged = {}  # an Xid and its time, by card
        self.rails_down, self.drops, self.clocks, self.boots = {}, {}, {}, {}  # by host
        self._made = 0

    def wait(self, seconds):
        self.now += seconds

    def log(self, card, xid=79):
        self.logged[card] = xid, self.now

    def reboot(self, host):
        self.boots[host] = self.boots.get(host, 0) + 1
        self.logged = {card: event for card, event in self.logged.items() if card not in self.cards[host]}

    def swap(self, host, index):
        self.reboot(host)
        self.cards[host][index] = self.new_id("GPU-new")
        return self.cards[host][index]

    def new_id(self, prefix):
        self._made += 1
        return f"{prefix}-{self._made:04}"

    def check(self, host, active=False):
        """As `check --results` on that host, by its own clock."""
        self.wait(60)
        self._skew, run_id = self.clocks.get(host, 0), self.new_id("check")
        recalled, began_at = recall(self.dataset, host), time.time()
        rows = self.health_rows(host) + (self._self_tests(host) if active else [])
        rows = stamped(rows, run_id, began_at + 1)
        remembered = HostIncidents(
            self.dataset,
            observe_check(rows, began_at=began_at),
            recalled.follows,
            catch_up(self.dataset, host).unstored,
        )
        remembered.store(rows, replace(self.new_record(run_id, began_at, "check", [host]), finished=True), None)
        self._skew = 0
        self.wait(60)
        return views.of_check(remembered.fleet, host, run_id)

    def run(self, hosts=None):
        """As `run`: its audit."""
        run = Run(self, hosts)
        run.measure()
        run.store()
        return run.finish()

    def audit(self, run_id=None):
        return review_run(self.dataset, run_id, Overrides()).audit

    def status(self, **options):
        return fleet_status(self.dataset, **options)

    def troubles(self):
        return {host.host: host.verdict for host in self.status().hosts if host.verdict != "pass"}

    def ack(self, target):
        self.wait(60)
        return deciding.acknowledge(remember(self.dataset), target, "known", None, None, Overrides())

    def resolve(self, target, kind=None):
        self.wait(60)
        return deciding.resolve(remember(self.dataset), target, "repaired", kind, Overrides())

    def accept(self, **chosen):
        self.wait(60)
        return accepting.accept(remember(self.dataset), "on purpose", **chosen)

    def new_record(self, run_id, at, preset, hosts):
        plan = {"preset": preset, "families": [], "hosts": hosts, "tags": {}}
        record = manifest.Manifest(run_id, datetime.fromtimestamp(at, UTC).isoformat(), plan)
        for host in hosts or self.hosts:
            for index, card in enumerate(self.cards[host]):
                record.expect(host, "H100-SXM", card, index, {})
        return record

    def health_rows(self, host):
        boot, down = f"boot-{self.boots.get(host, 0)}", sorted(self.rails_down.get(host, ()))
        own = {"host": host, "device_id": f"{host}:host", "subject": "host", "family": "health", "status": "ok"}
        ports = own | {"case_name": "ports", "rails": len(RAILS), "rails_down": ",".join(down)}
        ports |= {"active_ports": len(RAILS) - len(down), "port_gbit_per_s": 400.0}
        faults = [CAUSES["port-down"].fault("it is DOWN", name) for name in down if 2 * len(down) < len(RAILS)]
        if drops := self.drops.pop(host, 0):
            faults.append(CAUSES["port-flapping"].fault(f"link_downed grew by {drops}", RAILS[0], drops))
        rows = [own | {"case_name": "kernel-log", "details": json.dumps({"boot_id": boot, "restarted": []})}]
        rows += [ports | stated(fault) for fault in faults] or [ports]
        for index, card in enumerate(self.card_rows(host)):
            rows.append(card | {"family": "health", "case_name": "gpu"})
            rows.append(card | {"family": "health", "case_name": "kernel-log"})
            if event := self.logged.get(card["device_id"]):
                fault = CAUSES[f"xid-{event[0]}"].fault("a line", f"GPU {index}", occurrence=f"{boot} {event[1]}")
                rows[-1] |= stated(fault) | {"during_run": False}
        return rows

    def card_rows(self, host):
        shared = {"host": host, "device_kind": "cuda", "driver_version": self.driver, "status": "ok"}
        return [shared | {"device_id": card, "device_index": index} for index, card in enumerate(self.cards[host])]

    def rate_rows(self, host):
        wrong = {"status": "wrong", "message": "the product differs"}
        return [
            card | GEMM | (wrong if name in self.wrong else {"value": 790.0 * self.speed.get(name, 1)})
            for name, card in zip(self.cards[host], self.card_rows(host), strict=True)
        ]

    def _self_tests(self, host):
        return [
            card
            | {"family": "health", "case_name": "self-test"}
            | (stated(CAUSES["wrong-result"].fault("SM 3 differs")) if card["device_id"] in self.wrong else {})
            for card in self.card_rows(host)
        ]


class Run:
    """One that other things may happen during. Its rows bear the time of its driver."""

    def __init__(self, site, hosts=None, clock=0):
        site.wait(60)
        self.site, self.hosts, self.clock, self.rows = site, hosts or site.hosts, clock, []
        self.record = site.new_record(site.new_id("run"), site.now + clock, "quick", hosts or [])
        self.began_at = site.now + clock
        manifest.save(site.dataset, self.record)

    def measure(self, hosts=None):
        self.site.wait(60)
        for host in hosts or self.hosts:
            rows = self.site.health_rows(host) + self.site.rate_rows(host)
            self.rows += stamped(rows, self.record.run_id, self.site.now + self.clock)
        self.site.wait(60)

    def store(self):
        parquet.append(self.site.dataset, self.rows)
        self.rows = []

    def finish(self):
        manifest.save(self.site.dataset, replace(self.record, finished=True))
        self.site._skew = self.clock
        audit = review_run(self.site.dataset, self.record.run_id, Overrides(), self.began_at).audit
        self.site._skew = 0
        return audit


def stamped(rows, run_id, at):
    shared = {"run_id": run_id, "measured_at": datetime.fromtimestamp(at, UTC), "accelerator": "H100-SXM"}
    return [row | shared | {"attempt": 1, "withheld_devices": 0, "message": row.get("message")} for row in rows]


def stated(fault):
    return Outcome.of_fault(fault).columns()


def findings(audit, host):
    """The verdict and the cause of each, once."""
    found = (finding for device in audit.devices if device.host == host for finding in device.findings)
    return sorted({(finding.verdict, finding.cause or finding.kind) for finding in found})
