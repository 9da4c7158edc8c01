"""What operators have decided. Each decision is a file of its own, and none changes a row."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from orchestrator.model import Decision, Named, Part
from orchestrator.store.dataset import DataFile, Dataset

FOLDER = "_decisions"
_TYPES = ("ack", "removal", "resolve", "accept")


def as_json(decision: Decision) -> dict[str, Any]:
    """Without what its type does not have."""
    stored = dataclasses.asdict(decision)
    stored |= {name: datetime.fromtimestamp(stored[name], UTC).isoformat() for name in ("at", "until") if stored[name]}
    stored["runs"] = {run_id: sorted(devices) for run_id, devices in decision.runs.items()}
    stored["incidents"] = [named | {"part": named["part"]._asdict()} for named in stored["incidents"]]
    return {name: value for name, value in stored.items() if value}


def record(dataset: Dataset, decision: Decision) -> None:
    dataset.write(f"{FOLDER}/_{decision.id}.json", json.dumps(as_json(decision), indent=1).encode())


def load_decisions(dataset: Dataset, files: Iterable[DataFile] | None = None) -> tuple[list[Decision], dict[str, str]]:
    """Those that have not been withdrawn, the oldest first; and the files that could not be read."""
    loaded = dataset.parse_each(dataset.documents(FOLDER, files), _from_json)
    stored = sorted(filter(None, loaded.values()), key=lambda decision: (decision.at, decision.id))
    removed = {decision.ack_id for decision in stored}
    damaged = {path: "it is not the record of a decision" for path, decision in loaded.items() if not decision}
    return [decision for decision in stored if decision.type != "removal" and decision.id not in removed], damaged


def _from_json(stored: Mapping[str, Any]) -> Decision:
    named = [Named(**each | {"part": Part(**each["part"])}) for each in stored.get("incidents", ())]
    named += [each for finding in stored.get("findings", ()) for each in _named_in_format_2(finding)]
    runs = {run_id: frozenset((h, d) for h, d in devices) for run_id, devices in stored.get("runs", {}).items()}
    texts: dict[str, Any] = {name: str(stored.get(name, "")) for name in ("id", "who", "reason", "target", "ack_id")}
    hosts: dict[str, Any] = {name: tuple(stored.get(name, ())) for name in ("retired", "drained", "left_out")}
    return Decision(
        type=_TYPES[_TYPES.index(stored["type"])],
        at=datetime.fromisoformat(stored["at"]).timestamp(),
        until=datetime.fromisoformat(stored["until"]).timestamp() if stored["type"] == "ack" else 0,
        orders={host: float(order) for host, order in stored.get("orders", {}).items()},
        incidents=tuple(named),
        runs=runs,
        devices_only=bool(stored.get("devices_only")),
        **texts | hosts,
    )


def _named_in_format_2(finding: Mapping[str, Any]) -> Iterator[Named]:
    """There an acknowledgement lists findings, each with all the causes that it joined in its `signs`."""
    host, kind = finding["host"], finding["kind"]
    part = Part(host, "", finding["part"]) if finding["part"] else Part(host, finding["device_id"])
    extents: dict[str, dict[str, float]] = {"slow" if kind == "slow" else finding["cause"] or kind: {}}
    for sign, degree in finding.get("signs", {}).items():
        cause, _, place = sign.partition(" ")
        extents.setdefault(cause, {})[place] = float(degree)
    for cause, extent in extents.items():
        own = {"verdict": finding["verdict"], "shortfall": finding["shortfall"], "families": tuple(finding["families"])}
        yield Named(part=part, cause=cause, kind=kind, extent=extent, **own)
