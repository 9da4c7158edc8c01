"""Collectives that have the same number in a group, and are not the same."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from orchestrator.groups import grouped
from orchestrator.jobs.causes import MISMATCH
from orchestrator.jobs.diagnosis import Process, Suspect, ranks_named
from orchestrator.jobs.read.dumps import Dump
from orchestrator.jobs.rules.groups import Group, column_of

_DEPTH = 2000  # collectives of a group
_Call = tuple[str, int]  # a kind and a size


def in_dumps(groups: Mapping[str, Group]) -> list[Suspect]:
    """Those that differ from their group in the first such collective. Any later one follows from it."""
    found = [(group, calls) for group in groups.values() if (calls := _first_that_differs(group))]
    if not found:
        return []
    group, calls = min(found, key=lambda each: max(dump.operations["at"][row] for dump, row in each[1]))
    number = int(calls[0][0].operations["number"][calls[0][1]])
    sides = grouped(calls, lambda each: _call(*each))
    of_siblings = _of_siblings(group, groups, number)
    weights = {call: (len(own), of_siblings[call]) for call, own in sides.items()}
    usual = [call for call in sides if weights[call] == max(weights.values())]
    suspects = []
    for call in sides if len(usual) > 1 else (call for call in sides if call not in usual):
        other = max((each for each in sides if each != call), key=weights.__getitem__)
        theirs = f"{ranks_named(dump.rank for dump, _ in sides[other])} called {_describe(other, call)}"
        detail = f"collective {number} of {group.title} is its {_describe(call, other)}, and {theirs}"
        suspects += [Suspect(Process(dump.rank), MISMATCH, detail, dump.code.get(row, "")) for dump, row in sides[call]]
    return suspects


def _first_that_differs(group: Group) -> list[tuple[Dump, int]]:
    dumps, table = group.aligned(_DEPTH)
    if len(dumps) < 2:
        return []
    kinds = column_of("kind", dumps, table)
    batches = [
        code for code, kind in {k: v for dump in dumps for k, v in dump.kinds.items()}.items() if kind == "coalesced"
    ]
    has_call = (table >= 0) & ~np.isin(kinds, batches)  # older releases number a batch of sends as a collective
    first, columns = has_call.argmax(axis=0), np.arange(table.shape[1])
    differs = np.zeros(len(columns), bool)
    for values in (kinds, column_of("size", dumps, table)):
        differs |= ((values != values[first, columns]) & has_call).any(axis=0)
    column = differs.argmax()
    return [(dump, int(table[n, column])) for n, dump in enumerate(dumps) if differs.any() and has_call[n, column]]


def _call(dump: Dump, row: int) -> _Call:
    return dump.kind_of(row), int(dump.operations["size"][row])


def _call_at(group: Group, number: int) -> _Call | None:
    for dump in (dump for dump in group.dumps if dump.rank in group.rows):
        rows = group.rows[dump.rank]
        if len(found := rows[dump.operations["number"][rows] == number]):
            return _call(dump, found[-1])
    return None


def _of_siblings(group: Group, groups: Mapping[str, Group], number: int) -> Counter[_Call | None]:
    """What the groups did that have the same purpose for other ranks. They decide a tie."""
    same = (each for each in groups.values() if each.description == group.description)
    apart = (each for each in same if set(each.members).isdisjoint(group.members))
    siblings = (each for each in apart if _call_at(each, number - 1) == _call_at(group, number - 1))
    return Counter(_call_at(each, number) for each in siblings)


def _describe(call: _Call, other: _Call) -> str:
    (name, _, dtype), size = call[0].partition(" "), call[1]
    return f"{name} of {size:,} {dtype}".strip() if other[0].partition(" ")[0] == name else name
