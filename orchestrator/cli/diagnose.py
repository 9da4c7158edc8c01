"""The `diagnose` command."""

import os
import socket
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orchestrator.cli.options import Config, Format, FormatOption, as_hosts
from orchestrator.cli.output import print_json, print_notes, print_records
from orchestrator.errors import UsageError
from orchestrator.plan.host_lists import is_glob
from orchestrator.store.dataset import Dataset
from orchestrator.words import printable

if TYPE_CHECKING:
    from orchestrator.jobs.diagnosis import Diagnosis
    from orchestrator.jobs.evidence import Evidence


def diagnose(
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Files or folders: logs, dumps, RAS reports, stacks.")
    ] = None,
    job: Annotated[str | None, Option(metavar="ID", help="A Slurm job, running or ended.")] = None,
    hosts: Annotated[
        list[str] | None, Option("--host", metavar="HOSTS", help="The job's hosts, such as gpu[001-016].")
    ] = None,
    confirm: Annotated[bool, Option("--confirm", help="Then test the suspects' hardware, once it is free.")] = False,
    config: Config = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="FAMILY.KEY=VALUE", help="Change a setting of that test.")
    ] = None,
    results: Annotated[
        str | None, Option(metavar="PATH_OR_URI", help="The dataset that has the hosts' incidents. [default: results]")
    ] = None,
    output: FormatOption = Format.table,
) -> None:
    """Explain a slow, hung or crashed job. With no argument, the one that runs on this host."""
    from orchestrator.jobs import investigation
    from orchestrator.jobs.live.confirming import Trial
    from orchestrator.operate.slurm import Slurm
    from orchestrator.plan.build import build_plan

    names = as_hosts(hosts)
    if any(map(is_glob, names)):
        raise UsageError("--host takes the names of the job's hosts, such as gpu[001-016], and no pattern")
    if job is not None and names:
        raise UsageError("--job tells the hosts: leave out --host")
    if absent := [path for path in paths or () if not os.path.exists(os.path.expanduser(path))]:
        raise UsageError(f"there is no file or folder {absent[0]!r}")
    config = config and config.absolute()
    if config or overrides:  # so that a mistake shows before the wait for the hosts
        build_plan(config=config, overrides=overrides or ())
    dataset, site = Dataset(results or "results"), Slurm.from_environment()
    if results and not confirm:
        dataset.require_folder()
    names = names or ([] if paths or job is not None else [socket.gethostname()])

    evidence = investigation.gather([os.path.expanduser(path) for path in paths or ()], job, names, site)
    found = investigation.conclude(evidence, dataset, config)
    if confirm:
        options = [*(["--config", str(config)] if config else []), *(f"--set={each}" for each in overrides or ())]
        try:
            found = Trial(site, dataset, options).confirm(found, evidence)
        except (UsageError, KeyboardInterrupt):
            _print(found, evidence, output)  # so that it is not lost
            raise
    _print(found, evidence, output)
    sys.exit(found.exit_status())


def _print(found: "Diagnosis", evidence: "Evidence", output: Format) -> None:
    from orchestrator.jobs import story

    if output is Format.table:
        print(*map(printable, story.lines(found, evidence)), sep="\n")
        return
    print_notes(evidence.unread)
    if output is Format.json:
        print_json(story.as_json(found, evidence))
    else:
        suspects = [suspect.as_json() for suspect in found.suspects]
        print_records(suspects, ("rank", "host", "device", "cause", "message", "code"), output)
