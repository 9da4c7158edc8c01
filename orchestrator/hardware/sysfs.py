"""Small files of /sys, /proc and /etc, which may be absent, refuse to be read, or hold words for a number."""

import re
from pathlib import Path

from orchestrator.decoding import decode

_NUMBER = re.compile(r"\d{1,20}(\.\d{1,9})?")


def content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def text(path: Path) -> str:
    return decode(content(path)).strip()


def number(path: Path) -> float | None:
    """That which the file starts with, as in `400 Gb/sec (4X NDR)`."""
    return float(match[0]) if (match := _NUMBER.match(text(path))) else None


def whole(path: Path) -> int | None:
    return int(match[0].partition(".")[0]) if (match := _NUMBER.match(text(path))) else None
