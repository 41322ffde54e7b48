"""The table printer, which every command uses.

The columns are aligned here and not by Rich's `Table`, which takes about a millisecond for each
row. A listing or a model's tree can have ten thousand rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.text import Text

from shmtensor._os.terminal import printable

_GAP = "  "
_NUMERIC = ">"
_NARROWEST = 2  # the width of one Chinese character
# With "spill", a column is padded to at most this width, so that one long name does not widen
# every row.
_MAX_PADDING = 90

Row = dict[str, object]  # each cell under its column's header


@dataclass(frozen=True)
class Cell:
    """A value to print in a Rich style, such as "yellow"."""

    value: object
    style: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of values, which `output.show` or any Rich console can print.

    A header that starts with '>' is for a column of numbers, which is aligned to the right and is
    never narrowed. A table with no headers has two columns: a label and a value. None prints as
    '-'. `overflow` says what happens when the rows are wider than the terminal:

    - "fold": the widest columns are narrowed, and a long cell goes on over several lines.
    - "cut": the same, but a long cell is cut short, so that each row takes exactly one line.
    - "spill": nothing is narrowed, which keeps a tree's indentation.
    """

    headers: Sequence[str] | None
    rows: Sequence[Sequence[object]]
    overflow: Literal["fold", "cut", "spill"] = "fold"
    indent: str = ""

    @classmethod
    def of(cls, rows: Sequence[Row], overflow: Literal["fold", "cut"] = "fold") -> Self:
        """A table of one or more rows that all have the same keys, which are its headers."""
        return cls(list(rows[0]), [list(row.values()) for row in rows], overflow)

    @property
    def titles(self) -> list[str]:
        """The headers as they are printed."""
        return [header.removeprefix(_NUMERIC) for header in self.headers or ()]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        return [header.startswith(_NUMERIC) for header in self.headers or ("", "")]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        rows = list(self.rows)
        if self.headers:
            rows.insert(0, [Cell(title, "bold") for title in self.titles])
        texts = [[_text(value) for value in row] for row in rows]
        widths = self._widths(texts, options.max_width)
        numeric = self.numeric
        for row, row_texts in zip(rows, texts, strict=True):
            styles = [value.style if isinstance(value, Cell) else "" for value in row]
            fitted = [self._fit(console, *pair) for pair in zip(row_texts, widths, strict=True)]
            for line in itertools.zip_longest(*fitted, fillvalue=""):
                cells = map(_pad, line, widths, numeric)
                yield from Segment.simplify(self._line(console, cells, styles))

    def _widths(self, texts: list[list[str]], screen_width: int) -> list[int]:
        """The width of each column: that of its longest cell, or less if there is no room."""
        widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
        if self.overflow == "spill":
            return [min(width, _MAX_PADDING) for width in widths]
        room = screen_width - len(self.indent) - len(_GAP) * (len(widths) - 1)
        flexible = [column for column, is_numeric in enumerate(self.numeric) if not is_numeric]
        for column in flexible:  # so that the loop below is short, however long a cell is
            widths[column] = min(widths[column], max(room, _NARROWEST))
        while flexible and sum(widths) > room:
            widest = max(flexible, key=widths.__getitem__)
            if widths[widest] <= _NARROWEST:
                break
            widths[widest] -= 1
        return widths

    def _fit(self, console: Console, text: str, width: int) -> list[str]:
        """The lines that a cell takes in a column of this width."""
        if self.overflow == "spill" or cell_len(text) <= width:
            return [text]
        if self.overflow == "fold":
            return [line.plain.rstrip() for line in Text(text).wrap(console, width)]
        short = Text(text)
        short.truncate(width, overflow="ellipsis")
        return [short.plain]

    def _line(self, console: Console, cells: Iterator[str], styles: list[str]) -> Iterator[Segment]:
        for column, (cell, style) in enumerate(zip(cells, styles, strict=True)):
            yield Segment(_GAP if column else self.indent)
            yield Segment(cell, console.get_style(style) if style else None)
        yield Segment.line()


def _text(value: object) -> str:
    """A cell's text, in which nothing can act as a terminal's escape sequence."""
    if isinstance(value, Cell):
        value = value.value
    text = "-" if value is None else str(value)
    return text if text.isprintable() else printable(text)


def _pad(text: str, width: int, to_the_right: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if to_the_right else text + padding
