"""Reads rows into the full schema, whoever wrote them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.results import manifest as manifests
from orchestrator.results.dataset import DataFile, Dataset
from orchestrator.results.manifest import Manifest
from orchestrator.results.schema import PARTITION_COLUMNS, REQUIRED_COLUMNS, SCHEMA

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Reading:
    table: pa.Table
    damaged: dict[str, str] = field(default_factory=dict)  # the cause, by path


def read_files(dataset: Dataset, files: Iterable[DataFile], columns: Sequence[str] = SCHEMA.names) -> Reading:
    """A column that a file lacks is null. A file that cannot be read is named, and the rest are still read."""
    schema = pa.schema(SCHEMA.field(name) for name in columns)
    tables, damaged = [], {}
    for file in files:
        try:
            tables.append(_read_file(dataset, file, schema))
        except (pa.ArrowException, OSError, ValueError) as error:
            damaged[file.path] = str(error)
    return Reading(pa.concat_tables(tables) if tables else schema.empty_table(), damaged)


def _read_file(dataset: Dataset, file: DataFile, schema: pa.Schema) -> pa.Table:
    parquet = pq.ParquetFile(pa.BufferReader(dataset.read(file.path)))
    stored = set(parquet.schema_arrow.names)
    from_path = {name: value for name in PARTITION_COLUMNS if (value := getattr(file, name)) is not None}
    if lacking := [name for name in (*PARTITION_COLUMNS, *REQUIRED_COLUMNS) if name not in {*stored, *from_path}]:
        raise ValueError(f"it lacks the required {', '.join(lacking)}")
    table = parquet.read([name for name in schema.names if name in stored], use_threads=False)

    def column(wanted: pa.Field) -> Any:
        if wanted.name in from_path:
            return pa.repeat(from_path[wanted.name], parquet.metadata.num_rows)
        if wanted.name in stored:
            return table[wanted.name].cast(wanted.type, safe=wanted.name != "measured_at")
        return pa.nulls(parquet.metadata.num_rows, wanted.type)

    return pa.table([column(wanted) for wanted in schema], schema=schema)


def files_by_run(dataset: Dataset) -> dict[str | None, list[DataFile]]:
    """Our files are named after their run. Those of other tools, under None, may hold rows of any run."""
    runs: dict[str | None, list[DataFile]] = {run_id: [] for run_id in (*manifests.recorded_run_ids(dataset), None)}
    for file in dataset.data_files():
        runs.get(file.name.rpartition("-")[0], runs[None]).append(file)
    return runs


def read_run(dataset: Dataset, run_id: str) -> tuple["pd.DataFrame", dict[str, str]]:
    """The stored rows of one run, and the damaged files that may have held more."""
    runs = files_by_run(dataset)
    reading = read_files(dataset, [*runs.get(run_id, []), *runs[None]])
    rows = reading.table.to_pandas()
    return rows[rows["run_id"] == run_id], reading.damaged


def missing_rows(manifest: Manifest, stored: Iterable[tuple[str, str, str]], message: str) -> list[dict[str, Any]]:
    """An `unavailable` row for each planned case that is not among the stored (device id, family, case name)."""
    done = set(stored)
    shared = {"run_id": manifest.run_id, "measured_at": datetime.fromisoformat(manifest.started_at), "attempt": 1}
    return [
        {name: manifest.devices[device_id][name] for name in ("host", "accelerator", "device_index")}
        | shared
        | {"device_id": device_id, "family": family, "case_name": name, "status": "unavailable", "message": message}
        for device_id, family, name in manifest.planned_cases()
        if (device_id, family, name) not in done
    ]
