"""What the fleet's page shows: one run's audit, or the fleet now with the runs that have its latest rates."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from orchestrator.incidents.fleet import Fleet
from orchestrator.incidents.verdicts import Audit
from orchestrator.judge.run import JudgedRun, judge_run
from orchestrator.model import Device
from orchestrator.plan.overrides import Overrides
from orchestrator.state.now import fleet_now, status_of
from orchestrator.state.review import Review
from orchestrator.store.runs import Catalog

MAX_EARLIER_RUNS = 8  # each costs an audit


@dataclass(frozen=True)
class Overview:
    review: Review
    verdicts: Audit  # the fleet's status, or else the run's
    fleet: Fleet | None = None
    earlier: Iterable[JudgedRun] = ()  # the latest first. Each is judged when it is asked for

    def identities(self) -> dict[tuple[str, str], Device]:
        """By host and id. The fleet's include the cards that have been taken out."""
        if not self.fleet:
            return {(seen.host, d.device_id): d for seen in self.review.observations for d in seen.inventory.devices}
        hosts = self.fleet.hosts.values()
        return {(host.name, card.device.device_id): card.device for host in hosts for card in host.roster.all_cards}


def overview_now(review: Review, overrides: Overrides) -> Overview:
    fleet = fleet_now(review.memory, overrides)
    return Overview(review, status_of(review.memory, fleet), fleet, _earlier(review, fleet, overrides))


def _earlier(review: Review, fleet: Fleet, overrides: Overrides) -> Iterator[JudgedRun]:
    """The latest run may have been of one host, or of one family."""
    last_runs = {
        (host.name, headline.family, device.device_id): seen.run_id
        for host in fleet.hosts.values()
        for seen in host.log
        for headline in seen.headlines
        for device, value in zip(seen.inventory.devices, headline.values, strict=True)
        if value is not None and device.device_id in host.roster.cards
    }
    sizes = Counter(run_id for run_id in last_runs.values() if run_id != review.audit.run_id)
    if wanted := dict(sizes.most_common(MAX_EARLIER_RUNS)):
        catalog = Catalog(review.memory.dataset)
        for run in (run for run in reversed(catalog.runs) if run.run_id in wanted):
            yield judge_run(catalog, run, overrides, review.memory.acceptances)
