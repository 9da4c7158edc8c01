"""The commands that read the dataset."""

from dataclasses import asdict

from orchestrator.cli.options import Format, FormatOption, Results
from orchestrator.cli.output import print_records
from orchestrator.errors import UsageError


def runs(results: Results = "results", output: FormatOption = Format.table) -> None:
    """List the stored runs."""
    from orchestrator.results.dataset import Dataset
    from orchestrator.results.runs import list_runs

    if not (stored := list_runs(Dataset(results))):
        raise UsageError(f"there is no run in {results}: make one with `run`, or name the dataset with --results")
    columns = ("run_id", "started_at", "preset", "hosts", "devices", "finished", "families", "tags")
    print_records([asdict(run) for run in stored], columns, output)
