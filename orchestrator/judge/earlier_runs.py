"""Chooses the earlier runs that an audit reads, so that its cost does not grow with the dataset."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta

from orchestrator.groups import grouped
from orchestrator.model import Decision
from orchestrator.store.runs import Run

# The oldest runs of a device are always read, so that one which stays slow does not become its own normal.
MAX_OLDEST, MAX_RECENT = 3, 30
READ_BUDGET = 3000  # of what one family measured on one host in one run: a few seconds in all
# A model that is in fewer hosts of a run is also set against other hosts, as they were lately.
FEW_HOSTS, STORED_PEERS, LATELY = 4, 8, timedelta(days=90)

Cases = frozenset[tuple[str, str]]  # families and case names
Chosen = dict[Run, set[str]]  # the hosts to read of each run


def own_pasts(earlier: Sequence[Run], current: Run, cases: Cases, hosts: Collection[str]) -> Chosen:
    """For each device of these hosts and each case, its oldest and its latest runs. Fewer hosts get more runs."""
    affordable = READ_BUDGET // max(len(hosts) * len(current.families), 1)
    oldest = min(max(affordable // 2, 1), MAX_OLDEST)
    recent = min(max(affordable - oldest, 1), MAX_RECENT)
    devices = [device for device, host in current.hosts.items() if host in hosts]
    chosen: Chosen = defaultdict(set)
    for runs, quota in ((earlier, oldest), (earlier[::-1], recent)):
        # Devices that still lack the same runs are followed together.
        waiting = [(devices, Counter(dict.fromkeys(cases, quota)))]
        for run in runs:
            still = []
            for alike, lacking in waiting:
                for covered, own in _by_cases(run, alike, cases).items():
                    if useful := covered & lacking.keys():
                        chosen[run].update(run.hosts[device] for device in own)
                    if rest := lacking - Counter(useful):
                        still.append((own, rest))
            waiting = still
    return chosen


def stored_peers(earlier: Sequence[Run], current: Run) -> Chosen:
    chosen: Chosen = defaultdict(set)
    lately = [run for run in reversed(earlier) if current.ordered_at - run.ordered_at <= LATELY]
    few = {model for model, hosts in _hosts_by_model(current).items() if len(hosts) < FEW_HOSTS}
    hosts_by_model = functools.cache(_hosts_by_model)
    for model, family in itertools.product(few, current.families):
        met = set(current.hosts.values())
        enough = len(met) + STORED_PEERS
        for run in lately:
            if len(met) >= enough:
                break
            if family in run.families and (others := sorted(hosts_by_model(run)[model] - met)[:STORED_PEERS]):
                chosen[run].update(others)
                met.update(others)
    return chosen


def accepted(runs: Sequence[Run], acceptances: Sequence[Decision]) -> Chosen:
    """An accepted run is always read, and is its own past too."""
    chosen: Chosen = defaultdict(set)
    for run, acceptance in itertools.product(runs, acceptances):
        if run.run_id in acceptance.runs:
            chosen[run].update(host for host, _ in acceptance.runs[run.run_id])
    return chosen


def joined(*choices: Chosen) -> Chosen:
    together: Chosen = defaultdict(set)
    for chosen in choices:
        for run, hosts in chosen.items():
            together[run] |= hosts
    return together


def _hosts_by_model(run: Run) -> dict[str, set[str]]:
    hosts = defaultdict(set)
    for device in run.record.devices.values():
        hosts[device["accelerator"]].add(device["host"])
    return hosts


def _by_cases(run: Run, devices: Sequence[str], cases: Cases) -> dict[Cases, list[str]]:
    """The devices, by which of the cases the run set out to measure on each."""
    if not run.manifest:
        covered = frozenset(case for case in cases if case[0] in run.families)
        return grouped(devices, lambda device: covered if device in run.hosts else frozenset())
    planned = [cases & {(f, name) for f, names in each.items() for name in names} for each in run.manifest.worklists]
    known = run.manifest.devices
    return grouped(devices, lambda device: planned[known[device]["worklist"]] if device in known else frozenset())
