"""Verdicts in Prometheus' text format, for node_exporter's textfile collector.

No label holds a message, a run or a card's id, so a host's series stay few and outlive a swapped card.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.incidents.verdicts import Audit, DeviceVerdict, HostVerdict, Status
from orchestrator.model import VERDICTS, host_id
from orchestrator.units import as_rate, is_latency
from orchestrator.words import part_name

Sample = tuple[Mapping[str, object], float]

KINDS = {"slow", "fading", "unsteady", "suspect", "sensor", "check", "expect", "odd", "missing", "replaced", "stale"}
KINDS |= {"wrong", "error", "timeout", "invalid", "unavailable", "skipped", "repeat"}

_HELP = {
    "generated_timestamp_seconds": "When these figures were made.",
    "damaged_files": "Files of the dataset that could not be read.",
    "host_verdict": "1 for the host's verdict, and 0 for the other three.",
    "device_verdict": "1 for the device's verdict, and 0 for the other three.",
    "findings": "The host's findings, its devices' included.",
    "fleet_findings": "Findings that most of the fleet shares.",
    "host_drain": "1 if the host should be drained.",
    "host_silent": "1 if the host's evidence is too old to count, or there is none, unless that is acknowledged.",
    "host_failures": "How often the host has begun to fail.",
    "host_repair": "1 for the last step of the host's repair, while that goes on.",
    "evidence_age_seconds": "The age of the host's latest evidence, on the device that was seen longest ago.",
    "rates_age_seconds": "The age of the host's latest benchmarks, on the device that was measured longest ago.",
    "rate": "The device's latest rate on a family's headline case.",
}


def metrics(audit: Audit, source: str, strict: bool = False) -> str:
    """`source` is the command, so that the files of `status` and `check` can lie side by side."""
    families = dict(_verdicts(audit, strict)) | dict(_history(audit) if isinstance(audit, Status) else ())
    lines = []
    for name, samples in families.items():
        lines += [f"# HELP fleetmark_{name} {_HELP[name]}", f"# TYPE fleetmark_{name} gauge"]
        # A series may come only once, so of the devices that share a slot the last is kept.
        series = {_labels({"source": source, **labels}): value for labels, value in samples}
        lines += [f"fleetmark_{name}{{{labels}}} {float(value):.12g}" for labels, value in series.items()]
    return "\n".join(lines) + "\n"


def _verdicts(audit: Audit, strict: bool) -> Iterator[tuple[str, Iterable[Sample]]]:
    yield "generated_timestamp_seconds", [({}, int(time.time()))]
    yield "damaged_files", [({}, len(audit.damaged_files))]
    yield "host_verdict", (({"host": h.host, "verdict": v}, v == h.verdict) for h in audit.hosts for v in VERDICTS)
    worst_last = sorted(audit.devices, key=lambda device: -VERDICTS.index(device.verdict))
    yield "device_verdict", ((_slot(d) | {"verdict": v}, v == d.verdict) for d in worst_last for v in VERDICTS)

    # A host's finding is also listed on each device that it makes unfit.
    subjects: list[DeviceVerdict | HostVerdict] = [*audit.devices, *audit.hosts]
    told = {(subject.host, finding.message): finding for subject in subjects for finding in subject.findings}
    own = Counter((host, _kind(f.kind), f.verdict, str(f.acknowledged).lower()) for (host, _), f in told.items())
    names = ("host", "kind", "verdict", "acknowledged")
    yield "findings", ((dict(zip(names, values, strict=True)), n) for values, n in own.items())
    shared = Counter((_kind(finding.kind), finding.verdict) for finding in audit.fleet if not finding.acknowledged)
    yield "fleet_findings", (({"kind": kind, "verdict": verdict}, n) for (kind, verdict), n in shared.items())
    drained = set(audit.hosts_to_drain(strict))
    yield "host_drain", (({"host": host.host}, host.host in drained) for host in audit.hosts)


def _history(status: Status) -> Iterator[tuple[str, Iterable[Sample]]]:
    yield "evidence_age_seconds", (({"host": h.host}, round(h.age_s)) for h in status.hosts if h.age_s is not None)
    measured = (host for host in status.hosts if host.rates_age_s is not None)
    yield "rates_age_seconds", (({"host": host.host}, round(host.rates_age_s or 0)) for host in measured)
    silent = {d.host for d in status.devices for f in d.findings if f.kind == "stale" and not f.acknowledged}
    yield "host_silent", (({"host": host.host}, host.host in silent) for host in status.hosts)
    yield "host_failures", (({"host": host.host}, host.failures) for host in status.hosts)
    yield "host_repair", (({"host": h.host, "step": h.repair["step"]}, 1) for h in status.hosts if h.repair)
    # A swapped card gives way to its successor, and the slowest of a card's slices stands for it.
    rates = [(device, _more_is_better(rate)) for device in status.devices for rate in device.rates]
    rates.sort(key=lambda each: (each[0].measured_at or status.now, -each[1]["value"]))
    yield (
        "rate",
        ((_slot(d) | {"family": r["family"], "case": r["case_name"], "unit": r["unit"]}, r["value"]) for d, r in rates),
    )


def _more_is_better(rate: dict[str, Any]) -> dict[str, Any]:
    """A dashboard takes the lowest value for the slowest."""
    return rate | {"value": as_rate(rate["value"], rate["unit"]), "unit": "1/s"} if is_latency(rate["unit"]) else rate


def _slot(device: DeviceVerdict) -> dict[str, str]:
    unnumbered = "host" if device.device_id == host_id(device.host) else "other"
    name = part_name(device.device_kind, device.device_index, unnumbered)
    return {"host": device.host, "accelerator": device.accelerator, "device": name}


def _kind(kind: str) -> str:
    return kind if kind in KINDS else "other"  # another tool's status may be any text


def _labels(labels: Mapping[str, object]) -> str:
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n"}
    return ",".join(f'{name}="{str(value).translate(escapes)}"' for name, value in labels.items())
