"""Options that several commands share, and how their values are read."""

import os
import re
from datetime import timedelta
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.errors import UsageError
from orchestrator.plan.host_lists import expand
from orchestrator.plan.overrides import Overrides


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


class MetricsFormat(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    prometheus = "prometheus"


def _dataset_name(given: str) -> str:
    if not given:  # as an unset variable gives. It would mean the working folder
        raise UsageError("--results is empty: name the dataset")
    return given


def _file_name(given: str) -> Path:
    """Without a parser, typer would look at the file, and `check` must outlast a mount that hangs."""
    return Path(os.path.expanduser(given))


MetricsOption = Annotated[
    MetricsFormat, Option("--format", case_sensitive=False, help="But for table, only data is printed.")
]
FormatOption = Annotated[
    Format, Option("--format", case_sensitive=False, help="With json or csv, only data is printed.")
]
Results = Annotated[
    str, Option(parser=_dataset_name, metavar="PATH_OR_URI", help="The dataset: a folder, s3://… or gs://….")
]
Config = Annotated[Path | None, Option(parser=_file_name, metavar="FILE", help="A YAML file of settings.")]
Address = Annotated[
    str | None, Option(metavar="ADDR", help="A running Ray's HOST:PORT, or `local` for an embedded one.")
]
Cluster = Annotated[Path | None, Option(metavar="FILE", help="The file that the cluster was brought up from.")]
Hosts = Annotated[list[str] | None, Option("--host", metavar="HOSTS", help="Only these: a glob, a list, gpu[001-016].")]
Accelerators = Annotated[list[str] | None, Option("--accelerator", metavar="GLOB", help="Only these models.")]
Devices = Annotated[
    list[str] | None, Option("--device", metavar="ID", help="Only these: a UUID, a serial or host:index.")
]
Root = Annotated[Path, Option(metavar="DIR", help="Where sys/, proc/ and dev/kmsg are.")]
RunId = Annotated[str | None, Option("--run", metavar="RUN", help="By default the latest run or import.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="audit.KEY=VALUE", help="Change a threshold.")]
Strict = Annotated[bool, Option("--strict", help="Treat a warning as a failure.")]
MaxAge = Annotated[str, Option(metavar="TIME", help="Older evidence is no pass: such as 36h or 7d.")]
MaxOut = Annotated[str, Option(metavar="SHARE", help="Of the nodes, that may be out on Fleetmark's account.")]


def as_duration(given: str, flag: str) -> timedelta:
    from tasks.settings import in_seconds

    try:
        if (span := timedelta(seconds=float(in_seconds(given)))) > timedelta(0) and span.days < 10**5:
            return span
    except (ValueError, OverflowError):
        pass
    raise UsageError(f"{flag} takes a time such as 36h or 7d, not {given!r}")


def as_share(given: str) -> Fraction:
    """A bare 1 could be a host, a percent or all."""
    if match := re.fullmatch(r"(\d{1,3}(?:\.\d{1,9})?) ?%|(0|0?\.\d{1,9}|1\.0+)", given.strip()):
        share = Fraction(match[1]) / 100 if match[1] else Fraction(match[2])
        if share <= 1:
            return share
    raise UsageError(f"--max-out takes a share of the fleet, such as 10% or 0.1, not {given!r}")


def as_hosts(given: list[str] | None) -> list[str]:
    try:
        names = expand(given or ())
    except ValueError as error:
        raise UsageError(str(error)) from None
    if given and not names:
        raise UsageError("the list of hosts is empty")
    return names


def as_overrides(config: Path | None, overrides: list[str] | None) -> Overrides:
    if not (config or overrides):
        return Overrides()
    from orchestrator.plan.build import build_plan

    if stray := [override for override in overrides or () if not override.strip().lower().startswith("audit.")]:
        raise UsageError(f"only thresholds can be set here, as in audit.fail_below=0.15, not {stray[0]!r}")
    plan = build_plan(preset="quick", config=config, overrides=overrides or ())
    given = {name: getattr(plan, name) for name in ("expect", "topology") if name in plan.model_fields_set}
    return Overrides(plan.audit.model_dump(exclude_unset=True), **given)
