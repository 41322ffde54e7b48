"""The results as a chart: bars for the times, and lines for memory against workers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.peers.results import TABLES, TOTAL, Row, in_short
from benchmarks.peers.roster import OURS, ROSTER
from shmtensor.sizes import GIB, MIB

# Okabe and Ito's, which stay apart for colour-blind readers.
_PALETTE = ["#000000", "#0072B2", "#56B4E9", "#009E73", "#E69F00", "#CC79A7"]
_COLOURS = dict(zip(ROSTER, _PALETTE, strict=True))
_MARKERS = dict(zip(ROSTER, "osv^Dx", strict=True))


def draw(rows: Sequence[Row], names: Sequence[str], path: Path) -> None:
    timed: dict[str, list[Row]] = {}
    for row in rows:
        if not row.workers and row.group != "workers":
            timed.setdefault(row.job, []).append(row)
    held = [row for row in rows if row.group == "workers" and row.workers]
    heights = [0.55 + 0.17 * len(names)] * len(timed) + [2.6] * bool(held)

    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "peers"}):
        figure = Figure(figsize=(11, sum(heights) + 0.8), layout="constrained")
        figure.suptitle("shmtensor beside its peers: less is better", fontsize=13, weight="bold")
        bands = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for band, (job, of_job) in zip(bands, timed.items(), strict=False):
            band.suptitle(job, x=0.005, ha="left", weight="bold")
            for axes, row in zip(band.subplots(1, 3, sharey=True), of_job, strict=True):
                _bars(axes, row, names)
        if held:
            _memory(bands[-1], held, names)
            key = [Patch(color=_COLOURS[name], label=ROSTER[name].title) for name in names]
            figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
        figure.savefig(path, metadata={"Date": None})


def _bars(axes: Any, row: Row, names: Sequence[str]) -> None:
    figures = row.figures()
    longest = max(figures.values(), default=1)
    for place, name in enumerate(names):
        cell = row.cells[name]
        if isinstance(cell, str):
            length, text = 0.0, in_short(cell)
        else:
            length, text = cell, row.format(cell)
        axes.barh(place, length, color=_COLOURS[name])
        weight = "bold" if cell == min(figures.values(), default=0) else "normal"
        axes.text(length + longest * 0.015, place, text, va="center", weight=weight)
    axes.set_yticks(range(len(names)), [ROSTER[name].title for name in names])
    axes.set(xlim=(0, longest * 1.28), ylim=(len(names) - 0.5, -0.5), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(row.measure, loc="left", fontsize=9, color="#555555", pad=2)


def _memory(band: Any, rows: Sequence[Row], names: Sequence[str]) -> None:
    band.suptitle("Memory, by the number of workers", x=0.005, ha="left", weight="bold")
    jobs = list(dict.fromkeys(row.job for row in rows))
    panels = [(job, *kind) for kind in ((TOTAL, "GiB", GIB), (TABLES, "MiB", MIB)) for job in jobs]
    for axes, (job, measure, unit, size) in zip(band.subplots(1, 4), panels, strict=True):
        shown = [row for row in rows if (row.job, row.measure) == (job, measure)]
        for name in names:
            points = {r.workers: r.figures()[name] / size for r in shown if name in r.figures()}
            style = {"color": _COLOURS[name], "marker": _MARKERS[name], "markersize": 4}
            axes.plot(list(points), list(points.values()), zorder=3 + (name == OURS), **style)
        axes.set_title(f"{measure}, {unit}\n{job}", loc="left", fontsize=9, color="#555555")
        axes.set(xticks=[row.workers for row in shown], xlabel="workers")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.spines[["top", "right"]].set_visible(False)
