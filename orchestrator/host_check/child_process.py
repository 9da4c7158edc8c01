"""Calls a function in a child process. A process with a thread stuck in a driver cannot exit, and ours must."""

import contextlib
import os
import pickle
import signal
import traceback
from collections.abc import Callable
from typing import TypeVar

from orchestrator.deadline import within

T = TypeVar("T")


def call_in_child(limit_s: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, or ChildProcessError if the child dies."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        _answer(call, theirs)
    os.close(theirs)
    try:
        answer, failure = within(limit_s, lambda: pickle.load(os.fdopen(ours, "rb")))
    except (EOFError, pickle.UnpicklingError):
        raise ChildProcessError("a crash") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        with contextlib.suppress(TimeoutError, ChildProcessError):  # one that is stuck is left behind
            within(1, lambda: os.waitpid(child, 0))
    if failure:
        raise RuntimeError(failure)
    return answer


def _answer(call: Callable[[], object], pipe: int) -> None:
    try:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for output in (1, 2):  # whoever reads our output would wait for a stuck child to close it
            os.dup2(nowhere, output)
        try:
            answer: tuple[object, str | None] = call(), None
        except Exception:
            answer = None, traceback.format_exc()
        with os.fdopen(pipe, "wb") as file:
            pickle.dump(answer, file)
    finally:
        os._exit(0)
