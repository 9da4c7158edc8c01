"""Slurm, through its commands. It gives a drained node to no job, so such a node is reached over SSH."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.operate.commands import Ended, ask, wait_for
from orchestrator.operate.scheduler import Node
from orchestrator.plan.host_lists import expand

PREFIX = "fleetmark: "
_OUR_REASONS = (PREFIX, "fleetmark-nightly: ")  # the second is on nodes that 0.2 drained
_OUT = {"DRAIN", "DOWN", "FAIL", "FUTURE", "REBOOT_REQUESTED", "REBOOT_ISSUED"}
_ABSENT = {"NOT_RESPONDING", "POWERED_DOWN", "POWERING_DOWN", "POWERING_UP", "UNKNOWN"}
_AUDIT_JOB = Path(__file__).parents[2] / "clusters" / "slurm-audit.sh"
_SSH = "ssh -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=30"
# The node's hooks read this file too, so a test looks for what they look for.
_AS_THE_HOOKS = "[ ! -r /etc/slurm/fleetmark.env ] || . /etc/slurm/fleetmark.env"
# slurmd may answer before the fabric manager and the mounts are up, and a test would then fail a sound node.
_AFTER_THE_BOOT = "timeout 300 systemctl is-system-running --wait >/dev/null 2>&1"
_WATCH_UNIT = "fleetmark-watch"  # in clusters/
# NVIDIA's driver resets no card that a process has open. A shell that a signal kills runs no trap for its exit.
_WITHOUT_WATCH = (
    f"if systemctl --quiet is-active {_WATCH_UNIT} 2>/dev/null; then trap 'exit 124' HUP INT TERM PIPE; "
    f"trap 'systemctl --no-block start {_WATCH_UNIT}' EXIT; systemctl stop {_WATCH_UNIT}; fi"
)


@dataclass(frozen=True)
class Slurm:
    python: str  # on the nodes
    partition: str = ""
    ssh: Sequence[str] = ("ssh",)
    sbatch_options: Sequence[str] = ()
    folder: str = "/"  # of the dataset. Where that is not mounted, a run would start another

    @classmethod
    def from_environment(cls, folder: str = "/") -> "Slurm":
        python = os.environ.get("FLEETMARK_PYTHON") or sys.executable
        partition = os.environ.get("FLEETMARK_PARTITION", "").strip()
        return cls(python, partition, _words("FLEETMARK_SSH", _SSH), _words("FLEETMARK_SBATCH_OPTIONS"), folder)

    def nodes(self) -> list[Node]:
        jobs: dict[str, list[str]] = {}
        states = "--states=CONFIGURING,RUNNING,SUSPENDED,STOPPED,COMPLETING"
        env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        for line in ask("squeue", "--all", "--noheader", states, "--format=%i|%N", env=env).splitlines():
            job, _, names = line.strip().partition("|")
            for name in expand([names]):
                jobs.setdefault(name, []).append(job)
        shown = ask("scontrol", "--all", "--oneliner", "show", "nodes", env=env | {"SLURM_TIME_FORMAT": "%s"})
        records = [_fields(record) for record in re.split(r"(?m)^(?=NodeName=)", shown)[1:]]
        wanted = {*self.partition.split(",")}
        return [
            _node(fields, jobs.get(fields["NodeName"], ()))
            for fields in records
            if not self.partition or wanted.intersection(fields.get("Partitions", "").split(","))
        ]

    def drain(self, node: Node, reason: str) -> None:
        # scontrol takes one pair of quotes off a reason, even if only one of them is there.
        quoted = '"' + PREFIX + " ".join(reason.split()) + '"'
        ask("scontrol", "update", f"NodeName={node.name}", "State=DRAIN", f"Reason={quoted}")

    def undo_drain(self, node: Node) -> None:
        ask("scontrol", "update", f"NodeName={node.name}", "State=UNDRAIN")

    def resume(self, node: Node) -> None:
        _cancel(_job_name(node))
        ask("scontrol", "update", f"NodeName={node.name}", "State=RESUME")

    def reboot(self, node: Node) -> None:
        """With `nextstate`, Slurm lifts the drain, and under ReturnToService=2 the node could get jobs untested."""
        ask("scontrol", "reboot", node.name)

    def reset_gpus(self, node: Node, command: str, limit_s: float) -> Ended:
        """In the background, since the shell would hold its traps back for a command that is stuck in the driver."""
        return self._over_ssh(node, f"{_WITHOUT_WATCH}; {command} & wait $!", limit_s)

    def run_on(self, node: Node, arguments: Sequence[str], limit_s: float) -> Ended:
        command, *options = arguments
        of_hooks = "$FLEETMARK_OPTIONS" if command == "check" else ""
        fleetmark = f'"$FLEETMARK_PYTHON" -m orchestrator {command} {of_hooks} {shlex.join(options)}'
        set_up = f"{_AFTER_THE_BOOT}; FLEETMARK_PYTHON={shlex.quote(self.python)}; {_AS_THE_HOOKS}"
        return self._over_ssh(node, f"{set_up}; cd {shlex.quote(self.folder)} && cd / && exec {fleetmark}", limit_s)

    def run_beside(self, node: Node, partners: Sequence[Node], arguments: Sequence[str], limit_s: float) -> Ended:
        """The partners are in a job, which may have to wait for them."""
        others = sorted({each.name for each in Slurm(self.python).nodes()} - {each.name for each in partners})
        minutes = int(limit_s / 60)
        options = [f"--nodes={min(len(partners), 2)}", f"--exclude={','.join(others)}"]
        options += [f"--time={max(minutes // 2, 1)}", f"--deadline=now+{minutes}minutes"]
        _cancel(_job_name(node))  # a `repair` that was killed may have left its job
        return self.audit(_job_name(node), options, [node], arguments, limit_s)

    def audit(
        self,
        name: str,
        options: Sequence[str],
        drained: Sequence[Node],
        arguments: Sequence[str],
        limit_s: float | None = None,
    ) -> Ended:
        """Waits for a `run` in a job that has these options of sbatch. The drained nodes join it over SSH."""
        if not _AUDIT_JOB.exists():
            raise UsageError(f"a test in a Slurm job needs {_AUDIT_JOB}: run this from a checkout of Fleetmark")
        command = ["sbatch", "--wait", "--chdir=/", "--no-requeue", f"--job-name={name}", f"--output={log_of(name)}"]
        command += [f"--partition={self.partition}"] if self.partition else []
        command += [*options, *self.sbatch_options, str(_AUDIT_JOB)]
        command += ["--host=*", *arguments]  # narrowed, it does not miss the hosts that the config expects
        hosts = ",".join(node.hostname or node.name for node in drained)
        own = {"FLEETMARK_PYTHON": self.python, "FLEETMARK_SSH": " ".join(self.ssh), "FLEETMARK_DRAINED_HOSTS": hosts}
        try:
            ended = wait_for(command, limit_s, os.environ | own)
        finally:
            _cancel(name)
        return Ended(ended.status, f"{ended.last_words}; see {log_of(name)}")

    def _over_ssh(self, node: Node, script: str, limit_s: float) -> Ended:
        """One at a time and within the limit, also if whoever started an earlier one has been killed."""
        limited = ["timeout", "--kill-after=20", str(max(int(limit_s) - 30, 1)), "flock", "--close"]
        command = shlex.join([*limited, "/run/fleetmark-repair.lock", "sh", "-c", script])
        return wait_for([*self.ssh, node.address or node.name, command], limit_s)


def log_of(job_name: str) -> Path:
    return Path.home() / f"{job_name}.log"


def _words(variable: str, default: str = "") -> list[str]:
    try:
        return shlex.split(os.environ.get(variable) or default)
    except ValueError as error:
        raise UsageError(f"{variable} cannot be split into words: {error}") from None


def _cancel(job_name: str) -> None:
    ask("scancel", f"--name={job_name}")


def _job_name(node: Node) -> str:
    return f"fleetmark-repair-{node.name}"


def _fields(record: str) -> dict[str, str]:
    """The reason is free text, and comes after all the others that we read."""
    before, _, reason = record.partition(" Reason=")
    return dict(reversed(re.findall(r"(\w+)=(\S*)", before))) | {"Reason": reason}


def _node(fields: dict[str, str], jobs: Sequence[str]) -> Node:
    state = set(re.findall(r"[A-Z_]+", fields["State"]))
    is_ours = bool(state & _OUT) and fields["Reason"].startswith(_OUR_REASONS)
    if not jobs and state & {"ALLOCATED", "MIXED", "COMPLETING"}:  # PrivateData may hide the jobs
        jobs = ["unlisted"]
    return Node(
        name=fields["NodeName"],
        hostname=fields.get("NodeHostName", ""),
        address=fields.get("NodeAddr", ""),
        is_ours=is_ours,
        is_theirs=(bool(state & _OUT) and not is_ours) or "MAINTENANCE" in state,
        is_up=not state & _ABSENT and "*" not in fields["State"],
        is_rebooting=any(flag.startswith("REBOOT") for flag in state),
        jobs=tuple(jobs),
        boot=fields.get("BootTime", "").replace("None", ""),
    )
