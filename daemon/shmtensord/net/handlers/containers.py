"""Queues and caches. The daemon makes and counts their memory, but their items never pass here."""

import contextlib
import fcntl
import itertools
import mmap
import os
import time
from collections.abc import Iterator

from shmtensor._items import arena_layout
from shmtensor._items.cache import cache_layout
from shmtensor._items.queue import queue_layout
from shmtensor._os import libc, locks
from shmtensor._os.handles import Handle
from shmtensor._tree.devices import HOST
from shmtensor._units import GIB, format_size
from shmtensor._wire import commands
from shmtensor._wire.limits import new_id
from shmtensor._wire.replies import PackedEntry, Reply
from shmtensor.errors import InvalidRequestError, OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.handlers.publish import write_down
from shmtensord.net.request import Incoming
from shmtensord.state import access, reports
from shmtensord.state.model import Segment, Version, changed

_MOST_SPARED = 4 * GIB
_MOST_SWEPT = 256  # versions at a time, so that requests are served in between


def equip(context: Context, request: Incoming, command: commands.Equip) -> Reply:
    draft = context.store.draft(request.peer, command.version_id)
    terms, max_bytes = draft.record.terms, command.max_bytes
    if terms.kind == "tree" or draft.record.segments or not terms.writable or terms.evictable:
        raise InvalidRequestError("only a new, writable queue or cache can be equipped")
    if terms.kind == "cache" and not cache_layout.MIN_BYTES <= max_bytes < 1 << 48:
        raise InvalidRequestError(
            f"a cache's max_bytes is from 16 pages to 256TiB, not {max_bytes}"
        )
    # What each segment counts for. A queue's ring of totals has pages only if it has a max_bytes.
    sizes = [mmap.PAGESIZE, 0, 0] if terms.kind == "queue" else [cache_layout.level_start(1)]
    segments = [
        Segment(new_id(), size, "file_descriptor", cgroup=request.side.cgroup) for size in sizes
    ]
    context.store.add_segments(draft, segments, context.peers.fds_for_segments())
    context.free_what_ended()
    try:
        if terms.kind == "queue":
            files = [_sparse_file(segments[0], queue_layout.HEADER_SIZE), _pipe(), _pipe()]
        else:
            files = [_sparse_file(segments[0], 2 * cache_layout.log_start(max_bytes))]
            with _header(files[0].fd) as header:
                header[cache_layout.MAX_BYTES] = max_bytes - mmap.PAGESIZE  # left for its record
                header[cache_layout.EVICTS], header[cache_layout.LEVELS] = command.evicts, 1
    except OSError as error:
        context.store.release(request.peer, draft.record.id, time.monotonic())
        raise OutOfSpaceError(f"the daemon cannot create a {terms.kind}: {error}") from None
    for segment, file in zip(segments, files, strict=True):
        context.backends.files.add(segment, file)
    draft.is_equipped = True
    return Reply()


def _sparse_file(segment: Segment, size: int) -> Handle:
    file = Handle(libc.memfd_create(f"shmtensor-{segment.id}"))
    os.ftruncate(file.fd, size)
    fcntl.fcntl(file.fd, libc.F_ADD_SEALS, libc.FIXED_SIZE_SEALS)
    return file


def _pipe() -> Handle:
    """One fd for both ends, so that the pipe never closes while anyone has it."""
    reading, writing = os.pipe()
    with Handle(reading), Handle(writing):
        return locks.reopen(reading)


@contextlib.contextmanager
def _header(cache: int) -> Iterator[memoryview]:
    with mmap.mmap(cache, cache_layout.INDEX) as start, memoryview(start).cast("Q") as words:
        yield words


def _fds(context: Context, version: Version) -> list[int]:
    return [context.backends.files.handles[segment.id].fd for segment in version.record.segments]


def grow(context: Context, request: Incoming, command: commands.Grow) -> Reply:
    """A cache that has reached its `max_bytes` stays as it is, which is no error."""
    store = context.store
    version = store.find_by_id(request.peer, command.version_id)
    access.require_owner(request.peer, version.record.owner, "fill")
    if version.record.terms.kind != "cache":
        raise InvalidRequestError("only a cache can grow")
    with _header(_fds(context, version)[0]) as header:
        levels, log_size = header[cache_layout.LEVELS], header[cache_layout.LOG_SIZE]
        if command.levels > levels and cache_layout.has_room_for(header, levels + 1):
            levels += 1
        elif command.log_size > log_size and not header[cache_layout.IS_GROWN]:
            log_size = cache_layout.next_log_size(header, command.log_size)
        try:
            _reserve(context, version, cache_layout.level_start(levels) + log_size)
        except OutOfSpaceError:
            if not (header[cache_layout.EVICTS] and header[cache_layout.LOG_SIZE]):
                raise
            levels, log_size = header[cache_layout.LEVELS], header[cache_layout.LOG_SIZE]
            header[cache_layout.MAX_BYTES] = (
                cache_layout.level_start(levels) + log_size
            )  # it makes do
        header[cache_layout.LEVELS], header[cache_layout.LOG_SIZE] = levels, log_size
        locks.fence()
        if log_size >= cache_layout.largest_log(header):
            header[cache_layout.IS_GROWN] = 1
    return Reply()


def _reserve(context: Context, cache: Version, size: int) -> None:
    """A cache leaves the last of the quota to others, such as the batches of its own DataLoader."""
    store, more = context.store, size - cache.record.segments[0].size
    quota = store.limits.max_bytes
    if more > 0 and store.accounts.pinned[HOST] + more > quota - min(quota // 4, _MOST_SPARED):
        raise OutOfSpaceError(
            f"the cache has {format_size(size - more)}, and the daemon's quota of "
            f"{format_size(quota)} is nearly used up; delete entries, or raise --max-bytes"
        )
    store.grow(cache, size)
    write_down(context, [cache.record])


def describe(context: Context, version: Version) -> PackedEntry:
    """As `reports.entry`, with the figures that only a queue's or a cache's memory holds."""
    entry = reports.entry(context.store, version)
    if entry.kind == "tree" or entry.state == "pending":
        return entry
    if entry.kind == "queue":
        return changed(entry, depth=queue_layout.depth(_fds(context, version)[1]))
    with _header(_fds(context, version)[0]) as header:
        hits, misses = cache_layout.hits_and_misses(header)
    return changed(entry, hits=hits, misses=misses)


def sweep(context: Context) -> None:
    """Drop the queues that no process has, and the arenas with no item left to get."""
    store = context.store
    for version in [*itertools.islice(store.loose, _MOST_SWEPT)]:
        if version not in store.loose:  # it went with its queue
            continue
        if queue := store.versions.get(version.record.terms.part_of or ""):
            header, notes, _ = _fds(context, queue)
            is_needed = any(_is_needed(fd, header, notes) for fd in _fds(context, version))
        else:
            is_needed = locks.is_locked(_fds(context, version)[0], queue_layout.PRESENT, 1)
        store.review(version, is_needed=is_needed)
    context.free_what_ended()


def _is_needed(arena: int, header: int, notes: int) -> bool:
    if locks.is_locked(arena):  # by a process that was stopped while the daemon restarted
        return True
    _, count = arena_layout.SHAPE.unpack(
        os.pread(arena, arena_layout.MARKS, 0).ljust(arena_layout.MARKS)
    )
    marks = os.pread(arena, min(count, arena_layout.MAX_SLOTS), arena_layout.MARKS)
    return arena_layout.QUEUED in marks and not queue_layout.is_drained(header, notes)
