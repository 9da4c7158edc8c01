"""The kernel's log: which of its events still count, and which only follow from another part's failure."""

import time
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.causes import CAUSES, Cause, cause
from orchestrator.checks import driver_lines as said
from orchestrator.checks.facts import Access, Check, HostFacts
from orchestrator.checks.log_events import ENDED_WORK, as_warning, cause_of, recovery_action_of
from orchestrator.checks.log_lines import LINES
from orchestrator.hardware import pci, sysfs
from orchestrator.hardware.gpu_facts import GpuFacts, asks_for_reset
from orchestrator.hardware.kernel_log import Event, KernelLog, read_file, read_kmsg
from orchestrator.model import DAY_S, Ending
from orchestrator.words import count, some_of
from tasks.spec import Fault

NAME = "kernel-log"
_FOLLOWS_WITHIN_S = 120
_PRECEDES_WITHIN_S = 5  # a neighbour may notice a failure before the part itself has logged it
_MOST_LEADS = 64  # among which a follower's is looked for
# By a kind's first word, for want of a part.
_PARTS = {"gpu": "a GPU", "amdgpu": "a GPU", "nvlink": "NVLink", "nic": "network adapter", "memory": "memory"}
_OF_GPUS = ("xid", "gpu-", "amdgpu-")  # kinds
# Events that another part's failure sets off, and the failures that do. One GPU's Xid 149 raises 145 on its peers.
_SET_OFF_BY = {
    "xid-145": ("xid-149", "xid-79", "gpu-off-bus"),
    "xid-74": ("xid-79", "gpu-off-bus", "aer-fatal"),
    "sxid": ("xid-", "gpu-", "aer-fatal"),
    "filesystem-error": ("disk-error",),
    "machine-check": ("memory-uncorrected", "aer-fatal"),
    "hardware-recoverable": ("memory-uncorrected", "aer-"),
    "hardware-corrected": ("memory-", "aer-"),
}

# It has seen nothing, and so ends nothing.
_UNREAD = cause(
    "log-unread",
    "warn",
    "fix-config",
    Ending.READING,
    "it could not be read, so Xids and other logged faults go unseen",
    "run as root, or in a privileged container",
    is_blinding=True,
)
DAMAGE = {name for name, known in CAUSES.items() if known.ending is Ending.REPLACEMENT}  # which no reset mends


def read_log(access: Access) -> KernelLog:
    if access.saved_log:
        return read_file(access.saved_log, LINES, DAMAGE)
    if not access.machine.is_this_one:
        return read_kmsg(access.root / "dev/kmsg", None, LINES, DAMAGE, access.followed)
    log = read_kmsg(access.root / "dev/kmsg", time.time() - time.monotonic(), LINES, DAMAGE, access.followed)
    folders = [access.root / "sys/bus/pci/devices" / event.part for event in log.events if event.part]
    on_bus = {folder.name: pci.read_function(folder) for folder in folders if folder.exists()}
    with_link = {folder.name for folder in folders if sysfs.whole(folder / "current_link_width")}
    return replace(log, on_bus=on_bus, with_link=with_link)


def _if_unread(facts: HostFacts) -> Fault | None:
    """Many faults of GPUs and adapters show nowhere else. A copy of a tree need not have a log."""
    has_hardware = facts.accelerators or facts.paths or facts.ports
    if has_hardware and (facts.machine.is_this_one or facts.machine.has_kmsg):
        return _UNREAD.fault(facts.unread[NAME], "kernel log")
    return None


def log_notes(facts: HostFacts) -> list[str]:
    """What the log holds beside its faults."""
    log: KernelLog = facts.readings.get(NAME, KernelLog())
    harmless = [f"{_title(event)} on {_part(event)}" for event in log.events if not cause_of(event)]
    notes = [f"Logged, but no fault of the hardware: {some_of(harmless)}."] if harmless else []
    if log.outdated:
        notes.append(f"Left out, since a boot or a reset came later: {count(log.outdated, 'logged event')}.")
    return notes


def _judge(facts: HostFacts) -> Iterator[Fault]:
    """An event that another one set off is only evidence of that one."""
    if complaint := facts.readings[NAME].complaint:
        yield _UNREAD.fault(f'the file says "{complaint.strip()}"', "kernel log")
    events = [event for event in _events(facts) if not _is_over(event, facts)]
    causes = {event: why for event in events if (why := _cause_here(event, facts)) and _still_counts(event, why, facts)}
    leads = sorted(causes, key=lambda event: (bool(_set_off_by(event)), causes[event].verdict != "fail"))[:_MOST_LEADS]
    followers: dict[Event, list[Event]] = {}
    for event in causes:
        lead = next((lead for lead in leads if _set_off(lead, event, causes)), event)
        followers.setdefault(lead, []).append(event)
    harmless = [event for event in events if not cause_of(event)]
    for lead, led in followers.items():
        evidence = [f'"{lead.line[:200]}"{_times(lead)}']
        evidence += [_title(event) for event in harmless if (event.kind, event.part) == (lead.kind, lead.part)]
        evidence += [f"then {_title(event)} on {facts.name_at(_part(event))}" for event in led if event != lead]
        occurrence = f"{facts.machine.boot_id[:8]} {lead.last_stamp}"
        fault = causes[lead].fault(some_of(evidence, 6, "; "), occurrence=occurrence)
        yield from facts.placed_at(_part(lead), fault)


def _events(facts: HostFacts) -> list[Event]:
    """Each on the card that it concerns, without those that only say again what another says better."""
    events = [replace(e, part=facts.card_below(e.part)) if e.part else e for e in facts.readings[NAME].events]
    details: dict[tuple[str | None, str], set[str]] = {}
    for event in events:
        details.setdefault((event.part, event.name), set()).add(event.detail)
    failed = {event.part for event in events if event.part and not _is_vague(event) and _is_gpu_failure(event)}
    kept = []
    for event in events:
        own = details[event.part, event.name] - {said.CLEAN_UP}
        if event.detail == said.CLEAN_UP and own:
            if own == {"Nonfatal"}:
                kept.append(replace(event, detail=ENDED_WORK))
        elif not (_is_vague(event) and (event.part in failed if event.part else failed)):
            kept.append(event)
    return kept


def _is_vague(event: Event) -> bool:
    """It says that a GPU has failed, but not which or not why. A driver repeats that for each call to the GPU."""
    return event.kind == said.NEEDS_RESET or (event.kind.startswith(_OF_GPUS[1:]) and not event.part)


def _is_gpu_failure(event: Event) -> bool:
    why = cause_of(event) if event.kind.startswith(_OF_GPUS) else None
    return why is not None and why.verdict == "fail"


def _cause_here(event: Event, facts: HostFacts) -> Cause | None:
    """A vague line only warns while every GPU answers, and its driver asks for no recovery."""
    why, is_live = cause_of(event), facts.readings[NAME].is_live
    if why and _is_vague(event) and is_live and {gpu.recovery_action for gpu in facts.gpus} == {0}:
        return as_warning(why, "NVML shows no fault now, so test the GPUs with `check --active`")
    return why


def _is_over(event: Event, facts: HostFacts) -> bool:
    """Whether the host's present state shows it."""
    log: KernelLog = facts.readings[NAME]
    if not (log.is_live and event.part):
        return False
    gpu = next((gpu for gpu in facts.gpus if gpu.address == event.part and not gpu.trouble), None)
    if event.kind == "xid":
        return gpu is not None and event.name not in DAMAGE and _is_cleared(event, gpu, facts)
    if event.kind == said.INIT_FAILED and gpu and gpu.index is not None:  # the driver tries again for each program
        return True
    if not (function := log.on_bus.get(event.part)):
        return False
    if event.kind == said.INIT_FAILED:  # a card for the display, or for a guest, need not start
        has_others = any(path.is_gpu and path.card.address != event.part for path in facts.paths)
        is_for_display = function.device_class == pci.VGA and has_others
        return not facts.devices_at(event.part) and (is_for_display or function.is_passed_through)
    if function.is_virtual:  # it goes down whenever a container or a guest gives it back
        return event.kind == said.LINK_LOST or event.kind.startswith("nic-")
    if event.kind == said.NIC_INIT_FAILED:
        return bool(function.driver)
    return event.kind == said.NIC_NARROW and event.part in log.with_link  # the `pcie` check knows the slot's width too


def _is_cleared(event: Event, gpu: GpuFacts, facts: HostFacts) -> bool:
    """A reset leaves no line, but it clears the recovery action that Xid 154 set and the count that Xid 48 raised.
    That says nothing of an event that began later."""
    if _passes_by_itself(event):
        return gpu.recovery_action not in (None, recovery_action_of(event))
    if asks_for_reset(gpu.recovery_action) or gpu.volatile_uncorrected:
        return False
    readings = {"xid-154": gpu.recovery_action, "xid-48": gpu.volatile_uncorrected}
    own = (e for e in facts.readings[NAME].events if e.part == gpu.address and not _passes_by_itself(e))
    cleared = [e for e in own if readings.get(e.name) is not None]
    return any(not (e.times and event.times) or event.times[0] <= e.times[-1] + _FOLLOWS_WITHIN_S for e in cleared)


def _passes_by_itself(event: Event) -> bool:
    action = recovery_action_of(event)
    return action is not None and not asks_for_reset(action)


def _still_counts(event: Event, why: Cause, facts: HostFacts) -> bool:
    is_dated = facts.readings[NAME].is_live and event.times
    return not (is_dated and why.ending is Ending.QUIET_DAY and facts.read_at - event.times[-1] > DAY_S)


def _set_off_by(event: Event) -> tuple[str, ...]:
    return _SET_OFF_BY.get(event.name) or _SET_OFF_BY.get(event.kind, ())


def _set_off(lead: Event, event: Event, causes: dict[Event, Cause]) -> bool:
    is_as_bad = causes[lead].verdict == "fail" or causes[event].verdict == "warn"
    if not (lead.name.startswith(_set_off_by(event)) and is_as_bad):
        return False
    delays = [event.times[0] - time for time in lead.times] if event.times else []
    return not delays or any(-_PRECEDES_WITHIN_S <= delay <= _FOLLOWS_WITHIN_S for delay in delays)


def _part(event: Event) -> str:
    return event.part or _PARTS.get(event.kind.partition("-")[0], "host")


def _title(event: Event) -> str:
    return {"xid": f"Xid {event.code}", "sxid": f"SXid {event.code}"}.get(event.kind, event.kind) + _times(event)


def _times(event: Event) -> str:
    return f" ({event.count:,} times)" if event.count > 1 else ""


def _columns(facts: HostFacts, found: object) -> dict[str, object]:
    """What has been reset or booted, so that an event which is absent for that reason is told from one that has only
    scrolled out of the log. A saved log may be of any time."""
    log: KernelLog = facts.readings[NAME]
    if found or log.is_saved:
        return {}
    over = (event for event in _events(facts) if _is_over(event, facts) and not _passes_by_itself(event))
    reset = [*log.restarted, *(event.part for event in over if event.part)]
    names = {name for part in reset for name in (part, facts.name_at(part))}
    return {"details": {"boot_id": facts.machine.boot_id, "restarted": sorted(names)}}


CHECK = Check(
    name=NAME,
    position=1,
    read=read_log,
    judge=_judge,
    if_unread=_if_unread,
    devices=lambda facts: facts.accelerators,
    columns=_columns,
)
