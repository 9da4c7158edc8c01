"""A made-up fleet that is measured day by day, into a real dataset."""

from datetime import UTC, datetime, timedelta

import numpy as np

from orchestrator.plan.overrides import Overrides
from orchestrator.state import accepting, deciding
from orchestrator.state.now import MAX_AGE_S, fleet_status, remember
from orchestrator.store.dataset import Dataset
from tests.judge import fleets


class Fleet:
    """Its day 0 is `days_ago` before today. A card's id is GPU-<host>-<index> until it is swapped."""

    def __init__(self, folder, hosts=6, per_host=4, days_ago=40):
        self.folder, self.dataset = folder, Dataset(str(folder))
        self.hosts = [f"gpu{n:03}" for n in range(1, hosts + 1)]
        self.cards = {(host, index): f"GPU-{host}-{index}" for host in self.hosts for index in range(per_host)}
        self.speed, self.more = {}, {}  # by card
        self.driver, self.driver_speed = "570.1", 1.0
        self.start, self.day = datetime.now(UTC) - timedelta(days=days_ago), 0
        self._random, self._runs = np.random.default_rng(0), 0

    @property
    def now(self):
        return self.start + timedelta(days=self.day, minutes=self._runs)

    def run(self, hosts=None, cards=None):
        def measured(card):
            rate = 790 * self.speed.get(card, 1) * self.driver_speed * self._random.normal(1, 0.002)
            return {"family": "gemm", "case_name": fleets.BURST, "value": rate, "unit": "TFLOP/s"} | self.more.get(
                card, {}
            )

        return self.store(hosts, measured, cards)

    def check(self, hosts=None, **found):
        passed = {"family": "health", "case_name": "gpu", "value": np.nan, "unit": None}
        return self.store(hosts, lambda card: passed | found)

    def store(self, hosts, outcome, cards=None):
        self._runs += 1
        run = {"run_id": f"night-{self.day:02}-{self._runs:02}", "measured_at": self.now, "status": "ok", "message": ""}
        run |= {"accelerator": "H100-SXM", "device_kind": "cuda", "driver_version": self.driver}
        rows = [
            run | {"host": host, "device_id": card, "device_index": index, "serial": f"S{card[4:]}"} | outcome(card)
            for (host, index), card in self.cards.items()
            if host in (hosts or self.hosts) and card in (cards or [card])
        ]
        fleets.store(self.folder, rows)
        return run["run_id"]

    def status(self, max_age=None, expect=None, **thresholds):
        max_age_s = max_age.total_seconds() if max_age else MAX_AGE_S
        return fleet_status(self.dataset, (), max_age_s, Overrides(thresholds, expect), self.now.timestamp())

    def troubles(self, **options):
        return {host.host: host.verdict for host in self.status(**options).hosts if host.verdict != "pass"}

    def memory(self):
        return remember(self.dataset, self.now.timestamp())

    def ack(self, target, days=30, kind=None, expect=None):
        until = (self.now + timedelta(days=days)).timestamp()
        return deciding.acknowledge(self.memory(), target, "known", kind, until, Overrides(expect=expect))

    def resolve(self, target, kind=None):
        return deciding.resolve(self.memory(), target, "repaired", kind, Overrides())

    def accept(self, **options):
        return accepting.accept(self.memory(), "on purpose", **options)
