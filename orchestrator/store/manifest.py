"""The record of what a run set out to do, which shows what an interrupted run lacks and lets it be resumed."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from typing import Any

from orchestrator.model import host_id
from orchestrator.store.dataset import Dataset

CHECK_PRESET = "check"  # what a stored check has in the place of a preset

Worklist = Mapping[str, Sequence[str]]  # case names by family


@dataclass(slots=True)
class Manifest:
    run_id: str
    started_at: str
    plan: dict[str, Any]
    finished: bool = False
    worklists: list[Worklist] = field(default_factory=list)  # most devices share theirs
    devices: dict[str, dict[str, Any]] = field(default_factory=dict)  # by id: host, accelerator, index, worklist
    ordered_at: str | None = None  # when it started or, if a clock was wrong, just after the run before it
    host_checks: dict[str, Worklist] = field(default_factory=dict)  # by host
    learned: dict[str, Any] = field(default_factory=dict)  # what its hosts told of the topology

    def as_bytes(self) -> bytes:
        return json.dumps({each.name: getattr(self, each.name) for each in fields(self)}).encode()

    def expect(self, host: str, accelerator: str, device_id: str, index: int | None, worklist: Worklist) -> None:
        if worklist not in self.worklists:
            self.worklists.append(worklist)
        number = self.worklists.index(worklist)
        self.devices[device_id] = {"host": host, "accelerator": accelerator, "device_index": index, "worklist": number}

    def expect_also(self, device_id: str, family: str, case_name: str) -> None:
        device = self.devices[device_id]
        worklist = self.worklists[device["worklist"]]
        more = {**worklist, family: [*worklist.get(family, ()), case_name]}
        self.expect(device["host"], device["accelerator"], device_id, device["device_index"], more)

    def subjects(self) -> Iterator[tuple[dict[str, Any], Worklist]]:
        """The columns that name each device, and each host with checks of its own, and what is planned for it."""
        models: dict[str, str] = {}
        for device_id, device in self.devices.items():
            columns = {name: device[name] for name in ("host", "accelerator", "device_index")}
            models.setdefault(device["host"], device["accelerator"])
            yield columns | {"device_id": device_id}, self.worklists[device["worklist"]]
        for host, checks in self.host_checks.items():
            yield {"host": host, "accelerator": models[host], "device_id": host_id(host), "subject": "host"}, checks


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def new_manifest(run_id: str, plan: dict[str, Any], after: datetime | None = None) -> Manifest:
    now = datetime.now(UTC)
    ordered_at = max(now, after + timedelta(milliseconds=1)) if after else now
    return Manifest(run_id, now.isoformat(), plan, ordered_at=ordered_at.isoformat())


def record_path(run_id: str, suffix: str = ".json") -> str:
    return f"_runs/_{run_id}{suffix}"


def save(dataset: Dataset, manifest: Manifest) -> None:
    dataset.write(record_path(manifest.run_id), manifest.as_bytes())
