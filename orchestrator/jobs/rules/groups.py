"""Lines up the dumps of a process group's members, collective by collective."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orchestrator.groups import grouped
from orchestrator.jobs.read.dumps import P2P, Dump, ranks_in

_ROOTED = re.compile(r"_?(broadcast|reduce|gather|scatter)(_oop)?( |$)|.*coalesced$")


def needs_everyone(kind: str) -> bool:
    """Whether no member can finish it before all have launched it."""
    return not _ROOTED.match(kind) and not kind.startswith(("send", "recv"))


@dataclass(frozen=True)
class Group:
    name: str
    description: str
    members: tuple[int, ...]  # in the group's order. gloo lists none, and they are then those that were seen in it
    is_listed: bool
    dumps: list[Dump]  # that have an operation of it

    @property
    def title(self) -> str:
        if self.description == "default_pg":
            return "the default group"
        return f"group {self.name}" + ("" if self.description in ("", "undefined") else f" ({self.description})")

    @property
    def lacks_members(self) -> bool:
        """Whether it has some that are not known. It may gather from more, and nobody calls a collective alone."""
        return not self.is_listed and len(self.members) < self.dumps[0].gathered.get(self.name, 2)

    def is_within(self, other: "Group") -> bool:
        return self._member_set < other._member_set

    @cached_property
    def _member_set(self) -> frozenset[int]:
        return frozenset(self.members)

    @cached_property
    def rows(self) -> dict[int, np.ndarray]:
        """By rank, the rows of its dump that are collectives of this group."""
        found: dict[int, np.ndarray] = {}
        for dump in self.dumps:
            own = dump.operations
            rows = np.flatnonzero((own["group"] == dump.groups.index(self.name)) & (own["number"] != P2P))
            found |= {dump.rank: rows.astype("i4")} if len(rows) else {}
        return found

    @cached_property
    def launched(self) -> dict[int, int]:
        """By rank, the number of its latest collective."""
        own = (dump for dump in self.dumps if dump.rank in self.rows)
        return {dump.rank: int(dump.operations["number"][self.rows[dump.rank]].max()) for dump in own}

    def aligned(self, most: int) -> tuple[list[Dump], np.ndarray]:
        """A line for each dump and a column for each of the latest collectives, with its row there, or -1."""
        dumps, last = [dump for dump in self.dumps if dump.rank in self.rows], max(self.launched.values(), default=0)
        numbers = [dump.operations["number"][self.rows[dump.rank]] for dump in dumps]
        first = max(min((int(own.min()) for own in numbers), default=0), last - most + 1)
        table = np.full((len(dumps), last - first + 1), -1, "i4")
        for line, dump, own in zip(table, dumps, numbers, strict=True):
            line[own[own >= first] - first] = self.rows[dump.rank][own >= first]
        return dumps, table


def column_of(name: str, dumps: list[Dump], table: np.ndarray) -> np.ndarray:
    return np.array([dump.operations[name][rows] for dump, rows in zip(dumps, table, strict=True)])


def groups_of(dumps: Mapping[int, Dump], ranks: set[int]) -> dict[str, Group]:
    groups = {}
    for name, own in grouped(((name, dump) for dump in dumps.values() for name in dump.groups), lambda e: e[0]).items():
        seen = [dump for _, dump in own]
        description, listed = seen[0].descriptions[name], ranks_in(seen[0].members.get(name, ""))
        is_default = description == "default_pg"
        members = listed or tuple(sorted(ranks if is_default else (dump.rank for dump in seen)))
        is_whole = len(members) == seen[0].gathered.get(name)
        groups[name] = Group(name, description, members, bool(listed) or is_default or is_whole, seen)
    return groups
