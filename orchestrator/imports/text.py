"""From a file's bytes to its lines and its JSON, within limits that keep a refusal quick and small."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from orchestrator.decoding import printed_pieces
from orchestrator.imports.result import Unreadable, cut_short, too_much
from tasks.spec import MIB

T = TypeVar("T")
Short = Annotated[list[T], Field(max_length=1000, fail_fast=True)]  # no list in a tool's report is longer

MAX_LINES, MAX_TEXT_MIB = 200_000, 16  # of what is kept
MAX_LINES_READ = 1_000_000
MAX_PIECE_MIB = 4  # of one line or one JSON object, which takes up to 25 times its size once it is parsed


class Line(NamedTuple):
    number: int
    text: str  # with no space around it


def lines_of(blocks: Iterable[bytes], is_noise: Callable[[str], bool]) -> list[Line]:
    """Those that are neither blank nor noise."""
    lines, size = [], 0
    pieces = filter(None, printed_pieces(blocks, longest_line=MAX_PIECE_MIB * MIB))
    for number, line in enumerate((line for piece in pieces for line in piece.removesuffix("\n").split("\n")), 1):
        if (text := line.strip()) and not is_noise(text):
            lines.append(Line(number, text))
            size += len(text)
            if len(text) > MAX_PIECE_MIB * MIB:
                raise too_much(number, f"{MAX_PIECE_MIB} MiB in one line")
            if size > MAX_TEXT_MIB * MIB or len(lines) > MAX_LINES:
                raise too_much(number, f"{MAX_TEXT_MIB} MiB or {MAX_LINES:,} lines of text")
        elif number > MAX_LINES_READ:
            raise too_much(number, f"{MAX_LINES_READ:,} lines")
    return lines


def numbered(text: str) -> Iterator[Line]:
    """The lines that are not blank."""
    return (Line(number, line) for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line)


def parse_time(text: str) -> datetime:
    """ISO 8601, in UTC unless it says otherwise."""
    time = datetime.fromisoformat(text)
    if not 1970 <= time.year < 2200:
        raise ValueError(f"{time.year} is no year in which a GPU was measured")
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def json_objects(lines: Sequence[Line]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each that begins a line, with that line's number. What a job printed around them is passed over."""
    text = "\n".join(line.text for line in lines)
    place = start = 0
    while place < len(lines):
        number, line = lines[place]
        end = start + len(line)
        if line.startswith("{"):
            try:
                found, end = _object_at(text, start, number)
            except json.JSONDecodeError as error:
                broken = lines[place + error.lineno - 1].number
                raise cut_short(broken, f"its JSON ends or breaks ({error.msg})") from None
            except (ValueError, RecursionError):
                raise cut_short(number, "its JSON is too deep or has an endless number") from None
            yield number, found
        elif re.search(r'"\s?:', line):
            raise cut_short(number, "this JSON has no beginning")
        place += text.count("\n", start, end) + 1
        start = text.find("\n", end) + 1


def _object_at(text: str, start: int, number: int) -> tuple[dict[str, Any], int]:
    """With where it ends. The parser has no limit of its own, so it is given longer and longer pieces."""
    for size in (2**12, 2**17, MAX_PIECE_MIB * MIB):
        try:
            found, length = json.JSONDecoder().raw_decode(text[start : start + size])
        except json.JSONDecodeError:
            if start + size >= len(text):
                raise
        else:
            return found, start + length
    raise Unreadable(number, f"this JSON is damaged or over {MAX_PIECE_MIB} MiB: import one whole report at a time")


def shaped(shape: TypeAdapter[T], found: object, line: int) -> T:
    try:
        return shape.validate_python(found)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise cut_short(line, f"the JSON that begins here is amiss at {where!r:.200} ({first['msg']})") from None
