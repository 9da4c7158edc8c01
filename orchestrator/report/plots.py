"""The sweep over sizes as a picture."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from orchestrator.errors import UsageError
from orchestrator.judge.run import JudgedRun
from orchestrator.report.charts import Chart, sweeps
from orchestrator.report.files import save

BLUE, GREY, AMBER, INK = "#2563a8", "#9aa5b1", "#d98a00", "#1f2933"
_COLUMNS = """host, device_id, accelerator, family, case_name, unit, value, peak, peak_is_estimate,
    chart, dtype, timing, m, n, k"""
_LOOKS: dict[str, dict[str, Any]] = {  # by a line's kind
    "faint": {"color": GREY, "lw": 1},
    "own dotted": {"color": BLUE, "marker": "o"},
    "c3 dots": {"color": BLUE, "marker": "D", "mfc": "white", "ls": ""},
    "c2 dots": {"color": INK, "marker": "s", "mfc": "white", "ls": ""},
    "c1 dots": {"color": AMBER, "marker": "*", "markersize": 15, "markeredgecolor": INK, "mew": 0.6, "ls": ""},
}
_STYLE = {
    "text.parse_math": False,  # a model's name is no formula
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
}


def write_sweep(path: Path, judged: JudgedRun) -> None:
    if not (panels := sweeps(judged.measurements(_COLUMNS))):
        raise UsageError(f"run {judged.run.run_id} has no sweep over sizes to draw: ask for an .html report instead")
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure_of(panels).savefig(content := io.BytesIO(), format="png", dpi=160)
    save(path, content.getvalue())


def figure_of(panels: Sequence[Chart]) -> Figure:
    columns, rows = min(2, len(panels)), math.ceil(len(panels) / 2)
    figure = Figure(figsize=(11 if columns > 1 else 7.5, 4 * rows), layout="constrained")
    for place, panel in enumerate(panels, 1):
        _draw(figure.add_subplot(rows, columns, place), panel)
    return figure


def _draw(ax: Axes, sweep: Chart) -> None:
    for line in (line for line in sweep["lines"] if line["points"]):
        ax.plot(*zip(*line["points"], strict=True), label=line["label"], **_LOOKS[line["kind"]])
    if level := sweep["level"]:
        ax.axhline(level[0], color=INK, ls="--", lw=1, label=level[1])

    edges = [edge for line in sweep["lines"] for edge, _ in line["points"]]
    ticks = [2**power for power in range(math.floor(math.log2(min(edges))), math.ceil(math.log2(max(edges))) + 1)]
    ax.set_xscale("log", base=2)
    ax.set_xticks(ticks, map(str, ticks))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set(title=f"{sweep['title']}\n{sweep['caption']}", xlabel="size (the edge of a cube with the same work)")
    ax.set(ylabel=sweep["unit"], ylim=(0, 1.08 * ax.dataLim.ymax))
    by_label = {line.get_label(): line for line in ax.lines}  # two lines may share one
    ax.legend(handles=list(by_label.values()), loc="best")
