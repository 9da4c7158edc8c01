"""DuckDB, which reads and groups all rows. Nothing else imports it."""

import functools
import json
import os
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import duckdb

Error = duckdb.Error


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def values_of(records: Iterable[Mapping[str, Any]], types: Mapping[str, str]) -> str:
    """A query that gives these records. It goes by JSON, since DuckDB and Arrow import pandas to take Python's own."""
    content = json.dumps([{name: record.get(name) for name in types} for record in records], default=str)
    return f"(select unnest(from_json({literal(content)}, {literal(json.dumps([types]))}), max_depth := 2))"


def at_most(value: str, most: str) -> str:
    """Unlike `least`, it stays null where the value is."""
    return f"if({value} > {most}, {most}, {value})"


def one_of(texts: Iterable[str]) -> str:
    """What follows `in`."""
    return f"({', '.join(map(literal, texts)) or 'null'})"


@functools.cache
def _engine(process_id: int) -> duckdb.DuckDBPyConnection:
    """One for each process, since it is slow to start, and its threads do not survive a fork."""
    engine = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "temp_directory": f"{tempfile.gettempdir()}/fleetmark-{uuid.uuid4().hex}",  # made only if it is needed
            "enable_external_file_cache": False,  # it would keep all that was read
            "async_threads": 0,  # handing each small file to another thread costs more than to read it
        }
    )
    engine.execute("set global TimeZone = 'UTC'")
    return engine


class Database:
    """Some tables in memory, which go when it does. What does not fit goes to a temporary folder."""

    def __init__(self) -> None:
        self.connection, name = _engine(os.getpid()).cursor(), f"db_{uuid.uuid4().hex}"
        self.execute(f"attach ':memory:' as {name}; use {name}; set enable_progress_bar = false")
        weakref.finalize(self, self.connection.execute, f"use memory; detach {name}").atexit = False

    def execute(self, sql: str) -> None:
        self.connection.execute(sql)

    def create(self, table: str, query: str) -> int:
        """Gives its number of rows."""
        return self.value(f"create or replace table {table} as {query}")

    def has(self, rows: str) -> bool:
        """Whether there are any. Asking costs far less than to plan a long query that would find none."""
        return bool(self.tuples(f"select 1 from {rows} limit 1"))

    def rows(self, sql: str) -> list[dict[str, Any]]:
        answer = self.connection.execute(sql)
        names = [column[0] for column in answer.description]
        return [dict(zip(names, values, strict=True)) for values in answer.fetchall()]

    def tuples(self, sql: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql).fetchall()

    def value(self, sql: str) -> Any:
        return self.tuples(sql)[0][0]

    def frame(self, sql: str) -> Any:
        """A pandas DataFrame, in which a number that is absent is NaN."""
        table: Any = self.connection.sql(sql).to_arrow_table()
        return table.to_pandas()

    def add(self, table: str, records: Iterable[Mapping[str, Any]], types: Mapping[str, str]) -> None:
        self.create(table, f"from {values_of(records, types)}")
