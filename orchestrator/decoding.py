"""From bytes to text, for every file that Fleetmark reads as text."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

NOT_TEXT = "\ufffd"  # in the place of bytes that do not fit the encoding
# What a word processor, a chat or a web page makes of quotes and hyphens.
TYPOGRAPHIC = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
}
_TYPOGRAPHIC = re.compile(f"[{''.join(TYPOGRAPHIC)}]")
_SPACES = re.compile("[\xa0\u2000-\u200a\u202f\u205f\u3000]")
# Soft hyphens, characters of no width, marks of direction, and a byte-order mark where two files were joined.
_INVISIBLE = re.compile("[\xad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_COLOUR = re.compile(r"\x1b\[[\d;]{0,40}[mK]")
_LINE_END = re.compile(r"\r(?:\r{0,8}\n)?")
_PIECE_CHARS = 2**20


def decode(content: bytes) -> str:
    """As the Encoding Standard has it: UTF-8, unless a byte-order mark says UTF-16."""
    text, _ = webencodings.decode(content, "utf-8")
    return text


def decode_blocks(blocks: Iterable[bytes]) -> Iterable[str]:
    text, _ = webencodings.iter_decode(blocks, "utf-8")
    return text


def with_plain_spaces(text: str) -> str:
    """Without what pasting has put in, and nobody can see."""
    return text if text.isascii() else _INVISIBLE.sub("", _SPACES.sub(" ", text))


def as_printed(text: str) -> str:
    """A program's output as it was before it was coloured or pasted. A log has runs of NULs where its host crashed."""
    text = _COLOUR.sub("", text.replace("\0", ""))
    if text.isascii():
        return text
    return _TYPOGRAPHIC.sub(lambda mark: TYPOGRAPHIC[mark[0]], unicodedata.normalize("NFKC", with_plain_spaces(text)))


def printed_pieces(blocks: Iterable[bytes], longest_line: int = _PIECE_CHARS) -> Iterator[str]:
    """A program's output of any size, in pieces of whole lines that end with LF. Only a longer line is cut."""
    pending = ""
    for text in decode_blocks(blocks):
        pending += text.replace(NOT_TEXT, " ")  # it may be another encoding's no-break space
        if len(pending) >= _PIECE_CHARS:
            end = pending.rfind("\n") + 1 or pending.rstrip("\r").rfind("\r") + 1  # an LF may yet follow the last CR
            if not end and len(pending) > longest_line:
                end = len(pending)
            yield _LINE_END.sub("\n", as_printed(pending[:end]))
            pending = pending[end:]
    yield _LINE_END.sub("\n", as_printed(pending))


def read_table(path: Path) -> list[dict[str, str]]:
    """One of the package's CSV files."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
