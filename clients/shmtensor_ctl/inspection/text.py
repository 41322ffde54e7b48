"""A report for the terminal."""

import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from shmtensor._os.terminal import printable
from shmtensor_ctl.inspection import cells
from shmtensor_ctl.inspection.report import Node, Report

_BAR = 10
# A column is padded to at most this width, so that one long name does not widen every row.
_MAX_PADDING = 90
_MAX_CELL = 400


def show(report: Report, depth: int | None) -> None:
    _section("", cells.summary(report))
    _section("Metadata", cells.metadata(report))
    _section("Memory", cells.memory(report))
    for title, root in (("Tree", report.tree), ("Constants", report.constants)):
        if root:
            rows = _rows(report, cells.top_level(root), 0, depth)
            _section(title, (cells.NODE_HEADERS, list(rows)))
    _section("Files", cells.files(report.files if len(report.files) > 1 else []))
    _section("Archive", cells.files(report.archive))
    for title, texts in (("Code", report.code), ("Extra file", report.extra_files)):
        for name, text in texts.items():
            print(f"\n{title}: {printable(name)}")
            for line in text.rstrip().replace("\r\n", "\n").split("\n"):
                print(f"  {printable(line.expandtabs())}")


def _rows(
    report: Report, nodes: list[Node], level: int, depth: int | None
) -> Iterator[Sequence[str]]:
    for node in nodes:
        name = "  " * level + cells.name(node)
        yield name, cells.size(node), _bar(node.nbytes, report), *cells.details(node)
        if level + 1 != depth:
            yield from _rows(report, node.children, level + 1, depth)


def _bar(nbytes: int, report: Report) -> str:
    full, eighths = divmod(round(8 * _BAR * nbytes / max(report.nbytes, 1)), 8)
    if "utf" not in sys.stdout.encoding.lower():
        return "#" * full
    return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()


def _section(title: str, table: cells.Table) -> None:
    """Print a table under a title.

    The columns are aligned by hand, because a Rich table takes seconds to lay out ten thousand
    rows, and wraps long lines, which spoils the tree's indentation.
    """
    headers, rows = table
    if not rows:
        return
    numeric = [header.startswith(">") for header in headers or ("", "")]
    lines = [[header.lstrip(">") for header in headers]] if headers else []
    lines += [[_cell(cell) for cell in row] for row in rows]
    widths = [min(max(map(cell_len, column)), _MAX_PADDING) for column in zip(*lines, strict=True)]
    if title:
        print(f"\n{title}")
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        padded = zip(line, gaps, numeric, strict=True)
        text = "  ".join(gap + cell if right else cell + gap for cell, gap, right in padded)
        print(("  " if title else "") + text.rstrip())


def _cell(text: str) -> str:
    return printable(text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 3] + "...")
