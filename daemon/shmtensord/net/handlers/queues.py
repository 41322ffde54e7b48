"""The daemon's part in a queue: making it, counting its items, and noticing when it is unused.

A queue's own segments are a header and two pipes, of which the first has a note for each item. The
items lie in *arenas*, which are versions of their own, and parts of the queue.
"""

import itertools
import mmap
import os

from shmtensor._items import arena_layout
from shmtensor._items.queue import queue_layout
from shmtensor._os import locks
from shmtensor._os.handles import Handle
from shmtensor._wire import commands
from shmtensor._wire.replies import PackedEntry, Reply
from shmtensord.net.context import Context
from shmtensord.net.handlers import containers
from shmtensord.net.handlers.containers import fds_of
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Steps
from shmtensord.state.model import Segment, Version, changed

_MOST_SWEPT = 256  # versions at a time, so that requests are served in between


def equip(context: Context, request: Incoming, command: commands.Equip) -> Steps[Reply]:
    # The header counts for one page: its ring of totals has pages only if there is a max_bytes.
    sizes = [mmap.PAGESIZE, 0, 0]
    yield from containers.equip(context, request, command.version_id, sizes, _create_files)
    return Reply()


def _create_files(segments: list[Segment]) -> list[Handle]:
    return [containers.sparse_file(segments[0], queue_layout.HEADER_SIZE), _pipe(), _pipe()]


def _pipe() -> Handle:
    """One fd for both ends, so that the pipe never closes while anyone has it."""
    reading, writing = os.pipe()
    with Handle(reading), Handle(writing):
        return locks.reopen(reading)


def with_depth(context: Context, queue: Version, entry: PackedEntry) -> PackedEntry:
    _, notes, _ = fds_of(context, queue)
    return changed(entry, depth=queue_layout.depth(notes))


def sweep(context: Context) -> None:
    """Drop the queues that no process has, and the arenas with no item left to get."""
    store = context.store
    for version in list(itertools.islice(store.loose, _MOST_SWEPT)):
        if version not in store.loose:  # it went with its queue
            continue
        queue = store.versions.get(version.record.terms.part_of or "")
        if queue:
            header, notes, _ = fds_of(context, queue)
            is_needed = any(_is_needed(fd, header, notes) for fd in fds_of(context, version))
        else:
            is_needed = locks.is_locked(fds_of(context, version)[0], queue_layout.PRESENT, 1)
        store.review(version, is_needed=is_needed)
    context.apply_changes()


def _is_needed(arena: int, header: int, notes: int) -> bool:
    """Whether an arena with no lease is still in use, or has an item that may yet be got."""
    if locks.is_locked(arena):  # by a process that was stopped while the daemon restarted
        return True
    shape = os.pread(arena, arena_layout.MARKS, 0).ljust(arena_layout.MARKS)
    _, count = arena_layout.SHAPE.unpack(shape)
    marks = os.pread(arena, min(count, arena_layout.MAX_SLOTS), arena_layout.MARKS)
    return arena_layout.QUEUED in marks and not queue_layout.is_drained(header, notes)
