"""The causes that `diagnose` can give, each with its blame, its wording and what to do next."""

from typing import Literal, NamedTuple

Blame = Literal["hardware", "job", "unknown"]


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
