"""What `repair` has done. Each node has one file, which only the `repair` whose turn it is may rewrite."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from orchestrator.store.dataset import DataFile, Dataset

FOLDER = "_repairs"
TEST_TAG = "repair"  # of the runs that test a node
# The steps that must not meet a run on their node, each with the time that it may take.
LIMITS_S = {"reset-gpu": 600, "reboot": 1800, "test": 7200, "resume": 300}


@dataclass(frozen=True, kw_only=True)
class Action:
    """It is stored before it is taken, and again with its outcome."""

    step: str  # drain, reset-gpu, reboot, test, resume, release, person or alert; after `person`, also wait or leave
    at: float
    note: str = ""
    hosts: tuple[str, ...] = ()  # the node's names in the dataset
    incidents: tuple[str, ...] = ()
    cards: tuple[str, ...] = ()  # that a reset or a reboot was meant to cure
    boot: str = ""  # tells the node's boot at the time from any other
    who: str = ""
    process: str = ""  # that took it
    outcome: str = ""  # done, failed or interrupted; of a test also passed, or unclear. Empty while it goes on
    detail: str = ""  # of the outcome
    ended_at: float = 0

    @property
    def ends_repair(self) -> bool:
        return self.step in ("resume", "release") and self.outcome == "done"


class Repairs(NamedTuple):
    actions: dict[str, list[Action]]  # by node, the oldest first
    damaged: dict[str, str]  # why, by path


def path_of(node: str) -> str:
    return f"{FOLDER}/_{quote(node, safe='')}.json"


def load_repairs(dataset: Dataset, files: Iterable[DataFile] | None = None) -> Repairs:
    repairs, listed = Repairs({}, {}), dataset.documents(FOLDER, files)
    for path, actions in dataset.parse_each(listed, lambda stored: list(map(_from_json, stored))).items():
        if actions is None:
            repairs.damaged[path] = "it is not the record of a node's repairs: restore or remove it"
        else:
            repairs.actions[unquote(path.removeprefix(f"{FOLDER}/_").removesuffix(".json"))] = actions
    return repairs


def save_actions(dataset: Dataset, node: str, actions: Sequence[Action]) -> None:
    dataset.write(path_of(node), json.dumps([dataclasses.asdict(each) for each in actions], indent=1).encode())


def current(actions: Sequence[Action]) -> list[Action]:
    """Those since the node was last given back."""
    ends = [n for n, each in enumerate(actions) if each.ends_repair]
    return list(actions[max(ends, default=-1) + 1 :])


def hosts_at_work(dataset: Dataset, now: float) -> set[str]:
    """All their names, in lower case. The work on a node goes on even if its `repair` has been killed. `now` is
    by the store's clock."""
    names, files = set(), dataset.files(FOLDER)
    ages = {file.path: now - (file.modified_ns or 0) / 1e9 for file in files}
    for node, actions in load_repairs(dataset, files).actions.items():
        if actions and not (last := actions[-1]).outcome and ages.get(path_of(node), 0) < LIMITS_S.get(last.step, 0):
            names |= {name.lower() for name in (node, *last.hosts)}
    return names


def _from_json(stored: Mapping[str, Any]) -> Action:
    lists: dict[str, Any] = {name: tuple(stored[name]) for name in ("hosts", "incidents", "cards")}
    times: dict[str, Any] = {name: float(stored[name]) for name in ("at", "ended_at")}
    return Action(**{**stored, **lists, **times})
