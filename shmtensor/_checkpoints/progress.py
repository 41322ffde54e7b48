"""How far a load has come, as a bar on stderr or as calls to the user's function."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Self

from shmtensor._checkpoints.options import Progress

if TYPE_CHECKING:
    import rich.progress

_LONG = 0.5  # seconds before the bar appears, since for a shorter load it would only flicker


class Meter:
    """Counts the bytes loaded, and reports them.

    Use it as a context manager, which stops the bar at the end. Add every tensor's size to `total`
    before the first call to `advance`, which any thread may make.
    """

    def __init__(self, label: str, progress: Progress) -> None:
        self.total = 0
        self._done = 0
        self._label = label
        self._lock = threading.Lock()
        self._callback = progress if callable(progress) else None
        self._bar: rich.progress.Progress | None = None
        self._show_at = time.monotonic() if progress is True else float("inf")
        if progress is None and sys.stderr and sys.stderr.isatty():
            self._show_at = time.monotonic() + _LONG

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            if self._callback:
                self._callback(self._done, self.total)
            elif time.monotonic() >= self._show_at:
                self._bar = self._bar or self._start_bar()
                self._bar.update(self._bar.task_ids[0], completed=self._done)

    def _start_bar(self) -> "rich.progress.Progress":
        # Imported here because Rich is slow to import, and most loads show no bar.
        from rich import console, progress

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task(self._label, total=self.total)
        bar.start()
        return bar

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
