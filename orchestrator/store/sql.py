"""The answer to a user's SQL."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from orchestrator.errors import UsageError
from orchestrator.store import database
from orchestrator.store.database import Database
from orchestrator.store.file_query import PATH
from orchestrator.store.layout import one_line
from orchestrator.store.runs import Catalog

BATCH_ROWS = 8192
_ABSENT_TABLE = re.compile(r'Table with name "?(\w+)"? does not exist')
_BAD_QUERY = re.compile("(Parser|Binder|Catalog|Conversion|Out of Range|Out of Memory|Not implemented) Error")

Tables = Mapping[str, Callable[[Database], None]]  # what makes each, by its name


@dataclass(frozen=True)
class Answer:
    batches: pa.RecordBatchReader
    rows: int


@contextmanager
def answer_to(catalog: Catalog, sql: str, tables: Tables) -> Iterator[Answer]:
    """An answer of any size. It passes through a temporary file, since a query that meets a damaged file, or one that
    has just been merged, must start again. Each of `tables` is made only if the query names it."""
    db, makers = Database(), dict(tables)
    catalog.reader.find_torn([file for file in catalog.files if file.is_data])

    def ask(rows: str) -> int:
        db.execute(f"create or replace view results as select * exclude ({PATH}) from ({rows})")
        while True:
            try:
                return _spool(db, sql, spool)
            except database.Error as error:
                message = one_line(error)
                if (absent := _ABSENT_TABLE.search(message)) and absent[1].lower() in makers:
                    makers.pop(absent[1].lower())(db)
                elif _BAD_QUERY.match(message) and ".parquet" not in message:
                    raise UsageError(message) from None
                else:
                    raise

    with tempfile.TemporaryFile() as spool:
        try:
            rows = catalog.read(db, None, ask)
        except (database.Error, pa.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(one_line(error)) from None
        spool.seek(0)
        yield Answer(pa.ipc.open_stream(spool), rows)


def _spool(db: Database, sql: str, spool: IO[bytes]) -> int:
    answer = db.connection.sql(sql)
    batches = pa.table({}).to_reader() if answer is None else answer.to_arrow_reader(BATCH_ROWS)
    names, rows = batches.schema.names, 0
    names = [f"{n}_{names[:place].count(n)}" if n in names[:place] else n for place, n in enumerate(names)]
    schema = pa.schema(column.with_name(name) for column, name in zip(batches.schema, names, strict=True))
    spool.seek(0)
    spool.truncate()
    with pa.ipc.new_stream(spool, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        for batch in batches:
            writer.write_batch(batch.rename_columns(names))
            rows += batch.num_rows
    return rows
