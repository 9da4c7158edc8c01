"""Reads the output of `ibnetdiscover`, `ibnetdiscover -p` and `iblinkinfo`.

Each shows every cable from both of its ends, which is how a scan that was cut short is told from a smaller fabric.
"""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.imports.result import Unreadable, cut_short
from orchestrator.imports.text import numbered
from orchestrator.topology.scan import Adapter, Scan, Speed, Trunk, described

# What one lane carries. iblinkinfo prints what it signals, which for the newer ones is a little more.
_LANES = {"SDR": 2.5, "DDR": 5, "QDR": 10, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}
_INSIDE_A_SWITCH = "Aggregation Node"

_NODE = re.compile(r'(Switch|Ca|Rt)\s+\d+\s+"[SHR]-(\w+)"\s*(?:#\s*"(.*)")?')
_PORT = re.compile(r'\[(\d{1,4})\](?:\[ext \d+\])?(?:\((\w+)\))?\s*"[SHR]-(\w+)"\[(\d{1,4})\].*\s(\d{1,2})x(\S+)')
_ONE_LINE = re.compile(
    r"(CA|SW|RT)\s+\d+\s+(\d{1,4})\s+0x(\w+)\s+(\d{1,2}|\?+)x?\s+(\S+)\s+"
    r"(?:- (?:CA|SW|RT)\s+\d+\s+(\d{1,4})\s+0x(\w+)\s+\( '(.*?)' - '.*' \)|'(.*)')"
)
_HEADING = re.compile(r"Switch:? 0x(\w+) (.*):$|(?:CA|Router): (.*):$")
_LINK = re.compile(
    r"(?:0x(\w+)\s+)?(\d+)\s+(\d{1,4})\[.{0,4}\] ==\(\s*(?:(\d{1,2})X\s+(\d+(?:\.\d+)?) Gbps)?.*\)==>"
    r'\s*(?:(\d+)\s+(\d{1,4}))?\[.{0,4}\] "(.*)" \(.*\)'
)


class _Node(NamedTuple):
    is_switch: bool
    description: str


class _End(NamedTuple):
    """A port that has a link."""

    line: int
    far: tuple[str, int]  # a node and its port
    speed: Speed
    guid: str  # of an adapter's port


Nodes = dict[str, _Node]
Ends = dict[tuple[str, int], _End]


class Scanned(NamedTuple):
    scan: Scan
    lacks: str  # what shows that it is only a part of the fabric; empty if it is whole


@functools.lru_cache(maxsize=64)
def _speed(lanes: str, rate: str) -> Speed:
    """A rate that is not known counts as none."""
    if rate[0].isdigit():
        return Speed(int(lanes), max((each for each in _LANES.values() if each <= float(rate)), default=0))
    return Speed(int(lanes), _LANES.get(rate, 0))


def _add(ends: Ends, near: tuple[str, int], end: _End) -> None:
    if ends.setdefault(near, end).far != end.far:
        other = ends[near].line
        raise Unreadable(end.line, f"it contradicts line {other}, which gives this port another peer: scan again")


def ibnetdiscover(text: str) -> Scanned:
    nodes: Nodes = {}
    ends: Ends = {}
    node = ""
    for number, line in numbered(text):
        if line[0] == "[":
            if not (node and (port := _PORT.match(line))):
                raise cut_short(number, "this port is not whole")
            near, guid, peer, far, lanes, rate = port.groups()
            _add(ends, (node, int(near)), _End(number, (peer, int(far)), _speed(lanes, rate), guid or node))
        elif line[0] in "SCR" and (heading := _NODE.match(line)):
            nodes[node := heading[2]] = _Node(heading[1] == "Switch", heading[3] or "")
    if lone := _first_lone(ends):
        raise cut_short(lone, "the other end of this cable is not in the file")
    return Scanned(_scan(nodes, ends), "")


def ibnetdiscover_ports(text: str) -> Scanned:
    nodes: Nodes = {}
    ends: Ends = {}
    for number, line in numbered(text):
        if port := _ONE_LINE.match(line):
            kind, near, guid, lanes, rate, far, peer, description, alone = port.groups()
            nodes[guid] = _Node(kind == "SW", description or alone or "")
            if peer and lanes.isdigit():
                _add(ends, (guid, int(near)), _End(number, (peer, int(far)), _speed(lanes, rate), guid))
        elif line.startswith(("CA ", "SW ", "RT ")):
            raise cut_short(number, "this port is not whole")
    return _perhaps_partial(nodes, ends)


def iblinkinfo(text: str) -> Scanned:
    """It names a peer by its LID and its description. Without a subnet manager all LIDs are 0, so an adapter is found
    by the switch's port that its own line names."""
    nodes: Nodes = {}
    switches: dict[tuple[str, str], str] = {}  # by LID and description
    links, switch, description = [], "", ""
    for number, line in numbered(text):
        if heading := _HEADING.match(line):
            switch, description = heading[1] or "", heading[2] or heading[3] or ""
        elif link := _LINK.match(line):
            guid, lid, near, lanes, rate, far_lid, far, peer = link.groups()
            nodes[node := switch or guid or ""] = _Node(bool(switch), description)
            if switch and switches.setdefault((lid, description), switch) != switch:
                raise Unreadable(number, "two switches have this LID and name: import the output of `ibnetdiscover`")
            if far and lanes:
                links.append((number, (node, int(near)), (far_lid, peer), int(far), _speed(lanes, rate)))
        elif "[" in line and line[0].isdigit():
            raise cut_short(number, "this port is not whole")
    adapters = {(switches.get(peer), far): near[0] for _, near, peer, far, _ in links if not nodes[near[0]].is_switch}
    ends: Ends = {}
    for number, near, peer, far, speed in links:
        _add(ends, near, _End(number, (switches.get(peer) or adapters.get(near, ""), far), speed, near[0]))
    return _perhaps_partial(nodes, ends)


def _perhaps_partial(nodes: Nodes, ends: Ends) -> Scanned:
    """These two tools can also be asked for a few switches only."""
    lone = _first_lone(ends)
    return Scanned(_scan(nodes, ends), f"the other end of the cable in line {lone} is not in it" if lone else "")


def _first_lone(ends: Ends) -> int | None:
    """The line of a cable that only one of its ends tells of."""
    for near, end in ends.items():
        if not (back := ends.get(end.far)):
            return end.line
        if back.far != near:
            raise Unreadable(end.line, f"it contradicts line {back.line}, which has this cable's other end: scan again")
    return None


def _scan(nodes: Nodes, ends: Ends) -> Scan:
    names = _switch_names({guid: node.description for guid, node in nodes.items() if node.is_switch})
    adapters, trunks = [], []
    for (node, port), (_, (peer, far), speed, guid) in ends.items():
        if peer in names and node in names:
            trunks.append(Trunk(names[node], port, names[peer], speed))
        elif peer in names and _INSIDE_A_SWITCH not in nodes[node].description:
            host, name = described(nodes[node].description)
            name = f"{name}:{port}" if host and port > 1 else name
            adapters.append(Adapter(guid.lower().zfill(16), names[peer], far, speed, host, name))
    if not adapters:
        raise Unreadable(1, "it shows no host on a switch, and so no topology: scan from a port that is up")
    return Scan(adapters, trunks)


def _switch_names(descriptions: Mapping[str, str]) -> dict[str, str]:
    """A managed switch calls itself `MF0;NAME:MODEL/U1`. One whose name is not its own alone gets its GUID."""
    names = {guid: re.sub(r"^MF\d;(.+?):.*", r"\1", text.strip()) for guid, text in descriptions.items()}
    times = Counter(names.values())
    return {guid: name if name and times[name] == 1 else f"0x{guid.lower().zfill(16)}" for guid, name in names.items()}
