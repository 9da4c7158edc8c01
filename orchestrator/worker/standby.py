"""Processes for a host's next families, which import and compile on idle cores while another family measures.

One that compiles for its device borrows it between two cases. Losing one loses nothing: a fresh one takes its place.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from orchestrator.hardware import cpu
from orchestrator.worker.jobs import Borrowing, Job, Upcoming, Warm
from orchestrator.worker.processes import Process
from tasks.spec import GIB

PROCESS_BYTES = 2 * GIB  # with torch, its compiler and transformers imported
FIRST_WORD_S = 10.0
LOAN_LIMIT_S = 60.0
POLL_S = 0.005


def room(job: Job) -> int:
    """Each device that measures keeps two cores, and so does Ray. Most of the memory stays free too."""
    if job.limits.waiting_processes is not None:
        return job.limits.waiting_processes
    host = cpu.discover().device
    free_bytes = min(host.memory_bytes, psutil.virtual_memory().available)
    return max(0, min((host.cores or 0) - 2 * len(job.devices) - 2, free_bytes // 4 // PROCESS_BYTES))


@dataclass
class _Standby:
    process: Process
    device_id: str
    said: object = None  # last
    has_device: bool = False
    has_had_device: bool = False

    def listen(self) -> None:
        while self.process.await_word(0) and (event := self.process.next_event(FIRST_WORD_S)):
            self.said, self.has_device = event, False

    def lend(self) -> None:
        self.listen()
        if self.said == Borrowing() and not self.has_device:
            self.has_device = self.has_had_device = True
            self.process.give_turn()


class Standbys:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, ...], _Standby] = {}  # by family and device
        self._kept: dict[str, _Standby] = {}  # by device: the last family's process, for the next to go on in
        self._lock = threading.RLock()
        self._pauses = 0
        self._is_given_up = False

    def __len__(self) -> int:
        return len(self._waiting)

    def fill(self, job: Job, start: Callable[[Upcoming], Process]) -> None:
        """Starts those of the nearest families. A family is ready only when all of its devices are."""
        if self._is_given_up or not job.upcoming:
            return
        left = room(job)
        for family in ([each for each in family if each.warms_up] for family in job.upcoming):
            if (left := left - len(family)) < 0:
                return
            for each in family:
                if each.key not in self._waiting:
                    with contextlib.suppress(OSError):
                        self._waiting[each.key] = _Standby(start(each), each.found.device.device_id)

    def keep(self, device_id: str, process: Process) -> None:
        """Asks a process whose cases have all ended well to stay."""
        process.give_turn()
        self._kept[device_id] = _Standby(process, device_id)

    def take(self, part: Job) -> Process | None:
        """The process that waits for this work, now at it."""
        with self._lock:
            choices = [
                self._kept.pop(part.ids[0], None),
                self._waiting.pop((part.family.family.name, *part.ids), None),
            ]
        taken = None
        for standby in filter(None, choices):
            if not taken and self._await_warm(standby, part.limits.start_timeout_s):
                taken = standby.process
            else:
                standby.process.end()
        if taken:
            taken.give_turn(part)
        return taken

    def lend(self, device_id: str) -> None:
        """Lets those that ask for the idle device use it, and returns when none does."""
        deadline = time.monotonic() + LOAN_LIMIT_S
        while borrowers := self._serve(device_id):
            if time.monotonic() > deadline:
                self._end(lambda standby: standby in borrowers)
            time.sleep(POLL_S)

    def clear(self, device_id: str) -> None:
        """After a fault: a card may recover only once no process has it open."""
        self._end(lambda standby: standby.device_id == device_id and standby.has_had_device)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a case whose rate depends on the host."""
        self._count_pauses(+1)
        try:
            yield
        finally:
            self._count_pauses(-1)

    def keep_only(self, upcoming: tuple[tuple[Upcoming, ...], ...]) -> None:
        wanted = [self._waiting.get(each.key) for family in upcoming for each in family]
        self._end(lambda standby: standby not in wanted)
        if not upcoming:
            self.end_kept()

    def end_kept(self) -> None:
        while self._kept:
            self._kept.popitem()[1].process.end()

    def give_up(self) -> None:
        self._is_given_up = True
        self.keep_only(())

    def _await_warm(self, standby: _Standby, limit_s: float) -> bool:
        standby.process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + limit_s
        while standby.said != Warm() and standby.process.is_running() and time.monotonic() < deadline:
            standby.lend()
            self._serve(standby.device_id)
            time.sleep(POLL_S)
        self.lend(standby.device_id)
        return standby.said == Warm() and standby.process.is_running()

    def _serve(self, device_id: str) -> list[_Standby]:
        """Returns those that have the device."""
        with self._lock:
            own = [standby for standby in self._waiting.values() if standby.device_id == device_id]
            for standby in own:
                standby.listen() if self._pauses else standby.lend()
            return [standby for standby in own if standby.has_device and standby.process.is_running()]

    def _end(self, is_unwanted: Callable[[_Standby], bool]) -> None:
        with self._lock:
            ended = [self._waiting.pop(key) for key, standby in list(self._waiting.items()) if is_unwanted(standby)]
        for standby in ended:
            standby.process.end()

    def _count_pauses(self, change: int) -> None:
        with self._lock:
            self._pauses += change
            deadline = time.monotonic() + FIRST_WORD_S
            for standby in self._waiting.values():
                if not self._pauses:
                    standby.process.send_signal(signal.SIGCONT)
                elif standby.said or standby.process.await_word(deadline - time.monotonic()):
                    standby.process.send_signal(signal.SIGSTOP)  # not its group, whose guard must stay awake to end it


STANDBYS = Standbys()  # they outlast a family's task, and end with the process that runs the tasks
