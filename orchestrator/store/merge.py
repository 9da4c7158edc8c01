"""Merges a folder's files into fewer. It needs no lock, and may be killed at any point: see `layout`."""

import contextlib
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import UsageError
from orchestrator.store import layout, records
from orchestrator.store.dataset import DataFile, Dataset, Vanished
from orchestrator.store.layout import FilePart
from orchestrator.store.parquet import FILE_SCHEMA, encoded
from orchestrator.store.runs import Catalog, Run
from orchestrator.store.schema import REQUIRED_COLUMNS

ABANDONED_AFTER = timedelta(days=7)  # a run that has not finished by then is not going on
GROUP_ROWS = 4096  # one to four weeks of one host: the least that is read for one run
_STRAY_AFTER_S = 86_400  # a temporary file that old is of a writer that was killed
_TYPES = dict(zip(FILE_SCHEMA.names, FILE_SCHEMA.types, strict=True))


@dataclass(frozen=True)
class Compaction:
    files_before: int
    files_after: int
    bytes_before: int
    bytes_after: int
    runs_going_on: list[str]
    damaged_files: dict[str, str]


def merge_run(dataset: Dataset, run_id: str) -> None:
    """Leaves one file of the run for each host and accelerator, besides what `compact` has taken before a resume."""
    _merge_all(dataset, dataset.files(), {run_id: run_id}, into_archives=False)


def compact(catalog: Catalog) -> Compaction:
    """Leaves one file for each host, accelerator and quarter, and a few of records. Other tools' files stay, as do
    runs that go on."""
    dataset, before = catalog.dataset, catalog.files
    ours = [run for run in catalog.everything if catalog.listing.is_ours(run)]
    quarters = {run.run_id: layout.quarter_of(run.ordered_at) for run in ours if not _goes_on(run)}
    written, damaged = _merge_all(dataset, before, quarters, into_archives=True)
    after = dataset.data_files()

    # Another `compact` may have written archives too, with runs that this one does not know.
    known = {file.path for file in before if layout.is_archive(file)}.union(written).difference(catalog.damaged)
    merged = [run for run in ours if run.run_id in quarters or any(map(layout.is_archive, catalog.files_of(run)))]
    records.merge(
        dataset,
        catalog.records,
        runs=[run.record for run in merged if run.origin != "check"],
        checks=[run.record for run in merged if run.origin == "check"],
        archives={file.path for file in after if file.path in known},
        ended=quarters.keys(),
    )
    for file in filter(_is_stray, before):
        dataset.delete(file.path)
    old, new = [file.size for file in before if file.is_data], [file.size for file in after]
    damaged = dict(sorted((catalog.damaged | damaged).items()))
    going_on = [run.run_id for run in ours if run.run_id not in quarters]
    return Compaction(len(old), len(new), sum(old), sum(new), going_on, damaged)


def parts_of_run(dataset: Dataset, run_id: str) -> Iterator[tuple[str, pa.Buffer]]:
    """The path and content of each file that the run's writer added, wherever its rows are now."""
    catalog, seen = Catalog(dataset), set[str]()
    for file in (file for run in catalog.runs if run.run_id == run_id for file in catalog.files_of(run)):
        for part in layout.parts_of(dataset, file):
            if layout.run_of(part.name) == run_id and (path := f"{file.folder}/{part.name}") not in seen:
                seen.add(path)
                yield path, encoded(_rows_of(_table_in(dataset, file), part))


def _goes_on(run: Run) -> bool:
    return run.is_unfinished and datetime.now(UTC) - run.started_at < ABANDONED_AFTER


def _is_stray(file: DataFile) -> bool:
    is_old = file.modified_ns is not None and time.time() - file.modified_ns / 1e9 > _STRAY_AFTER_S
    return is_old and bool(re.fullmatch(r"_[0-9a-f]{32}\.tmp", file.name))


def _merge_all(
    dataset: Dataset, files: Sequence[DataFile], targets: Mapping[str, str], into_archives: bool
) -> tuple[list[str], dict[str, str]]:
    """`targets` has, for each run to merge, what the name of its new file begins with. Gives the paths of the new
    files, and the damaged ones."""

    def target_of(file: DataFile) -> str | None:
        if not (file.is_data and file.host and file.accelerator):
            return None
        if layout.is_archive(file):
            return layout.quarter_held(file) if into_archives else None
        return targets.get(layout.run_of(file.name) or "")

    groups, damaged = defaultdict(list), dict[str, str]()
    for file in files:
        if target := target_of(file):
            groups[file.folder, target].append(file)

    def merge(key: tuple[str, str]) -> str | None:
        (folder, target), group = key, groups[key]
        while len(group) > 1 or (group and into_archives and not layout.is_archive(group[0])):
            with contextlib.suppress(Vanished):  # another merge is at work here
                return _merge(dataset, group, target, into_archives, damaged)
            group = [file for file in dataset.files(folder) if (file.folder, target_of(file)) == key]
        return None

    written = dataset.each(merge, list(groups), local_threads=min(pa.cpu_count(), 4))
    return list(filter(None, written)), damaged


def _merge(
    dataset: Dataset, files: Sequence[DataFile], target: str, into_archive: bool, damaged: dict[str, str]
) -> str | None:
    """A file is deleted only once another, which ranks before it, is known to hold all of its parts."""
    holdings, tables, path = {}, {}, None
    for file in files:
        try:
            table, parts = _table_in(dataset, file), layout.parts_of(dataset, file)
        except Vanished:
            raise
        except (pa.ArrowException, OSError, ValueError, UsageError) as error:
            damaged[file.path] = layout.one_line(error)
        else:
            if _is_as_we_write(table, parts):
                holdings[file], tables[file] = parts, table
    chosen = {file: parts for file, parts in layout.held_once(holdings).items() if parts}
    if len(chosen) > 1 or (into_archive and not all(map(layout.is_archive, chosen))):
        held = [(part.name, _rows_of(tables[file], part)) for file, parts in chosen.items() for part in parts]
        path = f"{files[0].folder}/{layout.archive_name(target) if into_archive else layout.merged_name(target)}"
        dataset.write(path, _joined(sorted(held, key=lambda each: each[0]), list(holdings), into_archive))
        chosen = {}
    dataset.make_durable(files[0].folder)
    for file in holdings:
        if file not in chosen:
            dataset.delete(file.path)
    return path


def _table_in(dataset: Dataset, file: DataFile) -> pa.Table:
    source = pq.ParquetFile(pa.BufferReader(dataset.read(file.path)))
    table = source.read(use_threads=False)
    if table.num_rows != source.metadata.num_rows:
        raise ValueError(f"it has {table.num_rows} rows where its footer says {source.metadata.num_rows}")
    return table.combine_chunks()


def _joined(parts: Sequence[tuple[str, pa.Table]], sources: Sequence[DataFile], as_archive: bool) -> pa.Buffer:
    every_column = pa.Table.from_batches([], FILE_SCHEMA)  # `empty_table` would import pandas
    table = pa.concat_tables([every_column, *(rows for _, rows in parts)], promote_options="default")
    notes = {
        layout.PARTS_NOTE: json.dumps([[name, rows.num_rows] for name, rows in parts]),
        layout.SOURCES_NOTE: json.dumps([[file.name, file.size] for file in sources]),
    }
    return encoded(table.combine_chunks(), notes, GROUP_ROWS if as_archive else None)


def _is_as_we_write(table: pa.Table, parts: Sequence[FilePart]) -> bool:
    """Whatever else bears a run's name is another tool's, or a later version's."""
    types = zip(table.column_names, table.schema.types, strict=True)
    if not (all(_TYPES.get(name) == kind for name, kind in types) and set(REQUIRED_COLUMNS) <= set(table.column_names)):
        return False
    return set(table["run_id"].unique().to_pylist()) <= {layout.run_of(part.name) for part in parts}


def _rows_of(table: pa.Table, part: FilePart) -> pa.Table:
    return table if part.rows is None else table.slice(part.rows.start, len(part.rows))
