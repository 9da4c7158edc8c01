"""Shows how far a run has come: a live bar on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from orchestrator import units, words
from orchestrator.report import text
from orchestrator.store.schema import Row

MAX_DEVICES_IN_DETAIL = 8  # beyond this, plain output has a line for each trouble and a count now and then
COUNT_PERIOD_S = 10.0
_SHOWN_COLUMNS = ["host", "device_kind", "device_index", "family", "case_name", "status", "message"]
_SHOWN_COLUMNS += ["value", "unit", "share_of_peak", "peak_is_estimate", "port", "peer_host", "efficiency"]


class Progress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar = Bar(
            SpinnerColumn(),
            BarColumn(bar_width=20),
            TaskProgressColumn("{task.completed:.0f}/{task.total}"),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,  # the driver may share its CPUs with a benchmark
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)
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
        self._show(message, style)
        self._last_line_at = time.monotonic()

    def _show(self, message: str, style: str) -> None:
        self._console.print(text.plain(message, style), soft_wrap=True)

    def replay(self, event: dict[str, Any]) -> None:
        """Takes what a ProgressRelay has sent."""
        getattr(self, event.pop("event"))(**event)

    def expect(self, cases: int, devices: int = 0) -> None:
        self._total += cases
        self._in_detail &= devices <= MAX_DEVICES_IN_DETAIL
        self._bar.update(self._task, total=self._total)

    def row(self, row: Row) -> None:
        self._done += 1
        self._total = max(self._total, self._done)  # a host that is paired again has more rows than were planned
        self._bar.update(self._task, completed=self._done, total=self._total)
        is_trouble = row["status"] not in ("ok", "skipped")
        if is_trouble and (trouble := (row["host"], row["message"])) not in self._troubles:
            self._troubles.add(trouble)
            self.note(self._numbered(_describe(row)), "yellow" if row["status"] == "unavailable" else "red")
        elif self._console.is_terminal:
            self._bar.update(self._task, description=words.printable(_describe(row)))
        elif self._in_detail and not is_trouble:
            self.note(self._numbered(_describe(row)))

    def tick(self, busy_hosts: int) -> None:
        """Breaks a long silence."""
        if not self._console.is_terminal and time.monotonic() - self._last_line_at >= COUNT_PERIOD_S:
            self.note(self._numbered(f"{words.count(busy_hosts, 'host')} at work"))

    def _numbered(self, line: str) -> str:
        return f"[{self._done:>{len(str(self._total))}}/{self._total}] {line}"


class ProgressRelay:
    """Stands for a Progress in another process."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send

    def note(self, message: str) -> None:
        self._send(event="note", message=message)

    def expect(self, cases: int, devices: int = 0) -> None:
        self._send(event="expect", cases=cases, devices=devices)

    def row(self, row: Row) -> None:
        self._send(event="row", row={name: row.get(name) for name in _SHOWN_COLUMNS})

    def tick(self, busy_hosts: int) -> None:
        self._send(event="tick", busy_hosts=busy_hosts)


def _describe(row: Row) -> str:
    device = words.device_label(row["host"], row.get("device_kind"), row.get("device_index"))
    link = " ".join(filter(None, [row.get("port"), row.get("peer_host") and f"with {row['peer_host']}"]))
    what = f"{device}  {row['family']} {row['case_name']} {link}".rstrip()
    if row["status"] != "ok":
        return f"{what}  {row['status']}: {row['message']}"
    if row["value"] is None:
        return f"{what}  {row['message'] or 'ok'}"
    of_peak = words.share(row.get("share_of_peak"), row.get("peak_is_estimate"))
    amount = units.amount(units.as_rate(row["value"], row["unit"]), row["unit"], row["family"])
    efficiency = f"  {row['efficiency']:.0%} of one device alone" if row.get("efficiency") else ""
    return f"{what}  {amount}" + (f"  {of_peak} of peak" if of_peak else "") + efficiency
