"""Sets a diagnosis beside what the dataset knows of the job's hosts: their incidents, and the summaries of `watch`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from orchestrator.groups import grouped
from orchestrator.incidents.fleet import Fleet
from orchestrator.jobs import causes
from orchestrator.jobs.diagnosis import Diagnosis, Process, Suspect
from orchestrator.jobs.evidence import Evidence, Gpu, is_same_host
from orchestrator.jobs.rules.activity import describe_readings, slowed_gpus
from orchestrator.model import DAY_S, Incident
from orchestrator.store.dataset import Dataset
from orchestrator.store.telemetry import read_summaries

_FOUND_WITHIN_S = 3600  # of the job's end, by the next check
_MOST_SHOWN = 5


class Fault(NamedTuple):
    host: str  # as the job calls it
    gpu: int | None
    incident: Incident

    def concerns(self, process: Process) -> bool:
        return process.host == self.host and (self.gpu == process.gpu or None in (self.gpu, process.gpu))

    def __str__(self) -> str:
        finding = self.incident.first
        part = finding.part.name if self.gpu is None else f"GPU {self.gpu}"
        return f"incident {self.incident.id} on {self.host} {part}: {finding.what}"


def faults_on(fleet: Fleet, hosts: Sequence[str]) -> list[Fault]:
    """Those that fail or warn, with those that have ended."""
    faults = []
    for host, name in _stored_names(fleet, hosts):
        history = fleet.hosts[name]
        cards = (*history.roster.cards.values(), *history.roster.former)
        indices = {card.device.device_id: card.device.index for card in cards if not card.device.is_cpu}
        for incident in history.incidents:
            if incident.failed or incident.first.verdict == "warn":
                faults.append(Fault(host, indices.get(incident.part.device_id), incident))
    return faults


def _stored_names(fleet: Fleet, hosts: Sequence[str]) -> list[tuple[str, str]]:
    """Each host with its name in the dataset. One of the two may have a domain that the other lacks."""
    names = grouped(fleet.hosts, _short)
    return [(host, name) for host in hosts for name in names.get(_short(host), ()) if is_same_host(name, host)]


def _short(host: str) -> str:
    return host.lower().partition(".")[0]


def with_incidents(found: Diagnosis, evidence: Evidence, fleet: Fleet) -> Diagnosis:
    """A failure in the job's time explains a hang or a crash. A warning may also explain slowness."""
    time = evidence.time()
    began_at = time[0] if time else fleet.now
    faults = [each for each in faults_on(fleet, evidence.hosts()) if not _has_ended_by(each.incident, began_at)]
    in_time = [each for each in faults if time and each.incident.opened.at <= time[1] + _FOUND_WITHIN_S]
    if not found.suspects and found.state != "slow":  # the job has run well on those that are older
        in_time = [each for each in in_time if each.incident.opened.at >= began_at]
    explained = explained_by(found, [each for each in in_time if _can_explain(each.incident, found)], evidence)

    def weight(fault: Fault) -> tuple[bool, bool]:
        return bool(fault.incident.failed), any(fault.concerns(each.process) for each in found.suspects)

    used = " ".join(each.detail for each in explained.suspects)
    unused = sorted((each for each in faults if each.incident.id not in used), key=weight, reverse=True)
    told = [f"There is also {fault}." for fault in unused[:_MOST_SHOWN]]
    return replace(explained, evidence=[*found.evidence, *told])


def _has_ended_by(incident: Incident, at: float) -> bool:
    return incident.ended is not None and incident.ended.at < at


def _can_explain(incident: Incident, found: Diagnosis) -> bool:
    is_slowness = incident.first.kind == "slow" or incident.cause in ("thermal", "hardware-slowdown", "throttles-often")
    if found.state == "slow":
        return is_slowness or bool(incident.failed)
    return found.state in ("hung", "crashed") and bool(incident.failed) and not is_slowness


def explained_by(found: Diagnosis, faults: Sequence[Fault], evidence: Evidence) -> Diagnosis:
    """Where there was no suspect, the ranks on the faulty parts become the suspects."""
    explained = {}
    for suspect in found.suspects or _ranks_on(faults, evidence):
        own = [fault for fault in faults if fault.concerns(suspect.process)]
        if own and suspect.cause.may_be_hardware:
            explained[suspect] = _on(own[0], suspect)
    if explained and (found.is_one_of or not found.suspects):
        return replace(found, suspects=list(explained.values()), is_one_of=False)
    return replace(found, suspects=[explained.get(each, each) for each in found.suspects])


def _ranks_on(faults: Sequence[Fault], evidence: Evidence) -> Iterator[Suspect]:
    places = evidence.places()
    for fault in faults:
        for process in list(filter(fault.concerns, places.on(fault.host))) or [Process(host=fault.host)]:
            yield Suspect(process, causes.SILENT, "")


def _on(fault: Fault, suspect: Suspect) -> Suspect:
    process = suspect.process._replace(gpu=fault.gpu) if suspect.process.gpu is None else suspect.process
    cure = f"For {fault.host}: {fault.incident.first.cure or 'see `fleetmark status`'}."
    before = f". It {suspect.cause.what}: {suspect.detail}" if suspect.detail else ""
    return Suspect(process, causes.known_fault(cure), f"{fault}{before}", suspect.code)


def with_summaries(found: Diagnosis, evidence: Evidence, fleet: Fleet, dataset: Dataset) -> Diagnosis:
    """A GPU that `watch` saw throttled explains slowness."""
    if found.state not in ("slow", "hung", "crashed"):
        return found
    gpus = {(gpu.process.host, gpu.process.gpu): gpu for gpu in _gpus(evidence, fleet, dataset)}
    slowed = slowed_gpus(list(gpus.values())) if found.state == "slow" else {}
    suspects, told = [], []
    for suspect in found.suspects:
        if gpu := gpus.get((suspect.process.host, suspect.process.gpu)):
            told.append(f"`watch` saw {gpu.process.host} {gpu.process.device} at {describe_readings(gpu.readings)}.")
            if gpu.process in slowed and suspect.cause == causes.STRAGGLER:
                suspect = replace(suspect, cause=causes.THROTTLED, detail=f"{slowed[gpu.process]}; {suspect.detail}")
        suspects.append(suspect)
    suspects = suspects or [Suspect(process, causes.THROTTLED, detail) for process, detail in slowed.items()]
    return replace(found, suspects=suspects, evidence=[*found.evidence, *told[:_MOST_SHOWN]])


def _gpus(evidence: Evidence, fleet: Fleet, dataset: Dataset) -> Iterator[Gpu]:
    """Their means over the job's last day."""
    if not (time := evidence.time()):
        return
    places = evidence.places()
    for host, name in _stored_names(fleet, evidence.hosts()):
        summaries = read_summaries(dataset, name, max(time[0], time[1] - DAY_S), time[1])
        ranks = {process.gpu: process for process in places.on(host)}
        parts = grouped((each for summary in summaries for each in summary.parts.items()), lambda each: each[0])
        for part, own in parts.items():
            if (index := part.removeprefix("GPU ")).isdecimal():
                means = {key: fmean(each[key] for _, each in own if key in each) for key in own[0][1]}
                yield Gpu(ranks.get(int(index)) or Process(host=host, gpu=int(index)), means)
