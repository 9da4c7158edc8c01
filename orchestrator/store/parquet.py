"""Rows as the bytes of Parquet files."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from operator import itemgetter

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from orchestrator.groups import grouped
from orchestrator.store.dataset import Dataset, new_data_path
from orchestrator.store.outcome import as_plain
from orchestrator.store.schema import FILE_COLUMNS, Row

_ARROW_TYPES = {
    "varchar": pa.string(),
    "double": pa.float64(),
    "bigint": pa.int64(),
    "boolean": pa.bool_(),
    "timestamptz": pa.timestamp("us", tz="UTC"),
    "double[]": pa.list_(pa.float64()),
}
FILE_SCHEMA = pa.schema({name: _ARROW_TYPES[kind] for name, kind in FILE_COLUMNS.items()})


def encoded(table: pa.Table, notes: Mapping[str, str] | None = None, group_rows: int | None = None) -> pa.Buffer:
    """Statistics and dictionaries would only make a small file slow to open."""
    content, is_large = pa.BufferOutputStream(), group_rows is not None
    options = {
        "write_statistics": is_large,
        "use_dictionary": is_large,
        "compression": "zstd" if is_large else "snappy",
    }
    with pq.ParquetWriter(content, table.schema, store_schema=False, **options) as writer:
        writer.write_table(table, group_rows)
        if notes:
            writer.add_key_value_metadata(notes)
    return content.getvalue()


def as_files(rows: Iterable[Row]) -> dict[str, pa.Buffer]:
    """By path, one new file for each run, host and accelerator among the rows."""
    groups = grouped(rows, itemgetter("run_id", "host", "accelerator"))
    return {new_data_path(*place): encoded(as_table(own)) for place, own in groups.items()}


def append(dataset: Dataset, rows: Iterable[Row]) -> None:
    for path, content in as_files(rows).items():
        dataset.write(path, content)


def as_table(rows: Iterable[Row]) -> pa.Table:
    """By way of JSON: given Python's objects, Arrow imports pandas, which takes longer than a check."""
    lines = "\n".join(map(_as_json, rows)).encode()
    parsing = pyarrow.json.ParseOptions(explicit_schema=FILE_SCHEMA, unexpected_field_behavior="ignore")
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    return pyarrow.json.read_json(pa.BufferReader(lines), reading, parsing)


def _as_json(row: Row) -> str:
    """JSON has no NaN or infinity, so those become null."""
    text = json.dumps(row, default=lambda value: value.isoformat() if isinstance(value, datetime) else as_plain(value))
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text
