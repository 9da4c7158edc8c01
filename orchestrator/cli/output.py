"""Prints records as a table, JSON or CSV."""

import csv
import itertools
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import IO, TYPE_CHECKING, Any, NoReturn

from orchestrator.cli.options import Format
from orchestrator.words import printable

if TYPE_CHECKING:
    from rich.console import Console


def messages_console(output: Format) -> "Console":
    """For progress and notes, which must stay out of JSON and CSV."""
    from orchestrator.report.text import new_console

    return new_console(sys.stdout if output is Format.table else sys.stderr)


def print_json(data: object) -> None:
    print(_as_json(data))


def print_notes(notes: Iterable[str]) -> None:
    sys.stderr.writelines(f"{printable(note)}\n" for note in notes)


def print_damage(damaged: Mapping[str, str]) -> None:
    print_notes(f"Cannot read {path}: {cause}" for path, cause in damaged.items())


def exit_by_damage(damaged: Mapping[str, str]) -> NoReturn:
    print_damage(damaged)
    sys.exit(3 if damaged else 0)


def _as_json(data: object) -> str:
    return json.dumps(_for_json(data), indent=2, default=str)


def _for_json(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None  # JSON has no NaN
    return value.isoformat() if isinstance(value, datetime) else value


def write_csv(file: IO[str], records: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(record.get(name)) for name in columns] for record in records)


def stream_records(records: Iterable[Mapping[str, Any]], columns: Sequence[str], output: Format) -> None:
    """As JSON or CSV, holding few at a time."""
    if output is Format.csv:
        return write_csv(sys.stdout, records, columns)
    rest, opening = iter(records), "["
    while some := list(itertools.islice(rest, 1024)):
        sys.stdout.write(opening + _as_json(some)[1:-2])
        opening = ","
    return print("[]" if opening == "[" else "\n]")


def print_records(records: Sequence[Mapping[str, Any]], columns: Sequence[str], output: Format) -> None:
    if output is not Format.table:
        stream_records(records, columns, output)
    else:
        from orchestrator.report import text

        numeric = [name for name in columns if any(type(record.get(name)) in (int, float) for record in records)]
        lines = ([_table_cell(record.get(name)) for name in columns] for record in records)
        text.new_console(sys.stdout).print(text.new_table(columns, lines, right=numeric))


def print_record(record: dict[str, Any], output: Format, *lines: str) -> None:
    """What a command has done. A person gets the lines in its place."""
    if output is Format.table:
        print(*map(printable, lines), sep="\n")
    elif output is Format.json:
        print_json(record)
    else:
        write_csv(sys.stdout, [record], list(record))


def _csv_cell(value: object) -> object:
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    if isinstance(value, datetime):
        return value.isoformat()
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _table_cell(value: object) -> object:
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    return f"{value:.6g}" if isinstance(value, float) else value
