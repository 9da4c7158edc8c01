"""The command that examines this host."""

import os
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from orchestrator.cli.options import Config, Format, MaxOut, MetricsFormat, MetricsOption, Root, as_share
from orchestrator.errors import UsageError

if TYPE_CHECKING:
    from orchestrator.host_check.command import HostCheck


class ExitCodes(StrEnum):
    slurm = "slurm"
    nagios = "nagios"
    npd = "npd"


# By the host's verdict; `error` is bad input. Slurm drains on any status but 0.
_STATUSES = {
    None: {"pass": 0, "warn": 0, "fail": 1, "untested": 3},
    ExitCodes.slurm: {"pass": 0, "warn": 0, "fail": 1, "untested": 0, "error": 0},
    ExitCodes.nagios: {"pass": 0, "warn": 1, "fail": 2, "untested": 3, "error": 3},
    ExitCodes.npd: {"pass": 0, "warn": 0, "fail": 1, "untested": 2, "error": 2},
}


def check(
    active: Annotated[bool, Option("--active", help="Also test the idle GPUs with our own kernels.")] = False,
    devices: Annotated[
        list[str] | None, Option("--device", metavar="LIST", help="Only these: indices, UUIDs, serials or addresses.")
    ] = None,
    root: Root = Path("/"),
    kernel_log: Annotated[Path | None, Option(metavar="FILE", help="Judge this file, not the live log.")] = None,
    config: Config = None,
    results: Annotated[
        str | None, Option(metavar="PATH_OR_URI", help="Remember faults here, and go by those that are open.")
    ] = None,
    exit_codes: Annotated[
        ExitCodes | None, Option(case_sensitive=False, help="Print one line, and exit as this system expects.")
    ] = None,
    drain_node: Annotated[
        bool, Option("--drain-node", help="As Slurm's prolog or health check: drain this node if it fails.")
    ] = False,
    max_out: MaxOut = "10%",
    output: MetricsOption = MetricsFormat.table,
) -> None:
    """Examine this host's logs, counters, links and disks, in a second and beside any job."""
    from orchestrator.host_check.command import check_host

    with _errors_as(exit_codes):
        if results == "":  # as an unset variable gives
            raise UsageError("--results is empty: name the dataset, or leave the flag out")
        root, kernel_log = root.expanduser().resolve(), kernel_log and kernel_log.expanduser()
        is_unattended = exit_codes is not None or output is MetricsFormat.prometheus
        checked = check_host(root, kernel_log, config, devices or (), active, results, is_unattended)
        # A scheduler is asked whether the host may take a job, and one that has lost a card may not.
        verdict = "fail" if exit_codes and checked.audit.hosts_to_drain() else checked.audit.hosts[0].verdict
        _print(checked, output, verdict if exit_codes else None)
        if drain_node and verdict == "fail":
            _drain_node(checked, max_out, results)
        if checked.trouble and verdict != "fail":
            raise UsageError(checked.trouble)
        if checked.trouble:  # a failure must be acted on, whatever else is wrong
            print(f"Error: {checked.trouble}", file=sys.stderr)
    sys.exit(_STATUSES[exit_codes]["untested" if checked.audit.damaged_files and verdict != "fail" else verdict])


def _drain_node(checked: "HostCheck", max_out: str, results: str | None) -> None:
    """The verdict stands whatever becomes of the drain. Slurm drains a node whose prolog fails in any case."""
    from orchestrator.operate.repair.slurm_hook import drain_this_node
    from orchestrator.operate.slurm import Slurm
    from orchestrator.report.checked import one_line

    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    reason = one_line(checked.audit, "fail").removeprefix("FAIL ")
    sys.stdout.flush()
    try:
        slurm = Slurm.from_environment()
        if os.environ.get("SLURM_SCRIPT_CONTEXT", "").startswith(("prolog", "epilog")):
            drain_this_node(replace(slurm, partition=""), name, reason, Fraction(1), None)
        else:
            drain_this_node(slurm, name, reason, as_share(max_out), results)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)


@contextmanager
def _errors_as(exit_codes: ExitCodes | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if exit_codes is None:
            raise
        print(f"Error: {error}" if isinstance(error, UsageError) else traceback.format_exc(), file=sys.stderr)
        sys.exit(_STATUSES[exit_codes]["error"])


def _print(checked: "HostCheck", output: MetricsFormat, one_line_verdict: str | None) -> None:
    from orchestrator.cli.output import print_damage
    from orchestrator.cli.verdicts import print_verdicts
    from orchestrator.report.checked import one_line, print_checked
    from orchestrator.report.prometheus import metrics
    from orchestrator.report.text import new_console

    if output in (MetricsFormat.json, MetricsFormat.csv):
        return print_verdicts(checked.audit, checked.rows_by_status, Format(output))
    if output is MetricsFormat.prometheus:
        sys.stdout.write(metrics(checked.audit, "check"))
    elif one_line_verdict:
        print(one_line(checked.audit, one_line_verdict))
    else:
        print_checked(new_console(sys.stdout), checked.audit, checked.passed)
    return print_damage(checked.audit.damaged_files)
