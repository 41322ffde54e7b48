"""Printing. Names, labels and metadata come from other processes, so they are only ever text."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_PIPE_WIDTH = 100_000  # never wrap for grep


def printable(text: str) -> str:
    """Escape what a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: bytes become hex, and NaN and the infinities become null."""
    lenient = json.dumps(value, default=bytes.hex)
    strict = json.loads(lenient, parse_constant=lambda _: None)
    return json.dumps(strict, indent=indent, ensure_ascii=indent is not None)


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with '>' is for a column of numbers. With None, rows are pairs."""
    table = Table(box=None, pad_edge=False, show_header=headers is not None, header_style="bold")
    for header in headers or ("", ""):
        numeric = header.startswith(">")
        justify = "right" if numeric else "left"
        table.add_column(header.lstrip(">"), justify=justify, overflow="fold", no_wrap=numeric)  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text(printable("-" if cell is None else str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def ago(moment: float) -> str:
    return f"{duration(time.time() - moment)} ago"
