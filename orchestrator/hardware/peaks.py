"""Resolves a reported device name to its model and dense peak rates, from peaks.csv."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.decoding import read_table
from orchestrator.hardware.estimates import estimated_tflops
from tasks.spec import Device

PEAK_DTYPES = ("fp64", "fp32", "tf32", "fp16", "fp16_acc16", "bf16", "fp8", "int8", "fp4")

_MIG_NAME = re.compile(r"(?P<parent>.+) mig (?P<profile>(\d+c\.)?\d+g\.(?P<gb>\d+)gb\S*)")


@dataclass(frozen=True)
class Model:
    """A row of the table, with its figures divided down to one device."""

    accelerator: str
    vendor: str
    reported_names: tuple[str, ...]
    arch: str
    cores: int | None
    memory_gib: float
    memory_gb_per_s: float
    tflops: Mapping[str, float]
    devices_per_chip: int
    confidence: str
    sources: tuple[str, ...]
    power: str = "full"  # its class: how its power limit compares with what its chip can draw


@dataclass(frozen=True)
class Peak:
    accelerator: str
    tflops: Mapping[str, float] = field(default_factory=dict)
    memory_gb_per_s: float | None = None
    note: str | None = None  # why the peak is unknown, and how to supply it


@functools.cache
def table() -> tuple[Model, ...]:
    return tuple(map(_per_device, read_table(Path(__file__).with_name("peaks.csv"))))


def _per_device(row: Mapping[str, str]) -> Model:
    parts = int(row["devices_per_chip"])
    return Model(
        accelerator=row["model"],
        vendor=row["vendor"],
        reported_names=tuple(row["reported_names"].split("|")),
        arch=row["arch"],
        cores=int(row["cores"]) // parts if row["cores"] else None,
        memory_gib=float(row["memory_gib"]) / parts,
        memory_gb_per_s=float(row["memory_gb_per_s"]) / parts,
        tflops={dtype: float(row[dtype]) / parts for dtype in PEAK_DTYPES if row[dtype]},
        devices_per_chip=parts,
        confidence=row["confidence"],
        sources=tuple(row["sources"].split("|")),
        power=row["power"],
    )


@functools.lru_cache(maxsize=1024)
def normalise(name: str) -> str:
    return " ".join(name.lower().split())


def models_named(name: str) -> list[Model]:
    """Whole names only: `L4` is part of `L40S`, which is three times as fast."""
    return [m for m in table() if normalise(name) in map(normalise, (m.accelerator, *m.reported_names))]


def resolve(name: str, cores: int | None = None) -> Peak:
    """The peak of one device of that name, which reports `cores` SMs or CUs. Never another model's."""
    if (mig := _MIG_NAME.fullmatch(normalise(name))) and (parents := models_named(mig["parent"])):
        parent = parents[0]
        accelerator = f"{parent.accelerator}-MIG-{mig['profile']}"
        if not (cores and parent.cores):
            return _unknown(name, accelerator, "the peak of a MIG slice follows from its SMs and its card's")
        # A slice has whole eighths of the card's memory, and of its bandwidth.
        memory_share = round(8 * int(mig["gb"]) / parent.memory_gib) / 8
        return _part_of(parent, accelerator, cores / parent.cores, memory_share)

    models = models_named(name)
    if len(models) > 1:
        candidates = " or ".join(f"{model.accelerator} ({model.cores} CUs)" for model in models)
        models = [model for model in models if model.cores == cores]
        if not models:
            return _unknown(name, short_name(name), f"the name stands for {candidates}")
    if not models:
        return _unknown(name, short_name(name), "the table has no such model")
    (model,) = models
    if model.vendor == "AMD" and cores and model.cores and cores < model.cores:  # a partition keeps the card's name
        return replace(_part_of(model, f"{model.accelerator}-{cores}CU", cores / model.cores, 1), memory_gb_per_s=None)
    return Peak(model.accelerator, model.tflops, model.memory_gb_per_s)


def with_peak(device: Device, supplied: Mapping[str, Peak]) -> Device:
    """Names the device and gives it its peak. The user's figures go first, then the table's, then an estimate."""
    if not device.model:
        peak = resolve(device.name, device.cores)
        estimate = {} if peak.tflops else estimated_tflops(device)
        device = replace(
            device,
            model=peak.accelerator,
            peak_tflops=peak.tflops or estimate,
            memory_gb_per_s=device.memory_gb_per_s if estimate else peak.memory_gb_per_s,
            peak_is_estimate=bool(estimate),
        )
    for name, own in supplied.items():
        if normalise(name) in (normalise(device.name), normalise(device.model)):
            if device.peak_is_estimate and device.kind != "cpu" and own.tflops:  # or they would count as estimates too
                device = replace(device, peak_tflops={}, memory_gb_per_s=None)
            device = replace(
                device,
                peak_tflops={**device.peak_tflops, **own.tflops},
                memory_gb_per_s=own.memory_gb_per_s or device.memory_gb_per_s,
                peak_is_estimate=device.peak_is_estimate and not own.tflops.keys() >= device.peak_tflops.keys(),
            )
    return device


def short_name(name: str) -> str:
    words = re.findall(r"[\w.+]+", re.sub(r"^\s*(NVIDIA|AMD|Tesla)\s+(GeForce\s+|Instinct\s+)?", "", name))
    return "-".join(words) or "unnamed"


def how_to_supply(name: str) -> str:
    return f'supply it in a --config file as peaks: {{"{name}": {{tflops: {{bf16: ...}}, memory_gb_per_s: ...}}}}'


def _unknown(name: str, accelerator: str, reason: str) -> Peak:
    return Peak(accelerator, note=f"peak unknown, since {reason}: {how_to_supply(name)}")


def _part_of(model: Model, accelerator: str, compute_share: float, memory_share: float) -> Peak:
    tflops = {dtype: rate * compute_share for dtype, rate in model.tflops.items()}
    return Peak(accelerator, tflops, model.memory_gb_per_s * memory_share)
