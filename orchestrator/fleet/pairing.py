"""Which hosts to test together, and which of them a bad pair counts against. Pure functions."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

Pair = tuple[str, str]


@dataclass(frozen=True)
class Trial:
    pair: Pair
    rate: float | None  # None if it failed
    absent: frozenset[str] = frozenset()  # hosts that could not take part; such a trial says nothing of the other

    def partner_of(self, host: str) -> str:
        return self.pair[self.pair[0] == host]


def good_trials(trials: Sequence[Trial], slow_below: float) -> list[Trial]:
    """Measured against the upper quartile, since one bad host spoils two of the three pairs of a small fleet."""
    rates = sorted(trial.rate for trial in trials if trial.rate)
    usual = rates[math.ceil(0.75 * (len(rates) - 1))] if rates else 0
    return [trial for trial in trials if trial.rate and trial.rate >= slow_below * usual]


def good_hosts(trials: Sequence[Trial], slow_below: float) -> set[str]:
    return {host for trial in good_trials(trials, slow_below) for host in trial.pair}


def next_round(hosts: Sequence[str], trials: Sequence[Trial], slow_below: float) -> list[Pair]:
    """Pairs that can run side by side; none when every host is either cleared or shown to be at fault."""
    absent = {host for trial in trials for host in trial.absent}
    hosts = [host for host in hosts if host not in absent]
    partners = defaultdict(set)
    for trial in (trial for trial in trials if not trial.absent):
        for host in trial.pair:
            partners[host].add(trial.partner_of(host))
    if len(hosts) == 3:  # only the third pair can show that the other two are slow
        return [pair for pair in combinations(hosts, 2) if pair[1] not in partners[pair[0]]][:1]

    good = good_hosts(trials, slow_below) - absent
    if not good:  # the first round; or every pair has failed, and each host gets one other partner
        open_hosts = [host for host in hosts if len(partners[host]) < 2]
        fewest_first = sorted(hosts, key=lambda host: len(partners[host]))
        return _match(sorted(open_hosts, key=fewest_first.index), fewest_first, partners)
    unsettled = [host for host in hosts if host not in good and not (len(partners[host]) > 1 and partners[host] & good)]
    return _match(unsettled, [host for host in hosts if host in good], partners)


def _match(seekers: Sequence[str], candidates: Sequence[str], partners: dict[str, set[str]]) -> list[Pair]:
    taken: set[str] = set()
    pairs = []
    for host in seekers:
        free = (other for other in candidates if other != host and other not in taken and other not in partners[host])
        if host not in taken and (other := next(free, None)):
            pairs.append((host, other))
            taken |= {host, other}
    return pairs


def is_bystander(host: str, trial: Trial, good: Collection[str]) -> bool:
    """Whether a bad trial is its partner's doing: this host did well with another, and the partner with none."""
    return host in good and trial.partner_of(host) not in good
