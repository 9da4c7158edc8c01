"""The commands of a fleet that is watched over months."""

import re
import sys
from datetime import UTC, datetime, time
from typing import Annotated

from typer import Argument, Option

from orchestrator.cli.options import (
    Accelerators,
    Config,
    Devices,
    Format,
    FormatOption,
    Hosts,
    MaxAge,
    MetricsFormat,
    MetricsOption,
    Results,
    Settings,
    Strict,
    as_duration,
    as_hosts,
    as_overrides,
)
from orchestrator.cli.output import print_record, print_records
from orchestrator.errors import UsageError
from orchestrator.model import Decision
from orchestrator.store.dataset import Dataset
from orchestrator.words import count

_TARGET = Argument(metavar="TARGET", help="Hosts, a device (UUID, serial, host:index) or an incident.")
Kind = Annotated[str | None, Option("--kind", metavar="KIND", help="Only findings of this kind or cause.")]
Reason = Annotated[str | None, Option(metavar="TEXT", help="Why; it is stored with your name and the time.")]


def status(
    hosts: Hosts = None,
    max_age: MaxAge = "7d",
    strict: Strict = False,
    drain: Annotated[bool, Option("--drain", help="Print only the hosts to drain; with csv, and why.")] = False,
    undrain: Annotated[bool, Option("--undrain", help="Print only the hosts whose failures have all ended.")] = False,
    everything: Annotated[bool, Option("--all", help="List every finding.")] = False,
    config: Config = None,
    overrides: Settings = None,
    results: Results = "results",
    output: MetricsOption = MetricsFormat.table,
) -> None:
    """Show the fleet now: the incidents that are open, over all runs and checks."""
    if drain + undrain + (output is MetricsFormat.prometheus) > 1:
        raise UsageError("give only one of --drain, --undrain and --format prometheus")
    chosen, oldest, given = as_hosts(hosts), as_duration(max_age, "--max-age"), as_overrides(config, overrides)

    from orchestrator.cli.verdicts import print_drain, print_status, print_undrain
    from orchestrator.report.prometheus import metrics
    from orchestrator.state.now import fleet_status

    fleet = fleet_status(Dataset(results), chosen, oldest.total_seconds(), given)
    if output is MetricsFormat.prometheus:
        sys.stdout.write(metrics(fleet, "status", strict))
    elif drain:
        print_drain(fleet, strict, Format(output), with_reasons=True)
    elif undrain:
        print_undrain(fleet, strict, Format(output))
    else:
        print_status(fleet, Format(output), everything)
    sys.exit(fleet.exit_status(strict))


def ack(
    target: Annotated[str | None, _TARGET] = None,
    reason: Reason = None,
    kind: Kind = None,
    until: Annotated[
        str | None, Option(metavar="DATE", help="Such as 2027-01-31, or 14d. By default in 30 days.")
    ] = None,
    listing: Annotated[bool, Option("--list", help="List the acknowledgements and other decisions.")] = False,
    remove: Annotated[str | None, Option(metavar="ID", help="Withdraw an acknowledgement.")] = None,
    config: Config = None,
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """Acknowledge the open incidents of hosts or a device, so that they count for no verdict for a while."""
    if bool(target) + listing + bool(remove) != 1 or (target and reason is None):
        raise UsageError("give one of: TARGET --reason TEXT, --list, --remove ID")
    ends, given = _moment(until).timestamp() if until else None, as_overrides(config, None)

    from orchestrator.state import deciding
    from orchestrator.state.now import remember
    from orchestrator.store.decisions import as_json

    dataset = Dataset(results)
    if listing:
        columns = ("id", "state", "target", "kinds", "until", "who", "at", "reason")
        return print_records(deciding.listed(dataset), columns, output)
    if remove:
        deciding.remove_ack(dataset, remove, reason or "", datetime.now(UTC).timestamp())
        return print_record({"id": remove}, output, f"Removed {remove}")
    as_hosts([target or ""])
    made = deciding.acknowledge(remember(dataset), target or "", reason or "", kind, ends, given)
    until = f"{datetime.fromtimestamp(made.until, UTC):%Y-%m-%d %H:%M} UTC"
    line = f"Acknowledged {_kinds(made)} on {target} until {until}, as {made.id}"
    return print_record(as_json(made), output, line)


def resolve(
    target: Annotated[str, _TARGET],
    reason: Annotated[str, Option(metavar="TEXT", help="What was repaired; it is stored with your name and the time.")],
    kind: Kind = None,
    config: Config = None,
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """End the open incidents of hosts or a device, because they have been repaired."""
    as_hosts([target])
    given = as_overrides(config, None)

    from orchestrator.state import deciding
    from orchestrator.state.now import remember
    from orchestrator.store.decisions import as_json

    made = deciding.resolve(remember(Dataset(results)), target, reason, kind, given)
    incidents = count(len({named.incident for named in made.incidents}), "incident")
    line = f"Resolved {incidents} on {target} ({_kinds(made)}). A fault that is found again opens a new one."
    print_record(as_json(made), output, line)


def accept(
    reason: Annotated[str, Option(metavar="TEXT", help="Why; it is stored with your name and the time.")],
    run_id: Annotated[str | None, Option("--run", metavar="RUN", help="By default the latest.")] = None,
    hosts: Hosts = None,
    accelerators: Accelerators = None,
    devices: Devices = None,
    results: Results = "results",
    output: FormatOption = Format.table,
) -> None:
    """Make a run's rates, settings and inventory the new normal."""
    chosen = as_hosts(hosts)

    from orchestrator.state import accepting, deciding
    from orchestrator.state.now import remember
    from orchestrator.store.decisions import as_json

    made = accepting.accept(remember(Dataset(results)), reason, run_id, chosen, accelerators or (), devices or ())
    advice = " To accept one that was left out, name it with --host or --device." if made.left_out else ""
    line = f"Accepted as {made.id}: {deciding.described(made)}. Wrong results and errors still stand.{advice}"
    print_record(as_json(made), output, line)


def _kinds(decision: Decision) -> str:
    return ", ".join(sorted({named.cause for named in decision.incidents}))


def _moment(given: str) -> datetime:
    """A day lasts until its end, in UTC."""
    try:
        moment = datetime.fromisoformat(given.strip())
    except ValueError:
        if re.fullmatch(r"\s*[\d.]+\s*[a-z]+\s*", given, re.IGNORECASE):  # a bare number would be seconds
            return datetime.now(UTC) + as_duration(given, "--until")
        raise UsageError(f"--until takes a date such as 2027-01-31 or a time such as 14d, not {given!r}") from None
    moment = datetime.combine(moment, time(23, 59, 59)) if len(given.strip()) <= 10 else moment
    return moment.replace(tzinfo=moment.tzinfo or UTC)
