"""The one reader of rows. It gives each row once, names a file that is damaged, and reads the rest."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from orchestrator.errors import UsageError
from orchestrator.groups import batched, grouped
from orchestrator.store import database, file_query, layout
from orchestrator.store.database import Database
from orchestrator.store.dataset import DataFile, Dataset, Vanished
from orchestrator.store.schema import COLUMNS

T = TypeVar("T")

_NEVER_NULL = ("host", "accelerator", "run_id", "measured_at", "device_id", "family", "case_name", "status")
_FAILURES = (database.Error, OSError, ValueError)


def checked(columns: Iterable[str] = COLUMNS) -> str:
    """A list of columns to select, by which a file that lacks a required value counts as damaged."""
    return ", ".join(
        f"coalesce({name}, error('some of its rows have no {name}')) as {name}" if name in _NEVER_NULL else f'"{name}"'
        for name in columns
    )


class Reader:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.schemas: dict = {}  # of other tools' files, by path
        self.damaged: dict[str, str] = {}  # the cause, by path

    def learn_schemas(self, files: Sequence[DataFile]) -> None:
        """Of files that another tool may have written."""
        for file, schema in zip(files, self._each(file_query.schema_of, files), strict=True):
            if schema is not None:
                self.schemas[file.path] = schema

    def find_torn(self, files: Iterable[DataFile]) -> None:
        """Notices a file that is cut short, though no query may ever open it."""
        with contextlib.suppress(Vanished):
            self._each(layout.footer_of, [file for file in files if layout.is_torn(self.dataset, file)])

    def read(
        self,
        db: Database,
        files: Collection[DataFile],
        overlapping: Collection[str],
        use: Callable[..., T],
        columns: Sequence[str] | None = None,
        files_at_once: int = sys.maxsize,
    ) -> T:
        """Calls `use` with a query that gives the files' rows, or with one for each `files_at_once`. In `overlapping`
        folders, a part may be in several.

        Raises Vanished if a file has been merged since it was listed.
        """
        while True:
            whole = [file for file in files if file.path not in self.damaged]
            try:
                chosen = batched(list(self._rows_once(whole, overlapping).items()), files_at_once) or [()]
                return use(*(file_query.scan(db, self.dataset, dict(some), self.schemas, columns) for some in chosen))
            except _FAILURES as error:
                if not {file.path for file in whole} <= {file.path for file in self.dataset.files()}:
                    raise Vanished(layout.one_line(error)) from None
                named = [file for file in whole if file.path in str(error)]
                if not (self._find_damage(db, named) or self._find_damage(db, whole)):
                    raise

    def _rows_once(self, files: Sequence[DataFile], overlapping: Collection[str]) -> dict[DataFile, list[range] | None]:
        rows: dict[DataFile, list[range] | None] = {file: None for file in files if file.folder not in overlapping}
        others = [file for file in files if file.folder in overlapping]
        parts = {file: own for file, own in zip(others, self._each(layout.parts_of, others), strict=True) if own}
        for folder in grouped(parts, lambda file: file.folder).values():
            for file, chosen in layout.held_once({file: parts[file] for file in folder}).items():
                if chosen:
                    rows[file] = None if chosen == parts[file] else [part.rows for part in chosen if part.rows]
        return rows

    def _each(self, learn: Callable[[Dataset, DataFile], T], files: Sequence[DataFile]) -> list[T | None]:
        def learned(file: DataFile) -> T | None:
            try:
                return learn(self.dataset, file)
            except Vanished:
                raise
            except UsageError as error:
                self.damaged[file.path] = str(error)
                return None

        return self.dataset.each(learned, files)

    def _find_damage(self, db: Database, files: Sequence[DataFile]) -> bool:
        """Halves them until what cannot be read is one file. Says whether there was any."""
        if not files:
            return False
        try:
            query = file_query.scan(db, self.dataset, dict.fromkeys(files), self.schemas)
            db.value(f"select max(hash(columns(*))) from (select {checked()} from ({query}))")
        except _FAILURES as error:
            if len(files) > 1:
                middle = len(files) // 2
                in_first, in_second = self._find_damage(db, files[:middle]), self._find_damage(db, files[middle:])
                return in_first or in_second
            if files[0].path not in self.schemas:  # another tool may name its files as we do
                self.learn_schemas(files)
                return True
            self.damaged[files[0].path] = layout.one_line(error).partition("Error: ")[2] or layout.one_line(error)
            return True
        return False
