"""The daemon's part in a queue: making it, counting its items, and noticing when it is unused.

A queue's own segments are a header and two pipes, of which the first has a note for each item. The
items lie in *arenas*, which are versions of their own, and parts of the queue.
"""

import contextlib
import dataclasses
import itertools
import mmap
import os

from shmtensor._items import arena_layout
from shmtensor._items.queue import queue_layout
from shmtensor._items.queue.queue_layout import Header
from shmtensor._os import locks
from shmtensor._os.handles import Handle
from shmtensor._wire import commands
from shmtensor._wire.replies import PackedEntry, Reply
from shmtensord.net.context import Context
from shmtensord.net.handlers import containers, streams
from shmtensord.net.handlers.containers import fds_of
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Steps
from shmtensord.state.model import Key, Segment, Version

_MOST_SWEPT = 256  # versions at a time, so that requests are served in between


def equip(context: Context, request: Incoming, command: commands.Equip) -> Steps[Reply]:
    # The header counts for one page: its ring of totals has pages only if there is a max_bytes.
    sizes = [mmap.PAGESIZE, 0, 0]
    yield from containers.equip(context, request, command.version_id, sizes, _create_files)
    return Reply()


def _create_files(segments: list[Segment]) -> list[Handle]:
    return [
        containers.sparse_file(segments[0], queue_layout.HEADER_SIZE),
        containers.pipe(),
        containers.pipe(),
    ]


def with_depth(context: Context, queue: Version, entry: PackedEntry) -> PackedEntry:
    header, notes, _ = fds_of(context, queue)
    return dataclasses.replace(entry, depth=Header(header).depth(notes))


def on_deleted(context: Context, key: Key) -> None:
    """If the name was a queue's or a stream's, tell the processes that still have it open."""
    for version in context.store.named(key.name):
        record = version.record
        has_header = record.terms.kind in ("queue", "stream")
        if has_header and record.key == key and version.state == "retired":
            Header(fds_of(context, version)[0]).words[queue_layout.IS_DELETED] = 1


def sweep(context: Context) -> None:
    """Drop the queues that no process has, and the arenas with no item left to get."""
    store = context.store
    for version in list(itertools.islice(store.loose, _MOST_SWEPT)):
        if version not in store.loose:  # it went with its queue
            continue
        queue = store.versions.get(version.record.terms.part_of or "")
        if queue and queue.record.terms.kind == "stream":
            is_needed = streams.is_needed(context, queue, version)
        elif queue:
            header, notes, _ = fds_of(context, queue)
            key = arena_layout.key_of(version.record.id)
            is_needed = any(_is_needed(fd, key, header, notes) for fd in fds_of(context, version))
        else:
            header = fds_of(context, version)[0]
            presences = (queue_layout.PRESENT, queue_layout.OLD_PRESENT)
            is_needed = any(locks.is_locked(header, byte, 1) for byte in presences)
        store.review(version, is_needed=is_needed)
    context.apply_changes()


def _is_needed(arena: int, key: bytes, header_fd: int, notes: int) -> bool:
    """Whether an arena with no lease is still in use, or has an item that may yet be got."""
    if locks.is_locked(arena):  # by a forked child, or one that was stopped during a restart
        return True
    shape = os.pread(arena, arena_layout.MARKS, 0).ljust(arena_layout.MARKS)
    _, count = arena_layout.SHAPE.unpack(shape)
    marks = os.pread(arena, min(count, arena_layout.MAX_SLOTS), arena_layout.MARKS)
    if not any(marks):
        return False
    if arena_layout.QUEUED in marks and queue_layout.notes_in(notes):
        return True
    header = Header(header_fd)
    if arena_layout.QUEUED in marks:
        if not header.is_drained(notes):
            return True
        # No consumer can mark a slot meanwhile, since it would first have to ask us for the arena.
        queued = {slot for slot, mark in enumerate(marks) if mark == arena_layout.QUEUED}
        if queued & queue_layout.slots_in(header.notes_in_hands(), key):
            return True
        if header.is_old:  # a consumer of release 0.1.0 has read these notes, and was refused
            os.set_blocking(notes, False)
            with contextlib.suppress(BlockingIOError):
                os.write(notes, queue_layout.note_of(key, min(queued)))
            return True
    return bool(queue_layout.slots_in(header.flagged_notes(), key))
