"""A host's matrix of GPUs and the map of hosts by rails, as plain data and on the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from rich.console import Console

from orchestrator import units, words
from orchestrator.incidents.verdicts import Audit
from orchestrator.judge.rule import FAIL, FINE, WARN
from orchestrator.report import text
from orchestrator.words import naturally

COLUMNS = """host, device_id, accelerator, family, case_name, unit, value, grade, shortfall, near, is_network,
    peer_host, peer_device_id, peer_rate, past_rate, model_rate"""  # of the measurements
MARKS = ("", "!", "×")  # by grade
_STYLES = ("", "bold yellow", "bold red")
_GRADES = {"warn": WARN, "fail": FAIL}


@dataclass(frozen=True)
class Cell:
    figure: str = ""
    grade: int = 0
    distance: float | None = None  # from its peers or, with none, from its past or its model
    remark: str = ""


@dataclass(frozen=True)
class Grid:
    title: str
    columns: list[str]
    rows: dict[str, list[Cell]]
    left_out: str = ""
    is_of_hosts: bool = False  # its rows are


def grids(audit: Audit, links: pd.DataFrame, most_hosts: int | None, most_matrices: int | None) -> list[Grid]:
    """Of the links' measurements. Where there are more hosts than that, those with a bad cell come first."""
    if links.empty:
        return []
    reference = links.peer_rate.fillna(links.past_rate).fillna(links.model_rate)
    links = links.assign(distance=links.value / reference - 1)
    within, between = links[links.peer_device_id.notna()], links[links.is_network & (links.near != "")]
    return [*_matrices(audit, within, most_matrices), *_rail_maps(audit, between, most_hosts)]


def _matrices(audit: Audit, links: pd.DataFrame, most: int | None) -> Iterator[Grid]:
    """Of the hosts that have a bad link, or else of one that has none."""
    devices = {(d.host, d.device_id): d for d in audit.devices}
    cases = set(zip(links.family, links.case_name, strict=True))
    struck = {d.host for d in audit.devices for f in d.findings if (f.family, f.case_name) in cases}
    worst = links.groupby(["host", "family", "unit"]).grade.max()
    bad = [key for key in worst.sort_values(ascending=False, kind="stable").index if worst[key] or key[0] in struck]
    places = links.groupby(["host", "family", "unit"]).indices
    for host, family, unit in (shown := bad[:most] or list(worst.index[:1])):
        own = links.iloc[places[host, family, unit]].sort_values("grade")
        ids = {*own.device_id, *own.peer_device_id}
        ids |= {d.device_id for d in audit.devices if d.host == host and d.accelerator in set(own.accelerator)}
        numbers = {name: getattr(devices.get((host, name)), "device_index", None) for name in ids}
        names = {name: name if n is None else f"GPU {n}" for name, n in numbers.items()}
        order = sorted(ids, key=lambda name: naturally(names[name]))
        cells = {(r.device_id, r.peer_device_id): _cell(r, r.case_name) for r in own.itertuples()}
        lacking = Cell("none", FAIL if host in struck else FINE, remark="no rate")
        rows = {names[a]: [Cell() if a == b else cells.get((a, b), lacking) for b in order] for a in order}
        is_cut_here = (host, family, unit) == shown[-1] and len(bad) > len(shown)
        more = f"{words.count(len(bad) - len(shown), 'more host')} with a bad link" if is_cut_here else ""
        yield Grid(f"{host}: from GPU (row) to GPU (column), {unit}", [names[b] for b in order], rows, more)


def _rail_maps(audit: Audit, links: pd.DataFrame, most: int | None) -> Iterator[Grid]:
    """A port is shown at its best, so that a bad partner does not show in it."""
    blamed = {(h.host, f.part): _GRADES.get(f.verdict, 0) for h in audit.hosts for f in reversed(h.findings)}
    for (family, unit), own in links.groupby(["family", "unit"]):
        ports = sorted(set(own.near), key=naturally)
        best = own.sort_values("value").drop_duplicates(["host", "near"], keep="last")
        cells = {(r.host, r.near): _cell(r, f"at best, with {r.peer_host}") for r in best.itertuples()}
        for end, grade in ((end, grade) for end, grade in blamed.items() if end[1] in ports and grade):
            cell = cells.get(end, Cell("none", remark="no rate"))
            cells[end] = Cell(cell.figure, grade, cell.distance, cell.remark)
        hosts = sorted({host for host, _ in cells}, key=naturally)
        rows = {host: [cells.get((host, port), Cell()) for port in ports] for host in hosts}
        kept = set(sorted(hosts, key=lambda host: -max(cell.grade for cell in rows[host]))[:most])
        marked = sum(any(cell.grade for cell in rows[host]) for host in hosts if host not in kept)
        more = f"{words.count(len(hosts) - len(kept), 'more host')}, {marked or 'none'} of them marked"
        shown = {host: row for host, row in rows.items() if host in kept}
        title = f"Rails ({family}): each port at its best, {unit}"
        yield Grid(title, ports, shown, more if len(hosts) > len(kept) else "", is_of_hosts=True)


def _cell(link: pd.Series, remark: str) -> Cell:
    distance = None if pd.isna(link.distance) else link.distance
    return Cell(units.figure(link.value, link.unit), int(link.grade), distance, remark)


def print_grids(console: Console, audit: Audit, links: pd.DataFrame, everything: bool) -> None:
    for grid in grids(audit, links, None, None) if everything else grids(audit, links, most_hosts=16, most_matrices=2):
        lines = [
            [name, *(text.plain(f"{MARKS[cell.grade]} {cell.figure}".strip(), _STYLES[cell.grade]) for cell in cells)]
            for name, cells in grid.rows.items()
        ]
        console.print(text.plain(grid.title, "bold"))
        console.print(text.indented(text.new_table(["", *grid.columns], lines, grid.columns)))
        if grid.left_out:
            console.print(text.plain(f"  and {grid.left_out}, which `audit --all` shows"))
        console.print()
