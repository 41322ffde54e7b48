"""A report as one page of plain HTML, with no script and nothing to fetch."""

import html
import os
from collections.abc import Iterable
from pathlib import Path

from shmtensor import CheckpointError
from shmtensor._os.terminal import printable
from shmtensor._units import format_size
from shmtensor_ctl.inspection import cells
from shmtensor_ctl.inspection.report import Node, Report
from shmtensor_ctl.tables import Table

_PICTURE_LEVELS = 5
# Nodes with less than this share of all the bytes are too thin to draw, and are merged into one
# box.
_THINNEST = 0.002
_OPEN_LEVELS = 2

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bar: #4b8fd6 }
body { font: 14px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 90em; padding: 0 1em }
h1 { font-size: 1.4em; overflow-wrap: anywhere }
h2 { font-size: 1.1em; margin-top: 1.8em }
table { border-collapse: collapse }
td, th { padding: .1em 1.5em .1em 0; text-align: left; vertical-align: top }
td + td { overflow-wrap: anywhere }
th, .head { font-size: 12px; font-weight: 600; opacity: .7 }
.number { text-align: right; white-space: nowrap }
pre { background: #8881; overflow: auto; padding: 1em }
summary { cursor: pointer }
.boxes { display: flex; min-width: 0 }
.box { flex-basis: 0; min-width: 0 }
.label { background: hsl(var(--hue) 55% 55% / .45); box-shadow: inset -1px -1px Canvas;
  font-size: 12px; height: 2.2em; line-height: 2.2em; overflow: hidden; text-indent: .4em;
  white-space: nowrap }
.label:hover { background: hsl(var(--hue) 55% 55% / .8) }
.row { border-bottom: 1px solid var(--line); display: grid; gap: 1em; overflow-wrap: anywhere;
  grid-template-columns: 2fr 80px 80px 100px 140px 140px 1fr }
.row > :first-child { padding-left: calc(var(--level, 0) * 1.2em + 1em) }
summary.row > :first-child::before { content: "\\25B8"; margin-left: -1em; float: left }
[open] > summary.row > :first-child::before { content: "\\25BE" }
.bar { align-self: center; background: var(--bar); height: .7em }
"""


def write(report: Report, path: Path) -> None:
    """Save the page, unless that would overwrite a file of the checkpoint."""
    if any(os.path.exists(path) and path.samefile(file.name) for file in report.files):
        raise CheckpointError(
            f"cannot write {path}: it is the checkpoint itself; name another file"
        )
    try:
        path.write_text(render(report), encoding="utf-8")
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}; name another file") from None


def render(report: Report) -> str:
    """The whole page. A section with nothing in it is left out."""
    roots = [*cells.top_level(report.tree), *filter(None, [report.constants])]
    sections = {
        "Where the bytes are": _picture(report, roots),
        "Memory": _table(cells.memory(report)),
        "Tree": _tree(report, report.tree),
        "Constants": _tree(report, report.constants) if report.constants else "",
        "Metadata": _table(cells.metadata(report)),
        "Files": _table(cells.files(report.files)),
        "Archive": _table(cells.files(report.archive)),
        "Code": _texts(report.code),
        "Extra files": _texts(report.extra_files),
    }
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width">',
            f"<title>{_text(report.source)}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{_text(report.source)}</h1>{_table(cells.summary(report))}",
            *(f"<h2>{title}</h2>\n{body}" for title, body in sections.items() if body),
            "</body></html>\n",
        ]
    )


def _text(text: str) -> str:
    """Escape text for HTML. Every string from a file or an entry must pass through here."""
    return html.escape(printable(text))


def _table(table: Table) -> str:
    """The table as HTML, or nothing if it has no rows."""
    if not table.rows:
        return ""
    styles = [' class="number"' if is_numeric else "" for is_numeric in table.numeric]

    def line(tag: str, values: Iterable[object]) -> str:
        pairs = zip(styles, values, strict=True)
        inside = "".join(f"<{tag}{style}>{_text(str(value))}</{tag}>" for style, value in pairs)
        return f"<tr>{inside}</tr>\n"

    head = line("th", table.titles) if table.headers else ""
    body = "".join(line("td", row) for row in table.rows)
    return f"<table>{head}{body}</table>"


def _texts(texts: dict[str, str]) -> str:
    """Files of text, each in a block that can be folded."""

    def lines(text: str) -> str:
        return "\n".join(_text(line.expandtabs()) for line in text.splitlines())

    return "\n".join(
        f"<details open><summary>{_text(name)}</summary><pre>{lines(text)}</pre></details>"
        for name, text in texts.items()
    )


def _picture(report: Report, roots: list[Node]) -> str:
    """An icicle chart: each box is as wide as its bytes, and lies under its parent."""

    def boxes(nodes: list[Node], path: str, level: int, hue: int) -> str:
        wide = [node for node in nodes if node.nbytes > report.nbytes * _THINNEST]
        if not wide or level == _PICTURE_LEVELS:
            return ""
        rest = sum(node.nbytes for node in nodes) - sum(node.nbytes for node in wide)
        if rest:
            wide.append(Node(f"({len(nodes) - len(wide)} more)", rest))
        parts = []
        for index, node in enumerate(wide):
            own_hue = (hue + index * 47 // max(level, 1)) % 360
            size = f"{format_size(node.nbytes)}, {cells.share(node.nbytes, report)}"
            below = boxes(node.children, f"{path}{node.name}.".lstrip("."), level + 1, own_hue)
            parts.append(
                f'<div class="box" style="flex-grow: {node.nbytes}; --hue: {own_hue}">'
                f'<div class="label" title="{_text(path + node.name)}: {size}">'
                f"{_text(node.name)} <small>{size}</small></div>"
                f"{below}</div>"
            )
        return f'<div class="boxes">{"".join(parts)}</div>\n'

    return boxes(roots, "", 0, 210) or "<p>No part is large enough to draw.</p>"


def _tree(report: Report, root: Node) -> str:
    """The tree as nested <details> elements, which a browser folds with no script."""

    def row(node: Node, level: int) -> str:
        spans = (
            f'<span style="--level: {level}">{_text(cells.name(node))}</span>'
            f'<span class="number">{cells.size(node)}</span>'
            f'<span class="bar" style="width: {cells.share(node.nbytes, report)}"></span>'
            + "".join(f"<span>{_text(cell)}</span>" for cell in cells.details(node))
        )
        if not node.children:
            return f'<div class="row">{spans}</div>\n'
        inside = "".join(row(child, level + 1) for child in node.children)
        state = " open" if level < _OPEN_LEVELS else ""
        return f'<details{state}><summary class="row">{spans}</summary>\n{inside}</details>\n'

    head = "".join(
        f'<span class="number">{name[1:]}</span>' if name[:1] == ">" else f"<span>{name}</span>"
        for name in cells.NODE_HEADERS
    )
    rows = "".join(row(node, 0) for node in cells.top_level(root))
    return f'<div class="row head">{head}</div>\n{rows}'
