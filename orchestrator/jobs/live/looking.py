"""Runs the probe on each of a running job's hosts, and adds what it saw to the evidence."""

import os
import pwd
import shlex
import socket
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pydantic import ValidationError

from orchestrator.errors import UsageError
from orchestrator.groups import grouped
from orchestrator.jobs.diagnosis import Process
from orchestrator.jobs.evidence import Evidence, Gpu, Job, is_same_host
from orchestrator.jobs.live import probe
from orchestrator.jobs.live.probe import Seen
from orchestrator.jobs.read import ras, stacks
from orchestrator.operate.commands import wait_for
from orchestrator.operate.slurm import Slurm
from orchestrator.plan.host_lists import fold_hosts

_AT_ONCE, _LIMIT_S = 256, 60
_ASKING_RAS = 2  # hosts. Each answers for the whole job, but one may be the host that has stopped


def look_at(evidence: Evidence, hosts: Sequence[str], site: Slurm) -> None:
    job = evidence.job
    addresses = {node.name: node.address for node in site.nodes()} if job else {}

    def ask(host: str) -> Seen | str:
        arguments = ["-m", probe.__name__, job.id if job else "-", "ras" if host in hosts[:_ASKING_RAS] else "-"]
        return _answer(_command(host, addresses.get(host) or host, arguments, job, site))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = dict(zip(hosts, pool.map(ask, hosts), strict=True))
    evidence.looked_at, evidence.hosts_asked = time.time(), hosts
    seen = {host: answer for host, answer in answers.items() if isinstance(answer, Seen)}
    for why, own in grouped(answers.keys() - seen.keys(), answers.__getitem__).items():
        evidence.unread.append(f"Cannot look at {fold_hosts(own)}: {why}.")
    if crowded := next((host for host, each in seen.items() if len(each.jobs) > 1 and not job), None):
        raise UsageError(f"several jobs run on {crowded} ({', '.join(seen[crowded].jobs)}): name one with --job")
    for host, each in seen.items():
        _add_host(evidence, host, each)
    for note in sorted({note for each in seen.values() for note in each.notes}):
        evidence.notes.append(f"On {fold_hosts(host for host, each in seen.items() if note in each.notes)}, {note}.")
    evidence.reports += sorted([[], *map(_reports, seen.values())], key=len)[-1]


def _command(host: str, address: str, arguments: Sequence[str], job: Job | None, site: Slurm) -> list[str]:
    """Only a job's owner can start a step in it, and only root can read its stacks on most hosts."""
    if is_same_host(host, socket.gethostname()):
        return [sys.executable, "-P", *arguments]
    if job and job.user == pwd.getpwuid(os.geteuid()).pw_name:
        step = [f"--jobid={job.id}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--mpi=none"]
        return ["srun", *step, "--job-name=fleetmark", "--chdir=/", "--input=none", site.python, *arguments]
    return [*site.ssh, "--", address, shlex.join([site.python, "-P", *arguments])]


def _answer(command: Sequence[str]) -> Seen | str:
    env = {name: value for name, value in os.environ.items() if name == "SLURM_CONF" or not name.startswith("SLURM_")}
    ended = wait_for(command, _LIMIT_S, env)
    try:
        return Seen.model_validate_json(ended.output.strip().rpartition("\n")[2])
    except ValidationError:
        return ended.last_words.rstrip(".") or f"{command[0]} exited with {ended.status}"


def _add_host(evidence: Evidence, host: str, seen: Seen) -> None:
    for each in seen.processes:
        gpus = [gpu for gpu in seen.gpus if each.pid in gpu.pids]
        gpu = gpus[0] if len(gpus) == 1 else None  # a process may also keep a context on the first card
        evidence.processes.append(process := Process(each.rank, host, each.pid, gpu.index if gpu else None))
        evidence.gpus += [Gpu(process, gpu.readings)] if gpu else []
        evidence.stopped += [process] if each.is_stopped else []
        if samples := stacks.read_samples(each.samples, each.pid):
            evidence.profiles.append(stacks.Profile(process, samples, each.has_woken))


def _reports(seen: Seen) -> list[ras.Report]:
    """The jobs on a host share RAS's port, and any of them may answer."""
    reports = []
    for text in seen.reports:
        with suppress(ValueError):
            reports += ras.read_reports(text)
    ours, theirs = {each.pid for each in seen.processes}, {p.pid for each in reports[-1:] for p in each.processes}
    is_another_jobs = seen.has_other_jobs and reports and (ours.isdisjoint(theirs) or not reports[-1].is_whole)
    return [] if is_another_jobs else reports
