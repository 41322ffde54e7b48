"""The table printer, on screens of several widths."""

import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from shmtensor_ctl.tables import Cell, Table

HEADERS = ["NAME", ">SIZE", "NOTE"]
ROWS = [["模型", 5, None], ["a-long-name-with-no-spaces", 123456, "one two three four five"]]


def printed(table, width, **options):
    console = Console(file=io.StringIO(), width=width, **options)
    console.print(table, crop=False)
    return [line.rstrip() for line in console.file.getvalue().splitlines()]


def test_columns_line_up_by_their_width_on_the_screen():
    assert printed(Table(HEADERS, ROWS), 100) == [
        "NAME                          SIZE  NOTE",
        "模型                             5  -",
        "a-long-name-with-no-spaces  123456  one two three four five",
    ]


def test_folding_loses_nothing():
    assert printed(Table(HEADERS, ROWS), 36)[2:] == [
        "a-long-name-w  123456  one two three",
        "ith-no-spaces          four five",
    ]


def test_cutting_keeps_each_row_on_one_line():
    assert printed(Table(HEADERS, ROWS, "cut"), 36)[2:] == ["a-long-name-…  123456  one two thre…"]


def test_spilling_ignores_the_screen_and_one_long_cell_does_not_widen_the_rest():
    table = Table(None, [["  short", "a"], ["x" * 200, "b"]], "spill", indent=" ")
    assert printed(table, 20) == [f" {'  short':90}  a", f" {'x' * 200}  b"]


@pytest.mark.parametrize("overflow", ["fold", "cut"])
def test_any_width_works_and_numbers_stay_whole(overflow):
    for width in range(1, 70):
        lines = printed(Table(HEADERS, ROWS, overflow), width)
        assert max(map(cell_len, lines)) <= max(width, 14)
        assert any("123456" in line for line in lines)


def test_only_our_own_styles_reach_the_terminal():
    table = Table(None, [["[red]\x1b[2J", Cell("\x1b[2J", "green")]])
    lines = printed(table, 80, force_terminal=True, color_system="standard", no_color=False)
    assert lines == ["[red]\\x1b[2J  \x1b[32m\\x1b[2J\x1b[0m"]
