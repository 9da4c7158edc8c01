"""Terminal text in which host names and messages stay text."""

from collections.abc import Iterable, Sequence
from typing import IO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from orchestrator.plan.host_lists import fold_hosts
from orchestrator.words import count, printable

VERDICT_STYLES = {"fail": "bold red", "untested": "bold magenta", "warn": "bold yellow", "pass": "bold green"}
VERDICT_STYLES |= {"acknowledged": "bold cyan"}


def new_console(file: IO[str]) -> Console:
    # In a file or a pipe, a line is never folded: it stays whole for grep.
    return Console(file=file, markup=False, emoji=False, highlight=False, width=None if file.isatty() else 100_000)


def plain(value: object, style: str = "") -> Text:
    return Text("" if value is None else printable(str(value)), style=style)


def indented(shown: RenderableType) -> Padding:
    return Padding(shown, (0, 0, 0, 2), expand=False)


def with_verdict(verdict: str, words: str) -> Text:
    return Text.assemble(plain(verdict.upper(), VERDICT_STYLES[verdict]), "  ", plain(words))


def new_table(headers: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(plain(header), justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return table


def host_list(names: Iterable[str], most: int = 120) -> str:
    """Folded, and cut where even that is long."""
    names = set(names)
    folded = fold_hosts(names)
    return folded if len(folded) <= most else f"{folded[:most].rpartition(',')[0]},… ({count(len(names), 'host')})"
