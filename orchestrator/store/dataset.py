"""The dataset's files, in a folder or an object store: where each goes, and how it is written whole or not at all."""

import contextlib
import functools
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from orchestrator.errors import UsageError

if TYPE_CHECKING:  # a folder needs no Arrow, which takes as long to import as a check does to run
    import pyarrow as pa
    from pyarrow import fs

T = TypeVar("T")
R = TypeVar("R")

MALFORMED = (UsageError, ValueError, TypeError, LookupError, AttributeError)  # what a damaged JSON file may raise
_FILE_BITS, _FOLDER_BITS = 0o666, 0o2777  # that are taken from the root's mode

_OF_VERDICTS = ("_runs", "_events", "_decisions", "_repairs", "_topology")  # our folders on which a verdict rests

# The key and the secret before a URI's @, of which the second may have any mark; and a parameter such as a signature.
_SECRETS = re.compile(r":/+([^/:@]+):(.+)@|[?&][^=&]*(?:key|secret|token|password|sig)[^=&]*=([^&]+)", re.IGNORECASE)


class Vanished(UsageError):
    """A file is no longer there. If it was listed, it has been merged into another since."""


class DataFile(NamedTuple):
    path: str  # from the dataset's root
    host: str | None  # None where the path lacks that part
    accelerator: str | None
    size: int
    modified_ns: int | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def is_data(self) -> bool:
        return self.path.endswith(".parquet") and "/_" not in f"/{self.path}" and "/." not in f"/{self.path}"

    @property
    def is_closed_folder(self) -> bool:
        """It stands for whatever is in a folder that this user may not list."""
        return self.path.endswith("/")


def host_folder(host: str) -> str:
    return f"host={quote(host, safe='')}"


def new_data_path(run_id: str, host: str, accelerator: str) -> str:
    folder = f"{host_folder(host)}/accelerator={quote(accelerator, safe='')}"
    return f"{folder}/{quote(run_id, safe='')}-{uuid.uuid4().hex[:12]}.parquet"


class Dataset:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.uri = os.fspath(location)
        self.location = without_secrets(self.uri, self.uri)  # for messages
        self.is_local = "://" not in self.uri or self.uri.startswith("file://")
        if re.match(r"(?i)(s3|gs):(?!//)", self.uri):  # as pathlib makes of a URI. It would become a folder's name
            raise UsageError(f"{self.location} is no URI: write two slashes after the colon")
        if "://" in self.uri:
            from pyarrow import fs

            with self._naming_failure("open"):
                self.filesystem, root = fs.FileSystem.from_uri(self.uri)
        else:
            root = str(Path(location).expanduser().absolute())
        self.root = root.rstrip("/")

    @functools.cached_property
    def filesystem(self) -> "fs.FileSystem":
        from pyarrow import fs

        return fs.LocalFileSystem()

    def require_folder(self) -> None:
        """For an unattended writer. Where a file system is not mounted, it would start a second dataset under it."""
        if self.is_local and not os.path.isdir(self.root):
            raise UsageError(f"the dataset's folder {self.location} is not there: mount it, or make it with mkdir")

    def check_writable(self) -> None:
        path = f"_runs/_{uuid.uuid4().hex}.tmp"
        self.write(path, bytes(2**16))
        self.delete(path)

    def delete(self, path: str) -> None:
        """Another process may have been first."""
        with contextlib.suppress(Vanished), self._naming_failure("write to"):
            (os.unlink if self.is_local else self.filesystem.delete_file)(f"{self.root}/{path}")

    def write(self, path: str, content: bytes, is_durable: bool = True) -> None:
        """What need not be `is_durable` may be lost in a power cut, and is much quicker to write."""
        with self._naming_failure("write to"):
            if self.is_local:
                self._replace(path, content, is_durable)
            else:  # an object appears whole or not at all
                with self.filesystem.open_output_stream(f"{self.root}/{path}", compression=None) as stream:
                    stream.write(content)

    def _replace(self, path: str, content: bytes, is_durable: bool) -> None:
        """Paths are plain text here, since pathlib would cost more than the writing of a small file."""
        folder = os.path.dirname(path)
        root, partial = self._make_folder(folder), f"{self.root}/{folder}/_{uuid.uuid4().hex}.tmp"
        try:
            with open(partial, "xb") as file:
                _share(file.fileno(), root, _FILE_BITS)
                file.write(content)
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
            os.replace(partial, f"{self.root}/{path}")
        except BaseException:
            Path(partial).unlink(missing_ok=True)
            raise

    def open_to_append(self, path: str) -> BinaryIO:
        """In a folder. Every node may write there, so a link is not followed."""
        target = Path(self.root, path)
        with self._naming_failure("write to"):
            if not os.path.lexists(target):
                self._replace(path, b"", is_durable=False)
            return open(os.open(target, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW), "a+b")

    def _make_folder(self, folder: str) -> os.stat_result:
        """Gives the root's owner and mode."""
        target = f"{self.root}/{folder}"
        if os.path.isdir(target):
            return os.stat(f"{self.root}/")
        if not folder:
            os.makedirs(target, exist_ok=True)
            return os.stat(target)
        root = self._make_folder(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(target)
            descriptor = os.open(target, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            _share(descriptor, root, _FOLDER_BITS)
            os.close(descriptor)
        return root

    def make_durable(self, folder: str) -> None:
        """So that a power cut cannot keep a later deletion and lose a new file's name."""
        if self.is_local:
            with self._naming_failure("write to"):
                descriptor = os.open(Path(self.root, folder), os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def read(self, path: str) -> bytes:
        if self.is_local:
            with self._naming_failure("read"), open(f"{self.root}/{path}", "rb", buffering=0) as local:
                return local.readall()
        with self.open(path) as file:
            return file.read()

    def may_read(self, path: str) -> bool:
        return not self.is_local or os.access(f"{self.root}/{path}", os.R_OK, effective_ids=True)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator["pa.NativeFile"]:
        with self._naming_failure("read"):
            try:
                with self.filesystem.open_input_file(f"{self.root}/{path}") as file:
                    yield file
            except OSError as error:  # an object may go between two requests, and the second then has no errno
                if self.filesystem.get_file_info(f"{self.root}/{path}").is_file:
                    raise
                raise FileNotFoundError(*error.args) from None

    def each(self, work: Callable[[T], R], items: Sequence[T], local_threads: int = 1) -> list[R]:
        """An object store answers slowly, but many requests at once."""
        threads = min(local_threads if self.is_local else 32, len(items))
        if threads < 2:
            return list(map(work, items))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, items))

    def files(self, folder: str = "") -> list[DataFile]:
        """All under the folder. A listing that overlaps a merge may show neither the old files nor the new one, so a
        folder is listed until nothing has gone from it since the time before.

        A folder that may not be listed is an error, but for a listing of the whole dataset: see `closed_folders`.
        """
        before, listed = set(self._stamps(folder)), self._stamps(folder)
        unsettled = {path.rpartition("/")[0] for path in before - listed.keys() if not path.endswith(".tmp")}
        files = [file for other in unsettled for file in self.files(other) if file.folder == other]
        for path, stamp in listed.items():
            if (own := path.rpartition("/")[0]) not in unsettled:
                files.append(DataFile(path, *_partition(own), *stamp))
        return sorted(files, key=lambda file: file.path)

    def data_files(self) -> list[DataFile]:
        return [file for file in self.files() if file.is_data]

    def documents(self, folder: str, files: Iterable[DataFile] | None = None) -> list[DataFile]:
        """The JSON files under the folder. `files` is a listing of the dataset, if there is one already."""
        listed = self.files(folder) if files is None else files
        return [file for file in listed if file.path.startswith(f"{folder}/") and file.path.endswith(".json")]

    def parse_each(self, files: Sequence[DataFile], parse: Callable[[Any], T]) -> dict[str, T | None]:
        """By path. A damaged one gives None."""

        def parsed(file: DataFile) -> T | None:
            try:
                return parse(json.loads(self.read(file.path)))
            except MALFORMED:
                return None

        return dict(zip([file.path for file in files], self.each(parsed, files), strict=True))

    def _stamps(self, folder: str) -> dict[str, tuple[int, int | None]]:
        """The size and the time of each file, by its path."""
        top, start = f"{self.root}/{folder}".rstrip("/"), len(self.root) + 1
        with self._naming_failure("read"):
            if self.is_local:
                refused: dict[str, PermissionError] = {}
                stamps = {path[start:]: (found.st_size, found.st_mtime_ns) for path, found in _walk(top, refused)}
                closed = [path for path in refused if path == top or _may_hold_evidence(path[start:])]
                if top in closed or (folder and closed):
                    raise refused[closed[0]]
                return stamps | {f"{path[start:]}/": (0, None) for path in closed}
            from pyarrow import fs

            infos = self.filesystem.get_file_info(fs.FileSelector(top, recursive=True, allow_not_found=True))
            return {info.path[start:]: (info.size, info.mtime_ns) for info in infos if info.is_file}

    @contextlib.contextmanager
    def _naming_failure(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # Arrow's own errors derive from these
            cause = getattr(error, "strerror", None) or error
            if action == "read" and isinstance(error, PermissionError) and error.filename:
                cause = f"{cause} for {error.filename}"
            kind = Vanished if isinstance(error, FileNotFoundError) else UsageError
            raise kind(f"cannot {action} the dataset at {self.location}: {without_secrets(cause, self.uri)}") from None


def closed_folders(files: Iterable[DataFile]) -> dict[str, str]:
    """Of a listing: those that may hold evidence, each with why it was not read."""
    return {file.path: "this user may not list that folder" for file in files if file.is_closed_folder}


def no_runs(dataset: Dataset, damaged: Mapping[str, str]) -> UsageError:
    if damaged:
        path, cause = min(damaged.items())
        return UsageError(f"no file in {dataset.location} can be read; {path}: {cause}")
    return UsageError(f"there is no run in {dataset.location}: make one with `run`, or name the dataset with --results")


def _share(descriptor: int, root: os.stat_result, bits: int) -> None:
    """Makes something new like the dataset's root, whatever the umask, so that its users lock nobody out."""
    with contextlib.suppress(OSError):  # only root may give a file away, and only a group's member may choose the group
        os.fchown(descriptor, root.st_uid if os.geteuid() == 0 else -1, root.st_gid)
    with contextlib.suppress(OSError):  # not every file system has modes
        os.fchmod(descriptor, root.st_mode & bits)


def _walk(folder: str, refused: dict[str, PermissionError]) -> Iterator[tuple[str, os.stat_result]]:
    """Leaves out the file system's own folders, such as .snapshot, and our large ones on which no verdict rests."""
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    with contextlib.suppress(FileNotFoundError):
                        yield entry.path, entry.stat()
                elif entry.name not in ("lost+found", "_cache", "_telemetry") and not entry.name.startswith("."):
                    yield from _walk(entry.path, refused)
    except PermissionError as error:
        refused[folder] = error


def _may_hold_evidence(folder: str) -> bool:
    """Another tool's rows may be anywhere, unless a name begins with `_`."""
    return folder.partition("/")[0] in _OF_VERDICTS or "/_" not in f"/{folder}"


@functools.lru_cache(maxsize=64)
def _partition(folder: str) -> tuple[str | None, str | None]:
    keys = {key: unquote(value) for key, _, value in (part.partition("=") for part in folder.split("/"))}
    return keys.get("host"), keys.get("accelerator")


def without_secrets(text: object, uri: str) -> str:
    """A library's message may quote the URI, or a part of it."""
    shown = str(text)
    for secret in sorted({each for found in _SECRETS.findall(uri) for each in found if each}, key=len, reverse=True):
        shown = shown.replace(secret, "…").replace(unquote(secret), "…")
    return shown
