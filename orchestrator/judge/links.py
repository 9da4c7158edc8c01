"""Pure: holds a bad link against the end that is at fault, or against the way between its ends."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.causes import Cause, cause
from orchestrator.judge.reasons import NETWORK
from orchestrator.judge.row_findings import STOPS, UNAVAILABLE, Flagged
from orchestrator.model import Ending, Finding, Part, is_of_fleet, source_of
from orchestrator.store.schema import Row
from orchestrator.words import some_of

_UNREACHABLE = cause(
    "unreachable",
    "fail",
    "inspect",
    Ending.READING,
    "no connection or a hang",
    "check this host's network: its cable, switch port, routes and firewall",
)
_FIREWALL = cause(
    "firewall",
    "fail",
    "fix-config",
    Ending.READING,
    "no two hosts could work together",
    "open TCP between them, on ports 20000 to 29999 and those that Linux hands out",
)
_UNSETTLED = cause(
    "link-unsettled",
    "untested",
    "retest",
    Ending.READING,
    "work with another host did not end",
    "run again with more hosts, and check the switches between these two",
)
_HUNG_ONCE = cause("hung-once", "warn", "none", Ending.READING, "a hang that did not repeat", "watch it in later runs")
_CANNOT_TELL = "this run cannot tell which end is at fault"


class End(NamedTuple):
    case: str
    host: str
    name: str  # its port; or within a host its device; empty for a host's network as a whole
    role: str = ""  # within a host, sending and receiving are told apart


def ends_of(row: Row) -> tuple[End, End]:
    """The near one first."""
    case, host = f"{row['family']} {row['case_name']}", row["host"]
    if row["is_network"]:
        return End(case, host, row["near"]), End(case, row["peer_host"] or "", row["peer_port"] or row["near"])
    far = row["peer_device_id"] or ""
    return End(case, host, row["device_id"], "from"), End(case, far and host, far, "to")


def is_of_either_end(row: Row, finding: Finding) -> bool:
    return finding.kind in ("slow", "wrong", "invalid", *STOPS) and row["subject"] == "link"


class _Stops:
    """With which partners each end of a link between hosts has finished, however slowly, and with which not."""

    def __init__(self, tried: Sequence[Row]) -> None:
        self.finished, self.stopped = defaultdict[End, set[End]](set), defaultdict[End, set[End]](set)
        self.crashed = {ends_of(row) for row in tried if row["status"] == "error"}
        self._hosts = defaultdict[str, set[str]](set)  # by case
        for row in tried:
            near, far = ends_of(row)
            partners = self.stopped if row["status"] in STOPS else self.finished
            partners[near].add(far)
            partners[far].add(near)
            self._hosts[near.case].update([near.host, far.host])
        self._finished_cases = {end.case for end in self.finished}
        self._cut_off = defaultdict[str, set[str]](set)  # by case: the hosts of ends that have finished with nobody
        for end in self.stopped.keys() - self.finished.keys():
            self._cut_off[end.case].add(end.host)

    def has_any_finished(self, end: End) -> bool:
        """Whether any pair has finished its case."""
        return end.case in self._finished_cases

    def is_sound(self, end: End) -> bool:
        return bool(self.finished[end])

    def is_broken(self, end: End) -> bool:
        """It has finished with nobody, not even with a partner that is sound."""
        return not self.is_sound(end) and any(map(self.is_sound, self.stopped[end]))

    def is_at_fault(self, end: End, other: End) -> bool:
        """Short of a sound partner, it takes a crash of its own, a partner with no name, or most of the hosts."""
        if self.is_sound(end) or self.is_broken(end):
            return self.is_broken(end)
        if self.is_broken(other):
            return False
        is_common = is_of_fleet(len(self._cut_off[end.case]), len(self._hosts[end.case]))
        return (end, other) in self.crashed or not other.host or is_common


class Links:
    """An end is at fault if it alone states a cause, or if most of its links are bad and it has fared the worse."""

    def __init__(
        self,
        tried: Sequence[Row],
        bad: Sequence[Flagged],
        names: Mapping[tuple[str, str], str],
        ignores: Callable[[Row], bool] = lambda row: False,
    ) -> None:
        """`names` has what each host's devices are called. A link that it `ignores` does not count as a good one."""
        self._bad, self._names = bad, names
        self._tried, self._failed = defaultdict[End, set[End]](set), defaultdict[End, set[End]](set)
        self._devices = defaultdict[End, set[str]](set)
        failed = [row for row, _ in bad]
        for partners, rows in (
            (self._tried, [*itertools.filterfalse(ignores, tried), *failed]),
            (self._failed, failed),
        ):
            for row in rows:
                near, far = ends_of(row)
                partners[near].add(far)
                partners[far].add(near)
                self._devices[near].add(row["device_id"])
        well = [end for end in self._tried if end.host and self._record(end)[0] < 1]
        self._working = {(end.case, end.host) for end in well}
        self._stops = _Stops([row for row in tried if row["is_network"]])

    def blamed(self) -> Iterator[Flagged]:
        stated = {(ends_of(row), finding.label): finding for row, finding in self._bad if finding.is_stated}
        owned = {
            (ends, label): finding for (ends, label), finding in stated.items() if (ends[::-1], label) not in stated
        }
        stopped = {frozenset(ends): finding for (ends, _), finding in owned.items() if finding.kind in STOPS}
        for row, finding in self._bad:
            ends = ends_of(row)
            if finding.is_stated and (ends, finding.label) in owned:
                yield row, finding
            elif finding.kind in STOPS and (fault := stopped.get(frozenset(ends))):  # it only waited for that end
                if self._record(ends[0])[0] == 1:
                    yield row, self._on(ends[0], row, _waited(finding, fault))
            elif row["is_network"] and finding.kind in STOPS:
                yield from ((row, each) for each in self._of_stop(row, finding))
            else:
                worded = _worded(finding, NETWORK) if row["is_network"] and finding.kind == "slow" else finding
                yield from ((row, each) for each in self._on_ends(row, worded))

    def _of_stop(self, row: Row, finding: Finding) -> Iterator[Finding]:
        """A hang or a crash between hosts never fails an end that has finished with any partner."""
        ends, stops = ends_of(row), self._stops
        if finding.kind == "timeout" and ends[::-1] in stops.crashed:
            return  # it waited for a partner whose own row says more
        if finding.kind == "timeout" and not finding.is_stated:
            # Where no pair connects, no cable is to blame.
            why = _UNREACHABLE if stops.has_any_finished(ends[0]) else _FIREWALL
            finding = replace(_worded(finding, why), signature="")
        for end, other in (ends, ends[::-1]):
            if not end.host or (stops.is_sound(end) and stops.is_broken(other)):
                continue
            own, partner = self._on(end, row, finding), self._label(other)
            if other in stops.finished[end] and finding.kind == "timeout":
                yield _restated(own, _HUNG_ONCE, "unsteady", f"it then did well with {partner}")
            elif stops.is_at_fault(end, other):
                yield _with_detail(own, f"it is bad with {some_of(sorted(map(self._label, stops.stopped[end])))}")
            else:
                doubt = "each does well with others" if stops.is_sound(end) else _CANNOT_TELL
                yield _restated(own, _UNSETTLED, "unavailable", f"it is bad with {partner}, and {doubt}")

    def _on_ends(self, row: Row, finding: Finding) -> Iterator[Finding]:
        ends = ends_of(row)
        share, number = worse = max(map(self._record, ends))
        for end, other in (ends, ends[::-1]):
            is_lesser = share > 0.5 and self._record(end) < worse
            if not end.host or (is_lesser and self._record(end)[0] < 1):
                continue
            own = self._on(end, row, finding)
            does_well = share <= 0.5 or (not end.role and self._record(end)[0] < 1)
            where = f"it is bad with {some_of(sorted(map(self._label, self._failed[end])))}"
            if end.role and number > 1 and (end.case, end.host) not in self._working:
                own = replace(own, part=Part(end.host, name="interconnect"), concerns=(end.name,))
                where = "all of the host's links are bad"
            elif does_well or (self._record(end) == (1, 1) and self._record(other)[0] == 1):
                # No end stands out, and draining two hosts for slowness would drain a healthy one.
                if end.role:
                    name = f"link from {self._label(ends[0])} to {self._label(ends[1])}"
                    own = replace(own, part=Part(end.host, name=name), concerns=(end.name,))
                if is_lesser or own.label == NETWORK.name:
                    own = replace(own, verdict="warn", to_beat={})
                doubt = "each does well with others" if does_well else _CANNOT_TELL
                where = f"it is bad with {self._label(other)}, and {doubt}"
            yield _with_detail(own, where)

    def _on(self, end: End, row: Row, finding: Finding) -> Finding:
        """A fault of the set-up names its own part, which is the same on all of a host's ports."""
        if end.role:
            return replace(finding, part=Part(end.host, end.name), concerns=())
        source = source_of(row["family"], row["case_name"], end.name)
        return replace(
            finding,
            part=Part(end.host, name=(finding.is_stated and finding.part.name) or end.name or "network"),
            concerns=tuple(sorted(self._devices[end])),
            sources=frozenset([source]),
            to_beat={source: min(finding.to_beat.values())} if finding.to_beat else {},
        )

    def _record(self, end: End) -> tuple[float, int]:
        """The share and the number of its links that are bad."""
        return (len(self._failed[end]) / len(self._tried[end]), len(self._failed[end])) if end.host else (0, 0)

    def _label(self, end: End) -> str:
        if not end.host:
            return "an end that the row does not name"
        return self._names.get((end.host, end.name), end.name) if end.role else f"{end.host} {end.name}".strip()


def as_doubt(finding: Finding) -> Finding:
    doubt = "pairs of sound ports lose as much while others load the fabric, and a topology tells the two apart"
    return _with_detail(replace(finding, verdict="warn", to_beat={}), doubt)


def _with_detail(finding: Finding, more: str) -> Finding:
    return replace(finding, detail="; ".join(filter(None, [finding.detail.rstrip("."), more])))


def _restated(finding: Finding, why: Cause, kind: str, detail: str) -> Finding:
    return replace(_worded(finding, why), verdict=why.verdict, kind=kind, cause=why.name, detail=detail)


def _waited(finding: Finding, fault: Finding) -> Finding:
    detail = f"{fault.part.host} could not take part: {fault.what}"
    return replace(_restated(finding, UNAVAILABLE, "unavailable", detail), label=None)


def _worded(finding: Finding, why: Cause) -> Finding:
    return replace(finding, label=why.name, action=why.action, what=why.what, cure=why.cure, detail="", is_stated=False)
