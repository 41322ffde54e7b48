"""The daemon's part in a cache: making it, and letting it grow.

A cache is one sparse file: a header, an index of several *levels*, and a *log* of values. The
header says how much of each the cache may use, and only that much counts against the quota.
"""

import contextlib
import mmap
from collections.abc import Iterator

from shmtensor._items.cache import cache_layout
from shmtensor._os import locks
from shmtensor._os.handles import Handle
from shmtensor._tree.devices import HOST
from shmtensor._units import GIB, format_size
from shmtensor._wire import commands
from shmtensor._wire.replies import PackedEntry, Reply
from shmtensor.errors import InvalidRequestError, OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.handlers import containers
from shmtensord.net.handlers.committing import write_down
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Steps, with_room
from shmtensord.state import access
from shmtensord.state.model import Segment, Version, changed

_MOST_SPARED = 4 * GIB


def equip(context: Context, request: Incoming, command: commands.Equip) -> Steps[Reply]:
    max_bytes = command.max_bytes
    if not cache_layout.MIN_BYTES <= max_bytes < 1 << 48:
        raise InvalidRequestError(
            f"a cache's max_bytes is from 16 pages to 256TiB, not {max_bytes}"
        )

    def create_files(segments: list[Segment]) -> list[Handle]:
        file = containers.sparse_file(segments[0], 2 * cache_layout.log_start(max_bytes))
        with _header(file.fd) as header:
            header[cache_layout.MAX_BYTES] = max_bytes - mmap.PAGESIZE  # left for its record
            header[cache_layout.EVICTS] = command.evicts
            header[cache_layout.LEVELS] = 1
        return [file]

    sizes = [cache_layout.level_start(1)]
    yield from containers.equip(context, request, command.version_id, sizes, create_files)
    return Reply()


def with_counts(context: Context, cache: Version, entry: PackedEntry) -> PackedEntry:
    with _header(containers.fds_of(context, cache)[0]) as header:
        hits, misses = cache_layout.hits_and_misses(header)
    return changed(entry, hits=hits, misses=misses)


def grow(context: Context, request: Incoming, command: commands.Grow) -> Steps[Reply]:
    """A cache that has reached its `max_bytes` stays as it is, which is no error."""
    yield from with_room(context.store, lambda: _grow(context, request, command))
    return Reply()


def _grow(context: Context, request: Incoming, command: commands.Grow) -> None:
    cache = context.store.find_by_id(request.peer, command.version_id)
    access.require_owner(request.peer, cache.record.owner, "fill")
    if cache.record.terms.kind != "cache":
        raise InvalidRequestError("only a cache can grow")
    with _header(containers.fds_of(context, cache)[0]) as header:
        levels = header[cache_layout.LEVELS]
        log_size = header[cache_layout.LOG_SIZE]
        if command.levels > levels and cache_layout.has_room_for(header, levels + 1):
            levels += 1
        elif command.log_size > log_size and not header[cache_layout.IS_GROWN]:
            log_size = cache_layout.next_log_size(header, command.log_size)
        try:
            _reserve(context, cache, cache_layout.level_start(levels) + log_size)
        except OutOfSpaceError:
            can_make_do = header[cache_layout.EVICTS] and header[cache_layout.LOG_SIZE]
            if not can_make_do or context.store.grace.shields_evictables:
                raise
            # From now on, its present size is its largest, and old values give way to new ones.
            levels = header[cache_layout.LEVELS]
            log_size = header[cache_layout.LOG_SIZE]
            header[cache_layout.MAX_BYTES] = cache_layout.level_start(levels) + log_size
        header[cache_layout.LEVELS] = levels
        header[cache_layout.LOG_SIZE] = log_size
        locks.fence()
        if log_size >= cache_layout.largest_log(header):
            header[cache_layout.IS_GROWN] = 1


def _reserve(context: Context, cache: Version, size: int) -> None:
    """A cache leaves the last of the quota to others, such as the batches of its own DataLoader."""
    store = context.store
    more = size - cache.record.segments[0].size
    quota = store.limits.max_bytes
    if more > 0 and store.accounts.pinned[HOST] + more > quota - min(quota // 4, _MOST_SPARED):
        raise OutOfSpaceError(
            f"the cache has {format_size(size - more)}, and the daemon's quota of "
            f"{format_size(quota)} is nearly used up; delete entries, or raise --max-bytes"
        )
    store.grow(cache, size)
    write_down(context, [cache.record])


@contextlib.contextmanager
def _header(fd: int) -> Iterator[memoryview]:
    """A cache's header, as 64-bit words that can be written to."""
    with mmap.mmap(fd, cache_layout.INDEX) as start, memoryview(start).cast("Q") as words:
        yield words
