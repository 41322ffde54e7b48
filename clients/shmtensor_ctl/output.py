"""Tables, JSON and text for the terminal.

Names, labels and metadata come from other processes. They are always printed as plain text, so that
they cannot act as Rich markup or as a terminal's escape sequences.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from shmtensor import Entry
from shmtensor._os.accounts import user_name
from shmtensor._os.terminal import printable

_PIPE_WIDTH = 100_000  # so wide that no row wraps in a pipe, where grep needs whole lines
_MOST_RICH_ROWS = 500  # Rich takes about a millisecond for each

Row = dict[str, object]


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: bytes become hex, and NaN and the infinities become null."""
    lenient = json.dumps(value, default=bytes.hex)
    strict = json.loads(lenient, parse_constant=lambda _: None)
    return json.dumps(strict, indent=indent, ensure_ascii=indent is not None)


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def table(rows: Sequence[Row], *, one_line: bool = False) -> Table:
    """The rows' keys are the headers. With `one_line`, long cells are cut short, not folded."""
    return _table(list(rows[0]), (list(row.values()) for row in rows), one_line)


def print_rows(rows: Sequence[Row]) -> None:
    """Print a `table`. A very long one is not fitted to the terminal's width."""
    if len(rows) <= _MOST_RICH_ROWS:
        show(table(rows))
        return
    columns = []
    for header in rows[0]:
        cells = [header.lstrip(">"), *(_text(row[header]) for row in rows)]
        width = max(map(len, cells))
        pad = str.rjust if header.startswith(">") else str.ljust
        columns.append([pad(cell, width) for cell in cells])
    print("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print a table. Without `headers`, it has two columns: a label and a value."""
    show(_table(headers, rows, one_line=False))


def _table(
    headers: Sequence[str] | None, rows: Iterable[Sequence[object]], one_line: bool
) -> Table:
    """A header that starts with '>' is for a column of numbers."""
    made = Table(box=None, pad_edge=False, show_header=headers is not None, header_style="bold")
    for header in headers or ("", ""):
        numeric = header.startswith(">")
        made.add_column(
            header.lstrip(">"),
            justify="right" if numeric else "left",
            overflow="ellipsis" if one_line else "fold",
            no_wrap=numeric,
        )
    for row in rows:
        made.add_row(*(_cell(value, one_line) for value in row))
    return made


def _text(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else printable(text)


def _cell(value: object, one_line: bool) -> Text:
    text = Text(_text(value), no_wrap=one_line or None)
    if isinstance(value, Text):
        text.stylize(value.style)
    return text


def show(view: RenderableType) -> None:
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(view)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def is_mine(entry: Entry) -> bool:
    return entry.owner in (user_name(os.geteuid()), str(os.geteuid()))


def duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def ago(moment: float) -> str:
    return f"{duration(time.time() - moment)} ago"
