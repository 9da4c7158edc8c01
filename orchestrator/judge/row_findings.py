"""The findings that a row gives by itself: what a check states in its own words, and a status that is not `ok`."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orchestrator.checks.judging  # for the causes that it declares
import orchestrator.topology.cabling  # noqa: F401  # likewise
from orchestrator.causes import CAUSES, Cause, cause
from orchestrator.checks.registry import built_in
from orchestrator.model import (
    ANY_ANSWER,
    ANY_RATE,
    HEALTH,
    INVENTORY,
    OWN_RATE,
    Ending,
    Finding,
    Part,
    SharedPart,
    host_id,
)
from orchestrator.store.schema import Row, parse_pairs
from tasks.spec import as_signs

Flagged = tuple[Row, Finding]  # a finding, with the row that shows it best

STOPS = ("error", "timeout")  # statuses of work that did not end
_READING = Ending.READING
_BY_STATUS = {
    "wrong": cause("wrong", "fail", "replace", Ending.REPLACEMENT, "a wrong result", "drain it, and have it replaced"),
    "error": cause("error", "fail", "inspect", _READING, "a crash", "see the run's log and the kernel's"),
    "timeout": cause("timeout", "fail", "inspect", _READING, "a hang", "see the kernel's log"),
    "skipped": cause("skipped", "untested", "retest", _READING, "no case applied to it", "run other families"),
}
UNAVAILABLE = cause("unavailable", "untested", "retest", _READING, "not tested", "remove the obstacle, then run again")
INVALID = cause("invalid", "fail", "inspect", _READING, "a rate that no working device gives", "see the run's log")
_QUOTED_COMMAND = re.compile(r"`.{1,200}?`(?= exited with status| did not end)")

built_in()


def is_stated(row: Row) -> bool:
    is_named = any(row.get(name) is not None for name in ("action", "cause", "severity"))
    return (row["status"] in ("wrong", *STOPS) and is_named) or row.get("severity") == "warn"


def is_of_device(row: Row) -> bool:
    """A host's own row names no device, unless it says which."""
    is_described = row.get("device_index") is not None or row.get("device_kind") is not None
    return is_described or not (row.get("subject") == "host" or row["device_id"] == host_id(row["host"]))


def on_row(why: Cause, row: Row, kind: str, evidence: str, **more: Any) -> Finding:
    """A finding on the row's device, or else its host. A row may bring the `sources` of others like it."""
    part = Part(row["host"], row["device_id"]) if is_of_device(row) else Part(row["host"], name="host")
    case = {"family": row["family"], "case_name": row["case_name"], "sources": frozenset(row["sources"])}
    own = {"part": part} | case | more
    return why.finding(own.pop("part"), kind, evidence and f"{row['family']} {row['case_name']}{evidence}", **own)


def findings_of(row: Row) -> list[Finding]:
    found = list(_stated(row)) if is_stated(row) else [_of_status(row)]
    if row["family"] != INVENTORY:
        return found
    # What bars all work, such as a torch that cannot drive the card, needs a new try. Else any sign of life is enough.
    is_set_up = (row["status"], row.get("action")) == ("unavailable", "fix-config")
    return [replace(finding, sources=frozenset([OWN_RATE if is_set_up else ANY_ANSWER])) for finding in found]


def _message_of(row: Row) -> str:
    """Format 2 quoted the command of a user's check, which may hold a token."""
    message = row.get("message") or ""
    return _QUOTED_COMMAND.sub("its command", message, 1) if row["family"] == "checks" else message


def _of_status(row: Row) -> Finding:
    status, message = row["status"], _message_of(row).strip()
    why, more = _BY_STATUS.get(status, UNAVAILABLE), dict[str, Any]()
    if why is UNAVAILABLE and status != "unavailable":
        message = message or f"unknown status {status!r}"
    elif why is UNAVAILABLE and row.get("action"):  # the host knows the obstacle
        more = {"label": row.get("cause"), "action": row["action"]}
    elif status == "skipped":
        more = {"sources": frozenset([ANY_RATE if row.get("unit") else ANY_ANSWER])}
    # What is left of a message without its names and numbers is the same wherever the same went wrong.
    names = [re.escape(name) for name in (row["host"], row.get("peer_host"), row["device_id"]) if name]
    pattern = "|".join(rf"(?<!\w){name}(?!\w)" for name in names) + r"|\w*\d\w*"
    signature = "" if status == "wrong" else re.sub(pattern, "", message)
    finding = on_row(why, row, status, " ", signature=signature, **more)
    return replace(finding, evidence=f"{row['family']} {row['case_name']}" + (f": {message}" if message else ""))


def _stated(row: Row) -> Iterator[Finding]:
    """A row of format 2 may join several causes, which its `signs` list."""
    what, _, detail = _message_of(row).partition("Evidence: ")
    what, name = what.rstrip(". ") or "a failed check", row.get("cause")
    action: Any = row.get("action") or "inspect"
    verdict = "warn" if row["status"] == "ok" else "fail"
    extents = _extents(row.get("signs"), name or "") or {name or "": {}}
    for each, extent in extents.items():
        known = _known(each)
        own = known if known and each != name and name in extents else Cause(each, verdict, action, _READING, what)
        is_event = row["family"] == HEALTH and row["case_name"] == "kernel-log"
        yield replace(
            on_row(own, row, row["status"] if row["status"] in STOPS else "check", ""),
            **_placed(row),
            cause=each or f"{row['family']} {row['case_name']}",
            label=each or None,
            verdict=verdict,
            ending=_ending(known, verdict, action, row),
            what=own.what,
            cure=own.cure,
            detail=detail or f"{row['family']} {row['case_name']}",
            is_stated=True,
            shortfall=row.get("short_by") if math.isfinite(row.get("short_by") or 0) else None,
            extent={} if known and known.counts_events else extent,
            events=int(max(sum(extent.values()), 1)) if known and known.counts_events else 0,
            occurrence=row.get("occurrence") or (detail if is_event else ""),
            # Format 2 does not tell a new line from one that was logged before the load.
            during_run=row.get("during_run") if row.get("occurrence") else row.get("during_run") or None,
            signature=row["host"] if action == "replace" else "",  # no set-up breaks a card
            blames=(SharedPart(known.shared_kind, row["part"]),)
            if known and known.shared_kind and row.get("part")
            else (),
        )


def _known(name: str) -> Cause | None:
    """Numbered causes that have no row of their own, such as an SXid, share one."""
    return CAUSES.get(name) or CAUSES.get(re.sub(r"(?<=xid)-\d+$", "", name))


def _ending(known: Cause | None, verdict: str, action: str, row: Row) -> Ending:
    """A user's own check can be read again, unless it condemns a device. No warning waits for a repair."""
    ending = known.ending if known else Ending.REPLACEMENT if action == "replace" and is_of_device(row) else _READING
    return Ending.QUIET_DAY if verdict == "warn" and ending in (Ending.LOAD_TEST, Ending.REPLACEMENT) else ending


def _extents(signs: object, own_cause: str) -> dict[str, dict[str, float]]:
    """By cause, the degree at each place."""
    extents: dict[str, dict[str, float]] = {}
    with contextlib.suppress(ValueError):  # another tool's column of that name
        for sign, degree in sorted(as_signs(parse_pairs(signs).items())):
            name, _, place = sign.partition(" ")
            name, place = (name, place) if _known(name) or name == own_cause else (own_cause, sign)
            extents.setdefault(name, {})[place] = degree
    return extents


def _placed(row: Row) -> dict[str, Any]:
    """A check may name a part of the host, on a device's row too."""
    name = row.get("part")
    if not name or (is_of_device(row) and _names_its_device(name, row)):
        return {}
    return {"part": Part(row["host"], name=name), "concerns": (row["device_id"],) if is_of_device(row) else ()}


def _names_its_device(part: str, row: Row) -> bool:
    if numbered := re.fullmatch(r"(?:GPU|TPU|device) (\d{1,9})", part):
        return row.get("device_index") in (None, int(numbered[1]))
    return part == "CPU" and row["device_id"].endswith(":cpu")


def is_blinding(finding: Finding) -> bool:
    known = _known(finding.cause)
    return not finding.is_stated or finding.kind in STOPS or bool(known and known.is_blinding)
