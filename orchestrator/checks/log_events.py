"""What each event of the kernel's log means by itself.

xids.csv follows NVIDIA's Xid catalog of October 2025, and for Xids 167 to 173 their names in the driver's nverror.h.
An empty verdict is an application's fault, or none. The SXids follow leptonai/gpud's sxid.go, and flapping
Azure/azurehpc-health-checks.
"""

from dataclasses import replace
from pathlib import Path

from orchestrator.causes import CAUSES, Cause, cause
from orchestrator.checks.driver_lines import CLEAN_UP
from orchestrator.checks.gpu import recovery_cause
from orchestrator.decoding import read_table
from orchestrator.hardware.gpu_facts import asks_for_reset
from orchestrator.hardware.kernel_log import Event
from orchestrator.model import DAY_S, Ending

ENDED_WORK = "ended work"  # the detail of an NVLink's event that was not fatal, but that a job did not survive
_ALWAYS_FATAL_SXIDS = {10003, 12020, 22003, 22011, *range(23001, 23018)}
_NEVER_FATAL_SXIDS = {11012, 12028, 20001, 22013}
# A healthy host has these now and then: it takes so many within a day to make a fault. The 10 is our own figure.
_LEAST_IN_A_DAY = {"link-lost": 5, "aer-corrected": 10, "memory-corrected": 10, "hardware-corrected": 10}
_OF_BYSTANDERS = 145  # the Xid of each GPU that was talking to one which failed (marin-community/marin 9086)

_UNLISTED_XID = cause("xid", "warn", "inspect", Ending.QUIET_DAY, "it had an unlisted error")
_SXID = cause("sxid", "fail", "reboot", Ending.LOAD_TEST, "the NVSwitch had a fatal error")


def _read_xids() -> dict[int | None, Cause | None]:
    """A row may stand for several numbers, as in `39-41 85`."""
    xids: dict[int | None, Cause | None] = {}
    for numbers, verdict, action, ending, meaning in map(dict.values, read_table(Path(__file__).with_name("xids.csv"))):
        for first, _, last in (span.partition("-") for span in numbers.split()):
            for xid in range(int(first), int(last or first) + 1):
                xids[xid] = cause(f"xid-{xid}", verdict, action, Ending(ending), meaning) if verdict else None  # type: ignore[arg-type]
    return xids


_XIDS = _read_xids()


def cause_of(event: Event) -> Cause | None:
    """None for an event that tells of no fault."""
    if event.kind == "xid":
        known = _of_xid(event)
        return known and replace(known, name=event.name, what=f"{known.what} (Xid {event.code})")
    if event.kind == "sxid":
        is_fatal = event.detail.lower() == "fatal" and event.code not in _NEVER_FATAL_SXIDS
        fatal = replace(_SXID, name=event.name, what=f"{_SXID.what} (SXid {event.code})")
        return fatal if is_fatal or event.code in _ALWAYS_FATAL_SXIDS else None
    least = _LEAST_IN_A_DAY.get(event.kind, 1)
    latest = event.times[-least:]
    is_often = len(latest) < least or latest[-1] - latest[0] <= DAY_S
    return CAUSES[event.kind] if event.count >= least and is_often else None


def _of_xid(event: Event) -> Cause | None:
    known = _XIDS.get(event.code, _UNLISTED_XID)
    if not known or event.detail == "Nonfatal":
        return None
    if event.detail == ENDED_WORK or (event.code, event.detail) == (_OF_BYSTANDERS, CLEAN_UP):
        what, cure = "an NVLink error ended a job", "look for a failed GPU among the job's others"
        return as_warning(replace(known, what=what), cure)
    if action := recovery_action_of(event):
        asked = recovery_cause(action)
        return asked if asks_for_reset(action) else replace(asked, ending=Ending.QUIET_DAY)
    return known


def recovery_action_of(event: Event) -> int | None:
    """That which an Xid 154 has set."""
    return int(event.detail[-1]) if event.detail.startswith("to 0x") else None


def as_warning(why: Cause, cure: str) -> Cause:
    return replace(why, verdict="warn", action="retest", ending=Ending.QUIET_DAY, cure=cure)
