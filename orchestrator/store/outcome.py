"""How a case ended: the part of a row that only a node knows. It is checked as it is made, so it can be stored."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from orchestrator.hardware.found import Problem
from orchestrator.hardware.sensors import Load, State
from tasks.spec import Fault

Status = Literal["ok", "skipped", "unavailable", "wrong", "error", "timeout"]

# A family's details of these names get a column; its other details go into `details` as JSON.
FAMILY_COLUMNS = {"examples_per_s": float, "loss": float, "elapsed_s": float, "peak_memory_bytes": int}
_COUNTERS = ("ecc_corrected", "ecc_uncorrected", "remapped_rows")


class UnfitDetails(ValueError):
    """A family's details cannot be stored."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A rate, and the timing behind it. Fields are dataset columns."""

    value: float
    seconds: float
    tflops: float | None = None
    gb_per_s: float | None = None
    items_per_s: float | None = None
    peak_tflops: float | None = None
    peak_gb_per_s: float | None = None
    peak_is_estimate: bool | None = None
    share_of_peak: float | None = None
    min_seconds: float | None = None
    noise: float | None = None
    samples: tuple[float, ...] = ()
    steps_per_sample: int | None = None
    compute_s: float | None = None
    efficiency: float | None = None
    waited_share: float | None = None
    digest: str | None = None
    compile_s: float | None = None
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class Readings:
    """A device's sensors before, during and after one case."""

    before: State = field(default_factory=State)
    load: Load = field(default_factory=Load)
    after: State = field(default_factory=State)

    def columns(self) -> dict[str, Any]:
        columns = vars(self.load) | vars(self.after)
        if self.load.throttle_reasons is not None:
            columns["throttle_reasons"] = ",".join(self.load.throttle_reasons)
        for counter in _COUNTERS:
            before, after = getattr(self.before, counter), getattr(self.after, counter)
            columns[f"{counter}_new"] = None if before is None or after is None else after - before
        return columns


@dataclass(frozen=True)
class Outcome:
    status: Status
    message: str | None = None
    measurement: Measurement | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    readings: Readings | None = None
    other_processes: int | None = None  # the most that shared the device at once; None where they cannot be seen
    software: Mapping[str, str] | None = None
    wall_s: float | None = None
    port: str | None = None
    peer_host: str | None = None
    peer_device_id: str | None = None
    peer_port: str | None = None
    # Where one case measured several links: each one's near device and outcome. They are stored in this one's place.
    links: tuple[tuple[str, "Outcome"], ...] = ()
    fault: Fault | None = None  # where the node knows the part, the cause and the action
    during_run: bool | None = None  # whether that fault arose while the run went on

    @classmethod
    def of_fault(cls, fault: Fault) -> "Outcome":
        return cls("wrong" if fault.verdict == "fail" else "ok", fault.message, fault=fault)

    @classmethod
    def of_problem(cls, problem: Problem) -> "Outcome":
        fault = Fault(problem.message, action=problem.action, cause=problem.cause) if problem.action else None
        return cls(problem.status, problem.message, fault=fault)

    def __post_init__(self) -> None:
        if self.status not in get_args(Status):
            raise ValueError(f"{self.status!r} is no status")
        if self.message:  # an exception's text may hold bytes that are not UTF-8
            object.__setattr__(self, "message", self.message.encode(errors="backslashreplace").decode())
        object.__setattr__(self, "details", _storable(self.details) if self.details else {})

    def of_device(self, device_id: str) -> list["Outcome"]:
        """One for each of the device's rows."""
        if not self.links:
            return [self]
        own = (outcome for near, outcome in self.links if near == device_id)
        watched = {} if self.other_processes is None else {"other_processes": self.other_processes}
        return [replace(each, **watched) for each in own] or [Outcome("skipped", "its peers are not in the run")]  # type: ignore[arg-type]

    def columns(self) -> dict[str, Any]:
        others = {name: value for name, value in self.details.items() if name not in FAMILY_COLUMNS}
        return {
            "status": self.status,
            "message": self.message,
            "other_processes": self.other_processes,
            "software": json.dumps(self.software) if self.software else None,
            "during_run": self.during_run,
            "wall_s": self.wall_s,
            **{name: getattr(self, name) for name in ("port", "peer_host", "peer_device_id", "peer_port")},
            "details": json.dumps(others) if others else None,
            **(_fault_columns(self.fault) if self.fault else {}),
            **(vars(self.measurement) if self.measurement else {}),
            **(self.readings.columns() if self.readings else {}),
            **{name: self.details[name] for name in FAMILY_COLUMNS if name in self.details},
        }


@dataclass(frozen=True)
class Checked:
    """What one check made of one subject: a row for each outcome."""

    family: str
    case_name: str
    device_id: str | None  # None for the host
    outcomes: tuple[Outcome, ...]
    columns: Mapping[str, Any] = field(default_factory=dict)  # more of them, for each of its rows

    @property
    def faults(self) -> list[Fault]:
        return [outcome.fault for outcome in self.outcomes if outcome.fault]


def _fault_columns(fault: Fault) -> dict[str, Any]:
    own = {name: getattr(fault, name) for name in ("part", "action", "cause", "short_by", "occurrence")}
    signs = json.dumps(dict(sorted(fault.signs))) if fault.signs else None  # of each name, the worst
    return {"severity": fault.verdict, **own, "signs": signs}


def _storable(details: Mapping[str, Any]) -> dict[str, Any]:
    """As plain values, since the driver cannot unpickle a tensor. JSON has no NaN or infinity, so those are null."""
    try:
        plain = json.loads(json.dumps(dict(details), default=as_plain), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError) as error:
        raise UnfitDetails(f"its details are not JSON ({error})") from None
    for name, kind in FAMILY_COLUMNS.items():
        if (value := plain.get(name)) is None:
            continue
        if type(value) not in (int, float) or (int in (kind, type(value)) and abs(value) >= 2**63):
            raise UnfitDetails(f"its detail `{name}` has a column, and so must be one number, not {value!r:.60}")
        plain[name] = kind(value)
    return plain


def as_plain(array: Any) -> object:
    """For JSON, of a tensor or of NumPy's arrays and numbers."""
    if not hasattr(array, "tolist"):
        raise TypeError(f"a value of type {type(array).__name__} cannot be stored")
    return array.tolist()
