"""Reads the runs' records, and merges them. A record's own file overrides a merged one, since a resume rewrites it."""

import contextlib
import gzip
import json
import secrets
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields

from orchestrator.errors import UsageError
from orchestrator.groups import batched
from orchestrator.store.dataset import MALFORMED, DataFile, Dataset, Vanished
from orchestrator.store.manifest import Manifest
from orchestrator.store.pool import Pool

FOLDER = "_runs"
NOT_A_RECORD = "it is not the record of a run"
_MOST_IN_A_FILE, _READ_AT_ONCE = 50_000, 256


@dataclass
class Records:
    """Records share their parts, so change none."""

    manifests: dict[str, Manifest] = field(default_factory=dict)  # by run id
    archived: set[str] = field(default_factory=set)  # the runs that `compact` has been through
    archives: set[str] = field(default_factory=set)  # the paths of those that hold no other runs
    read: list[DataFile] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)


def run_id_of(file: DataFile) -> str | None:
    """Of a record that has a file of its own."""
    is_record = file.folder == FOLDER and file.name.startswith("_") and file.name.endswith(".json")
    return file.name[1:-5] if is_record else None


def is_merged(file: DataFile, kind: str) -> bool:
    """Records of `runs` and of `checks` are merged apart, since few commands need the millions of checks."""
    return file.folder == FOLDER and file.name.startswith(f"_{kind}.") and file.name.endswith(".records")


def load(dataset: Dataset, files: Iterable[DataFile]) -> Records:
    """Raises Vanished if one has been merged since it was listed."""
    records, pool = Records(), Pool()

    def content_of(file: DataFile) -> bytes:
        try:
            return dataset.read(file.path)
        except Vanished:
            raise
        except UsageError:
            return b""

    ordered = sorted(files, key=lambda file: (run_id_of(file) is not None, file.modified_ns or 0))
    for some in batched(ordered, _READ_AT_ONCE):
        for file, content in zip(some, dataset.each(content_of, some), strict=True):
            try:
                if run_id := run_id_of(file):
                    records.manifests[run_id] = _parsed(content, pool)
                else:
                    _add_merged(records, json.loads(gzip.decompress(content)))
                records.read.append(file)
            except (*MALFORMED, OSError, EOFError, zlib.error):
                records.damaged[file.path] = NOT_A_RECORD
    return records


def manifest_of(dataset: Dataset, run_id: str) -> Manifest | None:
    """A copy, which may be changed."""
    while True:
        files = [file for file in dataset.files(FOLDER) if run_id_of(file) == run_id or is_merged(file, "runs")]
        with contextlib.suppress(Vanished):
            records = load(dataset, files)
            break
    found = records.manifests.get(run_id)
    for file in files:
        if file.path in records.damaged and run_id_of(file):
            raise UsageError(f"{dataset.location}/{file.path} is damaged: restore or remove it")
    return found and Manifest(**json.loads(found.as_bytes()))


def tagged(dataset: Dataset, key: str, value: str) -> str | None:
    """The id of a recent run that has the tag, and has finished."""
    files = [file for file in dataset.files(FOLDER) if run_id_of(file)]
    stored = load(dataset, sorted(files, key=lambda file: file.modified_ns or 0)[-1000:]).manifests
    return next(
        (i for i, each in stored.items() if each.finished and each.plan.get("tags", {}).get(key) == value), None
    )


def merge(
    dataset: Dataset,
    records: Records,
    runs: Sequence[Manifest],
    checks: Sequence[Manifest],
    archives: set[str],
    ended: Collection[str],
) -> None:
    """The rows of these runs and checks are in the `archives`. Those that have `ended` lose their own files."""
    own = [file for file in records.read if run_id_of(file) in ended and file.path not in records.damaged]
    merged = [file for file in records.read if not run_id_of(file)]
    if not own and archives == records.archives and sum(is_merged(file, "runs") for file in merged) <= 1:
        return
    for some in batched(checks, _MOST_IN_A_FILE):
        _write(dataset, "checks", some, ())
    _write(dataset, "runs", runs, sorted(archives))
    dataset.make_durable(FOLDER)
    # In this order, an outdated record is never left without the file that overrides it.
    dataset.each(dataset.delete, [file.path for file in merged])
    unchanged = set(dataset.files(FOLDER))
    dataset.each(dataset.delete, [file.path for file in own if file in unchanged])


def _parsed(content: bytes, pool: Pool) -> Manifest:
    stored = json.loads(content)
    return Manifest(**{name: pool.shared(v) if isinstance(v, dict | list) else v for name, v in stored.items()})


def _add_merged(records: Records, document: dict) -> None:
    manifests = [Manifest(*(document["values"][number] for number in record)) for record in document["records"]]
    for manifest in manifests:
        # One without a preset was made from the rows, perhaps while the true one was damaged.
        if manifest.plan["preset"] or manifest.run_id not in records.manifests:
            records.manifests[manifest.run_id] = manifest
        records.archived.add(manifest.run_id)
    records.archives.update(document["archives"])


def _write(dataset: Dataset, kind: str, manifests: Sequence[Manifest], archives: Sequence[str]) -> None:
    pool, known = Pool(), dict[int, int]()  # what is shared already is known by its address

    def number_of(value: object) -> int:
        if id(value) not in known:
            known[id(value)] = pool.number_of(value)
        return known[id(value)]

    listed = [[number_of(getattr(manifest, each.name)) for each in fields(manifest)] for manifest in manifests]
    document = json.dumps({"values": pool.values, "records": listed, "archives": archives})
    dataset.write(f"{FOLDER}/_{kind}.{secrets.token_hex(6)}.records", gzip.compress(document.encode(), 6))
