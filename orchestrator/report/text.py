"""Terminal text in which host names and messages stay text."""

import re
from collections.abc import Iterable, Sequence
from typing import IO

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def new_console(file: IO[str]) -> Console:
    # In a file or a pipe, a line is never folded: it stays whole for grep.
    return Console(file=file, markup=False, emoji=False, highlight=False, width=None if file.isatty() else 100_000)


def plain(value: object, style: str = "") -> Text:
    return Text("" if value is None else _CONTROL_CHARACTERS.sub(" ", str(value)), style=style)


def new_table(headers: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(plain(header), justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return table


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 100 else f"{value:.3g}"


def share(fraction: float | None, is_estimate: bool | None = False) -> str:
    return "" if fraction is None or fraction != fraction else f"{'~' if is_estimate else ''}{fraction:.1%}"


def device_label(host: str, kind: str | None, index: int | None) -> str:
    """Such as `gpu-17 GPU 3`."""
    unit = {"cuda": "GPU", "rocm": "GPU", "tpu": "TPU", "cpu": "CPU"}.get(kind or "", "device")
    return f"{host} CPU" if kind == "cpu" else host if index is None else f"{host} {unit} {index}"


def some_of(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
