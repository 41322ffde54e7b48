"""Stamps: what files were like when they were read."""

import marshal
import os


def stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def are_unchanged(stamps: bytes) -> bool:
    return not stamps or all(stamp(path) == old for path, old in marshal.loads(stamps).items())
