"""Which file holds which run's rows, while files are merged and whenever a merge was cut short.

A writer adds *parts*, each of one run. A merged file holds whole parts and lists them in its footer. It is written
before they are deleted, so for a while a part may be in several files: it is read from the one that ranks first.
"""

import contextlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from orchestrator.errors import UsageError
from orchestrator.store.dataset import DataFile, Dataset
from orchestrator.words import some_of

PARTS_NOTE = "fleetmark.parts"
SOURCES_NOTE = "fleetmark.sources"  # the name and size of each file that it was made of
NOT_RESULTS = "it holds no results"  # said of a file that is someone's own table, and no damaged one

_OF_A_RUN = re.compile(r"(?P<run>.+)-(?:(?P<merged>m[0-9a-f]{18})|[^-]*)\.parquet")
_ARCHIVE = re.compile(r"\d{4}q[1-4]\.[0-9a-f]{12}\.parquet")  # of a quarter's runs


class FilePart(NamedTuple):
    name: str  # that it had as a file
    rows: range | None = None  # in the merged file that holds it


def run_of(name: str) -> str | None:
    named = _OF_A_RUN.fullmatch(name)
    return named and unquote(named["run"])


def quarter_of(moment: datetime) -> str:
    return f"{moment.year:04}q{(moment.month + 2) // 3}"


def is_archive(file: DataFile) -> bool:
    return bool(_ARCHIVE.fullmatch(file.name))


def quarter_held(archive: DataFile) -> str:
    return archive.name.partition(".")[0]


def is_merged(file: DataFile) -> bool:
    named = _OF_A_RUN.fullmatch(file.name)
    return bool(named["merged"]) if named else is_archive(file)


def archive_name(quarter: str) -> str:
    return f"{quarter}.{secrets.token_hex(6)}.parquet"


def merged_name(run_id: str) -> str:
    return f"{quote(run_id, safe='')}-m{secrets.token_hex(9)}.parquet"


def is_torn(dataset: Dataset, file: DataFile) -> bool:
    """On a disk it costs little to notice."""
    if not dataset.is_local:
        return False
    with contextlib.suppress(OSError), open(f"{dataset.root}/{file.path}", "rb", buffering=0) as content:
        return file.size < 12 or os.pread(content.fileno(), 4, file.size - 4) != b"PAR1"
    return False


def footer_of(dataset: Dataset, file: DataFile) -> Any:
    """Raises UsageError for a damaged one. Rows are told apart by their place, so its counts must agree."""
    if is_torn(dataset, file):
        raise UsageError("it is cut short, or no Parquet file")
    import pyarrow as pa
    import pyarrow.parquet as pq

    with dataset.open(file.path) as source:
        try:
            footer = pq.read_metadata(source)
            rows = sum(footer.row_group(n).num_rows for n in range(footer.num_row_groups))
        except (pa.ArrowException, OSError, ValueError) as error:
            if not dataset.filesystem.get_file_info(f"{dataset.root}/{file.path}").is_file:
                raise
            raise UsageError(one_line(error)) from None
    if rows != footer.num_rows:
        raise UsageError(f"it has {rows} rows where its footer says {footer.num_rows}")
    return footer


def note_in(footer: Any, name: str) -> list[Any]:
    try:
        return list(json.loads((footer.metadata or {}).get(name.encode(), "[]")))
    except (ValueError, TypeError):
        return []


def is_made_of(dataset: Dataset, file: DataFile, sizes: Mapping[str, int]) -> bool:
    """Whether it was merged from nothing but files of these paths and sizes."""
    sources = note_in(footer_of(dataset, file), SOURCES_NOTE)
    return bool(sources) and all(sizes.get(f"{file.folder}/{name}") == size for name, size in sources)


def parts_of(dataset: Dataset, file: DataFile) -> list[FilePart]:
    """A file that lists none, or that someone has rewritten, is its own one part."""
    if is_merged(file):
        footer = footer_of(dataset, file)
        listed = note_in(footer, PARTS_NOTE)  # each has its name first and its number of rows last
        stops = list(itertools.accumulate((part[-1] for part in listed), initial=0))
        if listed and stops[-1] == footer.num_rows:
            return [FilePart(part[0], range(*stops[n : n + 2])) for n, part in enumerate(listed)]
    return [FilePart(file.name)]


def held_once(holdings: Mapping[DataFile, Sequence[FilePart]]) -> dict[DataFile, list[FilePart]]:
    """The parts to read from each file of a folder. A merged file ranks before all that it was made of."""
    seen, chosen = set[str](), {}
    for file in sorted(holdings, key=lambda f: (len(holdings[f]), is_archive(f), is_merged(f), f.name), reverse=True):
        chosen[file] = [part for part in holdings[file] if part.name not in seen]
        seen.update(part.name for part in holdings[file])
    return chosen


def strays_note(unreadable: Mapping[str, str]) -> list[str]:
    """Names those of the files that are only someone's own tables."""
    strays = sorted(path for path, cause in unreadable.items() if cause == NOT_RESULTS)
    return [f"Left out, since {NOT_RESULTS}: {some_of(strays)}"] if strays else []


def one_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nLINE")[0].split())
