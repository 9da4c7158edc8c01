"""How each kind of row is judged, and the peak that it is set against.

Rows of format 1 and of other tools do not say so themselves. The built-in families are then known by their exact
names. Any other gets no expectation, and an unknown spread.
"""

import math
import re
from dataclasses import replace
from typing import Any

from orchestrator.hardware import expectations, peaks
from orchestrator.store.schema import Row
from tasks.settings import DTYPE_ALIASES, DTYPES
from tasks.shared.products import product_spread
from tasks.spec import Judging

BURN_IN = "burn-in"

_DTYPE_WORDS = {name: name for name in DTYPES} | {"sgemm": "fp32", "dgemm": "fp64", "hgemm": "fp16"}
_DTYPE_WORDS |= {word: name for word, name in DTYPE_ALIASES.items() if not word.isalpha()}  # "single" may mean anything
_EAGER = Judging(spread=0.15, bound_by="host")
_CPU_NAMES = re.compile(r"(?i)cpu|xeon|epyc|ryzen|graviton")
_MESSAGE_SIZE = re.compile(r"(?i)(?<![a-z\d.])(\d{1,15})(?:([kmg])i?b?|b|(?=_busbw))(?![a-z\d])")
# Libraries often have no tuned kernel for these, so their floor is lower.
_FLOOR_FACTORS = {"int8": 0.25, "fp4": 0.25, "fp8": 0.5}

# What `declared` adds to a kind's columns.
TRAITS = {
    "work_name": "varchar",  # the case, or the series that it is an interval of
    "is_brief": "boolean",
    "on_cpu": "boolean",
    "designed_lanes": "bigint",
    "table_peak": "double",
    "table_ceiling": "double",  # no true rate is far above it
    "model_work": "varchar",  # what the table of expectations calls the case
    "model_share": "double",
    "model_doubt": "double",
    "floor_factor": "double",
    "has_like_routes": "boolean",
    "sweep": "varchar",  # the name that it shares with the cases that differ only in the size of their messages
    "message_bytes": "double",
}


def declared(kind: Row) -> dict[str, Any]:
    """Also takes whether its rows `have_elapsed` times, `have_peer` hosts and `have_cpu_ids`."""
    given = {name: value for name, value in kind.items() if value is not None}
    if kind["have_peer"]:
        given.setdefault("subject", "link")
    implied = {} if "bound_by" in given else _traits(**given)
    own = {**kind, "family_version": 1, "unit": "", "is_brief": False, **implied, **given}
    is_named_a_cpu = kind["have_cpu_ids"] or bool(_CPU_NAMES.search(own["accelerator"]))
    own["on_cpu"] = own["device_kind"] == "cpu" if own["device_kind"] else is_named_a_cpu
    own["subject"] = own["subject"] if own["subject"] in ("host", "link") else "device"
    own["work_name"] = own["series"] or own["case_name"]
    if own["dtype"]:
        spelled = own["dtype"].lower().removeprefix("torch.")
        own["dtype"] = DTYPE_ALIASES.get(spelled, spelled)
    return own | _of_its_model(own) | _of_its_sweep(own)


def _of_its_sweep(kind: Row) -> dict[str, Any]:
    """A device's own memory is left out, and so are CPUs: there a small buffer is faster, since it fits a cache."""
    is_sent = kind["subject"] != "device" or kind["bound_by"] != "device"
    size = _MESSAGE_SIZE.search(kind["case_name"])
    if not (size and is_sent and kind["unit"] == "GB/s") or kind["on_cpu"]:
        return {}
    sweep = f"{kind['family']} {_MESSAGE_SIZE.sub('', kind['case_name'], 1)}"
    return {"sweep": sweep, "message_bytes": int(size[1]) * 1024.0 ** " kmg".index((size[2] or " ").lower())}


def _of_its_model(kind: Row) -> dict[str, Any]:
    model, expectation = peaks.resolve(kind["accelerator"]), kind["expectation"]
    if kind["unit"] == "TFLOP/s":
        peak, ceiling = model.tflops.get(kind["dtype"] or ""), max(model.tflops.values(), default=None)
    else:
        is_between_devices = (kind["bound_by"], kind["unit"]) == ("fabric", "GB/s")
        peak = model.memory_gb_per_s if expectation == "bandwidth" else None
        ceiling = expectations.nvlink_gb_per_s(model.accelerator) if is_between_devices else None
    works = {"bandwidth": "memory", "matmul": kind["dtype"] or ""}
    work = None if kind["on_cpu"] else works.get(expectation, expectation)
    traits = {
        "table_peak": peak,
        "table_ceiling": ceiling,
        "model_work": work,
        "floor_factor": _FLOOR_FACTORS.get(work or "", 1),
        "has_like_routes": expectations.has_like_routes(model.accelerator),
        "designed_lanes": expectations.LANES_BY_DESIGN.get(kind["accelerator"]),
    }
    if known := expectations.table().get((model.accelerator, work or "")):
        traits["model_share"] = known.burst_share if kind["timing"] == "burst" else known.sustained_share
        traits["model_doubt"] = known.doubt
    return traits


def _traits(family: str, case_name: str, have_elapsed: bool, **given: Any) -> dict[str, Any]:
    implementation, words = given.get("implementation"), re.findall(r"[a-z0-9]+", case_name.lower())
    edges = [given[edge] for edge in "mnk"] if all(map(given.get, "mnk")) else _edges_in(case_name)
    size = re.search(r"(\d+)([kmg])i?b", case_name.lower())
    mib = int(size[1]) * 1024.0 ** ("kmg".index(size[2]) - 1) if size else math.inf
    is_large = not edges or (math.prod(edges) >= 4000**3 and all(edge >= 2048 and edge % 16 == 0 for edge in edges))
    product = Judging(spread=product_spread(edges) if edges else 0.004)
    is_eager = "eager" in (implementation, *words) or (family == "train-torch" and implementation in ("fp32", "amp"))
    training = replace(_EAGER if is_eager else Judging(spread=0.006), chart="mfu")
    judging = {
        "gemm": replace(product, expectation="matmul" if is_large else None, chart="sweep"),
        "memory": Judging(spread=0.004, expectation="bandwidth" if mib >= 64 else None),
        "host-link": Judging(spread=0.04, bound_by="pcie", expectation="pcie" if mib >= 64 else None),
        "kernels": replace(product, chart="ladder"),
        "float8": replace(_EAGER if is_eager else product, chart="speedup"),
        "train-torch": training,
        "train-jax": training,
        "integrity": Judging(spread=0.03),
        "collectives": Judging(spread=0.05, bound_by="fabric"),
    }.get(family)
    subject = None
    if have_elapsed and (family == "integrity" or case_name.startswith(BURN_IN)):
        judging = Judging(spread=0.004, series=BURN_IN)
    elif family == "host-link" and case_name.startswith("both"):
        judging = Judging(spread=0.10, bound_by="host")
    elif family == "collectives" and case_name.startswith("all-reduce"):
        subject, judging = "host", Judging(spread=0.02, bound_by="fabric", expectation="nvlink" if mib >= 512 else None)
    elif family == "train-jax" and re.search(r"-dp\d+(-|$)", case_name):
        subject, judging = "host", replace(training, spread=0.02, bound_by="fabric")
    if judging is None:
        return vars(Judging())
    dtype = next(filter(None, map(_DTYPE_WORDS.get, words)), None)
    timing = next((word for word in words if word in ("burst", "sustained")), None)
    shape = dict(zip("mnk", edges, strict=False)) if judging.chart == "sweep" else {}
    # The power that was stored for a brief case is mostly that of the rest before it.
    is_brief = bool(timing or given.get("timing")) and timing != "sustained" and not judging.series
    return vars(judging) | shape | {"subject": subject, "dtype": dtype, "timing": timing, "is_brief": is_brief}


def _edges_in(case_name: str) -> list[int]:
    if triple := re.search(r"(\d+)x(\d+)x(\d+)", case_name):
        return [int(edge) for edge in triple.groups()]
    edge = re.search(r"(?:^|[^a-z0-9])[nm]?(\d{2,6})(?![a-z0-9])", case_name.lower())
    return [int(edge[1])] * 3 if edge else []
