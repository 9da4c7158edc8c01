"""Judges error counters by how much they grew. A healthy part's lifetime totals are seldom zero."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.causes import EVENTS_TO_FAIL, Cause, cause
from orchestrator.model import DAY_S, Ending
from tasks.spec import Fault

MINUTE_S, HOUR_S = 60, 3600
_KEPT_S = 7 * DAY_S  # the longest period of a limit

ACCELERATING = cause(
    "errors-accelerating", "warn", "inspect", Ending.QUIET_DAY, "its corrected errors come faster each day"
)
_CORRECTIONS = {"ecc_corrected", "memory_corrected", "pcie_replays", "aer_correctable", "xgmi_corrected"}
_CORRECTIONS |= {"symbol_error", "link_error_recovery", "nvlink_crc_errors", "nvlink_replays"}
# A host has hundreds of such counters, and each is judged all year. With less, chance alone would warn of some.
_DEVIATIONS = 5.5

Hours = Sequence[tuple[float, int]]  # when each began, and by how much a counter rose in it
Rises = Mapping[str, Mapping[str, Hours]]  # by part, then by name


@dataclass(frozen=True)
class Counters:
    """A host's error counters, which is all that a later reading needs of an earlier one."""

    read_at: float
    boot_id: str
    values: Mapping[str, Mapping[str, int]]  # by part, then by name
    rises: Rises = field(default_factory=dict)  # in the last week. Only `watch` looks often enough to know them

    def as_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def of(cls, content: bytes) -> "Counters | None":
        """None if it is damaged."""
        try:
            stored = json.loads(content)
            values = {part: {name: int(n) for name, n in own.items()} for part, own in stored["values"].items()}
            rises = {
                part: {name: [(float(at), int(n)) for at, n in hours] for name, hours in own.items()}
                for part, own in stored.get("rises", {}).items()
            }
            return cls(float(stored["read_at"]), stored["boot_id"], values, rises)
        except (ValueError, TypeError, KeyError, AttributeError):
            return None


@dataclass(frozen=True)
class Limit:
    cause: Cause
    most: int = 0  # in each period; a shorter time is allowed as many, so that one error is never taken for a rate
    period_s: float = 1
    bits: int | None = None  # where the counter stops at its ceiling


@dataclass(frozen=True)
class Growth:
    elapsed_s: float = 0
    by_part: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    now: Counters = field(default_factory=lambda: Counters(0, "", {}))
    earlier: Rises = field(default_factory=dict)

    def faults(self, limits: Mapping[str, Limit], part: str, where: str = "") -> Iterator[Fault]:
        """A counter of one of a part's links is called `name/link`."""
        for name, rise in self.by_part.get(part, {}).items():
            kind, _, link = name.partition("/")
            if rise <= 0 or not (limit := limits.get(kind)):
                continue
            place = f"link {link}" if link else where
            counter = f"{kind} of {place}" if place else kind
            days = max(math.ceil((self.elapsed_s - HOUR_S) / DAY_S), 1)  # a daily look may come a little late
            in_one_day = math.ceil(rise / days)  # at the least
            total = self.now.values[part][name]
            occurrence = f"{self.now.boot_id[:8]}/{name}:{total - in_one_day}-{total}"
            hours = [*self.earlier.get(part, {}).get(name, ()), (self.now.read_at - self.elapsed_s, rise)]
            if excess := self._excess(limit, rise, hours):
                events = in_one_day if limit.cause.counts_events else 0
                yield limit.cause.fault(f"{counter} rose by {excess}", part, events, place, occurrence=occurrence)
            elif kind in _CORRECTIONS and (daily := self._accelerating(hours)):
                evidence = f"{counter} rose by {daily} in the last three days"
                yield ACCELERATING.fault(evidence, part, 0, place, occurrence=occurrence)

    def _excess(self, limit: Limit, rise: int, hours: Hours) -> str | None:
        """Looks that come every minute must together find what one look after the limit's whole period would."""
        if rise > limit.most * max(self.elapsed_s / limit.period_s, 1):
            return f"{rise:,} in {self.elapsed_s:,.1f} s"
        in_period = [(at, n) for at, n in hours if at >= self.now.read_at - limit.period_s]
        if (total := sum(n for _, n in in_period)) > limit.most:
            return f"{total:,} in {self.now.read_at - in_period[0][0]:,.0f} s"
        return None

    def _accelerating(self, hours: Hours) -> str | None:
        """All three days must have been watched."""
        if self.now.read_at - hours[0][0] < 3 * DAY_S:
            return None
        first, second, last = (
            sum(n for at, n in hours if (self.now.read_at - at) // DAY_S == days_ago) for days_ago in (2, 1, 0)
        )
        return f"{first:,}, {second:,} and {last:,}" if is_accelerating(first, second, last) else None


def is_accelerating(first: int, second: int, last: int) -> bool:
    """Whether three days' errors have doubled twice running, beyond the noise of counting.

    At a steady rate each error falls on the last day with a chance of a third, so that day's count is binomial.
    """
    total = first + second + last
    is_beyond_noise = last - total / 3 >= _DEVIATIONS * math.sqrt(total * 1 / 3 * 2 / 3)
    return first > 0 and second >= 2 * first and last >= 2 * second and is_beyond_noise


def events_in(occurrence: str) -> list[tuple[str, int]]:
    """The last few steps of each counter whose rise it names."""
    rises = re.findall(r"(\S+):(\d+)-(\d+)", occurrence)
    return [(name, step) for name, start, end in rises for step in range(int(start), int(end))[-EVENTS_TO_FAIL:]]


def growth_between(before: Counters | None, now: Counters) -> Growth:
    if before is None or before.boot_id != now.boot_id:
        return Growth()
    rises = {
        part: {name: value - earlier[name] for name, value in values.items() if name in earlier}
        for part, values in now.values.items()
        if (earlier := before.values.get(part))
    }
    return Growth(max(now.read_at - before.read_at, 0), rises, now, before.rises)


def with_rises(before: Counters | None, now: Counters) -> Counters:
    """With those that the earlier reading knew, and those since. After a long gap, nobody knows when a counter rose."""
    growth = growth_between(before, now)
    rises: dict[str, dict[str, list[tuple[float, int]]]] = {}
    for part, own in growth.earlier.items():
        for name, earlier in own.items():
            if recent := [(at, n) for at, n in earlier if 0 <= now.read_at - at < _KEPT_S]:
                rises.setdefault(part, {})[name] = recent
    since = now.read_at - growth.elapsed_s
    for part, grown in growth.by_part.items() if growth.elapsed_s <= HOUR_S else ():
        for name in (name for name, rise in grown.items() if rise > 0):
            hours = rises.setdefault(part, {}).setdefault(name, [])
            at, count = hours.pop() if hours and now.read_at - hours[-1][0] < HOUR_S else (since, 0)
            hours.append((at, count + grown[name]))
    return Counters(now.read_at, now.boot_id, now.values, rises)
