"""The `repair` command."""

import sys
import time
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option

from orchestrator.cli.options import (
    Config,
    Format,
    FormatOption,
    MaxAge,
    MaxOut,
    Results,
    Settings,
    Strict,
    as_duration,
    as_overrides,
    as_share,
)
from orchestrator.cli.output import print_records
from orchestrator.errors import UsageError
from orchestrator.store.dataset import Dataset
from orchestrator.words import printable

if TYPE_CHECKING:
    from orchestrator.operate.repair.repairer import Notice, Repairer


class SchedulerName(StrEnum):
    slurm = "slurm"
    kubernetes = "kubernetes"


def repair(
    scheduler: Annotated[SchedulerName, Option(case_sensitive=False, help="That has the nodes.")],
    allow: Annotated[
        list[str] | None, Option(metavar="LIST", help="reset-gpu, reboot or both. By default a person does these.")
    ] = None,
    max_out: MaxOut = "10%",
    dry_run: Annotated[bool, Option("--dry-run", help="Print the next steps, and take none.")] = False,
    every: Annotated[str | None, Option(metavar="TIME", help="Go on, with a step this often, such as 1m.")] = None,
    max_age: MaxAge = "7d",
    strict: Strict = False,
    config: Config = None,
    overrides: Settings = None,
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """Take each failed host one step towards service: drain, wait for its jobs, act, test under load, resume."""
    allowed, share = _cures(allow or []), as_share(max_out)
    max_age_s = as_duration(max_age, "--max-age").total_seconds()
    pause_s = None if every is None else as_duration(every, "--every").total_seconds()
    if pause_s and (dry_run or output is not Format.table):
        raise UsageError("--every prints a line for each step that it takes: leave out --dry-run and --format")
    config = config and config.absolute()
    given = as_overrides(config, overrides)

    from orchestrator.operate.kubernetes import Kubernetes
    from orchestrator.operate.repair.load_test import LoadTest
    from orchestrator.operate.repair.repairer import Policy, Repairer
    from orchestrator.operate.slurm import Slurm

    dataset, log = Dataset(results), _Log(output, is_timed=bool(pause_s))
    dataset.require_folder()
    folder = dataset.root if dataset.is_local else "/"
    nodes = Slurm.from_environment(folder) if scheduler is SchedulerName.slurm else Kubernetes.from_environment()
    policy, tester = Policy(allowed, share, strict, max_age_s, given), LoadTest(nodes, dataset, config, overrides or ())
    repairer = Repairer(nodes, dataset, policy, tester, log.add)
    if dry_run:
        repairer.show_plan()
    elif pause_s:
        _repeat(repairer, pause_s)
    else:
        try:
            repairer.take_steps()
        finally:
            repairer.finish()
    log.end(dry_run)
    sys.exit(int(any(told.is_trouble for told in log.told)))


def _repeat(repairer: "Repairer", pause_s: float) -> None:
    """The scheduler or the dataset may be away for a while."""
    while True:
        try:
            repairer.take_steps()
        except UsageError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
        time.sleep(pause_s)


class _Log:
    """Prints each step as it is taken. One that goes on for ever says the same of a node only once."""

    def __init__(self, output: Format, is_timed: bool) -> None:
        self._output, self._is_timed = output, is_timed
        self.told: list[Notice] = []

    def add(self, told: "Notice") -> None:

        if self._is_timed and told in self.told:
            return
        self.told = [each for each in self.told if not self._is_timed or each.node != told.node] + [told]
        when = f"{datetime.now():%Y-%m-%d %H:%M:%S} " if self._is_timed else ""
        line = printable(f"{when}{told.node} {told.step}: {told.note}")
        if told.is_trouble:
            print(line, file=sys.stderr, flush=True)
        elif self._output is Format.table:
            print(line, flush=True)

    def end(self, is_dry_run: bool) -> None:
        if self._output is not Format.table:
            columns = ("node", "step", "note", "incidents")
            print_records(
                [{name: getattr(told, name) for name in columns} for told in self.told], columns, self._output
            )
        elif not self.told:
            print("No host fails, and no node is out on Fleetmark's account.")
        elif is_dry_run:
            print("This was a dry run: nothing was changed.")


def _cures(given: list[str]) -> set[str]:
    from orchestrator.operate.repair.steps import CURES

    named = {word.lower().replace("_", "-") for text in given for word in text.replace(",", " ").split()}
    if unknown := sorted(named - {*CURES}):
        raise UsageError(f"--allow takes {' and '.join(CURES)}, not {unknown[0]!r}")
    return named
