"""A dump of PyTorch's flight recorder, as a pickle or as JSON. It is loaded as plain data, without torch."""

import functools
import io
import itertools
import json
import math
import pickle
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from orchestrator.decoding import decode
from orchestrator.jobs.read.stacks import Frame, users_line

MOST_RANKS = 2**20
P2P = -1  # in the place of a collective's number
# A row for each operation. `size` is 0 where the members of a group may rightly differ in it.
_OPERATION = np.dtype(
    [("group", "i2"), ("number", "i8"), ("kind", "u4"), ("size", "i8"), ("at", "f8"), ("done_at", "f8"), ("done", "?")]
)
_SAME_SIZE = {"all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base"}
_DEFAULT_GROUP = "0"
_WITH_CODE = 64  # of the latest operations


class BadDumpError(Exception):
    """Why a file cannot be read."""


@dataclass(frozen=True)
class Dump:
    path: str
    rank: int
    version: str  # of the format and of the library
    is_gloo: bool  # which records no send or receive, and takes a collective that failed for complete
    has_buckets: bool  # as DDP launches them, without waiting for each
    operations: np.ndarray  # in the order of their launch
    groups: Sequence[str]  # their names, by an operation's `group`
    descriptions: Mapping[str, str]  # by name, as are the next four
    members: Mapping[str, str]
    timeouts_s: Mapping[str, float]
    with_hidden_p2p: frozenset[str]
    gathered: Mapping[str, int]  # from how many ranks a group gathers, if it does. gloo may not list them
    kinds: Mapping[int, str]  # such as `all_reduce Float` and `send 0->3`
    code: Mapping[int, str]  # the user's line that launched an operation, by its row

    @property
    def times(self) -> list[float]:
        """Of its first and its last operation."""
        return self.operations["at"][[0, -1]].tolist() if len(self.operations) else []

    @property
    def highest_rank(self) -> int:
        return max(self.gathered.get(_DEFAULT_GROUP, 0) - 1, 0, *map(_highest, self.members.values()))

    def kind_of(self, row: int) -> str:
        return self.kinds[int(self.operations["kind"][row])]


@functools.cache
def ranks_in(text: str) -> tuple[int, ...]:
    return tuple(rank for rank in map(int, re.findall(r"\d{1,9}", text)) if rank < MOST_RANKS)


@functools.cache
def _highest(text: str) -> int:
    return max(ranks_in(text), default=0)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadDumpError(f"it is a pickle that names the class {module}.{name}, and a dump is plain data"[:200])


def is_json(content: bytes) -> bool:
    return decode(content[:64]).lstrip().startswith("{")


def read_dump(path: str, rank: int, content: bytes) -> Dump:
    try:
        data = json.loads(content) if is_json(content) else _PlainData(io.BytesIO(content)).load()
    except BadDumpError:
        raise
    except Exception:  # a broken pickle can raise nearly anything
        raise BadDumpError("it is cut short or damaged") from None
    try:
        return _dump(path, rank, data)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        raise BadDumpError("it is not laid out as a flight recorder's dump") from None


def _dump(path: str, rank: int, data: Mapping[str, Any]) -> Dump:
    config, entries = data["pg_config"], data.get("entries") or []
    is_gloo = entries[-1]["profiling_name"].startswith("gloo:") if entries else "" in config
    operations, groups, kinds = _operations(entries, is_gloo)
    latest = {str(entry["process_group"][0]): entry for entry in entries}
    enqueued = {key: int(status["last_enqueued_collective"]) for key, status in data.get("pg_status", {}).items()}
    first_pending = np.flatnonzero(~operations["done"])[:1].tolist()
    rows = {*range(max(len(entries) - _WITH_CODE, 0), len(entries)), *first_pending}
    return Dump(
        path=path,
        rank=rank,
        version=f"{data.get('version')} {data.get('comm_lib_version') or data.get('nccl_version')}",
        is_gloo=is_gloo,
        has_buckets=_has_buckets(entries[-8:]),
        timeouts_s={name: entry.get("timeout_ms", 0) / 1000 for name, entry in latest.items()},
        operations=operations,
        groups=groups,
        descriptions={name: str(entry["process_group"][1]) for name, entry in latest.items()},
        members={str(name): str(group["ranks"]) for name, group in config.items()},
        with_hidden_p2p=frozenset(
            name
            for name, entry in latest.items()
            if is_gloo and enqueued.get(str(entry.get("pg_id")), 0) > entry["collective_seq_id"]
        ),
        gathered=_gathered(entries[-_WITH_CODE:]),
        kinds=kinds,
        code={row: sys.intern(_code_of(entries[row])) for row in rows},
    )


def _operations(entries: Sequence[Mapping[str, Any]], is_gloo: bool) -> tuple[np.ndarray, list[str], dict[int, str]]:
    groups: dict[str, int] = {}
    kinds: dict[tuple[str, str], tuple[int, str, bool]] = {}
    rows = []
    for entry in entries:
        key = entry["profiling_name"], (entry.get("input_dtypes") or ("",))[0]
        code, _, has_size = kinds.get(key) or kinds.setdefault(key, _kind(*key))
        rows.append(
            (
                groups.setdefault(entry["process_group"][0], len(groups)),
                P2P if entry.get("is_p2p") else entry["collective_seq_id"],
                code,
                sum(map(math.prod, entry.get("input_sizes", ()))) if has_size else 0,
                entry["time_created_ns"] / 1e9,
                (entry.get("time_discovered_completed_ns") or math.nan) / 1e9,
                entry["retired"] if is_gloo else entry["state"] == "completed",
            )
        )
    return np.array(rows, _OPERATION), list(map(str, groups)), {code: text for code, text, _ in kinds.values()}


def _kind(profiling_name: str, dtype: str) -> tuple[int, str, bool]:
    name = profiling_name.partition(":")[2][:100]
    text = f"{name} {dtype}".strip() if name in _SAME_SIZE else name
    return zlib.crc32(text.encode(errors="replace")), text, name in _SAME_SIZE


def _has_buckets(entries: Sequence[Mapping[str, Any]]) -> bool:
    """DDP calls them from C++. A dump without stacks shows only all-reduces of different sizes in a row."""
    if stacks := [entry["frames"] for entry in entries if entry.get("frames")]:
        return any("distributed_c10d" not in str(frames[0]) for frames in stacks)
    return any(
        one["process_group"] == other["process_group"]
        and one["profiling_name"] == other["profiling_name"] == "gloo:all_reduce"
        and one.get("input_sizes") != other.get("input_sizes")
        for one, other in itertools.pairwise(entries)
    )


def _gathered(entries: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    sizes = {}
    for entry in (each for each in entries if each["profiling_name"] == "gloo:all_gather"):
        given, received = (sum(map(math.prod, entry.get(name, ()))) for name in ("input_sizes", "output_sizes"))
        if given:
            sizes[str(entry["process_group"][0])] = min(int(received // given), MOST_RANKS)
    return sizes


def _code_of(entry: Mapping[str, Any]) -> str:
    frames = entry.get("frames") or ()
    return users_line(Frame(str(each["name"]), str(each["filename"]), int(each["line"])) for each in frames)
