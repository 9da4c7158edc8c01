"""Lists the stored runs."""

import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from orchestrator.results import manifest as manifests
from orchestrator.results.dataset import Dataset
from orchestrator.results.read import files_by_run, read_files


@dataclass(frozen=True)
class RunSummary:
    run_id: str
    started_at: datetime
    hosts: int
    devices: int
    families: list[str]
    preset: str | None = None
    tags: dict[str, str] | None = None
    finished: bool | None = None  # unknown for a run that another tool stored


def list_runs(dataset: Dataset) -> list[RunSummary]:
    """Oldest first. Only files that other tools wrote are opened."""
    files = files_by_run(dataset)
    runs = {run_id: _from_manifest(manifests.load(dataset, run_id)) for run_id in files if run_id}
    foreign = defaultdict(list)
    if files[None]:
        columns = ("run_id", "measured_at", "host", "device_id", "family", "tags")
        for row in read_files(dataset, files[None], columns).table.to_pylist():
            foreign[row["run_id"]].append(row)
    for run_id in foreign.keys() - runs.keys():
        rows = foreign[run_id]
        runs[run_id] = RunSummary(
            run_id,
            started_at=min(row["measured_at"] for row in rows),
            hosts=len({row["host"] for row in rows}),
            devices=len({row["device_id"] for row in rows}),
            families=sorted({row["family"] for row in rows}),
            tags=json.loads(rows[0]["tags"] or "{}"),
        )
    return sorted(runs.values(), key=lambda run: (run.started_at, run.run_id))


def _from_manifest(manifest: manifests.Manifest) -> RunSummary:
    return RunSummary(
        manifest.run_id,
        started_at=datetime.fromisoformat(manifest.started_at),
        hosts=len({device["host"] for device in manifest.devices.values()}),
        devices=len(manifest.devices),
        families=[planned["family"]["name"] for planned in manifest.plan["families"]],
        preset=manifest.plan["preset"],
        tags=manifest.plan["tags"],
        finished=manifest.finished,
    )
