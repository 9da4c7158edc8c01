"""What kind of work a row is. Where a column is null, the names are read instead."""

import re

import numpy as np
import pandas as pd

from orchestrator.hardware import peaks
from tasks.settings import DTYPE_ALIASES, DTYPES

BURN_IN = "burn-in"  # the case name of a burn-in's intervals, taken together

# How much healthy rates differ, between hosts and between runs, beyond what one measurement's samples show.
# A few peers or runs can agree by chance, so the spread that they show is never trusted below these.
NATURAL_SPREADS = {
    "device": (0.0, 0.004),
    "training": (0.02, 0.006),
    "brief": (0.02, 0.01),  # tiny products
    "check": (0.04, 0.03),  # loads so short that they straddle the moment at which a card reaches its power limit
    "eager": (0.15, 0.15),  # bound by the host's CPU: over six runs, a healthy H100's rate varied by 17%
    "duplex": (0.10, 0.10),  # copies both ways at once, bound by the host's memory: that card's varied by 9%
    "link": (0.05, 0.04),  # depends on the slot, and on what else uses the host's memory
    "network": (0.10, 0.10),
    "cpu": (0.15, 0.15),
}
_HOST_BOUND = ("eager", "duplex")

_DTYPE_WORDS = {name: name for name in DTYPES} | {"sgemm": "fp32", "dgemm": "fp64", "hgemm": "fp16"}
_DTYPE_WORDS |= {word: name for word, name in DTYPE_ALIASES.items() if not word.isalpha()}  # "single" may mean anything
_BYTE_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30}
_NAMING = ["accelerator", "family", "case_name", "unit", "dtype", "timing", "implementation", "m", "n", "k"]


def described(rows: pd.DataFrame) -> pd.DataFrame:
    """Fills dtype, timing and shape, and adds `peak`, `yardstick`, `nature`, `on_cpu`, `is_network`, `is_shared`."""
    kinds = rows.groupby(_NAMING, dropna=False, sort=False).ngroup().to_numpy()
    firsts = rows[_NAMING].iloc[np.unique(kinds, return_index=True)[1]]
    records = firsts.astype(object).where(firsts.notna(), None).to_dict("records")
    columns = ["dtype", "timing", "m", "n", "k", "table_peak", "yardstick", "nature"]
    traits = pd.DataFrame([_traits(**record) for record in records], columns=columns)
    traits = traits.astype(dict.fromkeys(columns, "str") | dict.fromkeys(("m", "n", "k", "table_peak"), float))
    rows = rows.assign(**traits.iloc[kinds].set_axis(rows.index))

    models = [name for name in rows.accelerator.unique() if re.search(r"(?i)cpu|xeon|epyc|ryzen|graviton", name)]
    by_name = rows.device_kind.isna() & (rows.device_id.str.endswith(":cpu") | rows.accelerator.isin(models))
    on_cpu = (rows.device_kind == "cpu") | by_name | (rows.peak_is_estimate == 1)
    is_network = rows.peer_host.notna()
    stated = rows.peak_tflops.where(rows.unit == "TFLOP/s", rows.peak_gb_per_s.where(rows.unit == "GB/s"))
    implied = (rows.value / rows.share_of_peak).where((rows.share_of_peak > 0) & (rows.unit != "tokens/s"))
    return rows.assign(
        peak=stated.where(stated > 0).fillna(implied).fillna(rows.table_peak),
        on_cpu=on_cpu,
        is_network=is_network,
        is_shared=on_cpu | is_network | rows.nature.isin(_HOST_BOUND),  # its rate depends on what else uses it
        nature=rows.nature.mask(rows.elapsed_s.notna(), "device").mask(is_network, "network").mask(on_cpu, "cpu"),
    )


def _traits(
    accelerator: str,
    family: str,
    case_name: str,
    unit: str | None,
    dtype: str | None,
    timing: str | None,
    implementation: str | None,
    m: float | None,
    n: float | None,
    k: float | None,
) -> tuple[object, ...]:
    words = re.findall(r"[a-z0-9]+", f"{case_name} {family}".lower())
    named = next(filter(None, map(_DTYPE_WORDS.get, words)), None)
    dtype = DTYPE_ALIASES.get(dtype.lower().removeprefix("torch."), dtype.lower()) if dtype else named
    timing = timing or next((word for word in words if word in ("burst", "sustained")), None)
    shape = (m, n, k) if m and n and k else _shape_in(case_name) if unit == "TFLOP/s" else (None, None, None)
    peak = peaks.resolve(accelerator)
    table_peak, yardstick = None, None
    if unit == "TFLOP/s":
        table_peak = peak.tflops.get(dtype or "")
        if re.search("gemm|matmul", family.lower()) and _is_large(shape):
            yardstick = "gemm"
    elif unit == "GB/s" and family in ("memory", "host-link"):
        table_peak = peak.memory_gb_per_s if family == "memory" else None
        size = re.search(r"(\d+)([kmg])i?b", case_name.lower())
        if not case_name.startswith("both") and not (size and int(size[1]) * _BYTE_UNITS[size[2]] < 2**26):
            yardstick = family
    is_tiny = np.prod([edge or np.inf for edge in shape], dtype=float) < 1024**3
    natures = {
        "eager": "eager" in (implementation, *words) or (family == "train-torch" and implementation in ("fp32", "amp")),
        "training": family.startswith("train"),
        "duplex": family == "host-link" and case_name.startswith("both"),
        "link": family in ("host-link", "collectives"),
        "check": family == "integrity" and not case_name.startswith(BURN_IN),
        "brief": is_tiny,
    }
    nature = next((name for name, applies in natures.items() if applies), "device")
    return dtype, timing, *shape, table_peak, yardstick, nature


def _shape_in(case_name: str) -> tuple[float | None, float | None, float | None]:
    if triple := re.search(r"(\d+)x(\d+)x(\d+)", case_name):
        return int(triple[1]), int(triple[2]), int(triple[3])
    edge = re.search(r"(?:^|[^a-z0-9])[nm]?(\d{2,6})(?![a-z0-9])", case_name.lower())
    return (int(edge[1]),) * 3 if edge else (None, None, None)


def _is_large(shape: tuple[float | None, ...]) -> bool:
    """Large and aligned enough to come near the peak. A case of unknown shape may be, if it is its device's best."""
    edges = [edge for edge in shape if edge]
    return not edges or (np.prod(edges, dtype=float) >= 4000**3 and all(e >= 2048 and e % 16 == 0 for e in edges))
