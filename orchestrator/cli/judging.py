"""The commands that judge stored runs."""

import io
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.cli.options import Config, Format, FormatOption, Results, RunId, Settings, Strict, as_overrides
from orchestrator.cli.output import exit_by_damage, print_json, print_records, write_csv
from orchestrator.errors import UsageError
from orchestrator.plan.overrides import Overrides
from orchestrator.store.dataset import Dataset


def audit(
    run_id: RunId = None,
    strict: Strict = False,
    drain: Annotated[bool, Option("--drain", help="Print only the hosts to drain, one a line.")] = False,
    everything: Annotated[bool, Option("--all", help="List every device and finding.")] = False,
    config: Config = None,
    overrides: Settings = None,
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """Give a verdict for each device and host of a run, the worst first."""
    given = as_overrides(config, overrides)

    from orchestrator.cli.verdicts import print_audit, print_drain
    from orchestrator.state.review import review_run

    review = review_run(Dataset(results), run_id, given)
    if drain:
        print_drain(review.audit, strict, output)
    else:
        print_audit(review, output, everything)
    sys.exit(review.audit.exit_status(strict))


def compare(
    a: Annotated[str, Argument(metavar="A", help="A run's id, `latest`, or a tag as KEY=VALUE.")],
    b: Annotated[str, Argument(metavar="B", help="The same; changes are B against A.")],
    results: Results = "results",
    output: FormatOption = Format.table,
    config: Config = None,
) -> None:
    """Show what changed between two runs or tags, or set two models side by side."""
    from orchestrator.compare.stored import compare_stored
    from orchestrator.plan.build import build_plan
    from orchestrator.report.changes import print_comparison
    from orchestrator.report.text import new_console

    prices = build_plan(preset="quick", config=config).prices if config else None
    comparison, run_ids, damaged = compare_stored(Dataset(results), a, b, prices)
    if output is Format.json:
        print_json({"runs": run_ids, **vars(comparison), "damaged_files": damaged})
    elif output is Format.csv:
        print_records(comparison.cases, list(comparison.cases[0]) if comparison.cases else [], output)
    else:
        print_comparison(new_console(sys.stdout), comparison, run_ids)
    exit_by_damage(damaged)


def report(
    path: Annotated[
        Path,
        Option("--output", metavar="FILE", help="An .html page, a .png of the sweep, or an acceptance's .csv."),
    ],
    run_id: RunId = None,
    config: Config = None,
    overrides: Settings = None,
    results: Results = "results",
    device: Annotated[
        str | None, Option(metavar="ID", help="One device's evidence and history: a UUID, a serial or host:index.")
    ] = None,
    acceptance: Annotated[
        bool, Option("--acceptance", help="The document that a buyer signs, for the hosts in --config's `expect`.")
    ] = False,
) -> None:
    """Write the fleet, a delivery's acceptance or a device's evidence as one page that needs no network."""
    endings = [".html", ".csv"] if acceptance else [".html", ".png"] if device is None else [".html"]
    if path.suffix.lower() not in (*endings, ".htm"):
        raise UsageError(f"--output must end in {' or '.join(endings)}, which {path} does not")
    if acceptance and device is not None:
        raise UsageError("an acceptance covers all of a delivery's devices: leave out --device")
    if run_id and (acceptance or device is not None):
        whose = "an acceptance" if acceptance else "a device's report"
        raise UsageError(f"{whose} covers all of its runs: leave out --run")
    given = as_overrides(config, overrides)
    if acceptance and not given.expect:
        raise UsageError("--acceptance needs --config with a file whose `expect` says what was bought")

    if acceptance:
        damaged = _report_delivery(path.expanduser(), Dataset(results), given)
    elif device is not None:
        damaged = _report_device(path.expanduser(), Dataset(results), device, given)
    else:
        damaged = _report_fleet(path.expanduser(), Dataset(results), run_id, given)
    print(f"Wrote {path}")
    exit_by_damage(damaged)


def _report_delivery(path: Path, dataset: Dataset, given: Overrides) -> dict[str, str]:
    """Like the two below, it gives the damaged files."""
    from orchestrator.report import acceptance
    from orchestrator.report.files import save
    from orchestrator.state.delivery import open_delivery

    delivery = open_delivery(dataset, given)
    if path.suffix.lower() == ".csv":
        records = acceptance.records(delivery)
        write_csv(table := io.StringIO(), records, list(records[0]))
        save(path, table.getvalue().encode(errors="replace"))
    else:
        acceptance.write_acceptance(path, delivery)
    print(*acceptance.summary_lines(delivery), sep="\n")
    return delivery.damaged_files


def _report_device(path: Path, dataset: Dataset, device: str, given: Overrides) -> dict[str, str]:
    from orchestrator.report.device_page import write_device_report
    from orchestrator.state.dossier import open_dossier

    dossier = open_dossier(dataset, device, given)
    write_device_report(path, dossier)
    return dossier.damaged_files


def _report_fleet(path: Path, dataset: Dataset, run_id: str | None, given: Overrides) -> dict[str, str]:
    from orchestrator.report.page import write_report
    from orchestrator.state.overview import Overview, overview_now
    from orchestrator.state.review import review_run

    review = review_run(dataset, run_id, given)
    if path.suffix.lower() == ".png":
        from orchestrator.report.plots import write_sweep

        write_sweep(path, review.judged)
        return review.audit.damaged_files
    # A page about a named run is about that day.
    overview = overview_now(review, given) if run_id in (None, "latest") else Overview(review, review.audit)
    write_report(path, overview)
    return review.audit.damaged_files | overview.verdicts.damaged_files
