"""What Slurm knows of a job, and where its logs and dumps are."""

import glob
import os
import pwd
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from string import Template

from orchestrator.errors import UsageError
from orchestrator.jobs.evidence import Job
from orchestrator.jobs.files import is_dump
from orchestrator.jobs.read.dumps import Dump
from orchestrator.operate.commands import ask
from orchestrator.plan.host_lists import expand

_LIVE = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING")
_ACCOUNTED = ("JobIDRaw", "State", "NodeList", "Start", "End", "User", "Partition", "WorkDir")
_DUMP_PREFIX = re.compile(r"""TORCH_(?:FR_DUMP|NCCL_DEBUG_INFO)_TEMP_FILE=["']?([^\s"';]+)""")
_CLOCKS_AGREE_S = 5
_MOST_ENTRIES = 20_000  # of its working folder


def find_job(given: str) -> Job:
    if not re.fullmatch(r"[0-9]+([_+][0-9]+)?", given):
        raise UsageError(f"--job takes a Slurm job's id, such as 4711 or 4711_3, not {given!r}")
    env = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        shown = ask("scontrol", "show", "job", given, env=env).split("\n\n")[0]
    except UsageError as error:
        if "Invalid job id" not in str(error):
            raise
        return _as_job(given, _accounted(given, env))
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", shown)))
    fields |= dict(re.findall(r"(?m)^ *(WorkDir|StdOut|StdErr)=(.*)", shown))  # which may have spaces
    names = {"JobIDRaw": "JobId", "State": "JobState", "Start": "StartTime", "End": "EndTime", "User": "UserId"}
    return _as_job(given, fields | {ours: fields.get(theirs, "") for ours, theirs in names.items()})


def _accounted(given: str, env: dict[str, str]) -> dict[str, str]:
    """The controller forgets a job five minutes after its end."""
    with suppress(UsageError):
        columns = f"--format={','.join(_ACCOUNTED)}"
        for line in ask(
            "sacct", f"--jobs={given}", "--allocations", "--parsable2", "-n", columns, env=env
        ).splitlines():
            return dict(zip(_ACCOUNTED, line.split("|", len(_ACCOUNTED) - 1), strict=False))
    raise UsageError(f"Slurm knows no job {given}, or no longer: give its log and its dumps as PATH")


def _as_job(given: str, fields: dict[str, str]) -> Job:
    state, nodes = fields["State"].partition(" ")[0], fields.get("NodeList", "")
    if state == "PENDING" or not fields["Start"].isdecimal() or nodes in ("", "(null)", "None assigned"):
        raise UsageError(f"job {given} has not run: it is {state.lower()}")
    return Job(
        id=fields["JobIDRaw"],
        state=state,
        hosts=expand([nodes]),
        began_at=int(fields["Start"]),
        ended_at=None if state in _LIVE else int(fields["End"]) if fields["End"].isdecimal() else time.time(),
        user=fields["User"].partition("(")[0],
        folder=fields.get("WorkDir", ""),
        logs=[path for name in ("StdOut", "StdErr") if (path := fields.get(name))],
        partition=fields.get("Partition", ""),
    )


def files_of(job: Job) -> list[str]:
    """Those that its owner wrote while it ran. The owner chooses the paths, and we may be root."""
    try:
        owner = pwd.getpwnam(job.user)
    except KeyError:
        return []

    def is_its(path: str) -> bool:
        with suppress(OSError):
            file = os.stat(path)
            return os.path.isfile(path) and file.st_uid == owner.pw_uid and file.st_mtime >= job.began_at - 1
        return False

    nearby = [*_within(job.folder), *(path for log in job.logs for path in _within(os.path.dirname(log), depth=1))]
    has_id = re.compile(rf"(?<!\d){job.id}(?!\d)")
    named = [path for path in nearby if has_id.search(os.path.relpath(path, job.folder)) and _is_log(path)]
    prefixes = [f"{owner.pw_dir}/.cache/torch/comm_lib_trace_rank_", "/tmp/nccl_trace_rank_", *_dump_prefixes(job)]
    dumps = [path for prefix in prefixes for path in glob.glob(f"{glob.escape(prefix)}[0-9]*")]
    dumps += [
        path
        for path in nearby
        if re.search(r"(?i)(rank|trace|dump)[^/]*\d(\.json|\.pkl)?$", path) and is_its(path) and is_dump(path)
    ]
    logs = [_filled(path, job) for path in job.logs]
    return sorted({os.path.normpath(path) for path in (*logs, *named, *dumps) if is_its(path)})


def ran_within(job: Job, dump: Dump) -> bool:
    """Another job of its owner's may have left the dump."""
    last_at = dump.times[-1] if dump.times else os.stat(dump.path).st_mtime
    return job.began_at - _CLOCKS_AGREE_S <= last_at <= (job.ended_at or time.time()) + _CLOCKS_AGREE_S


def _is_log(path: str) -> bool:
    return path.endswith((".out", ".err", ".log")) or os.path.basename(path) in ("stdout", "stderr")


def _filled(path: str, job: Job) -> str:
    """Some releases of scontrol show a log's name with its patterns."""
    return path.replace("%j", job.id).replace("%u", job.user).replace("%N", job.hosts[0])


def _within(top: str, depth: int = 3) -> Iterator[str]:
    """The nearest first, since a working folder may hold a whole data set."""
    folders, entries = [top], 0
    for _ in range(depth):
        folders, above = [], folders
        for folder in above:
            with suppress(OSError), os.scandir(folder) as listed:
                for entry in listed:
                    if (entries := entries + 1) > _MOST_ENTRIES:
                        return
                    if not entry.is_dir(follow_symlinks=False):
                        yield entry.path
                    elif not entry.name.startswith("."):
                        folders.append(entry.path)


def _dump_prefixes(job: Job) -> Iterator[str]:
    """As its batch script sets them."""
    with suppress(UsageError):
        values = {"SLURM_JOB_ID": job.id, "SLURM_JOBID": job.id, "SLURM_SUBMIT_DIR": job.folder, "PWD": job.folder}
        values |= {"USER": job.user, "HOME": os.path.expanduser(f"~{job.user}")}
        for prefix in _DUMP_PREFIX.findall(ask("scontrol", "write", "batch_script", job.id, "-")):
            yield os.path.join(job.folder, Template(prefix).safe_substitute(values))
