"""Write files so that a crash leaves no part of one, no hidden copy, and no mix of two exports.

A file has no name while it is written (`O_TMPFILE`), so the kernel frees it if we die. It passes
through a hidden folder only because a link cannot replace a file. Where the file system has no
such files, it is written in that folder from the start.
"""

import contextlib
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from shmtensor._checkpoints import access
from shmtensor._checkpoints.destinations import ExportTarget, sign
from shmtensor._checkpoints.hidden_folder import HiddenFolder, sweep
from shmtensor._os import linux

# What writes each file, by its name. Files get their names in this order, so an index goes last.
Writers = dict[str, Callable[[BinaryIO], object]]

_DESCRIPTORS = Path("/proc/self/fd")


def install(destination: ExportTarget, writers: Writers, entry: str) -> None:
    """Write every file of the entry out of sight, and only then give them their names."""
    folder = destination.folder.absolute()
    home = folder if os.path.lexists(folder) else folder.parent  # a new folder appears whole
    home.mkdir(parents=True, exist_ok=True)
    sweep(home)
    earlier = [folder / name for name in destination.predecessors]
    # A file with no name must stay open, and there may be more shards than descriptors.
    most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
    with HiddenFolder(home) as hidden, contextlib.ExitStack() as stack:
        unnamed: list[tuple[str, int, access.Access | None]] = []
        for name, write in writers.items():
            allowed = access.common([folder / name, *earlier])
            mode = 0o600 if allowed else 0o666
            fd = _open_unnamed(home, mode) if len(unnamed) < most_open else None
            if fd is not None:
                stack.callback(os.close, fd)
                _fill(fd, write, entry)
                unnamed.append((name, fd, allowed))
                continue
            fd = os.open(hidden.path / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            try:
                _fill(fd, write, entry)
                _grant(fd, allowed)
            finally:
                os.close(fd)
        for name, fd, allowed in unnamed:
            # Python follows the link only if it is given a `dir_fd`, which is otherwise unused.
            os.link(_DESCRIPTORS / str(fd), hidden.path / name, src_dir_fd=fd)
            _grant(fd, allowed)
        _sync(hidden.path)
        hidden.move(folder, list(writers), destination.stale)
    _sync(home)


def _open_unnamed(home: Path, mode: int) -> int | None:
    """None if that cannot be done here. Any other fault shows again when a named file is made."""
    try:
        return os.open(home, os.O_RDWR | linux.O_TMPFILE, mode) if _DESCRIPTORS.is_dir() else None
    except OSError:
        return None


def _fill(fd: int, write: Callable[[BinaryIO], object], entry: str) -> None:
    with open(fd, "r+b", closefd=False) as stream:
        write(stream)
    sign(fd, entry)
    os.fsync(fd)


def _grant(fd: int, allowed: access.Access | None) -> None:
    if allowed:
        access.grant(fd, allowed)
        os.fsync(fd)


def _sync(folder: Path) -> None:
    """Wait until a folder's list of names is on the disk."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
