"""Sole use of something within one process, without a lock.

A lock will not do where a signal handler or a finalizer may run between any two bytecodes. A plain
one deadlocks if they need it too, a re-entrant one lets them in, and an exception can leave either
held. So each thing has a *line* of weak references to those who want it, and belongs to the first.
Joining the line is one call into C, and an owner that dies leaves it without running any bytecode.
"""

import contextlib
from typing import Any
from weakref import ref

Line = list[ref[Any]]


def claim(line: Line, owner: object) -> bool:
    """Whether `owner` now has the thing, which it keeps until it dies or calls `release`."""
    if line:
        return False
    line.append(ref(owner, line.remove))
    if line[0]() is owner:
        return True
    release(line, owner)
    return False


def has(line: Line, owner: object) -> bool:
    return line[:1] == [ref(owner)]


def release(line: Line, owner: object) -> None:
    """Does nothing if `owner` is not in the line."""
    with contextlib.suppress(ValueError):
        line.remove(ref(owner))
