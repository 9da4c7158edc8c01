"""Runs the checks, and the benchmarks that fit the symptom, on the suspects' hosts beside a control."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.errors import UsageError
from orchestrator.jobs import causes
from orchestrator.jobs.diagnosis import Diagnosis
from orchestrator.jobs.evidence import Evidence, is_same_host
from orchestrator.jobs.known_faults import explained_by, faults_on
from orchestrator.operate.scheduler import Node, nodes_by_host
from orchestrator.operate.slurm import Slurm, log_of
from orchestrator.plan.host_lists import fold_hosts
from orchestrator.plan.overrides import Overrides
from orchestrator.state.review import review_run
from orchestrator.store import records
from orchestrator.store.dataset import Dataset

TAG = "diagnosis"
_OF_DEVICES, _OF_LINKS = ("gemm", "memory", "integrity"), ("collectives", "host-link")
_CONTROLS = 2  # since a bad link between two hosts could be either's
_LIMIT_MINUTES = 120
_WORDS = {"fail": "failed", "untested": "could not be tested", "warn": "passed with a warning", "pass": "passed"}


def families_for(found: Diagnosis) -> tuple[str, ...]:
    symptoms = {suspect.cause for suspect in found.suspects}
    if symptoms and symptoms <= {causes.LINK, causes.ADAPTER, causes.RDMA_SET_UP}:
        return ("health", *_OF_LINKS)
    if symptoms and symptoms <= {causes.GPU_FAULT, causes.GPU_ERROR, causes.BAD_ACCESS, causes.THROTTLED}:
        return ("health", *_OF_DEVICES)
    return ("health", *_OF_DEVICES, *_OF_LINKS)


@dataclass(frozen=True)
class Trial:
    site: Slurm
    dataset: Dataset
    options: Sequence[str]  # of `run`, as the user gave them

    def confirm(self, found: Diagnosis, evidence: Evidence) -> Diagnosis:
        """With no suspect, or one whose host is not known, all the job's hosts are tested."""
        everyone, own = evidence.hosts(), [suspect.process.host for suspect in found.suspects]
        if not everyone:
            raise UsageError("--confirm needs the job's hosts, and nothing given names them: add --job or --host")
        suspected = [host for host in everyone if not own or None in own or host in own]
        hosts = [*suspected, *[host for host in everyone if host not in suspected][:_CONTROLS]]
        review = review_run(self.dataset, self._run(hosts, families_for(found), evidence), Overrides())
        shown = [finding for device in review.audit.devices for finding in device.findings]
        ids = {each.id for finding in shown if finding.verdict == "fail" for each in finding.incidents}
        faults = [fault for fault in faults_on(review.memory.fleet(), hosts) if fault.incident.id in ids]

        confirmed = explained_by(found, faults, evidence)
        if faults and confirmed.blame != "hardware" and found.blame != "job":  # a slow link makes all ranks wait alike
            confirmed = explained_by(replace(found, suspects=()), faults, evidence)
        verdicts = {verdict: [h.host for h in review.audit.hosts if h.verdict == verdict] for verdict in _WORDS}
        outcome = "; ".join(f"{fold_hosts(own)} {_WORDS[verdict]}" for verdict, own in verdicts.items() if own)
        told = [f"In run {review.audit.run_id}, {outcome}.", *(f"It opened or renewed {fault}." for fault in faults)]
        state = "unknown" if found.state == "healthy" and (faults or verdicts["untested"]) else found.state
        return replace(confirmed, state=state, evidence=[*found.evidence, *told], is_tested=not verdicts["untested"])

    def _run(self, hosts: Sequence[str], families: Sequence[str], evidence: Evidence) -> str:
        mark, dataset = secrets.token_hex(6), self.dataset
        arguments = [*(f"--family={name}" for name in families), f"--tag={TAG}={mark}", *self.options]
        arguments += ["--results", dataset.uri if "://" in dataset.uri else dataset.root]
        nodes = nodes_by_host(hosts, replace(self.site, partition="").nodes()) if shutil.which("sbatch") else {}
        if len(nodes) == len(hosts):
            self._as_job(list(nodes.values()), arguments, evidence.job.partition if evidence.job else "")
        else:
            is_here = len(hosts) == 1 and is_same_host(hosts[0], socket.gethostname())
            where = ["--address=local"] if is_here else [f"--host={','.join(hosts)}"]
            subprocess.run([sys.executable, "-P", "-m", "orchestrator", "run", *arguments, *where], stdout=sys.stderr)
        if not (run_id := records.tagged(dataset, TAG, mark)):
            raise UsageError(f"the test of {fold_hosts(hosts)} stored no run in {dataset.location}: see above for why")
        return run_id

    def _as_job(self, nodes: Sequence[Node], arguments: Sequence[str], partition: str) -> None:
        """Slurm starts it once the nodes are free. It gives a drained one to no job, so that joins over SSH."""
        name, options = f"fleetmark-confirm-{os.getpid()}", [f"--time={_LIMIT_MINUTES}"]
        if in_service := [node.name for node in nodes if not node.is_out]:
            options += [f"--nodelist={','.join(in_service)}", f"--nodes={len(in_service)}"]
        hosts = fold_hosts(node.name for node in nodes)
        print(f"The test starts when {hosts} are free. Its output is in {log_of(name)}", file=sys.stderr)
        site = replace(self.site, partition=self.site.partition or partition)
        print(site.audit(name, options, [node for node in nodes if node.is_out], arguments).last_words, file=sys.stderr)
