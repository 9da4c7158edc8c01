"""Gathers a job's evidence from wherever it is, and draws the conclusion."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.jobs import known_faults
from orchestrator.jobs.diagnosis import Diagnosis
from orchestrator.jobs.evidence import Evidence
from orchestrator.jobs.files import read_files
from orchestrator.jobs.live import slurm
from orchestrator.jobs.live.looking import look_at
from orchestrator.jobs.rules.verdict import diagnose
from orchestrator.operate.slurm import Slurm
from orchestrator.state.now import remember
from orchestrator.store.dataset import Dataset
from orchestrator.topology.known import shared_parts
from orchestrator.words import some_of


def gather(paths: Sequence[str], job_id: str | None, hosts: Sequence[str], site: Slurm) -> Evidence:
    """Hosts that are named beside files only say where the ranks ran."""
    job = None if job_id is None else slurm.find_job(job_id.strip())
    evidence = Evidence(job=job, hosts_asked=hosts)
    if job:
        read_files(evidence, paths or slurm.files_of(job), partial(slurm.ran_within, job))
        if not (evidence.log.files or evidence.dumps):
            evidence.notes.append(f"No log or dump of it was found in {job.folder}: give them as PATH.")
    elif paths:
        read_files(evidence, paths)
        if not (evidence.dumps or evidence.log.files or evidence.reports or evidence.profiles):
            raise UsageError(" ".join(evidence.unread[:3]) or f"{paths[0]} holds no log, dump, RAS report or stack")
    if (job and job.ended_at is None) or not (job or paths):
        look_at(evidence, job.hosts if job else hosts, site)
        if not (evidence.processes or evidence.reports or evidence.unread):
            evidence.notes.append(
                "No rank of a PyTorch job runs there that this user may see, and RAS does not answer."
            )
    return evidence


def conclude(evidence: Evidence, dataset: Dataset, config: Path | None) -> Diagnosis:
    found = diagnose(evidence)
    has_dataset = bool(evidence.hosts() and dataset.files())
    if has_dataset:
        fleet = remember(dataset).fleet()
        found = known_faults.with_incidents(found, evidence, fleet)
        found = known_faults.with_summaries(found, evidence, fleet, dataset)
    hosts = {suspect.process.host for suspect in found.suspects if suspect.process.host}
    if len(hosts) > 1 and found.blame != "job":
        of_suspects, of_job = (
            shared_parts(dataset if has_dataset else None, own, config) for own in (hosts, evidence.hosts())
        )
        if parts := [part.label for part in of_suspects if part not in of_job]:
            told = f"The suspects' hosts share {some_of(parts)}, and the job's other hosts do not all."
            found = replace(found, evidence=[*found.evidence, told])
    return found
