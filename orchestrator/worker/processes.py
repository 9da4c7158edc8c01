"""Starts one of our modules as a process that we can time out and kill with all that it started."""

import contextlib
import faulthandler
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import IO, Any

from orchestrator.worker.forks import fork

OUR_PACKAGES = ("orchestrator", "tasks", "fleet_kernels")
MARK_VARIABLE = "FLEETMARK_MARK"  # the same in all processes of one run, and in no others
KILL_WAIT_S = 10.0  # a process in an uninterruptible driver call outlives SIGKILL
LOG_BYTES = 2**16


def package_folders() -> list[Path]:
    specs = [importlib.util.find_spec(name) for name in OUR_PACKAGES]
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def environment(changes: Mapping[str, str | None]) -> dict[str, str]:
    """This process's, with the changes, and with the very code that this process runs first on the path."""
    roots = [str(folder.parent) for folder in package_folders() if folder.parent.name != "site-packages"]
    path = os.pathsep.join(dict.fromkeys([*roots, *filter(None, [os.environ.get("PYTHONPATH")])]))
    merged = {**os.environ, "PYTHONPATH": path, **changes}
    return {name: value for name, value in merged.items() if value is not None}


def attach() -> tuple[Any, Callable[[object], None]]:
    """Called by the started module: returns its job, and the function that sends an event."""
    faulthandler.enable()
    job = pickle.load(sys.stdin.buffer)
    # Standard input stays open for as long as the parent lives. When it closes, for whatever reason, this shell ends
    # our process group, with any compiler or data loader that we started. It works while we hang in a driver.
    subprocess.Popen(["sh", "-c", "read line; kill -s KILL 0"])
    events = Connection(int(sys.argv[1]), readable=False)

    def send(event: object) -> None:
        sys.stdout.flush()
        events.send(event)

    return job, send


def await_turn() -> Any:
    """Called by the started module: returns what its parent passes to `give_turn`."""
    with Connection(os.dup(int(sys.argv[1])), writable=False) as parent:
        return parent.recv()


def await_log() -> None:
    """Called by the started module: writes on in the file that its parent passes to `move_output_to`."""
    with Connection(os.dup(int(sys.argv[1]))) as parent, open(recv_handle(parent), "ab") as log:
        sys.stdout.flush()
        for number in (1, 2):
            os.dup2(log.fileno(), number)


class Process:
    def __init__(
        self,
        module: str,
        job: object,
        env: Mapping[str, str | None],
        log: IO[bytes] | None = None,
        may_fork: bool = False,
    ) -> None:
        """One that `may_fork` may find torch imported, and so must not need variables that torch reads by then."""
        self._events, far_end = Pipe()
        self._log = log or tempfile.TemporaryFile()  # noqa: SIM115 (closed by `end`)
        self._former_log: IO[bytes] | None = None
        variables = environment(env)
        with far_end:
            forked = fork(module, variables, self._log.fileno(), far_end.fileno()) if may_fork else None
            self._process = forked or subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(far_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                env=variables,
                start_new_session=True,
            )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # it died at once, which `next_event` will show
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()

    @property
    def pid(self) -> int:
        return self._process.pid

    def next_event(self, timeout_s: float) -> Any:
        """The next event, or None if the process has ended; raises TimeoutError if it says nothing in time."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            ended = self._process.poll() is not None
            try:
                if self._events.poll(0 if ended else 0.2):
                    return self._events.recv()
            except (EOFError, OSError):
                time.sleep(0.05)  # it is on its way out
            if ended:  # its own children may hold the pipe open
                return None
        raise TimeoutError

    def await_word(self, timeout_s: float) -> bool:
        """Whether an event comes in time. It is left unread."""
        return self._events.poll(max(timeout_s, 0))

    def give_turn(self, word: object = None) -> None:
        with contextlib.suppress(ConnectionError):  # it has died, which `next_event` will show
            self._events.send(word)

    def move_output_to(self, log: IO[bytes]) -> None:
        """`end` closes it, and first adds what the process wrote before it turned there."""
        with contextlib.suppress(ConnectionError):
            send_handle(self._events, log.fileno(), self.pid)
        os.set_blocking(self._events.fileno(), True)  # which a program's default timeout for sockets has just undone
        self._former_log, self._log = self._log, log

    def describe_death(self) -> str:
        code = self._process.returncode
        if code is not None and code < 0:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            return f"the process was ended by {signal.Signals(-code).name}{hint}"
        last_line = self.output().strip().rpartition("\n")[2][:300]
        return f"the process exited with status {code}" + (f" ({last_line})" if last_line else "")

    def last_exception(self) -> str:
        """The traceback with which Python ended the process, if it did."""
        _, heading, rest = self.output().rpartition("Traceback (most recent call last):")
        return rest if heading and self._process.returncode == 1 else ""

    def output(self) -> str:
        return b"".join(map(_tail, filter(None, [self._former_log, self._log]))).decode(errors="replace")

    def is_running(self) -> bool:
        return self._process.poll() is None

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def ask_to_stop(self) -> None:
        self.send_signal(signal.SIGTERM)

    def end(self) -> bool:
        """Kills the process and its group, and says whether it is gone."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            assert self._process.stdin
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_WAIT_S)
        self._events.close()
        if self._former_log:
            with self._former_log, contextlib.suppress(OSError):  # a full disk must not keep the run from ending
                os.write(self._log.fileno(), _tail(self._former_log))
            self._former_log = None
        self._log.close()
        return self._process.returncode is not None


def _tail(log: IO[bytes]) -> bytes:
    return os.pread(log.fileno(), LOG_BYTES, max(os.fstat(log.fileno()).st_size - LOG_BYTES, 0))
