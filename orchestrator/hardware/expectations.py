"""What a healthy device of each model is known to reach."""

import functools
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from orchestrator.decoding import read_table
from orchestrator.hardware import peaks

SUSTAINED_OVER_BURST = 0.8  # where no source gives the sustained share; an H100 keeps 0.84
DERIVED_DOUBT = 0.10  # by the audit's rule, a rate warns at 67% of a derived reference and fails at 55%
# By power class. Owners' sweeps (zzc0721/torch-performance-test-data) have 8192³ at 0.95 to 1 of their best shape on an
# H100 SXM, H20 or A10G, and down to 0.82 on an A100 PCIe and 0.78 on an L4, whose power limits bite sooner.
_CUBE_OVER_BEST_SHAPE = {"ample": 0.95, "full": 0.95, "reduced": 0.85, "low": 0.78}

# GB/s one way over all of a GPU's links, by how the model's name begins (stas00/ml-engineering, network/README.md).
# The two export models have 8 links where their originals have 12 and 18.
_NVLINK = {"V100-SXM": 150, "A100-SXM": 300, "A800-SXM": 200, "H800-SXM": 200, "H100-SXM": 450, "H200-SXM": 450}
_NVLINK |= {"B200": 900, "GB200": 900}
# Of that, a ring reaches 0.78 on A100, 0.81 on H100 and 0.76 on B200. A switch that adds up on the way gives more.
_RING_SHARE = 0.76

# Cards that a platform wires with fewer lanes than they have: AWS's g6 (aws/aws-parallelcluster-cookbook 2803).
LANES_BY_DESIGN = {"L4": 8}


@dataclass(frozen=True)
class Reference:
    """Shares of the peak. Those of a matrix product are for 8192³, the one shape that `gemm` runs in every type."""

    burst_share: float
    sustained_share: float
    basis: Literal["measured", "published", "derived"]
    source: str

    @property
    def doubt(self) -> float:
        """How far a healthy device may be from it, as a noise."""
        return DERIVED_DOUBT if self.basis == "derived" else 0

    def limits(self, warn_below: float, fail_below: float) -> tuple[float, float]:
        """The fractions of it at which the audit's rule warns and fails, for those who cannot wait for pandas."""
        return min(1 - warn_below, math.exp(-4 * self.doubt)), min(1 - fail_below, math.exp(-6 * self.doubt))


@functools.cache
def table() -> dict[tuple[str, str], Reference]:
    """By model and by dtype or `memory`. A model's own figure goes before that of its architecture and power class."""
    models = {model.accelerator: model for model in peaks.table()}
    references = {}
    derived = read_table(Path(__file__).with_name("expectations_derived.csv"))
    for row, model in itertools.product(derived, models.values()):
        if model.arch in row["architectures"].split("|") and model.power == row["power"]:
            shares = {work: share for works, share in row.items() for work in works.split("|") if share}
            for work in (work for work in (*model.tflops, "memory") if work in shares):
                references[model.accelerator, work] = _reference(work, float(shares[work]), "derived", row["follows"])
    for row in read_table(Path(__file__).with_name("expectations.csv")):
        for name, work in itertools.product(row["accelerators"].split("|"), row["work"].split("|")):
            share, basis = float(row["burst_share"]), row["basis"]
            if basis == "best-shape":
                share, basis = share * _CUBE_OVER_BEST_SHAPE[models[name].power], "published"
            references[name, work] = _reference(work, share, basis, row["source"], row["sustained_share"])
    return references


def _reference(work: str, burst: float, basis: Any, source: str, sustained: str = "") -> Reference:
    assumed = burst if work == "memory" else SUSTAINED_OVER_BURST * burst
    return Reference(round(burst, 3), round(float(sustained or assumed), 3), basis, source)


def nvlink_gb_per_s(model: str) -> float | None:
    return None if "-MIG-" in model else next((rate for name, rate in _NVLINK.items() if model.startswith(name)), None)


def has_like_routes(model: str) -> bool:
    """Whether all GPUs of a board are known to be joined alike. The V100's mesh has single and double links."""
    return nvlink_gb_per_s(model) is not None and not model.startswith("V100")


def all_reduce_gb_per_s(model: str, gpus: int) -> float | None:
    """The bus bandwidth of a large all-reduce among that many of a host's GPUs, on the least of the usual boards."""
    link = nvlink_gb_per_s(model)
    if not link or gpus < (2 if has_like_routes(model) else 8):  # a part of the V100's mesh may have no link at all
        return None
    return _RING_SHARE * link * min(gpus - 1, 3) / 3  # a board of four has no switch: a third of the links go to each
