"""The `run` command."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

from orchestrator.api import measure, plan_run
from orchestrator.cli.options import (
    Accelerators,
    Address,
    Cluster,
    Config,
    Devices,
    Format,
    FormatOption,
    Hosts,
    Results,
)
from orchestrator.cli.output import messages_console, print_json, print_records
from orchestrator.plan.overrides import Overrides
from orchestrator.store.dataset import Dataset

if TYPE_CHECKING:
    from orchestrator.plan.model import Plan


def run(
    preset: Annotated[
        str | None, Option(metavar="NAME", help="quick, standard (the default), full or burn-in.")
    ] = None,
    duration: Annotated[str | None, Option(metavar="TIME", help="Of a burn-in, such as 90s, 10m or 2h.")] = None,
    families: Annotated[
        list[str] | None, Option("--family", metavar="NAME", help="Only these families; or a .py file of your own.")
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="FAMILY.KEY=VALUE", help="Change a setting.")
    ] = None,
    config: Config = None,
    hosts: Hosts = None,
    accelerators: Accelerators = None,
    tags: Annotated[list[str] | None, Option("--tag", metavar="KEY=VALUE", help="Label the run's rows.")] = None,
    address: Address = None,
    cluster: Cluster = None,
    resume: Annotated[
        str | None, Option(metavar="[RUN]", help="Do what a run (by default the latest) still lacks.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    results: Results = "results",
    output: FormatOption = Format.table,
    devices: Devices = None,
) -> None:
    """Measure every device, store the rows, and audit them."""
    from orchestrator.launch.head_start import started_early

    began_at = time.time()
    with contextlib.nullcontext() if dry_run or cluster else started_early(address):
        run_id, plan = plan_run(
            results,
            resume,
            duration or None,
            preset=preset,
            config=config,
            families=families or (),
            overrides=overrides or (),
            hosts=hosts or (),
            accelerators=accelerators or (),
            devices=devices or (),
            tags=tags or (),
        )
        if dry_run:
            return _print_plan(plan, output)
        if not (run_id := measure(run_id, plan, results, address, cluster, messages_console(output))):
            sys.exit(3)

    from orchestrator.cli.verdicts import print_audit
    from orchestrator.state.review import review_run

    review = review_run(Dataset(results), run_id, Overrides(), live_since=began_at)
    print_audit(review, output)
    sys.exit(review.audit.exit_status())


def _print_plan(plan: "Plan", output: Format) -> None:
    import yaml

    from orchestrator.plan.build import EXAMPLE_DEVICE
    from orchestrator.plan.estimate import DEVICE_IN_A_FLEET, estimate_s
    from orchestrator.plan.stored import as_stored

    stored = as_stored(plan)
    del stored["config_file"]
    settings = {planned.family.name: planned.settings for planned in plan.families}
    as_config = stored | {"families": list(settings)} | settings
    cases = {planned.family.name: [case.name for case in planned.cases(EXAMPLE_DEVICE)] for planned in plan.families}
    if output is Format.json:
        times = {"estimated_s": estimate_s(plan), "estimated_fleet_s": estimate_s(plan, DEVICE_IN_A_FLEET)}
        print_json(as_config | {"example_cases": cases} | {name: round(its) for name, its in times.items()})
    elif output is Format.csv:
        records = [{"family": family, "case_name": name} for family, names in cases.items() for name in names]
        print_records(records, ("family", "case_name"), output)
    else:
        print(yaml.safe_dump(as_config, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110))
        alone, in_fleet = (
            f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:.0f} minutes"
            for seconds in (estimate_s(plan), estimate_s(plan, DEVICE_IN_A_FLEET))
        )
        print(f"# A healthy fleet of hosts with 8 GPUs would take about {in_fleet}.")
        print(f"# Cases suit each device. An {EXAMPLE_DEVICE.model} would take about {alone} for:")
        for family, names in ((family, names) for family, names in cases.items() if names):
            print(f"#   {family} ({len(names)}): {' '.join(names[:20])}{' …' if names[20:] else ''}")
