"""What `diagnose` concludes, and the table of causes that it can give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from orchestrator.words import spans

State = Literal["healthy", "slow", "hung", "crashed", "unknown"]
Blame = Literal["hardware", "job", "unknown"]

_OUR_WORDS = ("rank ", "ranks ", "local rank ", "process ", "a process", "one of ", "each of ")


class Process(NamedTuple):
    """One of a job's, by whatever is known of it."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    gpu: int | None = None  # as nvidia-smi numbers it
    local_rank: int | None = None

    @property
    def name(self) -> str:
        host = f"node {self.host}" if self.host and self.host.isdecimal() else self.host
        place = " ".join(filter(None, (host, self.device)))
        for noun, number in (("rank", self.rank), ("local rank", self.local_rank), ("process", self.pid)):
            if number is not None:
                return f"{noun} {number} ({place})" if place else f"{noun} {number}"
        return place or "a process"

    @property
    def device(self) -> str | None:
        return None if self.gpu is None else f"GPU {self.gpu}"


class Cause(NamedTuple):
    name: str
    blame: Blame
    what: str
    next: str
    may_be_hardware: bool = True  # a fault that is known of its GPU or host would explain it


_SEE_HOST = "Look at its host's kernel log, where the out-of-memory killer and a GPU's driver leave a line."
_SEE_STACK = "Find out what it did there. While a job hangs, `fleetmark diagnose` on its hosts shows the stacks."
_SEE_LOAD = "Its GPU or its host may be slow, or it may have more work."

OUT_OF_MEMORY = Cause("out-of-memory", "job", "ran out of memory", "Make the job use less memory there.", False)
ASSERTION = Cause("assertion", "job", "failed an assertion", "Fix the job's code or its data.", False)
EXCEPTION = Cause("exception", "job", "raised an exception", "Fix what the error names.", False)
MISMATCH = Cause(
    "mismatch",
    "job",
    "called a collective that does not match its peers'",
    "Make every rank of a group call the same collectives, in the same order.",
    False,
)
BAD_ACCESS = Cause("bad-access", "job", "ran a kernel that made an illegal access", "Run it with compute-sanitizer.")
PROCESS_STOPPED = Cause("process-stopped", "job", "stopped in the job's own code, outside any collective", _SEE_STACK)
SYSTEM_ERROR = Cause("system-error", "unknown", "got an error from its host, storage or network", _SEE_HOST)
EXITED = Cause("exited", "unknown", "exited before the others", f"Read its own output. {_SEE_HOST}")
KILLED = Cause("killed", "unknown", "was killed", _SEE_HOST)
FROZEN = Cause("frozen", "unknown", "was frozen, or its host stopped", _SEE_HOST)
SILENT = Cause("silent", "unknown", "went silent", _SEE_HOST)
UNHEARD = Cause(
    "silent",
    "unknown",
    "went silent, unless its dump was only lost",
    "Look for the dump on its host, and give the job's log too. If it did go silent, read that host's kernel log.",
)
BEHIND = Cause("behind", "unknown", "has stopped launching collectives, or is only behind", "Ask RAS a second time.")
GPU_ERROR = Cause("gpu-error", "unknown", "got an error from its GPU", _SEE_HOST)
GPU_FAULT = Cause("gpu-fault", "hardware", "has a GPU that reported a fault", "Keep jobs off that host.")
GPU_STOPPED = Cause(
    "gpu-stopped",
    "hardware",
    "has a GPU that stopped",
    "A kernel of the job's that never ends looks the same, so test the GPU before you drain its host.",
)
STALLED = Cause(
    "stalled",
    "unknown",
    "is in a collective that all its members have launched",
    "One of their GPUs has stopped, or a link between them.",
)
LINK = Cause("link", "hardware", "is at one end of a connection that failed", "Check its port, cable and switch port.")
ADAPTER = Cause("adapter", "hardware", "has a network adapter that failed", "Check that adapter and its cable.")
RDMA_SET_UP = Cause(
    "rdma-set-up", "unknown", "got a protection error from its adapter", "Turn ACS off, and check the IOMMU.", False
)
HOST_DOWN = Cause("host-down", "hardware", "is on a host that stopped answering", "Look at that host's console.")
STRAGGLER = Cause("straggler", "unknown", "is slower than its peers", _SEE_LOAD)
THROTTLED = Cause("throttled", "hardware", "has a GPU that is being slowed", "Check its cooling and its power supply.")

OFTEN_CAUGHT = (EXCEPTION, SYSTEM_ERROR)  # a healthy job may print one, and go on


def known_fault(cure: str) -> Cause:
    return Cause("known-fault", "hardware", "is on hardware that has a fault", cure)


@dataclass(frozen=True)
class Suspect:
    process: Process
    cause: Cause
    detail: str  # what shows it
    code: str = ""  # a line of the user's

    def as_json(self) -> dict[str, Any]:
        return {
            "rank": self.process.rank,
            "host": self.process.host,
            "device": self.process.device,
            "cause": self.cause.name,
            "message": f"{capitalized(self.process.name)} {self.cause.what}: {self.detail}",
            "code": self.code or None,
        }


@dataclass(frozen=True)
class Diagnosis:
    state: State
    suspects: Sequence[Suspect] = ()
    waiting: Iterable[Process] = ()
    evidence: Sequence[str] = ()  # sentences
    is_one_of: bool = False  # one of the suspects is enough to explain it, and the evidence cannot say which
    is_tested: bool = False  # by --confirm
    blame_otherwise: Blame = "unknown"  # where there is no suspect

    @property
    def blame(self) -> Blame | None:
        if self.state == "healthy":
            return None
        blames = {suspect.cause.blame for suspect in self.suspects} or {self.blame_otherwise}
        return blames.pop() if len(blames) == 1 else "unknown"

    @property
    def waiting_ranks(self) -> list[int]:
        suspected = {suspect.process.rank for suspect in self.suspects}
        return sorted({each.rank for each in self.waiting if each.rank is not None and each.rank not in suspected})

    def exit_status(self) -> int:
        return 1 if self.suspects else 0 if self.state == "healthy" else 3


def ranks_named(ranks: Iterable[int]) -> str:
    """Such as `ranks 0-3, 6`."""
    numbers = set(ranks)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {spans(numbers, most=12)}"


def named(processes: Iterable[Process]) -> str:
    listed = list(processes)
    ranks = [each.rank for each in listed if each.rank is not None]
    if len(listed) > 1 and len(ranks) == len(listed):
        return ranks_named(ranks)
    return ", ".join(each.name for each in listed) if len(listed) <= 3 else f"{len(listed)} processes"


def capitalized(text: str) -> str:
    """A host's name keeps its case."""
    return text[0].upper() + text[1:] if text.startswith(_OUR_WORDS) else text
