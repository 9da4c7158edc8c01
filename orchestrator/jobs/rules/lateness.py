"""Finds in the dumps a straggler: a rank that comes late to its collectives, and itself waits for nobody."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from orchestrator.groups import grouped
from orchestrator.jobs.causes import STRAGGLER
from orchestrator.jobs.diagnosis import Diagnosis, Process, Suspect, capitalized, ranks_named
from orchestrator.jobs.read.dumps import Dump
from orchestrator.jobs.rules.groups import Group, column_of, needs_everyone

LEAST_COST = 0.03  # of the job's time
_LEAST_LATE_S = 0.003  # clocks that NTP keeps differ by less
_DEPTH, _LEAST_COLLECTIVES = 2000, 8  # of a group
_SPANS, _LEAST_SPANS, _STEADY = 12, 5, 0.85  # the rank must cost time in nearly all of the latest spans


class _LinedUp(NamedTuple):
    """The collectives that all of a group's dumps have, with a line for each dump."""

    dumps: list[Dump]
    rows: np.ndarray
    at: np.ndarray


class _Clocks(NamedTuple):
    """Of a group's members."""

    ranks: list[int]
    offsets: np.ndarray
    is_proved: np.ndarray
    is_binding: bool  # they come from collectives that no member can leave before all have come


@dataclass
class _Times:
    """By group, a rank's seconds in each span of its dump."""

    late: dict[str, np.ndarray] = field(default_factory=dict)  # after its peers, less what it waited for them
    waited: dict[str, np.ndarray] = field(default_factory=dict)
    usual_late_s: dict[str, float] = field(default_factory=dict)
    lingered: dict[str, float] = field(default_factory=dict)  # in all, after the other members had gone on


def stragglers(dumps: Mapping[int, Dump], groups: Mapping[str, Group], ranks: set[int]) -> Diagnosis:
    """It has no suspects if none is found."""
    offsets = _corrections(groups)
    found, evidence = _late_ranks(dumps, groups, offsets), []
    if found and not any(dump.is_gloo for dump in dumps.values()):
        likely = {name: _likely_offsets(lined_up) for name, group in groups.items() if (lined_up := _lined_up(group))}
        found = {rank: found[rank] for rank in found.keys() & _late_ranks(dumps, groups, likely).keys()}
    if any(own.any() for own in offsets.values()):
        evidence.append("The hosts' clocks differ, and correcting them can hide a straggler.")
    if last_stage := _last_stage(set(found), groups, max(dumps, default=0)):
        evidence.append(f"{capitalized(ranks_named(last_stage))} come late together, as a pipeline's last stage does.")
    suspects, unseen = [], set[int]()
    for rank in sorted(found.keys() - last_stage):
        group, late_s = found[rank]
        detail = f"it usually comes {1000 * late_s:,.0f} ms after them to the collectives of {group.title}"
        code = dumps[rank].code.get(group.rows[rank][-1], "")
        suspects.append(Suspect(Process(rank), STRAGGLER, f"{detail}, and seldom waits", code))
        unseen |= _unseen_partners(dumps[rank], groups, ranks - dumps.keys() or {len(ranks)})
    detail = "it left no dump, and a rank that comes late may be waiting for it"
    suspects += [Suspect(Process(rank), STRAGGLER, detail) for rank in sorted(unseen)]
    has_hidden_waits = any(dump.with_hidden_p2p for dump in dumps.values())
    if has_hidden_waits:
        evidence.append("gloo records no sends, so a wait for another stage of a pipeline does not show.")
    if not suspects:
        return Diagnosis("unknown", evidence=evidence)
    evidence.append("A host whose clock is ahead by less than a step can look the same.")
    everyone = [Process(rank) for rank in dumps]
    return Diagnosis("slow", suspects, everyone, evidence, is_one_of=has_hidden_waits or bool(unseen))


def _unseen_partners(dump: Dump, groups: Mapping[str, Group], without_dump: set[int]) -> set[int]:
    """The other members of the groups in which it alone has left a dump."""
    partners: set[int] = set()
    for group in (groups[name] for name in dump.groups if len(groups[name].dumps) == 1):
        partners |= without_dump if group.lacks_members else without_dump.intersection(group.members)
    return partners


def _late_ranks(
    dumps: Mapping[int, Dump], groups: Mapping[str, Group], offsets: Mapping[str, np.ndarray]
) -> dict[int, tuple[Group, float]]:
    """Each with the group that it holds up, and its usual delay."""
    work = {rank: _work_of(dump) for rank, dump in dumps.items()}
    times: dict[int, _Times] = defaultdict(_Times)
    for name in offsets:
        group, lined_up = groups[name], _lined_up(groups[name])
        are_alike = len({work[each.rank] for each in group.dumps}) == 1 and not group.dumps[0].with_hidden_p2p
        if lined_up and are_alike:  # the stages of a pipeline go on at different times by design
            for rank, seconds in _lingering(lined_up, offsets[name]).items():
                times[rank].lingered[name] = seconds
        for dump, rows, late, waited in _arrivals(lined_up, offsets[name], work) if lined_up else ():
            spans, own = rows * _SPANS // len(dump.operations), times[dump.rank]
            own.waited[name] = np.bincount(spans, waited, _SPANS)
            if late.any() and not any(name in each.with_hidden_p2p for each in (dump, group.dumps[0])):
                own.usual_late_s[name] = usual_s = _weighted_median(late)
                # Peers that are late by turns cancel out. One long wait, as for a checkpoint, makes up for little.
                own.late[name] = np.bincount(spans, late - np.minimum(waited, 2 * usual_s), _SPANS)
    held_up = {rank: _group_held_up(dumps[rank], own, groups) for rank, own in times.items()}
    return {rank: (groups[name], times[rank].usual_late_s[name]) for rank, name in held_up.items() if name is not None}


def _work_of(dump: Dump) -> frozenset[object]:
    """The same for the ranks of one stage of a pipeline."""
    used = np.unique(dump.operations["group"].astype("i8") << 32 | dump.operations["kind"]).tolist()
    work = set()
    for name, kind in ((dump.groups[each >> 32], dump.kinds[each & 0xFFFFFFFF]) for each in used):
        verb, _, peers = kind.replace("<-", "->").partition(" ")
        own, _, other = peers.partition("->")
        is_p2p = own.isdecimal() and other.isdecimal()
        work.add((dump.descriptions[name].rstrip("0123456789"), verb, is_p2p and int(own) < int(other)))
    return frozenset(work)


def _lined_up(group: Group) -> _LinedUp | None:
    dumps, table = group.aligned(_DEPTH)
    table = table[:, (table >= 0).all(axis=0)]
    is_enough = len(dumps) > 1 and table.shape[1] >= _LEAST_COLLECTIVES
    return _LinedUp(dumps, table, column_of("at", dumps, table)) if is_enough else None


def _corrections(groups: Mapping[str, Group]) -> dict[str, np.ndarray]:
    """By group. To be late in every step looks like a clock that is ahead, so clocks are trusted until they are
    proved wrong. Where most are, nothing keeps the hosts in time, and none is trusted."""
    found = {name: _clock_offsets(lined_up) for name, group in groups.items() if (lined_up := _lined_up(group))}
    wrong, compared = sum(c.is_proved.sum() for c in found.values()), sum(len(c.ranks) - 1 for c in found.values())
    offsets = {name: c.offsets * (c.is_proved | (2 * wrong > compared)) for name, c in found.items()}
    # A late member seems to end a broadcast late too, so the same clocks are better read in another group.
    for name in (name for name, clocks in found.items() if not clocks.is_binding):
        own = found[name].ranks
        if other := next((n for n, c in found.items() if c.is_binding and set(own) <= set(c.ranks)), None):
            offsets[name] = offsets[other][list(map(found[other].ranks.index, own))]
    return offsets


def _arrivals(
    lined_up: _LinedUp, offsets: np.ndarray, work: Mapping[int, object]
) -> Iterator[tuple[Dump, np.ndarray, np.ndarray, np.ndarray]]:
    """For each collective: its row, how long after its like the member came, and how long it waited for the last."""
    dumps, table, at = lined_up.dumps, lined_up.rows, lined_up.at - offsets[:, None]
    last = at.max(axis=0)
    for lines in grouped(range(len(dumps)), lambda line: work[dumps[line].rank]).values():
        usual = _usual(at[lines])
        for line in lines:
            yield dumps[line], table[line], np.maximum(at[line] - usual, 0), last - at[line]


def _usual(times: np.ndarray) -> np.ndarray:
    """Of each collective, the lower median of its members."""
    middle = (len(times) - 1) // 2
    return np.partition(times, middle, axis=0)[middle]


def _lingering(lined_up: _LinedUp, offsets: np.ndarray) -> dict[int, float]:
    """By rank, how much later than the usual member it went on from these collectives to its next."""
    dumps, table = lined_up.dumps, lined_up.rows[:, :-1]
    went_on = column_of("at", dumps, table + 1) - offsets[:, None]
    usual = _usual(went_on)
    return {dump.rank: float(seconds) for dump, seconds in zip(dumps, (went_on - usual).sum(axis=1), strict=True)}


def _clock_offsets(lined_up: _LinedUp) -> _Clocks:
    """Each member's, and whether it is proved: none finishes a collective before another has launched it. An offset
    is taken from the collectives whose end is known best, since all members finish together."""
    dumps, table, at = lined_up
    usual = int(np.argsort(at.mean(axis=1))[(len(dumps) - 1) // 2])
    usual_end, offsets, is_proved = _ends(dumps[usual], table[usual]), np.zeros(len(dumps)), np.zeros(len(dumps), bool)
    is_binding = np.array([needs_everyone(dumps[0].kind_of(row)) for row in table[0]])
    has_binding = is_binding.sum() >= _LEAST_COLLECTIVES
    is_binding |= not has_binding  # a broadcast's root may leave early, but not by much
    for line, dump in enumerate(dumps):
        end = _ends(dump, table[line])
        if (known := is_binding & np.isfinite(end) & np.isfinite(usual_end)).any():
            before_launch = np.maximum(at[line] - usual_end, at[usual] - end)[known]
            is_proved[line] = (before_launch > _LEAST_LATE_S / 3).mean() > 0.05
            taken = np.maximum(end - at[line], usual_end - at[usual])[known]
            within_s = np.quantile(taken, 0.1)
            if dump.is_gloo:  # its ends include the work that follows, where a delay may have begun after a few steps
                within_s = min(within_s, taken.min() + _LEAST_LATE_S)
            offsets[line] = np.median((end - usual_end)[known][taken <= within_s])
    return _Clocks([dump.rank for dump in dumps], offsets, is_proved, has_binding)


def _likely_offsets(lined_up: _LinedUp) -> np.ndarray:
    """NCCL's members finish together, and each notices at its next poll. Over many collectives the polls average
    out, which shows an error too small to prove."""
    ends = column_of("done_at", lined_up.dumps, lined_up.rows)
    ends = ends[:, np.isfinite(ends).all(axis=0)]
    if ends.shape[1] < _LEAST_COLLECTIVES:
        return np.zeros(len(ends))
    apart = ends - np.median(ends, axis=0)
    offsets, errors = apart.mean(axis=1), apart.std(axis=1) / np.sqrt(ends.shape[1])
    return offsets * (abs(offsets) > 2 * errors)


def _ends(dump: Dump, rows: np.ndarray) -> np.ndarray:
    """A time by which each had ended. gloo gives none, so it is the next launch. DDP launches its buckets without
    waiting, and has waited for one only when it launches it again."""
    own = dump.operations
    if not dump.is_gloo:
        return own["done_at"][rows]
    ahead = 1
    if dump.has_buckets:
        calls = own[["group", "kind", "size"]]
        ahead = int(np.diff(np.flatnonzero(calls == calls[-1]), prepend=0)[-1]) or 1
    return np.append(own["at"], np.full(ahead, np.nan))[rows + ahead]


def _weighted_median(late: np.ndarray) -> float:
    """Half of the lost time is in delays of at least this."""
    ordered = np.sort(late)
    return float(ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)])


def _group_held_up(dump: Dump, times: _Times, groups: Mapping[str, Group]) -> str | None:
    """A rank that is late only through another has first waited for that one, and for as long. A wait in which all
    its peers share does not make it late."""
    if not times.late:
        return None
    name = max(times.late, key=lambda name: times.late[name].sum())
    if len(times.lingered) == len(dump.groups) and max(times.lingered.values()) < times.late[name].sum() / 2:
        return None  # it comes from a collective that took longer for all its members
    at = dump.operations["at"]
    spans = np.arange(len(at)) * _SPANS // len(at)
    lengths = np.bincount(spans, np.diff(at, prepend=at[0]), _SPANS)
    others = [each for each in times.waited if each != name and not groups[name].is_within(groups[each])]
    own = times.late[name] - sum(times.waited[each] for each in others)
    costs = (own > np.maximum(LEAST_COST * lengths, _LEAST_LATE_S))[lengths > 0]
    is_steady = any(costs[first:].mean() >= _STEADY for first in range(len(costs) - _LEAST_SPANS + 1))
    return name if is_steady and times.usual_late_s[name] >= _LEAST_LATE_S else None


def _last_stage(late: set[int], groups: Mapping[str, Group], highest: int) -> set[int]:
    """The highest ranks, if they make up a whole group and are all late."""
    whole = (set(group.members) for group in groups.values() if highest in group.members and len(group.members) > 1)
    return max((members for members in whole if members <= late), key=len, default=set())
