"""The results as Markdown."""

import os
import platform
import statistics
from collections.abc import Iterable, Sequence

import psutil

from benchmarks.measure import with_spread
from benchmarks.peers.jobs import Scale
from benchmarks.peers.results import TOTAL, Row, in_short
from benchmarks.peers.roster import OURS, ROSTER, version_of
from shmtensor._units import format_size

TIE = 0.05

_HEADINGS = {
    "bytes": "Large tensors",
    "tensors": "Many tensors",
    "entries": "Many entries",
    "model": "A converted model",
    "workers": "Memory and workers",
}

_METHOD = """\
- **Times** are medians of {scale.min_rounds} to {scale.max_rounds} turns after a warm-up, for \
the whole job. A slow contestant may have fewer, above all if it is far behind another peer. \
A ratio is the median over the turns that both took. In a turn, one contestant \
publishes, one running worker gets and reads, and the data is deleted. Deleting, and carrying a \
message to the worker, are not timed. The garbage collector is on, with the objects from \
start-up frozen.
- **First read** touches each 4 KiB page once. Ray and Vineyard reuse a store that the worker \
keeps mapped, so after the warm-up their reads need few page faults or none. The **new worker** \
row is the median over workers that have not mapped the data before; there the contestants run \
one after another.
- **First forward pass** binds the weights to a model built on the meta device, with the same \
code for all, and runs 8 tokens on one thread. The conversion to bf16 is not timed.
- **Total memory** is the anonymous memory, shared memory, mapped data files and page tables of \
the publisher, the server's processes and the workers, once each worker has read every page. A \
shared page counts once. Libraries' code, the publisher's source tensors and the kernel's other \
memory are left out. **Added** is the growth since the same processes were idle. These are \
single readings.
- **safetensors** maps a file that it has just written. Whether such a file gets huge pages \
depends on the filesystem and on how it came into the page cache; with them, its page tables are \
smaller.
- **Values are checked** against the publisher's: all of them in the warm-up, and one in each \
page after each of the other gets. The model's logits are checked against those of a private \
load."""


def render(rows: Sequence[Row], names: Sequence[str], scale: Scale) -> str:
    titles = [ROSTER[name].title for name in names]
    reasons = list(dict.fromkeys(c for r in rows for c in r.cells.values() if isinstance(c, str)))
    parts = [
        "# shmtensor beside its peers",
        _machine(names),
        "Less is better in every cell, and the least is in bold. The ratio is the best peer's "
        f"figure over shmtensor's: above 1 shmtensor wins, and within {TIE:.0%} of 1 is a tie.",
        "## Where shmtensor loses",
        _losses(rows),
    ]
    for group, heading in _HEADINGS.items():
        if lines := [_line(row, names, reasons) for row in rows if row.group == group]:
            parts += [f"## {heading}", _table(["Job", "Measure", *titles, "Ratio"], lines)]
    if reasons:
        notes = [f"{number}. {reason}" for number, reason in enumerate(reasons, 1)]
        parts += ["## Cells with no figure", "\n".join(notes)]
    if growth := _growth(rows, names):
        parts += [
            "## Growth at ten times the size",
            "The figure at ten times the size, over that at the usual size. "
            "Above 10, in bold, the cost grew faster than the job.",
            _table(["Usual job", "Measure", *titles], growth),
        ]
    calls = [[ROSTER[name].title, ROSTER[name].publish, ROSTER[name].get] for name in names]
    parts += [
        "## What a cell includes",
        _table(["Contestant", "Publish", "Get"], calls),
        _METHOD.format(scale=scale),
    ]
    return "\n\n".join(parts) + "\n"


def _machine(names: Sequence[str]) -> str:
    used = dict.fromkeys(["torch", *(ROSTER[name].distributions[0] for name in names)])
    versions = ", ".join(f"{each} {version_of(each)}" for each in used if version_of(each))
    return (
        f"Measured on {len(os.sched_getaffinity(0))} {platform.machine()} cores and "
        f"{format_size(psutil.virtual_memory().total)}, with Linux "
        f"{'.'.join(platform.release().split('.')[:2])}, Python {platform.python_version()}, "
        f"{versions}."
    )


def _losses(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        figures = row.figures()
        best = row.best_peer()
        if isinstance(reason := row.cells.get(OURS), str):
            lines.append([row.job, row.label, reason, "", ""])
        elif best and statistics.median(best[1]) < 1 - TIE:
            winner = f"{ROSTER[best[0]].title}, {row.format(figures[best[0]])}"
            ratio = with_spread(best[1])
            lines.append([row.job, row.label, row.format(figures[OURS]), winner, ratio])
    if not lines:
        return "In no row of this run."
    return _table(["Job", "Measure", "shmtensor", "Best peer", "Ratio"], lines)


def _line(row: Row, names: Sequence[str], reasons: list[str]) -> list[str]:
    least = min(row.figures().values(), default=0)
    cells = []
    for name in names:
        if isinstance(cell := row.cells[name], str):
            cells.append(f"{in_short(cell)} ({reasons.index(cell) + 1})")
        else:
            cells.append(f"**{row.describe(name)}**" if cell == least else row.describe(name))
    verdict = ""
    if best := row.best_peer():
        ratio = statistics.median(best[1])
        word = "**loss**" if ratio < 1 - TIE else "win" if ratio > 1 + TIE else "tie"
        verdict = f"{with_spread(best[1])}, {word} against {ROSTER[best[0]].title}"
    return [row.job, row.label, *cells, verdict]


def _growth(rows: Sequence[Row], names: Sequence[str]) -> list[list[str]]:
    tenfold = {(row.group, row.label): row.figures() for row in rows if row.tenfold}
    most_workers = max(row.workers for row in rows)
    lines = []
    for row in rows:
        large = tenfold.get((row.group, row.label))
        usual = row.figures()
        if large is None or row.tenfold or row.workers not in (0, 1, most_workers):
            continue
        if row.measure != TOTAL:  # which is mostly interpreters at the usual size
            factors = {name: large[name] / usual[name] for name in large if usual.get(name, 0) > 0}
            lines.append([row.job, row.label, *(_factor(factors.get(name)) for name in names)])
    return lines


def _factor(factor: float | None) -> str:
    if factor is None:
        return "-"
    return f"**{factor:.1f}**" if round(factor, 1) > 10 else f"{factor:.1f}"


def _table(heads: list[str], lines: Iterable[list[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in [heads, *lines])
    return "\n".join([head, "|---" * len(heads) + "|", *body])
