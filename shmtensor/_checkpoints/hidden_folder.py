"""A private folder beside an export's destination, which does not outlast the exporter.

If the exporter is killed, its janitor (see `renaming`) removes the folder. If both die, as in a
power cut, the next export there does: the two hold a lock in the folder for as long as they live.
"""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from shmtensor._checkpoints import renaming

_PREFIX = ".shmtensor-export-"


class HiddenFolder(contextlib.ExitStack):
    """It is made in `home` only once `path` is asked for, and removed when the block ends."""

    def __init__(self, home: Path) -> None:
        super().__init__()
        self._home = home
        self._janitor: subprocess.Popen[bytes] | None = None

    @cached_property
    def path(self) -> Path:
        """Where to put files. It has a new folder's usual mode, inside one that is private."""
        outer, lock = _make_locked(self._home)
        self.callback(shutil.rmtree, outer, ignore_errors=True)
        self.callback(os.close, lock)
        with contextlib.suppress(OSError):  # a limit on processes is no reason to lose a save
            self._janitor = self.enter_context(_janitor(outer, lock))
        (outer / "new").mkdir()
        return outer / "new"

    def move(self, folder: Path, names: list[str], stale: list[str]) -> None:
        """Move the files to `folder`. Once begun, that is finished even if we are interrupted."""
        moves = renaming.Moves(str(self.path), str(folder), names, stale)
        self._tell(json.dumps(moves))
        try:
            renaming.perform(moves)
        except BaseException:
            self._tell("stopped")
            if self._janitor:
                self._janitor.wait()
            raise

    def _tell(self, line: str) -> None:
        if self._janitor and self._janitor.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._janitor.stdin.write(f"{line}\n".encode())


@contextlib.contextmanager
def _janitor(outer: Path, lock: int) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [sys.executable, "-I", "-S", renaming.__file__, outer, str(lock)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[lock],
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _open_lock(outer: Path) -> int:
    return os.open(outer / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _make_locked(home: Path) -> tuple[Path, int]:
    """A new folder, and its lock. Another export's sweep may take one before it is locked."""
    while True:
        outer = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
        try:
            lock = _open_lock(outer)
        except FileNotFoundError:
            continue
        with contextlib.suppress(OSError):  # where nothing can be locked, nothing is swept
            fcntl.flock(lock, fcntl.LOCK_EX)
        if (outer / "lock").exists():
            return outer, lock
        os.close(lock)


def sweep(home: Path) -> None:
    """Remove the hidden folders of this user's exports that have died."""
    for outer in home.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if outer.is_symlink() or outer.stat().st_uid != os.geteuid():
                continue
            lock = _open_lock(outer)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(outer)
