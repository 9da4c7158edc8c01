"""What srun, mpirun and torchrun say of the processes that they started."""

import re
from typing import NamedTuple

from orchestrator.jobs import causes
from orchestrator.jobs.causes import Cause
from orchestrator.jobs.read.speakers import Speaker

ENDED = re.compile(r"CANCELLED AT \S+ ?(.*?) ?\*\*\*|srun: (?:Terminating|Job step aborted)")
TORCHRUN = re.compile(r"torch[./]distributed[./](run|elastic)\b")

_HOST_DOWN = re.compile(r"srun: error: Node failure on (\S+)")
_SRUN = re.compile(r"srun: error: (\S+): tasks? ([\d,-]+): (.+)")
_TASKS = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")
_MPIRUN = re.compile(r"process rank (\d{1,6}) with PID \d+ on node (\S+) exited on (signal \d+ \(.*?\))")
_SUMMARY_ITEM = re.compile(r"\s*(host|rank|exitcode) +: (\S+)")
_KILLED = re.compile(r"(?i)killed|segmentation|bus error|illegal|signal (9|11|7|4)\b")
_EXITED = re.compile(r"exit code [1-9]|Aborted|signal 6\b")
_MOST_TASKS = 256  # of one host


class Ending(NamedTuple):
    speaker: Speaker
    cause: Cause | None  # None if the launcher ended it because of another
    text: str


class Launchers:
    """Of one file."""

    def __init__(self) -> None:
        self._summaries: dict[Speaker, dict[str, str]] = {}  # that torchrun is printing, on each host

    def endings(self, speaker: Speaker, text: str) -> list[Ending]:
        file = speaker.file
        if down := _HOST_DOWN.search(text):
            return [Ending(Speaker(file, host=down[1]), causes.HOST_DOWN, text)]
        if srun := _SRUN.search(text):
            how = f"srun says: {srun[3]}"
            return [Ending(Speaker(file, task=task, host=srun[1]), _cause(how), how) for task in _tasks(srun[2])]
        if mpirun := _MPIRUN.search(text):
            how = f"it got {mpirun[3]}"
            return [Ending(Speaker(file, task=int(mpirun[1]), host=mpirun[2]), _cause(how), how)]
        if "Root Cause (first observed failure)" in text:
            self._summaries[speaker] = {"is_first": "yes"}
        elif item := _SUMMARY_ITEM.match(text):
            self._summaries.setdefault(speaker, {})[item[1]] = item[2]
            if item[1] == "exitcode":
                return _of_summary(speaker, self._summaries.pop(speaker))
        return []


def _of_summary(agent: Speaker, summary: dict[str, str]) -> list[Ending]:
    if not re.fullmatch(r"\d{1,6}", summary.get("rank", "")):
        return []
    code = summary["exitcode"]
    how = f"torchrun says: signal {code[1:]}" if code.startswith("-") else f"torchrun says: exit code {code}"
    worker = agent._replace(rank=int(summary["rank"]), host=summary.get("host"))
    return [Ending(worker, _cause(how) if "is_first" in summary else None, how)]


def _tasks(listed: str) -> list[int]:
    """Of a list such as `2-3,7`."""
    tasks: list[int] = []
    for first, last in _TASKS.findall(listed):
        tasks += range(int(first), int(last or first) + 1)[: _MOST_TASKS - len(tasks)]
    return tasks


def _cause(how: str) -> Cause | None:
    if "Out Of Memory" in how:
        return causes.OUT_OF_MEMORY
    if _KILLED.search(how):
        return causes.KILLED
    return causes.EXITED if _EXITED.search(how) else None
