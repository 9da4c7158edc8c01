"""Runs the commands by which `repair` and `diagnose` reach a scheduler or a node."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.errors import UsageError
from orchestrator.words import age

_ANSWER_S = 60


class Ended(NamedTuple):
    """How a command ended. It has no status if it could not be started, or ran out of time."""

    status: int | None
    last_words: str
    output: str = ""


def wait_for(
    command: Sequence[str], limit_s: float | None, env: Mapping[str, str] | None = None, given: str = ""
) -> Ended:
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, encoding="utf-8", errors="replace", timeout=limit_s, env=env
        )
    except subprocess.TimeoutExpired as error:
        return Ended(None, f"it did not end within {age(error.timeout)}")
    except OSError as error:
        return Ended(None, f"cannot run {command[0]}: {error.strerror}")
    return Ended(done.returncode, last_line(done.stderr.strip() or done.stdout), done.stdout)


def ask(*command: str, given: str = "", env: Mapping[str, str] | None = None) -> str:
    """What one of the scheduler's commands prints."""
    ended = wait_for(command, _ANSWER_S, env, given)
    if ended.status != 0:
        raise UsageError(f"`{' '.join(command[:2])}` failed: {ended.last_words}")
    return ended.output


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:400]
