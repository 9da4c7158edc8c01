"""What a family is given (a device) and what it hands back (cases and workloads)."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Kind = Literal["cuda", "rocm", "tpu", "cpu"]
# The first four count a workload's flops, bytes or items. The others are latencies: the time of one step.
Unit = Literal["TFLOP/s", "GB/s", "tokens/s", "ops/s", "s", "ms", "us", "µs", "ns"]
Framework = Literal["torch", "jax"]
Layout = Literal["parallel", "turns", "node", "hosts", "ranks", "peers", "pair", "rail", "fleet"]
Subject = Literal["device", "host", "link"]
Signs = frozenset[tuple[str, float]]  # names, each with a degree that has no noise, such as lanes lost or a count
Bound = Literal["device", "pcie", "fabric", "host"]
Expectation = Literal["matmul", "bandwidth", "pcie", "nvlink"]
Chart = Literal["sweep", "ladder", "speedup", "mfu"]
Action = Literal["none", "retest", "fix-config", "reset-gpu", "reboot", "inspect", "replace"]
Away = Callable[
    [], AbstractContextManager[None]
]  # within it, a rehearsal leaves the device to the family that measures

IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "µs": 10**6, "ns": 10**9}  # by the unit of a latency
MIB, GIB = 2**20, 2**30
LANE_GB_PER_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}  # by PCIe generation, one way
ALONE: tuple[Layout, ...] = ("parallel", "turns")  # a process with one device, and no partners
BETWEEN_HOSTS: tuple[Layout, ...] = ("rail", "pair", "fleet")  # in the order in which they run


def _require_known(given: object, **choices: tuple[str | None, ...]) -> None:
    for name, known in choices.items():
        if getattr(given, name) not in known:
            raise ValueError(f"{name} is one of {', '.join(map(str, known))}, not {getattr(given, name)!r}")


class Unsupported(Exception):
    """The case does not apply to this hardware: its row is `skipped`."""


class Unavailable(Exception):
    """The case should run here and cannot, through no fault of the device: its row is `unavailable`."""


class Failed(Exception):
    """A part refused its work, as a disk does with an I/O error: its row is `error`.

    In place of its message, this and `WrongResult` may be given a `Fault`, which names a part other than the device.
    """


class WrongResult(Exception):
    """The device computed something else than it should have: its row is `wrong`."""


@dataclass(frozen=True)
class Fault:
    """One thing that a check found. It becomes a row, and in the audit a finding."""

    message: str  # what is wrong and the cure, then the evidence
    verdict: Literal["fail", "warn"] = "fail"
    part: str | None = None  # what a technician would look for; by default the device, or the host
    action: Action = "inspect"
    cause: str | None = None  # a short name that stays the same from run to run, such as xid-79
    device_id: str | None = None  # where a check of a host blames one of its devices
    short_by: float | None = None  # the share that lacks of a number; if it grows, an acknowledgement ends
    signs: Signs = frozenset()  # all that this fault stands for; one more, or a worse one, ends it too
    occurrence: str | None = None  # of an event that each later look shows again: what tells it from the next

    def __post_init__(self) -> None:
        _require_known(self, verdict=("fail", "warn"), action=get_args(Action))
        for name in ("message", "part", "cause", "device_id", "occurrence"):
            if isinstance(text := getattr(self, name), str):  # a log's line may hold bytes that are not UTF-8
                object.__setattr__(self, name, text.encode(errors="backslashreplace").decode())
            elif text is not None or name == "message":
                raise ValueError(f"{name} is text, not {text!r:.60}")
        if self.short_by is not None and not (isinstance(self.short_by, int | float) and 0 <= self.short_by <= 1):
            raise ValueError(f"short_by is a share from 0 to 1, not {self.short_by!r:.60}")
        object.__setattr__(self, "signs", as_signs(self.signs))


def as_signs(pairs: Iterable[tuple[Any, Any]]) -> Signs:
    with suppress(TypeError, ValueError):
        signs = frozenset((str(name), float(degree)) for name, degree in pairs)
        if all(math.isfinite(degree) for _, degree in signs):
            return signs
    raise ValueError(f"signs are pairs of a name and a finite number, not {pairs!r:.60}")


@dataclass(frozen=True)
class Route:
    """How two GPUs of a host are joined, by the host's design."""

    medium: Literal["nvlink", "xgmi", "pcie"]
    name: str  # the same for routes that should be as fast, such as nvswitch or pcie-across-sockets
    gb_per_s: float | None = None  # one way
    is_switched: bool = False  # all of a GPU's routes share the same links


@dataclass(frozen=True)
class RailKind:
    """Ports to other hosts that should be as fast as each other."""

    is_rdma: bool
    gbit_per_s: float | None = None

    @property
    def name(self) -> str:
        return ("rdma" if self.is_rdma else "tcp") + (f"-{self.gbit_per_s:g}G" if self.gbit_per_s else "")


@dataclass(frozen=True, kw_only=True)
class Device:
    """One thing that a framework calls a device: a GPU, a MIG slice, a TPU device, or a host's CPUs."""

    device_id: str
    kind: Kind
    name: str  # as the vendor's library reports it
    model: str = ""  # the short name, such as H100-SXM
    index: int = 0  # as the vendor's own tool numbers it
    arch: str = ""  # such as 9.0, gfx942, tpu-v5e or Zen3
    cores: int | None = None  # SMs, CUs, TensorCores, or the physical CPU cores that we may use
    max_clock_mhz: float | None = None  # of a GPU's cores, where they are not shared in time with other machines
    memory_bytes: int = 0
    dtypes: tuple[str, ...] = ()  # the types that it multiplies in hardware
    peak_tflops: Mapping[str, float] = field(default_factory=dict)
    memory_gb_per_s: float | None = None
    peak_is_estimate: bool = False
    pci_address: str | None = None
    pcie_generation: int | None = None  # what the card can do, whatever its link does now
    pcie_width: int | None = None
    process_index: int = 0  # its place among the devices that its process sees; above 0 on two-device TPU chips
    node_devices: int = 1  # how many devices of this model the run measures on its node
    fleet_hosts: int = 1  # how many of the run's hosts have as many of them
    run_hosts: int = 1  # how many hosts the run measures, of any kind
    is_on_first_host: bool = True  # of those, by name
    routes: Mapping[int, Route] = field(default_factory=dict)  # to each of the others on its node, by their `index`
    rails: tuple[RailKind, ...] = ()  # of the ports to other hosts that it is the nearest to
    rail_pcie_gb_per_s: float | None = None  # of the slowest PCIe link between it and those ports, by design
    network: str = ""  # its adapters' chip, where most hosts of its model have another
    has_nvlink_to_hosts: bool = False  # to some of the run's others, as within a GB200 rack
    peer_process_index: int | None = None  # in a `peers` case, the `process_index` of the link's far end

    @property
    def capability(self) -> tuple[int, int]:
        """NVIDIA's compute capability; (0, 0) for other devices."""
        major, _, minor = self.arch.partition(".")
        return (int(major), int(minor)) if self.kind == "cuda" and minor else (0, 0)

    @property
    def pcie_gb_per_s(self) -> float | None:
        """One way, at the card's best."""
        return LANE_GB_PER_S.get(self.pcie_generation or 0, 0) * (self.pcie_width or 0) or None

    @property
    def torch_device(self) -> str:
        return "cpu" if self.kind == "cpu" else "cuda"


@dataclass(frozen=True)
class Burst:
    """Short stretches of work after rests, over before power management reacts: shows the silicon."""

    samples: int = 8
    rest_s: float = 0.25


@dataclass(frozen=True)
class Sustained:
    """Unbroken work, measured once the clocks have settled: shows power and cooling.

    With `steps`, the counts of steps decide, and the two durations only extend the case's time limit.
    """

    settle_s: float = 1.5
    measure_s: float = 2.0
    warmup_steps: int = 0
    steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class Judging:
    """How a case's rate is judged and drawn. Each field is stored with its rows, in the column of that name."""

    # How much a healthy rate varies from run to run, as a relative standard deviation. With None, the audit assumes
    # much, until stored runs show how much it is.
    spread: float | None = None
    # What sets the rate, and so where a cause is looked for. `host` is the CPUs or memory that other work shares.
    bound_by: Bound = "device"
    # What the case comes near on a healthy device, by the table of models: the library's rate on a large matrix product
    # of its `dtype`, the memory's bandwidth, the PCIe link's, or a large all-reduce's over NVLink.
    expectation: Expectation | None = None
    expected_rate: float | None = None  # or the family's own figure for this device, in the case's unit
    series: str | None = None  # cases of one series are intervals of one unbroken load, with `elapsed_s` as a detail
    # In the report: rates against the size of `shape`; bars beside `baseline`; speed-ups over it; shares of the peak.
    chart: Chart | None = None

    def __post_init__(self) -> None:
        if not (self.spread is None or 0 <= self.spread < 1):
            raise ValueError(f"spread is a fraction, such as 0.02 for 2%, not {self.spread!r}")
        if not (self.expected_rate is None or self.expected_rate > 0):
            raise ValueError(f"expected_rate must be above 0, not {self.expected_rate!r}")
        _require_known(
            self, bound_by=get_args(Bound), expectation=(*get_args(Expectation), None), chart=(*get_args(Chart), None)
        )


@dataclass(frozen=True, kw_only=True)
class Case:
    """One measurement. A family subclasses it to carry its own parameters.

    The name must hold everything that changes the rate, since rows of one name are compared with each other.
    """

    name: str
    unit: Unit = "TFLOP/s"
    timing: Burst | Sustained = Burst()
    framework: Framework | None = "torch"  # chooses the clock; None for plain Python on the host
    implementation: str | None = None
    dtype: str | None = None
    peak_dtype: str | None = None  # the peak that applies, where it is not `dtype`'s
    peak_gb_per_s: float | None = None  # for a rate in GB/s, or in tokens/s if its workload counts `bytes`
    shape: tuple[int, int, int] | None = None  # M, N, K
    memory_bytes: int | None = None  # the most that it needs; a smaller device skips the case
    baseline: str | None = None  # an earlier case of the family; the row's `speedup` is relative to it
    skip: str | None = None  # why it does not apply, where that is known without touching the device
    # parallel: a process per device, all at once. turns: one device at a time. node: one process drives all the
    # node's devices of one model, each of which gets the row, so the workload states the work of one device.
    # hosts: one process for the whole node, and all hosts begin each such case together.
    # ranks: a process for each of those, with torch.distributed's variables set. pair: the same over two nodes.
    # fleet: the same over all like nodes. rail: two ranks for each port, one on each of two nodes, held to that port.
    # peers: one process sees all the devices, and the case runs once for each link to one of the device's `peers`.
    layout: Layout = "parallel"
    keeps_ranks: bool = False  # whether it can run in the processes of the family's other `ranks` cases that say so
    peers: tuple[int, ...] = ()  # by `index`
    rail: RailKind | None = None  # the ports of a `rail` case: those of this kind,
    ports: tuple[str, ...] = ()  # and if there are globs here, with such a name
    folder: str | None = None  # whose file system it measures; the case is untested while that is not mounted
    timeout_s: float | None = None  # where it needs a limit of its own
    slowest_s: float = 0  # how long its work may take on a slow device that has not hung; it extends the limit
    judging: Judging = Judging()

    def require_valid(self) -> None:
        """Raises ValueError for what a family has misspelt, which would otherwise show only on the fleet."""
        _require_known(self, unit=get_args(Unit), layout=get_args(Layout), framework=(*get_args(Framework), None))
        if not isinstance(self.timing, Burst | Sustained):
            raise ValueError(f"timing is Burst() or Sustained(), not {self.timing!r}")
        if self.unit in IN_A_SECOND and self.judging.expectation:
            raise ValueError(f"no model is known to reach a time in {self.unit}: use expected_rate, not expectation")
        if self.unit in IN_A_SECOND and self.layout == "fleet":
            raise ValueError("a `fleet` case is held to the rate of pairs, so a latency needs the layout `pair`")

    @property
    def subject(self) -> Subject:
        """What its rate tells of. Work that takes all of a host's devices is one measurement of that host."""
        if self.layout in ("peers", "pair", "rail"):
            return "link"
        return "host" if self.layout in ("node", "hosts", "ranks", "fleet") else "device"


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A case that is ready to run. The harness calls `step` once, then `check`, times `step`, and checks again."""

    step: Callable[[], object]  # must not wait for the device; under JAX it returns its output arrays
    check: Callable[[], None]  # raises WrongResult unless the latest step's output is right
    flops: float | None = None  # these three count one step
    bytes: float | None = None
    items: float | None = None
    # More things that one step does; each gives a detail NAME_per_s.
    counts: Mapping[str, float] = field(default_factory=dict)
    # Of a case of several ranks: the seconds that each rank's step takes with no communication, by rank.
    seconds_alone: Sequence[float] = ()
    # Of deterministic work: a short name for all that may change its bits, and their digest. Like devices vote on it.
    digest: Callable[[], tuple[str, str]] | None = None
    capturable: bool = False  # whether steps may be recorded in a CUDA graph and replayed
    details: Callable[[], Mapping[str, object]] = dict  # more values for the row, read after the timing
