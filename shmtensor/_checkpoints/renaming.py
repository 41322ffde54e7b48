"""Move an export's files from their hidden folder to their places.

This file is also a program, the janitor, which outlives an exporter that is killed. It finishes
the moves if they had begun, and removes the hidden folder. So it imports only the standard library.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
from typing import NamedTuple


class Moves(NamedTuple):
    """The files `names` go from the folder `source` to `folder`, and the `stale` ones there go."""

    source: str
    folder: str
    names: list[str]
    stale: list[str]


def perform(moves: Moves) -> None:
    """At each step the folder loads as the old export, as the new one, or not at all.

    The last of those happens only while shards replace others of the same names.
    """
    if not os.path.lexists(moves.folder):
        os.rename(moves.source, moves.folder)
        return
    targets = [os.path.join(moves.folder, name) for name in moves.names]
    if any(map(os.path.lexists, targets[:-1])):
        _remove(targets[::-1])
    for name, target in zip(moves.names, targets, strict=True):
        os.replace(os.path.join(moves.source, name), target)
    _remove([os.path.join(moves.folder, name) for name in moves.stale])


def _remove(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _clean_up_after_exporter(hidden: str, lock: int) -> None:
    """The exporter writes one line with the moves before it begins them, and another if it stops.

    Its death ends the input, which does for either line.
    """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a whole job may get these
        signal.signal(number, signal.SIG_IGN)
    line = sys.stdin.readline()
    try:
        if line.endswith("\n"):
            sys.stdin.readline()
            moves = Moves(*json.loads(line))
            left = os.listdir(moves.source)
            perform(moves._replace(names=[name for name in moves.names if name in left]))
    finally:
        os.close(lock)  # NFS cannot remove a folder that has an open file
        shutil.rmtree(hidden, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_after_exporter(sys.argv[1], int(sys.argv[2]))
