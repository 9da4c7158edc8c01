"""SQL over the dataset. Nothing else imports DuckDB."""

import contextlib
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import UsageError
from orchestrator.results.dataset import DataFile, Dataset
from orchestrator.results.read import Reading, joined, read_files
from orchestrator.results.runs import open_catalog
from orchestrator.results.schema import SCHEMA


def run_query(dataset: Dataset, sql: str) -> Reading:
    """The answer to a query of the table `results`, and the files that could not be read."""
    try:
        import duckdb
    except ImportError:
        raise UsageError("`query` needs DuckDB: pip install duckdb") from None
    reading = _all_rows(dataset)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("results", reading.table)
        try:
            connection.execute("set TimeZone = 'UTC'")
            answer = connection.sql(sql)
            return replace(reading, table=pa.table({}) if answer is None else _with_distinct_names(pa.table(answer)))
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise UsageError(" ".join(str(error).partition("\n\nLINE")[0].split())) from None


def _with_distinct_names(table: pa.Table) -> pa.Table:
    names = table.column_names
    return table.rename_columns(
        [f"{n}_{names[:place].count(n)}" if n in names[:place] else n for place, n in enumerate(names)]
    )


def _all_rows(dataset: Dataset) -> Reading:
    """Through our own reader, so that odd host names, other tools' types and damaged files fare as in an audit."""
    catalog = open_catalog(dataset)
    catalog.find(None)
    ours = catalog.read([replace(run, other_files=()) for run in catalog.runs], SCHEMA.names)
    files = list(dict.fromkeys(file for run in catalog.runs for file in run.other_files))
    extended = {file: extra for file in files if (extra := _extra_columns(dataset, file))}
    reading = joined([ours, read_files(dataset, [file for file in files if file not in extended])])
    tables, damaged = [reading.table], catalog.damaged | reading.damaged
    for file, extra in extended.items():
        known = read_files(dataset, [file])
        damaged |= known.damaged
        if not known.damaged:
            tables.append(pa.table([*known.table.columns, *extra.columns], [*SCHEMA.names, *extra.column_names]))
    with contextlib.suppress(pa.ArrowException):  # files may disagree on the type of a column of their own
        return Reading(pa.concat_tables(tables, promote_options="permissive"), damaged)
    return Reading(pa.concat_tables(table.select(SCHEMA.names) for table in tables), damaged)


def _extra_columns(dataset: Dataset, file: DataFile) -> pa.Table | None:
    with contextlib.suppress(pa.ArrowException, OSError, UsageError):
        parquet = pq.ParquetFile(pa.BufferReader(dataset.read(file.path)))
        known = set(SCHEMA.names)
        if names := [name for name in parquet.schema_arrow.names if name not in known and not name.startswith("__")]:
            return parquet.read(names)
    return None
