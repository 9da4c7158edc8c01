"""Finds the devices that should have rows in a run and have none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pandas as pd

from orchestrator.audit.findings import DeviceVerdict, Finding
from orchestrator.audit.measurements import DEVICE
from orchestrator.report.text import count
from orchestrator.results.schema import INVENTORY_FAMILY

_LOOK = "look for it with `lspci`, and for Xid errors in `dmesg`."


@dataclass(frozen=True)
class Scope:
    """The globs that a run was narrowed to. What they exclude was left out on purpose."""

    hosts: Sequence[str] = ()
    accelerators: Sequence[str] = ()


def sightings(history: pd.DataFrame) -> pd.DataFrame:
    """The devices of each earlier run, oldest first, with the run's number as `run`."""
    seen = history[history.family != INVENTORY_FAMILY].groupby(["run_id", *DEVICE], as_index=False)
    seen = seen.agg(accelerator=("accelerator", "min"), device_index=("device_index", "min"))
    started = history.groupby("run_id").measured_at.min().sort_values(kind="stable")
    return seen.assign(run=started.index.get_indexer(seen.run_id)).sort_values("run", kind="stable")


def vanished(devices: pd.DataFrame, seen: pd.DataFrame, scope: Scope) -> Iterator[DeviceVerdict]:
    """Those that a host of this run had in its previous run, and that have not turned up on any host since."""
    if seen.empty:
        return
    answered = devices[~devices.is_stand_in]
    previous = seen[seen.run == seen.groupby("host").run.transform("max")]
    last_seen = previous.device_id.map(seen.groupby("device_id").run.max())
    gone = previous[
        previous.host.isin(answered.host) & ~previous.device_id.isin(devices.device_id) & (previous.run == last_seen)
    ]
    gone = gone[~gone.device_id.str.endswith(":cpu")]  # a host's CPU is audited only while it has no accelerator
    models = set(answered.accelerator)
    now = answered[~answered.device_id.str.endswith(":cpu")].groupby("host").size()
    before = previous.groupby("host").size()
    for row in gone.itertuples():
        if row.accelerator not in models and not _matches(row.accelerator, scope.accelerators):
            continue
        message = f"{row.device_id} was in this host in run {row.run_id} and is gone"
        if now.get(row.host, 0) >= before[row.host]:
            kind, message = "replaced", f"{message}; another has its place: if you replaced it, there is nothing to do."
        else:
            kind, message = "missing", f"{message}: {_LOOK}"
        yield _absent(row.host, row.accelerator, row.device_id, row.device_index, kind, message)


def short_hosts(devices: pd.DataFrame, explained: set[str]) -> Iterator[DeviceVerdict]:
    """Hosts that have one device fewer than most hosts of their model, or gaps in their numbering."""
    explained = explained | set(devices.host[devices.is_stand_in])
    totals = devices.groupby("host").size()
    for model, group in devices[~devices.is_stand_in].groupby("accelerator"):
        hosts = group.groupby("host").device_index.agg(["size", "max"])
        usual = int(hosts["size"].mode().max())
        alike = int((hosts["size"] == usual).sum())
        if usual < 3 or alike < max(2, 2 * len(hosts) / 3) or "-MIG-" in model:
            continue
        short = hosts[(hosts["size"] == usual - 1) | ((hosts["size"] < usual) & (hosts["max"] >= hosts["size"]))]
        for host, present in short["size"].items():
            if host not in explained and totals[host] < usual:
                message = f"this host has {present} {model} where {count(alike, 'other host')} have {usual}: {_LOOK}"
                yield _absent(host, model, f"{host}:missing", None, "missing", message)


def absent_hosts(devices: pd.DataFrame, seen: pd.DataFrame, scope: Scope) -> list[str]:
    """Hosts of this fleet's previous run that took no part. Fleets shrink on purpose, so this is only a note."""
    previous = seen[seen.run == seen.run[seen.host.isin(devices.host)].max()]
    absent = previous[~previous.host.isin(devices.host) & ~previous.device_id.isin(devices.device_id)]
    pairs = zip(absent.host, absent.accelerator, strict=True)
    return sorted(
        {host for host, model in pairs if _matches(host, scope.hosts) and _matches(model, scope.accelerators)}
    )


def _matches(name: str, globs: Sequence[str]) -> bool:
    return not globs or any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)


def _absent(host: str, model: str, device_id: str, index: float | None, kind: str, message: str) -> DeviceVerdict:
    finding = Finding(kind, INVENTORY_FAMILY, "device", message, "untested")
    return DeviceVerdict(host, model, device_id, None if pd.isna(index) else int(index or 0), "untested", [finding])
