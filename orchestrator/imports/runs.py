"""What every import has, whether of measurements or of a topology: a run for its rows, and a report."""

import hashlib
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.model import UNCOUNTED
from orchestrator.store.listing import IMPORT_TAG
from orchestrator.store.schema import SCHEMA_VERSION


@dataclass(frozen=True)
class Imported:
    """What became of one file, or of one round of its tests."""

    file: str
    families: list[str]
    hosts: list[str]
    run_id: str  # that holds its rows; empty for a topology that is no scan
    rows: int  # that were added
    statuses: dict[str, int]  # of those rows
    measured_at: datetime | None  # None if it added nothing
    notes: list[str]


def run_id_of(at: datetime, content: bytes) -> str:
    return f"{at:%Y%m%d-%H%M%S}-{hashlib.sha256(content).hexdigest()[:6]}"


def run_columns(run_id: str, at: datetime) -> dict[str, Any]:
    return {
        "run_id": run_id,
        "measured_at": at,
        "tags": json.dumps(dict([IMPORT_TAG])),
        "attempt": 1,
        "schema_version": SCHEMA_VERSION,
        "family_version": 1,
        # A file shows the devices that its tool was given, so it never shows that a host has no others.
        "withheld_devices": UNCOUNTED,
    }
