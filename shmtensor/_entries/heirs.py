"""Finding the pids of the forked children in a listing.

The daemon knows of such a child only by a lock, which does not say whose it is. The caller looks
in /proc instead: it can see its own user's processes, and a slow search holds up no other client.
"""

import contextlib
import re
import shlex
import socket
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from shmtensor._wire.entry import FORKED_CHILD, Entry, Holder

_SEGMENT_ID = re.compile(rb"[-/]([0-9a-f]{24})\b")  # in the name of a segment's file


def named(entries: list[Entry]) -> list[Entry]:
    """The entries, with a holder for each forked child that can be found."""
    if not any(_is_heir(holder) for entry in entries for holder in entry.holders):
        return entries
    mappers = _mappers()
    for entry in entries:  # versions may share a segment, which a holder of any of them maps
        for segment in entry.segments:
            mappers[segment] -= {holder.pid for holder in entry.holders}
    return [_with_pids(entry, mappers) for entry in entries]


def _is_heir(holder: Holder) -> bool:
    return holder.pid is None and holder.label == FORKED_CHILD


def _mappers() -> defaultdict[str, set[int]]:
    """The pids of the processes that map each segment, by its id."""
    found: defaultdict[str, set[int]] = defaultdict(set)
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it is another user's, or has just exited
            for segment in _SEGMENT_ID.findall((folder / "maps").read_bytes()):
                found[segment.decode()].add(int(folder.name))
    return found


def _with_pids(entry: Entry, mappers: defaultdict[str, set[int]]) -> Entry:
    times = [holder.since for holder in entry.holders if _is_heir(holder)]
    if not times:
        return entry
    children = []
    for pid in sorted({pid for segment in entry.segments for pid in mappers[segment]}):
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").rstrip("\0")
            command = shlex.join(words.split("\0"))
            children.append(Holder(pid, command, FORKED_CHILD, socket.gethostname(), min(times)))
    if not children:
        return entry
    return replace(entry, holders=[each for each in entry.holders if not _is_heir(each)] + children)
