"""Keeps what was read from thousands of small files in one, under `_cache/`. It may be deleted at any time."""

import contextlib
import json
from collections.abc import Callable, Sequence
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import UsageError
from orchestrator.results.dataset import DataFile, Dataset
from orchestrator.results.read import Reading, joined

MIN_FILES = 256  # fewer are read in a quarter of a second
_SOURCES = "fleetmark.sources"


def read_through_cache(
    dataset: Dataset,
    name: str,
    files: Sequence[DataFile],
    columns: Sequence[str],
    read: Callable[[Sequence[DataFile]], Reading],
) -> Reading:
    """What `read(files)` gives. Files are only ever added, so those that the cache holds are not opened again."""
    if len(files) < MIN_FILES:
        return read(files)
    path = f"_cache/_{quote(name, safe='')}.cache"
    sizes = {file.path: file.size for file in files}
    kept, sources = _load(dataset, path, sizes, columns)
    fresh = read([file for file in files if file.path not in sources])
    reading = joined([*kept, fresh])
    if len(sources) + len(fresh.damaged) < len(sizes):
        _store(dataset, path, reading.table, {p: size for p, size in sizes.items() if p not in fresh.damaged})
    return reading


def _load(
    dataset: Dataset, path: str, sizes: dict[str, int], columns: Sequence[str]
) -> tuple[list[Reading], dict[str, int]]:
    with contextlib.suppress(UsageError, pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        cached = pq.ParquetFile(pa.BufferReader(dataset.read(path)), page_checksum_verification=True)
        sources = json.loads(cached.metadata.metadata[_SOURCES.encode()])
        if sources.items() <= sizes.items() and set(columns) <= set(cached.schema_arrow.names):
            return [Reading(cached.read(columns).select(columns).replace_schema_metadata())], sources
    return [], {}


def _store(dataset: Dataset, path: str, table: pa.Table, sources: dict[str, int]) -> None:
    content = pa.BufferOutputStream()
    with pq.ParquetWriter(content, table.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table.combine_chunks())
        writer.add_key_value_metadata({_SOURCES: json.dumps(sources)})
    with contextlib.suppress(UsageError):  # a read-only dataset does without
        dataset.write(path, content.getvalue())
