"""Reads a kernel log, however long and however it was saved, into the hardware events since the last boot or reset."""

import bz2
import contextlib
import gzip
import lzma
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

from orchestrator.decoding import decode, printed_pieces
from orchestrator.hardware.pci import ADDRESS, Function

AT = rf"[0-9a-fA-F]{{0,4}}?(?P<address>{ADDRESS})"  # in a Line; some print a domain of eight digits
_BLOCK_BYTES = 2**20
_LINE_CHARS = 300  # kept on each side of a match
_TIMES_KEPT = 16
_MOST_PARTS = 4096  # beyond which events are counted without their part, so that memory stays bounded
_ADDRESS = re.compile(ADDRESS)
_STAMP = re.compile(r"^\d+,\d+,\d+,[^;]*;|^.*(?:\d\] |kernel: |\d\d:\d\d\S* )")
_UPTIME = re.compile(r"^\d{1,4},\d{1,20},(?P<us>\d{1,20})[,;]|\[ *(?P<s>\d{1,12}\.\d{1,9})\]")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")
_SYSLOG_DATE = re.compile(r"([A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d)(?: (\d{4})\])?")
_HOST = re.compile(r"\d ([A-Za-z][\w-]{0,63})[\w.-]{0,200} kernel: ")
_LEAP_YEAR = 2000  # for a date with no year
_HALF_A_YEAR_S = 183 * 86_400  # a larger step back is the turn of such a year
# What dmesg and journalctl print in the place of a log.
_NO_LOG = re.compile(r"dmesg: .*|-- No entries --|No journal files were .*|Hint: You are currently not seeing .*")
# By a file's first bytes.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b\x08": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_NOT_TEXT = (b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"LPKSHHRH")  # zstd, zip, and systemd's journal


@dataclass(frozen=True, eq=False)
class Line:
    """The groups of `rest` give the event's `address` or `part`, and its `code`, `detail` and `count`."""

    kind: str
    start: str  # plain text
    rest: str = ""  # a pattern for what follows it
    follows_address: bool = False  # the part is the PCI address that stands before it in the line
    voids: tuple[str, ...] | None = None  # it is no event, but ends its part's whose name and detail start so
    locates: str | None = None  # it is no event, but names the part of the one before it, if that is of this kind
    detail: str = ""  # where `rest` gives none
    precedes_load: bool = False  # a driver logs it while it loads, and so before the line of the kind `load`

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(re.escape(self.start) + self.rest)


@dataclass(frozen=True)
class Event:
    """All the lines of one kind about one part."""

    kind: str  # of its Line
    part: str | None  # a PCI address with its function, or a name such as nvme0n1
    code: int | None  # an Xid's or an SXid's number
    detail: str  # such as its severity
    count: int
    line: str  # the first, without its time
    # In seconds, of the first line and the latest few; none if the log has no times. In the running kernel's log they
    # are since the epoch. In any other, only their differences mean something.
    times: tuple[float, ...]
    last_stamp: str  # the time that the latest line bears, or else their number

    @property
    def name(self) -> str:
        return _name(self.kind, self.code)


def _name(kind: str, code: object) -> str:
    return kind if code is None else f"{kind}-{code}"


@dataclass(frozen=True)
class KernelLog:
    events: tuple[Event, ...] = ()  # in the order of their first lines
    outdated: int = 0  # lines that a later boot or reset has made void
    restarted: tuple[str, ...] = ()  # what such lines are about: `host`, `gpus`, or a PCI address
    is_live: bool = False  # the running kernel's
    is_saved: bool = False  # a file that the user has named
    complaint: str = ""  # of the program that could not write it
    # What the running host has now at the events' addresses, and those of them whose link's width can be read.
    on_bus: Mapping[str, Function] = field(default_factory=dict)
    with_link: Collection[str] = ()


@dataclass
class _Tally:
    line: str
    head: str  # what stands before the first line's match, which holds its time
    count: int = 0
    precedes_load: bool = False  # that is still to be logged
    later_heads: deque[str] = field(default_factory=lambda: deque(maxlen=_TIMES_KEPT))


_Key = tuple[str, str | None, str | None, str]  # kind, part, code, detail


def read_file(path: Path, lines: Sequence[Line], lasting: Collection[str]) -> KernelLog:
    """Packed bytes hold no line that tells of a fault, and so would pass."""
    with path.open("rb") as file:
        start = file.peek()
        if start.startswith(_NOT_TEXT):
            raise OSError(0, "it is packed: unpack it, or print a journal with `journalctl -k --file`", str(path))
        complaint = _NO_LOG.match(decode(start[:_LINE_CHARS]).strip())
        text = next((unpack(file) for mark, unpack in _UNPACKERS.items() if start.startswith(mark)), file)
        return replace(
            parse(iter(lambda: text.read(_BLOCK_BYTES), b""), None, lines, lasting),
            is_saved=True,
            complaint=complaint[0] if complaint else "",
        )


def read_kmsg(
    path: Path, booted_at: float | None, lines: Sequence[Line], lasting: Collection[str], followed: Sequence[bytes] = ()
) -> KernelLog:
    """`followed` are lines that were read from it earlier, and count even if they have scrolled out since."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if not followed:
            return parse(records(descriptor), booted_at, lines, lasting)
        ring = b"".join(records(descriptor))
        scrolled = [line + b"\n" for line in followed if line not in ring]
        return parse([*scrolled, ring], booted_at, lines, lasting)
    finally:
        os.close(descriptor)


def records(descriptor: int) -> Iterator[bytes]:
    while True:
        try:
            if not (record := os.read(descriptor, _BLOCK_BYTES)):
                return
            yield record
        except BrokenPipeError:  # the ring overtook us; the next read gives its oldest record
            continue
        except BlockingIOError:
            return


def parse(
    blocks: Iterable[bytes], booted_at: float | None, lines: Sequence[Line], lasting: Collection[str]
) -> KernelLog:
    """`booted_at` is given for the running kernel's log. No driver's recovery ends the events named as `lasting`."""
    tallies, starts = _Tallies(lasting), {line.start for line in lines}
    for text in printed_pieces(blocks):
        # Searching a block for plain text is many times as fast as trying each pattern on each line.
        present = {start for start in starts if start in text}
        matches = [(m.start(), line, m) for line in lines if line.start in present for m in line.pattern.finditer(text)]
        for _, line, match in sorted(matches, key=itemgetter(0)):
            tallies.add(line, match, text)
    events = (
        Event(
            kind,
            part,
            int(code) if code else None,
            detail,
            tally.count,
            tally.line,
            _times(tally, booted_at or 0),
            _last_stamp(tally),
        )
        for (kind, part, code, detail), tally in tallies.by_key.items()
    )
    return KernelLog(tuple(events), tallies.outdated, tuple(tallies.restarted), is_live=booted_at is not None)


class _Tallies:
    def __init__(self, lasting: Collection[str]) -> None:
        self._lasting = lasting
        self.restarted: set[str] = set()
        self.by_key: dict[_Key, _Tally] = {}
        self.outdated = 0
        self._latest: _Key | None = None
        self._repeated: tuple[object, _Tally | None, int] = None, None, 0  # the latest match, and what it added to

    def add(self, line: Line, match: re.Match[str], text: str) -> None:
        at = match.start()
        head = text[at - _LINE_CHARS if at > _LINE_CHARS else 0 : at].rpartition("\n")[2]
        said, tally, count = self._repeated
        if tally and said == (line, match[0]) and not line.follows_address:  # a flood is mostly this
            tally.count += count
            tally.later_heads.append(head)
        else:
            self._repeated = None, None, 0
            self._add_new(line, match, text, head)

    def _add_new(self, line: Line, match: re.Match[str], text: str, head: str) -> None:
        groups = match.groupdict()
        part = groups.get("part")
        if address := groups.get("address") or (line.follows_address and _last_address(head)):
            part = address.lower() if address[-2] == "." else f"{address.lower()}.0"
        if line.voids is not None:
            following = text[match.end() : match.end() + 2 * _LINE_CHARS].partition("\n")[2].partition("\n")[0]
            return self._void(line.kind, line.voids, part, head if head.strip() else following)
        if line.locates:
            return self._locate(line.locates, part)
        key = (line.kind, part, groups.get("code"), groups.get("detail") or line.detail)
        if key not in self.by_key and len(self.by_key) >= _MOST_PARTS:
            key = (line.kind, None, key[2], key[3])
        if tally := self.by_key.get(key):
            tally.later_heads.append(head)
        else:
            rest = text[match.end() : match.end() + _LINE_CHARS].partition("\n")[0]
            said = "".join(each if each.isprintable() else " " for each in _STAMP.sub("", head) + match[0] + rest)
            tally = self.by_key[key] = _Tally(" ".join(said.split()), head)
        tally.count += (count := int(groups.get("count") or 1))
        tally.precedes_load = line.precedes_load
        self._latest, self._repeated = key, ((line, match[0]), tally, count)
        return None

    def _void(self, by: str, kinds: tuple[str, ...], part: str | None, head: str) -> None:
        """A driver's line that names no part is taken to be about the one that it has recovered. A journal's mark of a
        boot has the `head` of the line after it."""
        if kinds and by != "passed" and len(self.restarted) < _MOST_PARTS:
            self.restarted.add("host" if by == "boot" else part or "gpus")
        spared = () if kinds == ("",) else self._lasting
        for key, tally in list(self.by_key.items()):
            kind, own_part, code, detail = key
            name = _name(kind, code)
            is_of_part = part in (None, own_part) or (own_part is None and kinds != ("",))
            is_meant = is_of_part and f"{name} {detail}".startswith(kinds)
            if by == "load" and tally.precedes_load:
                tally.precedes_load = False
            elif is_meant and name not in spared and _may_precede((tally.head, *tally.later_heads)[-1], head):
                self.outdated += self.by_key.pop(key).count

    def _locate(self, kind: str, part: str | None) -> None:
        """A bridge reports an error, and a later line names the card that it cost."""
        key, self._latest = self._latest, None
        if key in self.by_key and key[0] == kind and part:
            tally = self.by_key.pop(key)
            self.by_key.setdefault((kind, part, key[2], key[3]), tally)


def _may_precede(first: str, second: str) -> bool:
    """By the heads of two lines. A saved log may be reversed, joined from several, or shared by several hosts."""
    hosts = {found[1] for head in (first, second) if (found := _HOST.search(head))}
    earlier, later = _date_of(first), _date_of(second)
    is_reversed = earlier is not None and later is not None and 0 < earlier - later < _HALF_A_YEAR_S
    return len(hosts - {"localhost"}) < 2 and not is_reversed


def _last_stamp(tally: _Tally) -> str:
    seconds = _time_of(tally.later_heads[-1] if tally.later_heads else tally.head, 0)
    return f"{tally.count} lines" if seconds is None else f"{seconds:.6f}"


def _last_address(head: str) -> str | None:
    addresses = _ADDRESS.findall(head)
    return addresses[-1] if addresses else None


def _times(tally: _Tally, booted_at: float) -> tuple[float, ...]:
    times = (_time_of(head, booted_at) for head in (tally.head, *tally.later_heads))
    return tuple(time for time in times if time is not None)


def _time_of(head: str, booted_at: float) -> float | None:
    if uptime := _UPTIME.search(head):
        return booted_at + (int(uptime["us"]) / 1e6 if uptime["us"] else float(uptime["s"]))
    return _date_of(head)


def _date_of(head: str) -> float | None:
    with contextlib.suppress(ValueError):
        if date := _ISO_DATE.search(head):
            return datetime.fromisoformat(f"{date[0]}Z").timestamp()
        if date := _SYSLOG_DATE.search(head):
            return datetime.strptime(f"{date[1]} {date[2] or _LEAP_YEAR} Z", "%b %d %H:%M:%S %Y %z").timestamp()
    return None
