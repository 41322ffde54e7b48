"""The daemon's part in a cache: making it, and changing its size.

A cache is one sparse file: a header, an index of several *levels*, and a *log* of values. The
header says how much of each the cache may use, and only that much counts against the quota.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from shmtensor._items.cache import cache_layout, cache_sizing
from shmtensor._items.cache.cache_sizing import Sizer
from shmtensor._os.handles import Handle
from shmtensor._tree.devices import HOST
from shmtensor._units import GIB, format_size
from shmtensor._wire import cache_commands, commands
from shmtensor._wire.limits import new_id
from shmtensor._wire.replies import PackedEntry, Reply
from shmtensor.errors import InvalidRequestError, OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.handlers import containers
from shmtensord.net.request import Incoming
from shmtensord.net.waits import NEXT_TURN, Steps, with_room
from shmtensord.state import access
from shmtensord.state.model import Segment, Version, changed

_MOST_SPARED = 4 * GIB


def equip(context: Context, request: Incoming, command: commands.Equip) -> Steps[Reply]:
    _check(command.max_bytes)

    def create_files(segments: list[Segment]) -> list[Handle]:
        file = containers.sparse_file(segments[0], cache_sizing.file_size(command.max_bytes))
        with Sizer(file.fd) as sizer:
            sizer.set_up(command.max_bytes, evicts=command.evicts)
        return [file]

    sizes = [cache_layout.level_start(1)]
    yield from containers.equip(context, request, command.version_id, sizes, create_files)
    return Reply()


def with_counts(context: Context, cache: Version, entry: PackedEntry) -> PackedEntry:
    with Sizer(containers.fds_of(context, cache)[0]) as sizer:
        hits, misses = cache_layout.hits_and_misses(sizer.header)
    return dataclasses.replace(entry, hits=hits, misses=misses)


def grow(context: Context, request: Incoming, command: commands.Grow) -> Steps[Reply]:
    """A cache that has reached its `max_bytes` stays as it is, which is no error."""
    with _changing(context, request, command.version_id) as (cache, sizer):

        def attempt() -> None:
            sizer.grow(command.levels, command.log_size, lambda n: _reserve(context, cache, n))

        try:
            yield from with_room(context.store, attempt)
        except OutOfSpaceError as error:
            header = sizer.header
            can_wrap = header[cache_layout.EVICTS] and header[cache_layout.LOG_SIZE]
            if not (can_wrap and command.log_size):
                raise
            sizer.make_do()
            return Reply(message=str(error))  # the client gives it if a value then does not fit
    return Reply()


def fit(context: Context, request: Incoming, command: cache_commands.FitCache) -> Steps[Reply]:
    _check(command.max_bytes)
    with _changing(context, request, command.version_id) as (cache, sizer):
        terms = changed(cache.record.terms, idle_ttl=command.idle_ttl, evictable=command.evictable)
        cache.record = changed(cache.record, terms=terms)
        sizer.bound(command.max_bytes)
        yield from _give_back(context, cache, sizer)
    return Reply()


def clear(context: Context, request: Incoming, command: cache_commands.ClearCache) -> Steps[Reply]:
    with _changing(context, request, command.version_id) as (cache, sizer):
        sizer.clear()
        yield from _give_back(context, cache, sizer)
    return Reply()


def _check(max_bytes: int) -> None:
    if not cache_layout.MIN_BYTES <= max_bytes < 1 << 48:
        raise InvalidRequestError(
            f"a cache's max_bytes is from 16 pages to 256TiB, not {max_bytes}"
        )


@contextlib.contextmanager
def _changing(
    context: Context, request: Incoming, version_id: str
) -> Iterator[tuple[Version, Sizer]]:
    """The cache is leased meanwhile, so that nothing evicts it, not even its own growth."""
    store = context.store
    cache = store.find_by_id(request.peer, version_id)
    access.require_owner(request.peer, cache.record.owner, "fill")
    if cache.record.terms.kind != "cache":
        raise InvalidRequestError("only a cache can grow, or be fitted or cleared")
    lease_id = new_id()
    store.acquire(request.peer, lease_id, cache, time.monotonic())
    try:
        with Sizer(containers.fds_of(context, cache)[0]) as sizer:
            sizer.repair()
            yield cache, sizer
    finally:
        store.release(request.peer, lease_id, time.monotonic())


def _reserve(context: Context, cache: Version, size: int) -> None:
    """A cache leaves the last of the quota to others, such as the batches of its own DataLoader."""
    store = context.store
    before = _size_of(cache)
    quota = store.limits.max_bytes
    if size <= before:
        return
    if store.accounts.pinned[HOST] + size - before > quota - min(quota // 4, _MOST_SPARED):
        raise OutOfSpaceError(
            f"the cache has {format_size(before)}, and the daemon's quota of "
            f"{format_size(quota)} is nearly used up; delete entries, or raise --max-bytes"
        )
    store.resize_cache(cache, size)
    try:
        _write_down(context, cache)
    except OutOfSpaceError:
        store.resize_cache(cache, before)
        raise


def _give_back(context: Context, cache: Version, sizer: Sizer) -> Steps[None]:
    """Free the memory that the cache may no longer use, and only then stop counting it."""
    serial = None
    while serial != sizer.header[cache_layout.SERIAL]:  # it may grow and be cleared meanwhile
        serial = sizer.header[cache_layout.SERIAL]
        for _ in sizer.free_the_rest(_size_of(cache)):
            yield NEXT_TURN
    context.store.resize_cache(cache, cache_layout.counted(sizer.header))
    with contextlib.suppress(OutOfSpaceError):  # its old record still restores it
        _write_down(context, cache)


def _write_down(context: Context, cache: Version) -> None:
    context.apply_changes()
    context.write_evicting(lambda: context.journal.rewrite(cache), cache.record)


def _size_of(cache: Version) -> int:
    return cache.record.segments[0].size
