"""What `diagnose` concludes, and how it names a job's processes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from orchestrator.jobs.causes import Blame, Cause
from orchestrator.words import spans

State = Literal["healthy", "slow", "hung", "crashed", "unknown"]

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
