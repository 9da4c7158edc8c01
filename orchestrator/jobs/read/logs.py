"""Reads a job's logs as a stream, and keeps for each process only how its trouble began."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from orchestrator.jobs import causes
from orchestrator.jobs.causes import Cause
from orchestrator.jobs.diagnosis import Process
from orchestrator.jobs.read import launchers, log_lines
from orchestrator.jobs.read.launchers import Ending, Launchers
from orchestrator.jobs.read.log_lines import KEYWORDS, Connection, Reaction
from orchestrator.jobs.read.speakers import Speaker, Speakers, split_labels
from orchestrator.jobs.read.tracebacks import Traceback, Tracebacks
from orchestrator.jobs.read.wrappers import unwrapped

_LONGEST_LINE, _LONGEST_QUOTE, _MOST_KEPT = 4096, 240, 100_000
_STEPS_KEPT, _STEPS_TO_GO_ON = 60, 3
_LAST_STEP_S = 60  # for which a job may run on after a fault
_KEYWORD = re.compile("|".join(map(re.escape, KEYWORDS)))
_PROGRESS = re.compile(r"(?i)\b(step|iter|iteration|epoch|loss)\b\W{0,8}\d|\d ?(it/s|s/it)")
_STEP_TIME = re.compile(r"time per iteration \((m?s)\): *(\d+\.?\d*)")
_TIMEOUT = re.compile(r"(?:Timed out waiting |Timeout\(ms\)=)(\d{1,12})")
_ADDRESS = re.compile(r"(?:Bootstrap ?: Using|OOB) \w[\w.-]*:([\da-f.:]+)[<%]")
_INIT = re.compile(r"rank (\d{1,6}) nranks (\d{1,6}) cudaDev \d+ (?:nvmlDev (\d{1,3}))?")
_PROGRESS_OF_GROUP = re.compile(r"PG (?:ID \d+ PG GUID )?(\w+)\S* Rank.*PG status: .*last completed work: (\d{1,18})")


@dataclass(frozen=True)
class Event:
    meaning: Reaction | Cause
    text: str
    file: int
    line: int
    code: str = ""
    is_fatal: bool = True  # otherwise the program may have caught it
    has_gone_on: bool = False  # steps were logged after it
    peer: str = ""  # the host or address that it lost
    at: float | None = None


@dataclass
class Log:
    files: list[str] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    size: int = 0  # the ranks that NCCL counted
    errors: dict[Process, Event] = field(default_factory=dict)  # of its own, before it waited for anyone
    reactions: dict[Process, Event] = field(default_factory=dict)
    exits: dict[Process, Event] = field(default_factory=dict)  # with a failure, as a launcher saw them
    connections: set[tuple[Process, Connection]] = field(default_factory=set)
    completed: dict[tuple[Process, str], int] = field(default_factory=dict)  # its last collective, by group
    addresses: dict[str, str] = field(default_factory=dict)  # hosts by address
    step_times_s: list[float] = field(default_factory=list)  # the first and the last
    times: list[float] = field(default_factory=list)
    timeout_s: float = math.inf  # the shortest that has run out
    ending: str = ""  # why the scheduler ended it

    def waiting(self) -> set[Process]:
        let_down = {who for who, each in self.reactions.items() if each.meaning is not Reaction.ALIVE}
        return let_down - self.errors.keys()

    def has(self, reaction: Reaction) -> bool:
        return any(each.meaning is reaction for each in self.reactions.values())


class Reader:
    def __init__(self) -> None:
        self._log, self._speakers = Log(), Speakers()
        self._errors: dict[Speaker, Event] = {}
        self._reactions: dict[Speaker, Event] = {}
        self._exits: dict[Speaker, Event] = {}
        self._connections: set[tuple[Speaker, Connection]] = set()
        self._completed: dict[tuple[Speaker, str], int] = {}
        self._last_steps: deque[float] = deque(maxlen=_STEPS_KEPT)

    def read(self, path: str, blocks: Iterable[str]) -> None:
        self._file, self._line = len(self._log.files), 0
        self._log.files.append(path)
        self._tracebacks, self._launchers = Tracebacks(), Launchers()
        self._steps_since: dict[Speaker, int] = {}  # a trouble that the job may outlive
        self._is_ended = self._has_timed_out = False
        for block in map(unwrapped, _whole_lines(blocks)):
            if self._tracebacks or self._steps_since or any(word in block for word in KEYWORDS):
                for line in block.split("\n"):
                    self._line += 1
                    self._read_line(line[:_LONGEST_LINE].rstrip())

    def log(self) -> Log:
        log, who = self._log, self._speakers.identified(self._log.files)
        log.size, log.processes = self._speakers.size, list(who.values())
        log.step_times_s += self._last_steps
        if log.times and math.isfinite(log.timeout_s):  # the trouble began so long before it was reported
            log.times[0] -= log.timeout_s + _LAST_STEP_S
        log.reactions, log.exits = _by_process(self._reactions, who), _by_process(self._exits, who)
        for process, error in _by_process(self._errors, who).items():
            if _follows_from(error, log.reactions.get(process)):
                continue
            has_died = process in log.exits and process != Process()
            log.errors[process] = replace(error, is_fatal=True) if has_died else error
        log.connections = {(who[speaker], connection) for speaker, connection in self._connections}
        log.completed = {(who[speaker], group): number for (speaker, group), number in self._completed.items()}
        return log

    def _read_line(self, line: str) -> None:
        if self._steps_since and _PROGRESS.search(line):
            self._count_step()
        if not (self._tracebacks or _KEYWORD.search(line)) or len(self._speakers) > _MOST_KEPT:
            return
        speaker, text = split_labels(self._file, line)
        self._speakers.add(speaker)
        self._read_facts(speaker, text)
        if self._tracebacks.take(speaker, text):
            return
        traceback = self._tracebacks.ended_by(speaker, text)
        if ended := launchers.ENDED.search(text):
            self._is_ended, self._log.ending = True, (ended[1] or "").lower()
        elif endings := self._launchers.endings(speaker, text):
            for ending in endings:
                self._add_ending(ending)
        elif not self._is_ended and not (traceback and traceback.is_harmless):
            self._read_trouble(speaker, text, traceback)

    def _read_facts(self, speaker: Speaker, text: str) -> None:
        if speaker.host and (init := _INIT.search(text)):
            self._speakers.add_communicator(speaker, int(init[1]), int(init[2]), int(init[3]) if init[3] else None)
            self._is_ended, self._log.ending = False, ""  # it has been started again
        elif speaker.host and (address := _ADDRESS.search(text)) and len(self._log.addresses) < _MOST_KEPT:
            self._log.addresses[address[1]] = speaker.host
        elif step := _STEP_TIME.search(text):
            steps = self._log.step_times_s if len(self._log.step_times_s) < _STEPS_KEPT else self._last_steps
            steps.append(float(step[2]) / (1000 if step[1] == "ms" else 1))
        elif (status := _PROGRESS_OF_GROUP.search(text)) and len(self._completed) < _MOST_KEPT:
            self._completed[speaker, status[1]] = int(status[2])
        elif launchers.TORCHRUN.search(text):
            self._speakers.has_torchrun = True

    def _read_trouble(self, speaker: Speaker, text: str, traceback: Traceback | None) -> None:
        if (connection := log_lines.failed_connection(text)) and len(self._connections) < _MOST_KEPT:
            self._connections.add((speaker, connection))
        meaning = log_lines.meaning_of(text, is_exception=traceback is not None)
        if meaning is Reaction.IGNORED:
            return
        if meaning is Reaction.TIMED_OUT:
            self._has_timed_out = True
            if timeout := _TIMEOUT.search(text):
                self._log.timeout_s = min(self._log.timeout_s, int(timeout[1]) / 1000)
        if at := log_lines.time_of(text):
            self._log.times = [min([at, *self._log.times]), max([at, *self._log.times])]
        # torch puts the rank before a traceback only if nothing has caught the exception.
        is_fatal = (traceback is not None and speaker.rank is not None) or "what():" in text
        code, peer = traceback.code if traceback else "", log_lines.lost_peer(text)
        self._add(speaker, Event(meaning, _quoted(text), self._file, self._line, code, is_fatal, peer=peer, at=at))

    def _add_ending(self, ending: Ending) -> None:
        speaker, cause, text = ending
        self._speakers.add(speaker)
        is_cleaning_up = self._has_timed_out or self._is_ended  # the launcher then kills the rest
        if cause is None or (is_cleaning_up and cause != causes.HOST_DOWN):
            return
        event = Event(cause, _quoted(text), self._file, self._line)
        if cause == causes.EXITED:
            self._exits.setdefault(speaker, event)
        else:
            self._add(speaker, event)

    def _add(self, speaker: Speaker, event: Event) -> None:
        events = self._reactions if isinstance(event.meaning, Reaction) else self._errors
        events[speaker] = _first(events.get(speaker), event)
        is_warning = event.meaning is Reaction.LOST_PEER and speaker.pid  # of NCCL's. If it matters, torch repeats it
        if is_warning or (events is self._errors and not events[speaker].is_fatal):
            self._steps_since.setdefault(speaker, 0)

    def _count_step(self) -> None:
        for speaker in list(self._steps_since):
            self._steps_since[speaker] += 1
            if self._steps_since[speaker] < _STEPS_TO_GO_ON:
                continue
            del self._steps_since[speaker]
            if speaker.pid:
                self._reactions.pop(speaker, None)
            if (error := self._errors.get(speaker)) and not error.is_fatal:
                self._errors[speaker] = replace(error, has_gone_on=True)


def _by_process(events: Mapping[Speaker, Event], who: Mapping[Speaker, Process]) -> dict[Process, Event]:
    """C++ repeats an error with no label before it. That is no further process."""
    found: dict[Process, Event] = {}
    for speaker, event in events.items():
        found[who[speaker]] = _first(found.get(who[speaker]), event)
    nameless = found.pop(Process(), None)
    if nameless and not (found and nameless.meaning is Reaction.LOST_PEER):  # launchers lose each other too
        repeated = [process for process, event in found.items() if event.meaning == nameless.meaning]
        for process in repeated or [Process()]:
            found[process] = _first(found.get(process), nameless)
    return found


def _first(known: Event | None, new: Event) -> Event:
    """How a process's trouble began. A later line that says the same may add the user's code."""
    if known is None or known.has_gone_on:
        return new
    if known.meaning == new.meaning:
        return replace(known, code=known.code or new.code, is_fatal=known.is_fatal or new.is_fatal)
    was_caught = known.meaning in causes.OFTEN_CAUGHT and not known.is_fatal and new.is_fatal
    return new if was_caught or known.meaning is Reaction.ALIVE else known


def _follows_from(error: Event, reaction: Event | None) -> bool:
    """Whether the process was let down by another, whatever error it has had itself."""
    if reaction is None or reaction.meaning is Reaction.ALIVE:
        return False
    if error.has_gone_on or (error.meaning in causes.OFTEN_CAUGHT and not error.is_fatal):  # it lived on, to wait
        return True
    if error.meaning in (causes.ADAPTER, causes.RDMA_SET_UP):  # NCCL's threads print these in either order
        return False
    if error.meaning == causes.SYSTEM_ERROR and reaction.meaning is Reaction.LOST_PEER:  # its reason comes below it
        return True
    return error.file != reaction.file or error.line > reaction.line  # two files have no order


def _quoted(text: str) -> str:
    text = re.sub(r"^.*?(NCCL WARN |what\(\): +|\.cpp:\d+\] )", "", text).strip()
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}…"


def _whole_lines(blocks: Iterable[str]) -> Iterator[str]:
    """A progress bar ends its lines with a carriage return alone."""
    rest = ""
    for block in blocks:
        whole, newline, after = (rest + block).replace("\r", "\n").rpartition("\n")
        rest = after[:_LONGEST_LINE]
        if newline:
            yield whole
    yield rest
