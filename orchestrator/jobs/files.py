"""Sorts the given files and folders into dumps, logs, RAS reports and stacks, and reads each."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.decoding import NOT_TEXT, as_printed, decode, decode_blocks
from orchestrator.errors import UsageError
from orchestrator.jobs.evidence import Evidence
from orchestrator.jobs.read import ras, stacks
from orchestrator.jobs.read.dumps import Dump, is_json
from orchestrator.jobs.read.logs import Reader
from orchestrator.jobs.read.one_job import of_one_job
from orchestrator.jobs.read.opening import load_dumps, open_regular, read_whole
from orchestrator.jobs.read.wrappers import unwrapped
from orchestrator.words import naturally

MOST_FILES = 200_000
_HEAD_BYTES, _BLOCK_BYTES = 4096, 2**18
_RANK = re.compile(r"(?<!\d)(\d{1,6})(?=(\.[a-z]+)?$)")
_SLURM_LOG = re.compile(r"(?:^|/)slurm-(\d+(?:_\d+)?)\.(?:out|err)$")
_JSON_DUMP = re.compile(r'"(entries|pg_config|pg_status|comm_lib_version)"\s*:')
# A folder may also hold the job's code and settings, which can quote an error.
_LOG_NAME = re.compile(r"(?i)^[^.]*$|\.(log|out|err|txt|stdout|stderr|[oe]?\d+)$")


def read_files(evidence: Evidence, paths: Sequence[str], is_wanted: Callable[[Dump], bool] = lambda _: True) -> None:
    files = sorted(set(_files_in(paths)), key=naturally)
    _require_one_slurm_job(files)
    series = {_series(path) for path in files if is_dump(path)}
    dumps = {path for path in files if _series(path) in series}
    _read_dumps(
        evidence, [path for path in files if path in dumps and (path in paths or _RANK.search(path))], is_wanted
    )
    logs, before = Reader(), len(evidence.reports)
    for path in (path for path in files if path not in dumps):
        try:
            _read_text(evidence, logs, path, is_named=path in paths)
        except OSError as error:
            evidence.unread.append(f"Cannot read {path}: {error.strerror}.")
    evidence.log = logs.log()
    if len(evidence.reports) > before:
        evidence.reports.sort(key=lambda report: report.at or 0)


def is_dump(path: str) -> bool:
    try:
        head = _head(path)
    except OSError:
        return False
    is_pickle = head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    return is_pickle or (is_json(head) and bool(_JSON_DUMP.search(decode(head))))


def _files_in(paths: Iterable[str]) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    found = 0
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        for folder, folders, names in os.walk(path, onerror=refuse):
            folders[:] = [name for name in folders if not name.startswith(".")]
            if (found := found + len(names)) > MOST_FILES:
                raise UsageError(f"{path} holds over {MOST_FILES:,} files: name those of the job")
            within = (os.path.join(folder, name) for name in names if not name.startswith("."))
            yield from filter(os.path.isfile, within)


def _require_one_slurm_job(files: Iterable[str]) -> None:
    jobs = {match[1]: path for path in files if (match := _SLURM_LOG.search(path))}
    if len(jobs) > 1 and "0" not in jobs:  # no job has that id, so they are numbered by task
        one, other = list(jobs.values())[-2:]
        raise UsageError(f"{one} and {other} are the logs of two jobs. Name the files of one job, or use --job")


def _head(path: str) -> bytes:
    with open_regular(path) as file:
        return file.read(_HEAD_BYTES)


def _series(path: str) -> str:
    """What the dumps of a job's ranks have in common. One that is empty or broken is known by this alone."""
    return _RANK.sub("#", path)


def _read_dumps(evidence: Evidence, paths: Sequence[str], is_wanted: Callable[[Dump], bool]) -> None:
    ranks = {path: int(match[1]) if (match := _RANK.search(path)) else -1 for path in paths}
    loaded = load_dumps(ranks)
    dumps = [dump for path in paths if isinstance(dump := loaded[path], Dump)]
    if nameless := [dump.path for dump in dumps if dump.rank < 0]:
        raise UsageError(f"{nameless[0]} has no rank at the end of its name, and a dump holds none: rename it")
    evidence.dumps = of_one_job(list(filter(is_wanted, dumps)))
    series = {_series(dump.path) for dump in evidence.dumps.values()}
    for path in (path for path in paths if isinstance(loaded[path], str)):
        evidence.unread.append(f"Cannot read {path}: {loaded[path]}.")
        if _series(path) in series and ranks[path] not in evidence.dumps:
            evidence.unread_ranks.add(ranks[path])


def _as_text(content: bytes) -> str:
    return as_printed(unwrapped(decode(content)))


def _read_text(evidence: Evidence, logs: Reader, path: str, is_named: bool) -> None:
    head = _as_text(_head(path))
    if ras.is_report(head):
        try:
            evidence.reports += ras.read_reports(_as_text(read_whole(path)))
        except ValueError:
            raise OSError(0, "it is a RAS report that is cut short or damaged") from None
    elif stacks.is_dump(head):
        evidence.profiles += stacks.read_dumps(_as_text(read_whole(path)))
    elif head.count(NOT_TEXT) > len(head) / 10:
        if is_named:
            raise OSError(0, "it is neither text nor a dump. If it is packed, unpack it")
    elif is_named or _LOG_NAME.search(Path(path).name):
        with open_regular(path) as file:
            logs.read(path, decode_blocks(iter(lambda: file.read(_BLOCK_BYTES), b"")))
