"""`shmtensor-ctl top`: a screen of who holds the memory, drawn again at each interval."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from pathlib import Path

import rich.table
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from shmtensor import Client, DaemonUnavailableError
from shmtensor._os.terminal import printable
from shmtensor._units import format_size
from shmtensor_ctl import reports, weights
from shmtensor_ctl.output import ago, is_mine
from shmtensor_ctl.tables import Cell, Row, Table
from shmtensor_ctl.usage import Usage, saved

# The lines that are not rows of a table: the summary, the two tables' headers, the blank lines
# between them, and "q quits".
_FIXED_LINES = 10
_TROUBLE = "yellow"


def watch(client: Client, interval: float) -> None:
    """Draw frames until the user quits. While the daemon is away, say so and keep trying."""
    console = Console()
    path = client.address
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keyboard() as wait_for_key,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            view: RenderableType
            try:
                client.connection.open(patience=0)
                view = frame(Usage.of(client), path, console.height)
            except DaemonUnavailableError as error:
                view = Text(f"Waiting: {printable(str(error))}", _TROUBLE)
            live.update(Group(view, "", Text("q quits", "dim")), refresh=True)
            if wait_for_key(interval).lower() == b"q":
                return


def frame(usage: Usage, path: Path, height: int = sys.maxsize) -> RenderableType:
    """One screen of the view, at most `height` lines tall.

    Rows that waste memory (retired versions, and holders with dirtied pages) are sorted first, so
    that they are still shown when a short terminal cuts the tables.
    """
    with_owner = not all(map(is_mine, usage.entries))
    versions = _versions(usage, with_owner)
    holders = _holders(usage, with_owner)
    processes = weights.rows(usage.processes)
    room = max(height - _FIXED_LINES, 4)
    for_processes = min(len(processes), max(room // 3, room - 2 - len(versions) - len(holders), 2))
    if processes:
        room = max(room - for_processes - 2, 4)  # with its header, and the blank line above that
    # Each of the other tables gets half of the room, and whatever the other does not need.
    for_versions = min(len(versions), max(room // 2, room - len(holders)))
    parts = [_summary(usage, path)]
    tables = [(versions, for_versions), (holders, room - for_versions), (processes, for_processes)]
    for rows, limit in tables:
        if rows:
            shown = rows if len(rows) <= limit else rows[: limit - 1]
            parts += ["", Table.of(shown, overflow="cut")]
            if len(shown) < len(rows):
                parts.append(Text(f"and {len(rows) - len(shown)} more", "dim"))
    return Group(*parts)


def _summary(usage: Usage, path: Path) -> RenderableType:
    """The lines above the tables: the daemon, its memory, and the totals."""
    stats = usage.stats
    on_gpus = dict(stats.bytes_by_device)
    on_host = on_gpus.pop("cpu", 0)
    memory = rich.table.Table.grid(padding=(0, 1))
    memory.add_row(
        f"memory {format_size(on_host)} of {format_size(stats.max_bytes)}",
        ProgressBar(stats.max_bytes, on_host, width=24, complete_style="green"),
        reports.devices(on_gpus),
    )
    title = Text.assemble(
        (printable(str(path)), "bold"),
        f"  pid {stats.pid}  entries {stats.num_entries}  leases {stats.num_leases}",
        f"  clients {stats.num_connections}",
        ("" if stats.ready else "  preloading", _TROUBLE),
        no_wrap=True,
    )
    totals = Text.assemble(
        (f"saved {format_size(usage.total_saved)}", "green"),
        (f"  retired {format_size(stats.retired_bytes)}", _TROUBLE if stats.retired_bytes else ""),
        (f"  dirtied {format_size(usage.total_dirtied)}", _TROUBLE if usage.total_dirtied else ""),
        f"  pending {format_size(stats.pending_bytes)}",
        f"  disk {format_size(stats.disk_bytes)}" if stats.disk_bytes else "",
        no_wrap=True,
    )
    basis = Text(
        "saved: against a private copy in each holder (mmap of a file would save it too)", "dim"
    )
    return Group(title, memory, totals, basis)


def _versions(usage: Usage, with_owner: bool) -> list[Row]:
    """A row for each version: the retired ones first, and then by size."""
    with_contents = any(map(reports.contents, usage.entries))
    return [
        reports.identity(entry, with_owner)
        | {
            "STATE": _state(entry.state),
            ">SIZE": format_size(entry.nbytes),
            ">HOLDERS": len(entry.holders),
            ">SAVED": format_size(saved(entry)),
            "USED": reports.last_used(entry),
        }
        | ({"CONTENTS": reports.contents(entry)} if with_contents else {})
        for entry in sorted(usage.entries, key=lambda e: (e.state != "retired", -e.nbytes))
    ]


def _holders(usage: Usage, with_owner: bool) -> list[Row]:
    """A row for each holder of each version: of retired ones first, then by pages dirtied."""
    held = [(e, holder, usage.dirtied(e, holder)) for e in usage.entries for holder in e.holders]
    held.sort(key=lambda each: (each[0].state != "retired", -(each[2] or 0)))
    return [
        reports.identity(entry, with_owner)
        | {
            "STATE": _state(entry.state),
            ">PID": holder.pid,
            ">DIRTIED": _dirtied(dirtied),
            ">SINCE": ago(holder.since),
            "HELD BY": reports.process(holder),
        }
        for entry, holder, dirtied in held
    ]


def _state(state: str) -> Cell:
    return Cell(state, _TROUBLE if state == "retired" else "")


def _dirtied(nbytes: int | None) -> Cell:
    if nbytes is None:
        return Cell("unknown", "dim")
    return Cell(format_size(nbytes), _TROUBLE if nbytes else "")


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bytes]]:
    """Gives a function that waits up to some seconds for a key press, and returns the key.

    Meanwhile the terminal is set to pass each key on without Enter, and not to echo it.
    """

    def wait_for_key(seconds: float) -> bytes:
        if not os.isatty(0):
            time.sleep(seconds)
        elif select.select([0], [], [], seconds)[0]:
            return os.read(0, 1) or b"q"  # the terminal has hung up
        return b""

    with contextlib.ExitStack() as stack:
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
        yield wait_for_key
