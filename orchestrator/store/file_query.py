"""Files as one query with the dataset's columns and types, whoever wrote them.

DuckDB reads a folder itself, and an object store through Arrow. Filters and column lists reach the files.
"""

import functools
import glob
import json
import operator
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.errors import UsageError
from orchestrator.store.database import Database, identifier, literal
from orchestrator.store.dataset import DataFile, Dataset
from orchestrator.store.layout import NOT_RESULTS, footer_of
from orchestrator.store.schema import COLUMNS, FILE_COLUMNS, PARTITION_COLUMNS, REQUIRED_COLUMNS

if TYPE_CHECKING:  # our own files in a folder need no Arrow
    import pyarrow as pa

PATH = "__path"  # a column beside the dataset's: the file that holds the row
# NVML's bits, for a writer that stores the mask.
_REASON_BITS = {
    0x2: "applications_clocks",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake",
}

Schemas = Mapping[str, "pa.Schema"]  # by path, of other tools' files. Ours have some of the dataset's columns


class _Source(NamedTuple):
    table: str
    columns: Mapping[str, str]  # the expression that gives each one that it has


def schema_of(dataset: Dataset, file: DataFile) -> "pa.Schema":
    """Raises UsageError unless the file holds results."""
    try:
        schema = footer_of(dataset, file).schema.to_arrow_schema().remove_metadata()
        known = {*schema.names, *_in_path(file)}
    except (ValueError, OSError, NotImplementedError) as error:
        raise UsageError(str(error)) from None
    if len(known.intersection(REQUIRED_COLUMNS)) < len(REQUIRED_COLUMNS) - 2:
        raise UsageError(NOT_RESULTS)
    if lacking := [name for name in (*PARTITION_COLUMNS, *REQUIRED_COLUMNS) if name not in known]:
        raise UsageError(f"it lacks the required {', '.join(lacking)}")
    return schema


def scan(
    db: Database,
    dataset: Dataset,
    files: Mapping[DataFile, Sequence[range] | None],
    schemas: Schemas,
    columns: Sequence[str] | None = None,
) -> str:
    """Of each file all rows, or only those that are given. By default with all columns, and another tool's own too.

    A query of a few columns is much quicker to plan.
    """
    wanted = [*COLUMNS, PATH] if columns is None else columns
    alike, sources = defaultdict(list), []
    for file, rows in files.items():
        if rows is None:
            alike[schemas.get(file.path), _in_path(file)].append(file)
        else:
            sources.append(_some_rows(db, dataset, file, rows))
    sources += [_whole_files(db, dataset, own, schema, wanted) for (schema, _), own in alike.items()]

    selects = []
    for table, has in sources or [_Source("range(0)", {})]:
        chosen = {name: has.get(name, f"null::{COLUMNS.get(name, 'varchar')}") for name in wanted}
        if columns is None:
            chosen |= has
        listed = ", ".join(f"{value} as {identifier(name)}" for name, value in chosen.items())
        selects.append(f"select {listed} from {table}")
    return " union all by name ".join(selects)


def _in_path(file: DataFile) -> tuple[str, ...]:
    return tuple(name for name in PARTITION_COLUMNS if getattr(file, name) is not None)


def _whole_files(
    db: Database, dataset: Dataset, files: Sequence[DataFile], schema: "pa.Schema | None", wanted: Sequence[str]
) -> _Source:
    in_path, own = _in_path(files[0]), [name for name in wanted if name in FILE_COLUMNS]
    columns = {name: identifier(name) for name in own} if schema is None else _converted(schema, in_path)
    if not dataset.is_local:
        table = _registered(db, _arrow_dataset(dataset, files, schema))
        return _Source(table, columns | {key: key for key in (*in_path, PATH)})

    # DuckDB's own reading of the path would turn the host `007` into a number, and `NULL` into none.
    options = "hive_partitioning = false, filename = '__file'"
    for key in in_path:
        columns[key] = f"url_decode(regexp_extract(__file[{len(dataset.root) + 1}:], '.*/{key}=([^/]*)/', 1))"
    columns[PATH] = f"__file[{len(dataset.root) + 2}:]"
    if schema is None:  # no footer is then read to learn the columns, and one that a file lacks is null
        stated = (f"'{name}': {{name: '{name}', type: '{COLUMNS[name]}', default_value: null}}" for name in own)
        options += f", schema = map {{{', '.join(stated)}}}"
    paths = json.dumps([glob.escape(f"{dataset.root}/{file.path}") for file in files], ensure_ascii=False)
    return _Source(f"read_parquet({literal(paths)}::json::varchar[], {options})", columns)


def _converted(schema: "pa.Schema", in_path: Sequence[str]) -> dict[str, str]:
    """An optional column that makes no sense is null. A required one is an error."""
    import pyarrow as pa

    columns = {}
    for column in schema:
        name, value, wanted = column.name, identifier(column.name), COLUMNS.get(column.name)
        is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
        if name in in_path:
            continue
        if wanted is None:
            if name and name.lower() not in COLUMNS and not name.startswith("__"):  # SQL tells no name by its case
                columns[name] = value
        elif name == "throttle_reasons" and pa.types.is_integer(column.type):
            reasons = ", ".join(f"if({value} & {bit} > 0, '{word}', null)" for bit, word in _REASON_BITS.items())
            columns[name] = f"if({value} is null, null, concat_ws(',', {reasons}))"
        elif name == "throttle_reasons" and is_list:
            columns[name] = f"array_to_string({value}, ',')"
        elif wanted == "varchar" and pa.types.is_nested(column.type):
            columns[name] = f"json_merge_patch('{{}}', to_json({value}))::varchar"  # which leaves out null members
        else:
            columns[name] = f"{'cast' if name in REQUIRED_COLUMNS else 'try_cast'}({value} as {wanted})"
    return columns


def _arrow_dataset(dataset: Dataset, files: Sequence[DataFile], schema: "pa.Schema | None") -> Any:
    import pyarrow as pa
    import pyarrow.dataset as ds

    from orchestrator.store.parquet import FILE_SCHEMA

    in_path = _in_path(files[0])

    def guarantee(file: DataFile) -> ds.Expression:
        terms = (ds.field(key) == getattr(file, key) for key in in_path)
        return functools.reduce(operator.and_, terms, ds.field(PATH) == file.path)

    stored = [column for column in schema or FILE_SCHEMA if column.name not in in_path]
    return ds.FileSystemDataset.from_paths(
        [f"{dataset.root}/{file.path}" for file in files],
        schema=pa.schema([*stored, *((key, pa.string()) for key in (*in_path, PATH))]),
        format=ds.ParquetFileFormat(),
        filesystem=dataset.filesystem,
        partitions=list(map(guarantee, files)),
    )


def _some_rows(db: Database, dataset: Dataset, file: DataFile, rows: Sequence[range]) -> _Source:
    """Only where two merges have met does a file hold rows that are read from another."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.ParquetFile(pa.BufferReader(dataset.read(file.path))).read()
    chosen = pa.concat_tables(table.slice(span.start, len(span)) for span in rows)
    columns = {name: identifier(name) for name in table.column_names}
    columns |= {name: literal(getattr(file, name)) for name in PARTITION_COLUMNS}
    return _Source(_registered(db, chosen), columns | {PATH: literal(file.path)})


def _registered(db: Database, rows: Any) -> str:
    name = f"__scan_{uuid.uuid4().hex}"
    db.connection.register(name, rows)
    return name
