"""The commands that read the dataset."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from orchestrator.cli.options import Format, FormatOption, Results
from orchestrator.cli.output import print_damage, print_records

MAX_TABLE_ROWS = 1000


def runs(results: Results = "results", output: FormatOption = Format.table) -> None:
    """List the stored runs."""
    from orchestrator.results.dataset import Dataset
    from orchestrator.results.runs import open_catalog

    catalog = open_catalog(Dataset(results))
    catalog.find(None)
    columns = ("run_id", "started_at", "preset", "hosts", "devices", "finished", "families", "tags")
    print_records([asdict(run.summary) for run in catalog.runs], columns, output)
    print_damage(catalog.damaged)


def query(
    sql: Annotated[str, Argument(metavar="SQL", help="Such as: select host, max(value) from results group by host")],
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """Query the table `results` with DuckDB."""
    from orchestrator.results.dataset import Dataset
    from orchestrator.results.sql import run_query

    answer = run_query(Dataset(results), sql)
    table = answer.table.slice(0, MAX_TABLE_ROWS) if output is Format.table else answer.table
    print_records(table.to_pylist(), table.column_names, output)
    if len(table) < len(answer.table):
        print(f"The first {len(table):,} of {len(answer.table):,} rows: --format csv gives all.", file=sys.stderr)
    print_damage(answer.damaged)
    sys.exit(3 if answer.damaged else 0)
