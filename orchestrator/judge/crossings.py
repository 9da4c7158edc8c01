"""Holds the bad links between hosts against the shared parts that they cross, and tells how those parts fared."""

import contextlib
import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.causes import cause
from orchestrator.groups import grouped
from orchestrator.judge.links import ends_of
from orchestrator.judge.row_findings import Flagged
from orchestrator.model import IN_DOUBT, UPLINKS, Ending, Finding, Part, SharedPart, is_of_fleet
from orchestrator.plan.host_lists import expand, fold_hosts
from orchestrator.store.schema import Row
from orchestrator.topology import paths
from orchestrator.topology.crowding import Crowding, crowding
from orchestrator.topology.paths import HUNG, Blamed, End, Link
from orchestrator.topology.wiring import Topology
from orchestrator.words import count, naturally

_CHECK = "check it before you change any host's cable"
_SLOW = cause("slow-path", "fail", "inspect", Ending.FASTER, "traffic across it is slow", _CHECK)
_CUT = cause("cut-path", "fail", "inspect", Ending.READING, "no traffic gets across it", _CHECK)
_OF_UPLINKS = "check their cables and optics, and the switches at both ends"
_OF_A_GUESS = "check the switches there. To have them named, import the output of `ibnetdiscover` or topology.conf"
_GUESSED = re.compile(r"the network between (\S+) and (\S+)")
ACROSS = " across "

Ends = tuple[End, End]


def _ends(row: Row) -> Ends:
    near, far = sorted(end[1:3] for end in ends_of(row))
    return near, far


@dataclass
class _Case:
    """What one case measured between hosts."""

    name: str
    rates: dict[Ends, float] = field(default_factory=dict)  # 0 where it never finished
    worst: dict[Ends, float] = field(default_factory=dict)  # of those that finished
    bad: dict[Ends, list[Flagged]] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    crowded: set[Ends] = field(default_factory=set)
    once_crowded: set[Ends] = field(default_factory=set)  # and well when fewer shared their way

    @property
    def has_switches(self) -> bool:
        return "-nvlink-" not in self.name

    def source(self, part: SharedPart) -> str:
        return f"{self.name}{ACROSS}{part.label}"


class Crossings:
    def __init__(self, tried: Sequence[Row], flagged: Sequence[Flagged], topology: Topology, fleet: set[str]) -> None:
        """`tried` has a row for each end of each link and each status, with its best `value` and its `worst`.
        `fleet` has the hosts that the dataset knows."""
        self._topology, self._fleet = topology, fleet
        self._devices: dict[End, set[str]] = defaultdict(set)
        self._cases: dict[str, _Case] = {}
        for row in (row for row in tried if row["is_network"] and row["peer_host"]):
            case = self._cases.setdefault(name := ends_of(row)[0].case, _Case(name))
            ends = _ends(row)
            case.rates[ends] = max(case.rates.get(ends, 0), row["value"] or 0)
            if row["worst"]:
                case.worst[ends] = min(case.worst.get(ends, math.inf), row["worst"])
            self._devices[row["host"], row["near"]].add(row["device_id"])
        for row, finding in flagged:
            own = self._cases.get(ends_of(row)[0].case)
            if not own or _ends(row) not in own.rates or finding.is_stated or finding.is_common:
                continue
            if finding.kind == ("slow" if own.rates[_ends(row)] else "timeout"):
                own.bad.setdefault(_ends(row), []).append((row, finding))
        self.explained: set[tuple[str, Ends]] = set()
        self.findings: list[Flagged] = []
        blamed: set[SharedPart] = set()
        # A case on single ports goes first, since it tells the rails apart.
        for case in sorted(self._cases.values(), key=lambda case: (not next(iter(case.rates))[0][1], case.name)):
            if case.bad and any(case.rates.values()):
                self._blame(case, blamed)

    def explains(self, row: Row, finding: Finding | None = None) -> bool:
        is_of_path = finding is None or (finding.kind in ("slow", "timeout") and not finding.is_stated)
        return is_of_path and row["is_network"] and (ends_of(row)[0].case, _ends(row)) in self.explained

    def is_crowded(self, row: Row, finding: Finding | None = None) -> bool:
        """Whether a link may be slow only because many shared its way."""
        case = self._cases.get(ends_of(row)[0].case)
        is_slowness = finding is None or (finding.kind == "slow" and not finding.is_stated)
        return bool(is_slowness and case and row["is_network"] and _ends(row) in case.crowded)

    def without_symptoms(self, flagged: Sequence[Flagged]) -> list[Flagged]:
        """It is no news that hosts are slow together if one of them is under a blamed part, or that a link was slower
        while it was crowded."""
        flagged = [(row, f) for row, f in flagged if not (f.kind == "unsteady" and self._was_crowded(row))]
        under = {finding.part.host for _, finding in self.findings}
        explained = {f.detail for _, f in flagged if f.cause == "slow-group" and f.part.host in under}
        return [(row, f) for row, f in flagged if not (f.cause == "slow-group" and f.detail in explained)]

    def _was_crowded(self, row: Row) -> bool:
        case = self._cases.get(ends_of(row)[0].case) if row["subject"] == "link" and row["is_network"] else None
        return bool(case and _ends(row) in case.once_crowded)

    def _links(self, case: _Case) -> list[Link]:
        if not case.links:
            slow = [row for own in case.bad.values() for row, finding in own if finding.kind == "slow"]
            references = [row["value"] / (1 - row["shortfall"]) for row in slow]
            healthy = statistics.median(references or filter(None, case.rates.values()))
            for ends, rate in case.rates.items():
                parts = paths.parts_between(self._topology, ends, case.has_switches) if self._topology else {}
                loss, worst = (math.log(healthy / each) if each else HUNG for each in (rate, case.worst.get(ends)))
                case.links.append(Link(ends, loss, worst, ends in case.bad, parts))
        return case.links

    def _blame(self, case: _Case, blamed: set[SharedPart]) -> None:
        """Crowded links neither blame nor clear a part. Those that no scan explains are then blamed by themselves."""
        links = self._links(case)
        by_design, in_doubt = crowding(links, self._topology) if case.has_switches else Crowding(set(), set())
        crowded = {link for link in by_design | in_doubt if link.is_bad}
        case.crowded = {link.ends for link in crowded}
        case.once_crowded = {link.ends for link in by_design | in_doubt} - case.crowded
        self.explained.update((case.name, link.ends) for link in by_design if link.is_bad)

        before = frozenset(blamed)

        def report(all_found: Iterable[Blamed], may_be_sound: bool) -> None:
            for found in list(all_found):
                blamed.update(found.parts)
                across = [link for link in crowded if found.parts[0] in link.parts]
                self.explained.update((case.name, link.ends) for link in (*found.links, *across))
                self.findings += self._findings(case, found, may_be_sound)

        report(paths.fewest_parts([link for link in links if link not in crowded], before, crowded), may_be_sound=False)
        left = [link for link in links if link in crowded and (case.name, link.ends) not in self.explained]
        at_their_worst = [replace(link, loss=link.worst_loss) for link in left]
        always_well = [link for link in links if not link.is_bad and link.ends not in case.once_crowded]
        report(paths.fewest_parts([*at_their_worst, *always_well], before), may_be_sound=True)
        report(self._between_neighbours(case), may_be_sound=True)

    def _between_neighbours(self, case: _Case) -> Iterator[Blamed]:
        """Where no switch is known: bad links whose ends do well with others, from hosts with neighbouring names."""
        links = case.links
        well = {end for link in links if not link.is_bad for end in link.ends}
        left = [link for link in links if link.is_bad and (case.name, link.ends) not in self.explained]
        unplaced = [link for link in left if not link.is_placed and well.issuperset(link.ends)]
        firsts = grouped(unplaced, lambda link: min((host for host, _ in link.ends), key=naturally))
        names = sorted({host for link in links for host, _ in link.ends}, key=naturally) if unplaced else []
        for run in (list(run) for is_bad, run in itertools.groupby(names, firsts.__contains__) if is_bad):
            own = [link for host in run for link in firsts[host]]
            others = {host for link in own for host, _ in link.ends}.difference(run)
            if len(run) > 1 and len(others) > 1:
                part = SharedPart("network", f"the network between {fold_hosts(run)} and {fold_hosts(others)}")
                across = [link for link in links if _joins(link, set(run), others)]
                yield Blamed((part,), own, len(across))

    def _findings(self, case: _Case, found: Blamed, may_be_sound: bool) -> Iterator[Flagged]:
        """One for each host under it, all with the evidence of its typical link."""
        typical = sorted(found.links, key=lambda link: link.loss)[(len(found.links) - 1) // 2]
        row, lead = max(case.bad[typical.ends], key=lambda each: each[1].shortfall or 0)
        under: dict[SharedPart, set[End]] = {part: set() for part in found.parts}
        for link, part in itertools.product(found.links, found.parts):
            under[part].update(end for end in link.ends if part not in link.parts or end[0] in link.parts[part])
        of_hosts = grouped(sorted(set().union(*under.values())), lambda end: end[0])
        # To drain the hosts of two parts for the fault of one would drain healthy ones.
        is_guess = found.parts[0].kind == "network"
        is_in_doubt = may_be_sound or len({frozenset(host for host, _ in ends) for ends in under.values()}) > 1
        is_spared = is_of_fleet(len(of_hosts), len(self._fleet))
        verdict = lead.verdict
        if is_in_doubt and not is_spared:
            verdict = "warn" if lead.kind == "slow" else "untested"

        why = _SLOW if lead.kind == "slow" else _CUT
        cure = _OF_A_GUESS if is_guess else _OF_UPLINKS if found.parts[0].kind == UPLINKS else why.cure
        between = " and ".join(" ".join(end).strip() for end in typical.ends)
        detail = (
            f"that is between {between}, and {len(found.links):,} of {count(found.tried, 'link')} across it are bad"
        )
        if len(found.parts) > 1:
            detail += "; these results cannot tell the parts apart"
        if may_be_sound and lead.kind == "slow":
            detail += "; a fabric that is built with fewer uplinks than hosts looks the same"
        least = min(lead.to_beat.values(), default=0) if verdict == "fail" else 0
        shared = replace(lead, cause=why.name, label=why.name, ending=why.ending, action=why.action, what=why.what)
        signature = IN_DOUBT if is_in_doubt and verdict == "fail" else ""
        shared = replace(shared, verdict=verdict, cure=cure, detail=detail, signature=signature, blames=found.parts)
        name = " or ".join(part.label for part in found.parts)
        for host, ends in of_hosts.items():
            devices = tuple(sorted({device for end in ends for device in self._devices[end]}))
            source = case.source(next(part for part in found.parts if ends[0] in under[part]))
            own = replace(shared, part=Part(host, name=name), concerns=devices)
            yield row, replace(own, sources=frozenset([source]), to_beat={source: least})

    def rates_across(self, sources: Collection[str]) -> dict[str, float]:
        """The middle rate across the part that each names, where this run got across it. A part that the topology no
        longer has is passed by the case as a whole."""
        rates = {}
        for source in sources:
            name, _, label = source.partition(ACROSS)
            if label and (case := self._cases.get(name)) and any(case.rates.values()):
                across = self._across(case, label)
                if not across and self._topology and not self._is_known(label):
                    across = self._links(case)
                across = [link for link in across if not (link.is_bad and link.ends in case.crowded)] or across
                if across and (rate := statistics.median_low(case.rates[link.ends] for link in across)):
                    rates[source] = rate
        return rates

    def _across(self, case: _Case, label: str) -> list[Link]:
        if guessed := _GUESSED.fullmatch(label):
            with contextlib.suppress(ValueError):  # names that are no list of hosts
                near, far = (set(expand([hosts])) for hosts in guessed.groups())
                return [link for link in self._links(case) if _joins(link, near, far)]
        return [link for link in self._links(case) if any(part.label == label for part in link.parts)]

    def _is_known(self, label: str) -> bool:
        names = {part.name for host in self._fleet for part in self._topology.parts_of(host)}
        is_inferred = label.startswith(paths.THE_SPINE.name) or _GUESSED.fullmatch(label)
        return bool(is_inferred) or any(f" {label}".endswith(f" {name}") for name in names)


def _joins(link: Link, near: set[str], far: set[str]) -> bool:
    (a, _), (b, _) = link.ends
    return (a in near and b in far) or (b in near and a in far)
