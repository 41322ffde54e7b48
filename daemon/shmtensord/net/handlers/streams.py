"""The daemon's part in a stream: making it, and reading how far its subscribers have come.

A stream has a queue's header and arenas, so `queues.py` also notices when it is deleted or unused.
"""

import dataclasses
import fcntl
import mmap
import os

from shmtensor._items import arena_layout
from shmtensor._items.queue import queue_layout
from shmtensor._items.queue.queue_layout import Header
from shmtensor._items.stream.stream_layout import DEFAULT_MAXSIZE, NoteLog
from shmtensor._os import libc, locks
from shmtensor._os.handles import Handle
from shmtensor._wire import commands
from shmtensor._wire.entry import SubscriberStatus
from shmtensor._wire.replies import PackedEntry, Reply
from shmtensord.net.context import Context
from shmtensord.net.handlers import containers
from shmtensord.net.handlers.containers import fds_of
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Steps
from shmtensord.state.model import Segment, Version


def equip(context: Context, request: Incoming, command: commands.Equip) -> Steps[Reply]:
    # Both files are sparse. The header has pages only for seats in use, and the log for its end.
    # The header counts for both, since recovery takes a file below its size for a damaged one.
    sizes = [5 * mmap.PAGESIZE, 0, 0, 0]
    yield from containers.equip(context, request, command.version_id, sizes, _create_files)
    return Reply()


def _create_files(segments: list[Segment]) -> list[Handle]:
    header = containers.sparse_file(segments[0], queue_layout.HEADER_SIZE)
    Header(header.fd).words[queue_layout.MAXSIZE] = DEFAULT_MAXSIZE
    log = Handle(libc.memfd_create(f"shmtensor-{segments[1].id}"))
    fcntl.fcntl(log.fd, libc.F_ADD_SEALS, libc.F_SEAL_SHRINK | libc.F_SEAL_SEAL)
    fcntl.fcntl(log.fd, fcntl.F_SETFL, os.O_APPEND)  # every client shares this opening
    return [header, log, containers.pipe(), containers.pipe()]


def _log_of(context: Context, stream: Version) -> NoteLog:
    header, log, *_ = fds_of(context, stream)
    return NoteLog(Header(header), header, log)


def with_lags(context: Context, stream: Version, entry: PackedEntry) -> PackedEntry:
    log = _log_of(context, stream)
    end = log.end()
    subscribers = [
        SubscriberStatus(seat.pid, seat.is_latest, max(end - seat.cursor, 0))
        for seat in log.seats()
    ]
    depth = max([each.lag for each in subscribers if not each.latest], default=0)
    return dataclasses.replace(entry, depth=depth, subscribers=subscribers)


def is_needed(context: Context, stream: Version, arena: Version) -> bool:
    """Whether an arena with no lease is still in use, or has an item that may yet be got."""
    # The locks come first: a writer that has none cannot add to the log.
    if any(locks.is_locked(fd) for fd in fds_of(context, arena)):
        return True
    key = arena_layout.key_of(arena.record.id)
    log = _log_of(context, stream)
    end = log.end()
    return any(place.startswith(key) for place in log.places(log.first_needed(end), end))
