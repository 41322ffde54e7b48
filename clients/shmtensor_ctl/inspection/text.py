"""A report for the terminal."""

import sys
from collections.abc import Iterator, Sequence

from shmtensor._os.terminal import printable, shortened
from shmtensor_ctl import output
from shmtensor_ctl.inspection import cells
from shmtensor_ctl.inspection.report import Node, Report
from shmtensor_ctl.tables import Table

_BAR = 10
_MAX_CELL = 400


def show(report: Report, depth: int | None) -> None:
    """Print the report, with `depth` levels of its tree, or all of them."""
    _section("", cells.summary(report))
    _section("Metadata", cells.metadata(report))
    _section("Memory", cells.memory(report))
    for title, root in (("Tree", report.tree), ("Constants", report.constants)):
        if root:
            rows = _rows(report, cells.top_level(root), 0, depth)
            _section(title, Table(cells.NODE_HEADERS, list(rows)))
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
    """A row for each node, followed by the rows of its children, indented."""
    for node in nodes:
        name = "  " * level + cells.name(node)
        yield name, cells.size(node), _bar(node.nbytes, report), *cells.details(node)
        if level + 1 != depth:
            yield from _rows(report, node.children, level + 1, depth)


def _bar(nbytes: int, report: Report) -> str:
    """A bar as long as these bytes' share of the whole, to an eighth of a character."""
    full, eighths = divmod(round(8 * _BAR * nbytes / max(report.nbytes, 1)), 8)
    if "utf" not in sys.stdout.encoding.lower():
        return "#" * full
    return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()


def _section(title: str, table: Table) -> None:
    """Print a table, indented under its title. One with no rows is left out."""
    if not table.rows:
        return
    if title:
        print(f"\n{title}")
    rows = [[shortened(str(cell), _MAX_CELL) for cell in row] for row in table.rows]
    output.show(Table(table.headers, rows, overflow="spill", indent="  " if title else ""))
