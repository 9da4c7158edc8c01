"""One examination of this host: reads it, judges it, and runs the operator's own checks and the active ones."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checks.counters import Counters
from orchestrator.checks.facts import HostFacts
from orchestrator.checks.judging import counters_of, judge_host
from orchestrator.checks.kernel_log import log_notes
from orchestrator.checks.reading import ANY_CPU, LIMIT_S, SAVED_LOG_LIMIT_S, read_again, read_host
from orchestrator.checks.registry import built_in
from orchestrator.errors import UsageError
from orchestrator.hardware.found import Found
from orchestrator.hardware.machine import read_machine
from orchestrator.hardware.pci import PCI_DEVICES
from orchestrator.hardware.peaks import with_peak
from orchestrator.hardware.probe import count_fenced_off
from orchestrator.host_check.child_process import call_in_child
from orchestrator.model import HEALTH, UNCOUNTED, Expectations
from orchestrator.store.outcome import Checked, Outcome
from orchestrator.words import is_device, some_of

if TYPE_CHECKING:
    from orchestrator.host_check.config import Config
    from orchestrator.plan.model import Plan

_BETWEEN_READINGS_S = 0.1


@dataclass(frozen=True)
class Examination:
    host: str
    devices: list[Found]  # under the ids that their rows have
    results: list[Checked]
    counters: Counters
    notes: list[str]
    withheld: int  # devices that were left out on purpose
    expected: Expectations | None


def examine(
    root: Path,
    kernel_log: Path | None,
    config: "Config | None",
    chosen: Sequence[str],
    is_active: bool,
    earlier: Counters | None,
) -> Examination:
    """`chosen` names the devices, or is empty for all. `earlier` are the counters of this host's previous check."""
    refuse_bad_paths(root, kernel_log)
    if is_active and not read_machine(root).is_this_one:
        raise UsageError(f"--active tests this machine's GPUs, and {root} is not its tree: leave one of them out")
    facts, before = read_in_child(root, kernel_log, config.plan if config else None, earlier)
    if kernel_log and "kernel-log" in facts.unread:
        raise UsageError(f"--kernel-log: {facts.unread['kernel-log']}")
    examined = judged(facts, before, root, config, chosen, is_active)
    if kernel_log and kernel_log.is_file() and not kernel_log.stat().st_size:
        examined.notes.append(f"{kernel_log} is empty: `dmesg` may need root to write one.")
    return examined


def judged(
    facts: HostFacts,
    before: Counters | None,
    root: Path,
    config: "Config | None",
    chosen: Sequence[str] = (),
    is_active: bool = False,
) -> Examination:
    host, plan = facts.machine.name, config.plan if config else None
    facts = with_stored_ids(facts, plan)
    devices = _chosen(facts.devices, chosen, host)

    expected = plan.expected_of(host) if plan else None
    results, notes = judge_host(facts, before, expected), log_notes(facts)
    if config:
        from orchestrator.worker.own_checks import planned_checks, run_own_checks

        results = [config.with_doubts(result) for result in results]
        results += run_own_checks(planned_checks(config.plan), host, devices, {})
        if config.plan.expect and expected is None:
            notes.append(f"No entry of `expect` names {host}, so nothing was expected of it.")
    if is_active:
        results += _active_results(devices, plan)
    subjects = {None, *(found.device.device_id for found in devices)}
    results = [result for result in results if result.device_id in subjects]
    return Examination(host, devices, results, counters_of(facts), notes, _withheld(facts, devices, root), expected)


def _withheld(facts: HostFacts, chosen: Sequence[Found], root: Path) -> int:
    """By `--device`, or by the job or container that the check runs in."""
    if not (facts.machine.is_this_one and facts.is_read("gpu")):
        return UNCOUNTED
    fenced_off = count_fenced_off(facts.devices, root / PCI_DEVICES.relative_to("/"))
    return UNCOUNTED if fenced_off == UNCOUNTED else fenced_off + len(facts.devices) - len(chosen)


def refuse_bad_paths(root: Path, kernel_log: Path | None) -> None:
    if not os.path.isdir(root):
        raise UsageError(f"--root {root} is not a folder: name the one that holds sys/ and proc/")
    if kernel_log and (os.path.isdir(kernel_log) or not os.access(kernel_log, os.R_OK)):
        raise UsageError(f"--kernel-log {kernel_log} is not a file that can be read: save one with `dmesg > FILE`")


def read_in_child(
    root: Path, log: Path | None, plan: "Plan | None", earlier: Counters | None, stuck: Collection[str] = ()
) -> tuple[HostFacts, Counters | None]:
    """Also gives the counters against which their growth is to be judged."""
    is_limited = plan is not None and "discovery_timeout_s" in plan.limits.model_fields_set
    limit_s = plan.limits.discovery_timeout_s if plan and is_limited else LIMIT_S

    def read() -> tuple[HostFacts, Counters | None]:
        facts = read_host(root, log, limit_s, stuck)
        if earlier and earlier.boot_id == facts.machine.boot_id:
            return facts, earlier
        if not (facts.machine.is_this_one and (first := counters_of(facts)).values):
            return facts, None
        time.sleep(_BETWEEN_READINGS_S)
        return read_again(facts, root, limit_s), first

    built_in()  # so that the child need not import them too
    try:
        return call_in_child(3 * limit_s + 5 + (SAVED_LOG_LIMIT_S if log else 0), read)
    except (TimeoutError, ChildProcessError) as error:  # only the vendors' libraries can crash or freeze a process
        unread = dict.fromkeys((check.name for check in built_in()), "the process that read the host gave no answer")
        return HostFacts(machine=read_machine(root), devices=(ANY_CPU,), unread=unread, hung={"gpu": str(error)}), None


def with_stored_ids(facts: HostFacts, plan: "Plan | None") -> HostFacts:
    return replace(facts, devices=tuple(_named(found, facts.machine.name, plan) for found in facts.devices))


def _named(found: Found, host: str, plan: "Plan | None") -> Found:
    """As a run names it: only a GPU's UUID is its own in the whole fleet."""
    device = with_peak(found.device, plan.supplied_peaks() if plan else {})
    has_uuid = found.resource == "GPU" and found.is_identified
    return replace(found, device=device if has_uuid else replace(device, device_id=f"{host}:{device.device_id}"))


def _chosen(devices: Sequence[Found], chosen: Sequence[str], host: str) -> list[Found]:
    def is_named(found: Found, name: str) -> bool:
        device = found.device
        here = str(device.index), device.pci_address
        return is_device(name, host, device.device_id, device.index, found.serial, *here)

    wanted = [name.strip().lower() for listed in chosen for name in listed.split(",")]
    for name in wanted:
        if not any(is_named(found, name) for found in devices):
            indices = some_of(list(dict.fromkeys(str(found.device.index) for found in devices)), 16)
            raise UsageError(f"{host} has no device {name!r}: give a UUID, a serial, a PCI address or one of {indices}")
    return [found for found in devices if not wanted or any(is_named(found, name) for name in wanted)]


def _active_results(devices: Sequence[Found], plan: "Plan | None") -> list[Checked]:
    from orchestrator.active.gpus import check_actively
    from orchestrator.plan.thresholds import Thresholds

    none = Checked(HEALTH, "self-test", None, (Outcome("skipped", "the host has no GPU that answers"),))
    return check_actively(devices, plan.audit if plan else Thresholds()) or [none]
