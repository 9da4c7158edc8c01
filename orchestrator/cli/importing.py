"""The command that stores other tools' output."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator import api
from orchestrator.cli.options import Format, FormatOption, Results
from orchestrator.cli.output import messages_console, print_records
from orchestrator.plan.host_lists import fold_hosts


def import_files(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Each format is recognised.")],
    host: Annotated[str | None, Option(metavar="NAME", help="The host, for files that are of one.")] = None,
    accelerator: Annotated[str | None, Option(metavar="NAME", help="The model, such as H100-SXM.")] = None,
    time: Annotated[str | None, Option("--time", metavar="TIME", help="When they ran: ISO 8601, or `now`.")] = None,
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """Store the output of nccl-tests, nvbandwidth, SuperBench or `dcgmi diag -j` as a run, or store a topology."""
    from orchestrator.report.text import plain

    imported = api.import_files(files, results, host=host, accelerator=accelerator, time=time)
    records = [asdict(one) for one in imported]
    if output is Format.table:
        records = [record | {"hosts": fold_hosts(record["hosts"])} for record in records]
    print_records(records, ("file", "families", "hosts", "run_id", "measured_at", "rows", "statuses"), output)
    console = messages_console(output)
    for one in imported:
        for note in one.notes:
            console.print(plain(f"{one.file}: {note}."))
    if run_ids := [one.run_id for one in imported if one.run_id]:
        console.print(plain(f"`audit --run {run_ids[-1]}` gives the verdicts."))
