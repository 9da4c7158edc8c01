"""Shows how far a run has come: a live bar on a terminal, plain lines elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from orchestrator.report import text
from orchestrator.results.dataset import Row

MAX_DEVICES_IN_DETAIL = 8  # beyond this, plain output has a line for each trouble and a count now and then
COUNT_PERIOD_S = 10.0


class Progress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar = Bar(
            SpinnerColumn(),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,  # the driver may share its CPUs with a benchmark
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._done = self._total = 0
        self._in_detail = True
        self._last_line_at = time.monotonic()
        self._troubles: set[tuple[str, str]] = set()

    @contextmanager
    def live(self) -> Iterator[None]:
        if self._console.is_terminal:
            with self._bar:
                yield
        else:
            yield

    def note(self, message: str, style: str = "") -> None:
        self._console.print(text.plain(message, style), soft_wrap=True)
        self._last_line_at = time.monotonic()

    def expect(self, cases: int, devices: int) -> None:
        self._total += cases
        self._in_detail = devices <= MAX_DEVICES_IN_DETAIL
        self._bar.update(self._task, total=self._total, description="")

    def row(self, row: Row) -> None:
        self._done += 1
        is_trouble = row["status"] not in ("ok", "skipped")
        if is_trouble and (trouble := (row["host"], row["message"])) not in self._troubles:
            self._troubles.add(trouble)
            self.note(self._numbered(_describe(row)), "yellow" if row["status"] == "unavailable" else "red")
        elif self._console.is_terminal:
            self._bar.update(self._task, completed=self._done, description=text.plain(_describe(row)).plain)
        elif self._in_detail and not is_trouble:
            self.note(self._numbered(_describe(row)))

    def tick(self, busy_hosts: int) -> None:
        """Breaks a long silence."""
        if not self._console.is_terminal and time.monotonic() - self._last_line_at >= COUNT_PERIOD_S:
            self.note(self._numbered(f"{text.count(busy_hosts, 'host')} at work"))

    def _numbered(self, line: str) -> str:
        return f"[{self._done:>{len(str(self._total))}}/{self._total}] {line}"


def _describe(row: Row) -> str:
    device = text.device_label(row["host"], row.get("device_kind"), row.get("device_index"))
    what = f"{device}  {row['family']} {row['case_name']}"
    if row["status"] != "ok":
        return f"{what}  {row['status']}: {row['message']}"
    of_peak = text.share(row.get("share_of_peak"), row.get("peak_is_estimate"))
    return f"{what}  {text.rate(row['value'])} {row['unit']}" + (f"  {of_peak} of peak" if of_peak else "")
