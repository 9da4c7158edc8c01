"""The lines of a job's log that tell of its failure, and what each says of the process that printed it."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from orchestrator.jobs import causes
from orchestrator.jobs.causes import Cause


class Reaction(Enum):
    """To another's failure, by a process that is not at fault itself."""

    TIMED_OUT = auto()
    LOST_PEER = auto()
    ALIVE = auto()  # it heard of another's failure
    IGNORED = auto()


class Connection(NamedTuple):
    """One that RDMA gave up on."""

    adapter: str
    peer: str
    gid: str
    peer_gid: str


# In both tables, the first that matches counts.
_LINES: tuple[tuple[re.Pattern[str], Reaction | Cause], ...] = tuple(
    (re.compile(pattern), meaning)
    for pattern, meaning in (
        (r"dump signal|watchdog got stuck", Reaction.ALIVE),
        (r"ChildFailedError|SignalException|KeyboardInterrupt|ProcessExitedException", Reaction.IGNORED),
        (r"killed by signal: Terminated|NCCL INFO", Reaction.IGNORED),
        (r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match|Message truncated", causes.MISMATCH),
        (r"Detected mismatch between collectives", causes.MISMATCH),
        (r"collective operation timeout|Timed out waiting \d+ms|Application timeout caused", Reaction.TIMED_OUT),
        (r"failed to pass monitoredBarrier|DistStoreError|wait timeout after \d+ms", Reaction.TIMED_OUT),
        (r"(CUDA|HIP) out of memory|(CUDA|HIP) error: out of memory|Cuda failure.*out of memory", causes.OUT_OF_MEMORY),
        (r"device-side assert triggered|thread: \[[\d,]+\] Assertion", causes.ASSERTION),
        (r"(CUDA error|Cuda failure).*(uncorrectable (ECC|NVLink)|GPU is lost|contained error)", causes.GPU_FAULT),
        (r"(CUDA|HIP) error: .*(illegal|misaligned)|Memory access fault by GPU", causes.BAD_ACCESS),
        (r"(CUDA|HIP) error: (unknown|unspecified|the launch timed out|.*busy or unavail)|GPU Hang", causes.GPU_ERROR),
        (r"Cuda failure (\d+ )?'(unknown|unspecified)", causes.GPU_ERROR),
        (r"NET/\w+ ?:.*(async fatal event|async (error )?event ?: port error)", causes.ADAPTER),
        (r"Connection closed by (remote )?peer|ncclRemoteError|remote process exited", Reaction.LOST_PEER),
        (r"gloo/transport/|NCCL communicator was aborted|DistNetworkError", Reaction.LOST_PEER),
        (r"Got completion.* with (error |status=(\w+\()?)4\b", causes.RDMA_SET_UP),
        (r"NET/\w+ ?: ?Got completion|socket\w+: [Cc]onnect to \S+ failed", Reaction.LOST_PEER),
        (r"Fatal Python error: (Segmentation|Bus error|Illegal)", causes.KILLED),
    )
)
_EXCEPTIONS = tuple(
    (re.compile(pattern), cause)
    for pattern, cause in (
        (r"^\S*MemoryError|can't allocate memory|_STATUS_ALLOC_FAILED", causes.OUT_OF_MEMORY),
        (r"^AssertionError", causes.ASSERTION),
        (r"_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)|unhandled cuda error", causes.GPU_ERROR),
        (r"No (CUDA|HIP) GPUs|CUDA (unknown error|driver init)|not yet initialized|hardware error", causes.GPU_ERROR),
        (r"NCCL error.*(system|internal) error|killed by signal|\[Errno (5|19|116)\]", causes.SYSTEM_ERROR),
        (r"Connection (reset|refused|timed out)|Broken pipe|No route to host", causes.SYSTEM_ERROR),
    )
)
# Without one of these, a line outside a traceback matches no pattern that a log is searched for. Most blocks have none.
KEYWORDS = (
    *("rror", "imeout", "imed out", "Traceback", "ssert", "ailure", "ailed", "closed by", "dump signal", "GPU Hang"),
    *("out of memory", "NET/", "Init COMPLETE", "Init START", "Bootstrap", "access fault", "runcated", "gloo", "stuck"),
    *("exitcode", "(local_rank", "host      :", "srun: ", "exited on signal", "per iteration", "mismatch", "aborted"),
    *("CANCELLED AT", "Exception ignored", "distributed/run", "distributed.run"),
)

_OUT_OF_RETRIES = re.compile(r"Got completion from peer ([^<\s]+)\S* with (?:error |status=(?:\w+\()?)12\b")
_ADAPTER = re.compile(r"hca (\w+)|NET/\w+ ?: (\w+):\d+ ")
_GIDS = re.compile(r"localGid ?([\da-f:.]+) ?remoteGids? ?([\da-f:.]+)")
_PEER = re.compile(r"(?:closed by (?:remote )?peer|onnect to) \[?([\w.:-]+?)[\]<]")
_TIME = re.compile(r"\[(?:(\d{4})-|[EWFI])(\d\d)-?(\d\d) (\d\d:\d\d:\d\d)")


def meaning_of(line: str, is_exception: bool) -> Reaction | Cause:
    for pattern, meaning in (*_LINES, *_EXCEPTIONS) if is_exception else _LINES:
        if pattern.search(line):
            return meaning
    return causes.EXCEPTION if is_exception else Reaction.IGNORED


def failed_connection(line: str) -> Connection | None:
    if not (failure := _OUT_OF_RETRIES.search(line)):
        return None
    adapter, gids = _ADAPTER.search(line), _GIDS.search(line)
    name = (adapter[1] or adapter[2]) if adapter else ""
    return Connection(name, failure[1], gids[1] if gids else "", gids[2] if gids else "")


def lost_peer(line: str) -> str:
    return match[1] if (match := _PEER.search(line)) else ""


def time_of(line: str) -> float | None:
    """torch gives no year, so it is the latest such day."""
    if match := _TIME.search(line):
        tomorrow = datetime.now() + timedelta(days=1)
        year, month, day, time = match.groups()
        year = year or tomorrow.year - (f"{month}{day}" > f"{tomorrow:%m%d}")
        with suppress(ValueError):
            return datetime.fromisoformat(f"{year}-{month}-{day} {time}").timestamp()
    return None
