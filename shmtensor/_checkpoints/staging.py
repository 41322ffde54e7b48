"""Write files so that a crash never leaves part of one, or a mix of two exports."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

# What writes each file, by its name. Files get their names in this order, so an index goes last.
Writers = dict[str, Callable[[BinaryIO], object]]


def install(folder: Path, writers: Writers, stale: re.Pattern[str] | None) -> None:
    """Write every file out of sight, and only then give them their names.

    A new folder appears whole. In an old one, the `stale` files go before the new ones come, so a
    crash in between leaves a checkpoint that is plainly incomplete, and never a mix of two.
    """
    home = folder.parent if stale and not folder.exists() else folder
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".shmtensor-export-", dir=home) as hidden:
        staging = Path(hidden, "new")
        staging.mkdir()  # with the usual mode, which `hidden` has not
        for name, write in writers.items():
            with open(staging / name, "w+b") as stream:
                write(stream)
            if (folder / name).is_file():
                shutil.copymode(folder / name, staging / name)
            _sync(staging / name)
        if home != folder:
            _sync(staging)
            staging.rename(folder)
        else:
            for name in os.listdir(folder):
                # A single file is left for `replace`, so that its name is never missing.
                if stale and stale.fullmatch(name) and [name] != list(writers):
                    (folder / name).unlink()
            for name in writers:
                (staging / name).replace(folder / name)
    _sync(home)


def _sync(path: Path) -> None:
    """Wait until a file's data, or a folder's list of names, is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
