"""The commands that read the dataset."""

import itertools
import sys
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from rich import filesize
from typer import Argument

from orchestrator.cli.options import Format, FormatOption, Results
from orchestrator.cli.output import exit_by_damage, print_damage, print_record, print_records, stream_records
from orchestrator.store.dataset import Dataset
from orchestrator.words import count, some_of

if TYPE_CHECKING:
    from orchestrator.store.database import Database
    from orchestrator.store.runs import Catalog

MAX_TABLE_ROWS = 1000
TABLES = ("incidents", "repairs", "devices", "findings")


def runs(results: Results = "results", output: FormatOption = Format.table) -> None:
    """List the stored runs."""
    from orchestrator.store.runs import Catalog

    catalog = Catalog(Dataset(results), with_checks=True)
    catalog.find(None)
    columns = ("run_id", "started_at", "preset", "hosts", "devices", "finished", "families", "tags")
    print_records([run.summary() for run in catalog.everything], columns, output)
    print_damage(catalog.damaged)


def query(
    sql: Annotated[str, Argument(metavar="SQL", help="Such as: select host, max(value) from results group by host")],
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """Query the tables `results`, `incidents`, `repairs`, `devices` and `findings` with DuckDB."""
    from orchestrator.store.runs import Catalog
    from orchestrator.store.sql import answer_to

    catalog = Catalog(Dataset(results))
    catalog.find(None)
    with answer_to(catalog, sql, {name: partial(_add_table, catalog, name) for name in TABLES}) as answer:
        records = (record for batch in answer.batches for record in batch.to_pylist())
        if output is Format.table:
            print_records(list(itertools.islice(records, MAX_TABLE_ROWS)), answer.batches.schema.names, output)
        else:
            stream_records(records, answer.batches.schema.names, output)
    if output is Format.table and answer.rows > MAX_TABLE_ROWS:
        print(f"The first {MAX_TABLE_ROWS:,} of {answer.rows:,} rows: --format csv gives all.", file=sys.stderr)
    exit_by_damage(catalog.damaged)


def _add_table(catalog: "Catalog", name: str, db: "Database") -> None:
    from orchestrator.state import tables  # which no other query waits for

    {"incidents": tables.add_incidents, "repairs": tables.add_repairs}.get(name, tables.add_verdicts)(db, catalog)


def compact(results: Results = "results", output: FormatOption = Format.table) -> None:
    """Merge each host's files into one for each quarter. No row is lost, and other commands may run meanwhile."""
    from orchestrator.state import compacting

    done = compacting.compact(Dataset(results))
    before, after = map(filesize.decimal, (done.bytes_before, done.bytes_after))
    lines = [f"{count(done.files_before, 'file')} of {before} are now {done.files_after:,} of {after}."]
    if done.runs_going_on:
        lines.append(f"Left as they are, since they have not finished: {some_of(done.runs_going_on)}")
    print_record(asdict(done), output, *lines)
    exit_by_damage(done.damaged_files)
