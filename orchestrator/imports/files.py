"""Reads one file: which tool printed it, on which hosts, when, and with what results."""

import bisect
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from orchestrator.errors import UsageError
from orchestrator.imports import dcgm, labels, nccl_tests, nvbandwidth, superbench, topologies
from orchestrator.imports.labels import Label
from orchestrator.imports.result import Result, Unreadable, check_count
from orchestrator.imports.text import Line, lines_of
from tasks.spec import MIB

MAX_MIB = 64
_BEGINNING = 2**15  # bytes, in which a topology shows what it is
_TOOLS = (nccl_tests, nvbandwidth, dcgm, superbench)


@dataclass(frozen=True)
class Source:
    """A file, or where it repeats its tests, one round of them."""

    path: str
    results: list[tuple[str, Result]]  # each with its family, and with its host named
    time: datetime
    dated_by: str  # `--time`, `its text` or `its last change`
    digest: str  # of what it says, however it was saved
    repeat: int  # how many earlier rounds of its file have the same time

    @property
    def hosts(self) -> list[str]:
        return sorted({str(result.host) for _, result in self.results})


def read(path: str | Path, host: str | None, time: datetime | None) -> Iterator[Source | topologies.TopologyFile]:
    name = os.fsencode(path).decode(errors="replace")
    try:
        with Path(path).open("rb") as file:
            changed = min(datetime.fromtimestamp(os.fstat(file.fileno()).st_mtime, UTC), datetime.now(UTC))
            beginning = file.read(_BEGINNING)
            if reader := topologies.reader_of(beginning):
                yield topologies.read(name, reader, _blocks(beginning, file, name, topologies.MAX_MIB))
                return
            results, times = parse(_blocks(beginning, file, name, MAX_MIB))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except Unreadable as error:
        raise UsageError(f"{name}, {error}") from None
    dated_by = "--time" if time else "its text" if times else "its last change"
    dated_lines, repeats = list(times), Counter[datetime | None]()
    for later, found in enumerate(_rounds(_on_hosts(results, host, name))):
        place = max(bisect.bisect_right(dated_lines, found[0][1].line) - 1, 0) if later else 0
        stated = time or (times[dated_lines[place]] if times else None)
        # No two runs give the same rates, but a healthy host passes its checks in the same words every night.
        occasion = "" if any(result.value for _, result in found) else f"{stated}{repeats[stated] or ''}"
        digest = hashlib.sha256("".join([occasion, *sorted(map(ascii, found))]).encode()).hexdigest()[:16]
        yield Source(name, found, stated or changed, dated_by, digest, repeats[stated])
        repeats[stated] += 1


def _rounds(results: list[tuple[str, Result]]) -> Iterator[list[tuple[str, Result]]]:
    """A log may be appended to every night. In one run, its best night would hide the others."""
    together, done = list[tuple[str, Result]](), set[object]()
    for _, group in itertools.groupby(sorted(results, key=lambda each: each[1].line), lambda each: each[1].line):
        report = list(group)
        work = {(family, result.work) for family, result in report}
        if not done.isdisjoint(work):
            yield together
            together, done = [], set()
        together += report
        done |= work
    yield together


def _blocks(block: bytes, file: BinaryIO, name: str, most_mib: int) -> Iterator[bytes]:
    """From one that has been read already."""
    size, read = os.fstat(file.fileno()).st_size, 0  # a pipe has no size
    while max(size, read) <= most_mib * MIB:
        if not block:
            return
        read += len(block)
        yield block
        block = file.read(MIB)
    raise UsageError(f"{name} is larger than {most_mib} MiB: split it, or filter out what is not a result")


def parse(blocks: Iterable[bytes]) -> tuple[list[tuple[str, Result]], dict[int, datetime]]:
    """Each result with its family, and the times that the text gives, by line."""
    lines, results = list(map(labels.without_repeats, lines_of(blocks, nccl_tests.is_debug_line))), []
    text = "\n".join(line.text for line in lines)
    tools = [tool for tool in _TOOLS if tool.SIGN.search(text)]
    outputs, times = labels.split(lines, [tool.SIGN for tool in tools]) if tools else ({}, {})
    for tool in tools:
        printed = _printed(outputs, tool.SIGN)
        for label, own in printed.items():
            for result in tool.parse(own):
                if len(printed) > 1 and not (result.host or label.host):
                    raise Unreadable(own[0].number, "several tasks printed results and name no host: split the file")
                is_named = result.host not in (None, "", "localhost")
                results.append((tool.FAMILY, result if is_named else replace(result, host=label.host)))
                check_count(len(results), result.line)
    if not results:
        known = "nccl-tests, nvbandwidth, SuperBench's results-summary.jsonl or `dcgmi diag -j`, or a topology"
        what = f"{lines[0].text!r:.60} begins no known format" if lines else "it is empty"
        raise Unreadable(lines[0].number if lines else 1, f"{what}: give the output of {known}")
    return results, times


def _printed(outputs: Mapping[Label, list[Line]], sign: re.Pattern[str]) -> dict[Label, list[Line]]:
    """The outputs that are one tool's. Where only one has a task, a paste may have lost the label of some lines."""
    printed = {label: lines for label, lines in outputs.items() if any(sign.search(line.text) for line in lines)}
    of_tasks = [label for label in printed if label.task]
    if len(of_tasks) == 1 and set(printed) <= {of_tasks[0], bare := Label(of_tasks[0].host)}:
        return {of_tasks[0]: sorted([*outputs[of_tasks[0]], *outputs.get(bare, ())])}
    return printed


def _on_hosts(results: list[tuple[str, Result]], host: str | None, name: str) -> list[tuple[str, Result]]:
    """`host` goes before the name in a file of one host. A file of several keeps its names."""
    named = {result.host for _, result in results} - {None}
    results = [(f, replace(r, host=host) if host and (len(named) < 2 or not r.host) else r) for f, r in results]
    for found in {result.host for _, result in results}:
        if found is None:
            raise UsageError(f"{name} does not name its host: give it with --host")
        check_name(found, f"the host of {name}")
    return results


def check_name(name: str, what: str) -> None:
    """It becomes a part of a folder's name."""
    if not (name.strip() and name.isprintable() and len(quote(name, safe="")) <= 200):
        raise UsageError(f"{name!r:.60} cannot be {what}: a name has 1 to 200 printable characters")
