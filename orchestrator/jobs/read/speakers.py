"""Works out which process printed a line of a log, from the labels that launchers and libraries put before it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator.decoding import as_printed
from orchestrator.groups import grouped
from orchestrator.jobs.diagnosis import Process

_LABEL = re.compile(
    r"""\[rank(?P<rank>\d{1,6})\]:\ ?
    | \ *(?P<task>\d{1,6}):(?:\ |$)                           # srun --label
    | \[[^\s,\]]+,(?P<mpi>\d{1,6})\](?:<std(?:out|err)>)?:\ ?  # mpirun --tag-output
    | \[(?P<mpich>\d{1,6})\][ ]
    | \[[A-Za-z_]+(?P<local>\d{1,3})\]:                       # torchrun --tee
    | \[?\d{4}-\d\d-\d\dT[\d:.+Z-]+\]?[ ]                      # kubectl logs --timestamps
    """,
    re.VERBOSE,
)
_NCCL = re.compile(r"(?<!\S)([A-Za-z\d][\w.-]*):(\d{1,9}):\d+ \[\d+\] (?:\S+ )?NCCL ")
_RANK_IN_PATH = re.compile(r"(?i)rank[_.-]?(\d{1,6})(?!\d)[^/]*(/std\w+(\.\w+)?)?$")
_LOCAL_RANK_IN_PATH = re.compile(r"attempt_\d+/(\d{1,3})/std\w+\.log$")
_NUMBER_IN_NAME = re.compile(r"(?<!\d)\d{1,6}(?=[^\d/]*$)")


class Speaker(NamedTuple):
    file: int
    rank: int | None = None
    task: int | None = None  # of srun or mpirun. It is a rank, unless it starts several
    local: int | None = None
    host: str | None = None
    pid: int | None = None

    @property
    def stream(self) -> tuple[int | None, ...]:
        return self.file, self.task, self.local


def split_labels(file: int, line: str) -> tuple[Speaker, str]:
    line, labels = as_printed(line), dict[str, int]()
    while label := _LABEL.match(line):
        line = line[label.end() :]
        if label.lastgroup:
            labels.setdefault(label.lastgroup, int(label[label.lastgroup]))
    task = labels.get("task", labels.get("mpi", labels.get("mpich")))
    speaker, nccl = Speaker(file, labels.get("rank"), task, labels.get("local")), _NCCL.search(line)
    return (speaker._replace(host=nccl[1], pid=int(nccl[2])) if nccl else speaker), line


class Speakers:
    def __init__(self) -> None:
        self.size = 0  # of the largest communicator
        self.has_torchrun = False  # which starts several ranks in one task
        self._all: dict[Speaker, None] = {}
        self._places: dict[tuple[Any, ...], tuple[int, int, int | None]] = {}  # size, rank and GPU, by host and pid

    def __len__(self) -> int:
        return len(self._all)

    def add(self, speaker: Speaker) -> None:
        self._all[speaker] = None

    def add_communicator(self, speaker: Speaker, rank: int, size: int, gpu: int | None) -> None:
        self.size = max(self.size, size)
        if size > self._places.get((speaker.host, speaker.pid), (0,))[0]:
            self._places[speaker.host, speaker.pid] = size, rank, gpu

    def identified(self, paths: Sequence[str]) -> dict[Speaker, Process]:
        """All the speakers of one rank get the same Process."""
        told = self._told()
        by_stream = grouped(told, lambda each: each.stream)
        ranks = {stream: {told[each] for each in own} for stream, own in by_stream.items()}
        numbers = _numbers_of_files(paths)

        def task_of(speaker: Speaker) -> int | None:
            return numbers.get(speaker.file) if speaker.task is None else speaker.task

        are_tasks_ranks = all(task_of(each) in (None, rank) for each, rank in told.items())
        are_tasks_ranks &= all(each.local is None for each in self._all)
        if self.has_torchrun and not any(task_of(each) for each in told):  # rank 0 is in task 0 either way
            are_tasks_ranks = False

        def rank_of(speaker: Speaker) -> int | None:
            is_one_process = speaker.task is not None and not self.has_torchrun
            is_labelled = is_one_process or speaker.local is not None or (speaker.task is None and len(paths) > 1)
            if speaker in told:
                return told[speaker]
            if is_labelled and len(of_stream := ranks.get(speaker.stream, ())) == 1:
                return min(of_stream)
            if speaker.task is None and (in_path := _RANK_IN_PATH.search(paths[speaker.file])):
                return int(in_path[1])
            return task_of(speaker) if are_tasks_ranks else None

        found: dict[Speaker, Process] = {}
        for rank, own in grouped(self._all, rank_of).items():
            of_rank = self._process(rank, own, paths)
            found |= {each: self._process(None, [each], paths) if rank is None else of_rank for each in own}
        return found

    def _told(self) -> dict[Speaker, int]:
        """The ranks that torch gives, or NCCL for a communicator that holds the whole job."""
        claims = Counter(rank for size, rank, _ in self._places.values() if size == self.size)
        is_world = len(self._places) <= self.size and all(claim == 1 for claim in claims.values())
        world = {key: rank for key, (size, rank, _) in self._places.items() if is_world and size == self.size}
        told = {each: world.get((each.host, each.pid)) if each.rank is None else each.rank for each in self._all}
        return {each: rank for each, rank in told.items() if rank is not None}

    def _process(self, rank: int | None, speakers: Sequence[Speaker], paths: Sequence[str]) -> Process:
        in_paths = (_LOCAL_RANK_IN_PATH.search(paths[each.file]) for each in speakers)
        local = _any([*(each.local for each in speakers), *(int(match[1]) for match in in_paths if match)])
        host, pid = _any(each.host for each in speakers), _any(each.pid for each in speakers)
        gpu = _any(self._places.get((each.host, each.pid), (None,))[-1] for each in speakers)
        return Process(rank, host, pid, gpu, local)


def _any(values: Iterable[Any]) -> Any:
    return next((value for value in values if value is not None), None)


def _numbers_of_files(paths: Sequence[str]) -> Mapping[int, int]:
    """For files that are numbered from 0, as by `srun --output=out-%t`."""
    numbered = [(file, match) for file, path in enumerate(paths) if (match := _NUMBER_IN_NAME.search(path))]
    numbers: dict[int, int] = {}
    for own in grouped(numbered, lambda each: _NUMBER_IN_NAME.sub("", paths[each[0]])).values():
        if len(own) > 1 and any(int(match[0]) == 0 for _, match in own):
            numbers |= {file: int(match[0]) for file, match in own}
    return numbers
