"""Keeps `repair` and the nightly audit apart. The audit also loads drained nodes, where no scheduler shows it as a job.

The nightly scripts run this module with `begin RESULTS`, and then with `end RESULTS` and the name that it printed.
"""

import re
import secrets
import sys
import time

from orchestrator.errors import UsageError
from orchestrator.operate.repair import turns
from orchestrator.operate.repair.steps import LIMITS_S, resume_due
from orchestrator.store.dataset import Dataset
from orchestrator.store.repairs import load_repairs

FOLDER = "_pauses"
LASTS_S = 4 * 3600  # an audit outlives a script that is killed, and Slurm has ended it after three hours
_POLL_S = 5


def is_paused(dataset: Dataset) -> bool:
    return any(_ends_at(file.path) > time.time() for file in dataset.files(FOLDER))


def begin(dataset: Dataset) -> str:
    """Returns the pause's name, once the resets, reboots and tests that had begun are over, with their resumes."""
    with turns.turn(dataset, turns.LASTS_S):
        for file in dataset.files(FOLDER):
            if _ends_at(file.path) < time.time():
                dataset.delete(file.path)
        name = f"{max(_busy_until(dataset), time.time()) + LASTS_S:.0f}-{secrets.token_hex(4)}"
        dataset.write(f"{FOLDER}/_{name}", b"")
    while _busy_until(dataset) > time.time():
        time.sleep(_POLL_S)
    return name


def end(dataset: Dataset, name: str) -> None:
    dataset.delete(f"{FOLDER}/_{name}")


def _ends_at(path: str) -> int:
    match = re.fullmatch(rf"{FOLDER}/_(\d+)-\w+", path)
    return int(match[1]) if match else 0


def _busy_until(dataset: Dataset) -> float:
    """At the latest. The work on a node goes on even if its `repair` has been killed."""
    lasts = (own[-1] for own in load_repairs(dataset).actions.values() if own)
    return max(
        (resume_due(each) if each.outcome else each.at + LIMITS_S.get(each.step, 0) for each in lasts), default=0
    )


if __name__ == "__main__":
    command, results, *names = sys.argv[1:]
    try:
        if command == "begin":
            print(begin(Dataset(results)))
        else:
            end(Dataset(results), *names)
    except UsageError as error:
        sys.exit(f"Error: {error}")
