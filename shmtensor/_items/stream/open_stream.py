"""A stream as one process has it. It waits for room as a queue does."""

import os
import weakref

from shmtensor._entries.containers import open_container
from shmtensor._items.arena_layout import QUEUED
from shmtensor._items.codecs import Coder
from shmtensor._items.messages import Message
from shmtensor._items.queue.open_queue import OpenQueue
from shmtensor._items.queue.outbox import Outbox
from shmtensor._items.queue.queue_layout import MAX_BYTES, MAX_ITEMS, MAXSIZE, note_of
from shmtensor._items.slots import Slot
from shmtensor._items.stream.arenas import Arenas
from shmtensor._items.stream.shared import SharedStream
from shmtensor._items.stream.stream_layout import NOTE
from shmtensor._items.stream.stream_pool import StreamPool, generation_of
from shmtensor._items.stream.subscription import Subscription
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Ticket
from shmtensor._units import byte_count
from shmtensor.errors import InvalidRequestError


class StreamOutbox(Outbox):
    """A producer's end, which appends its notes to the log."""

    _shared: SharedStream

    def __init__(self, shared: SharedStream) -> None:
        super().__init__(shared)
        self.pool = StreamPool(shared, lambda _: False)  # no note is ever sent again
        self._sizes: weakref.WeakKeyDictionary[Slot, int] = weakref.WeakKeyDictionary()

    def send(self, slot: Slot, message: Message) -> bool:
        self._sizes[slot] = message.nbytes
        return super().send(slot, message)

    def _count(self, nbytes: int) -> None:
        """Each note has its item's size."""

    def _queue(self, slot: Slot) -> bool:
        slot.mark(QUEUED)
        place = note_of(slot.arena.key, slot.number)
        self._pipe.write(NOTE.pack(place, self._sizes.pop(slot), generation_of(slot)))
        self._shared.wake_subscribers()
        return True


class OpenStream(OpenQueue):
    """All of a process's `Stream` objects for one stream share this, and so its fds and slots."""

    shared: SharedStream

    def __init__(self, grant: Grant) -> None:
        self.shared = SharedStream(grant)
        self._outbox = None
        self._arenas = Arenas(self.shared)

    def outbox(self) -> Outbox:
        outbox = self._outbox
        while outbox is None or outbox.pid != os.getpid():
            forks.notice()
            outbox = StreamOutbox(self.shared)
            self._outbox = outbox
        return outbox

    def subscribe(self, coder: Coder | None, *, is_latest: bool) -> Subscription:
        forks.notice()
        self.shared.require_alive()
        return Subscription(self.shared, self._arenas, coder, is_latest=is_latest)


_open: weakref.WeakValueDictionary[tuple[Connection, str], OpenStream]
_open = weakref.WeakValueDictionary()


def open_stream(
    connection: Connection, name: str | None, maxsize: int | None, max_bytes: int | str | None
) -> OpenStream:
    """The stream with this name, which is made if there is none. A limit of None stays as it is."""
    if maxsize is not None and (not isinstance(maxsize, int) or maxsize > MAX_ITEMS):
        raise InvalidRequestError(f"maxsize is an int of at most {MAX_ITEMS}, not {maxsize!r:.80}")
    nbytes = 0 if max_bytes is None else byte_count(max_bytes, "max_bytes")
    stream = _opened(open_container(connection, name, "stream"))
    if maxsize is not None:
        stream.shared.words[MAXSIZE] = maxsize if maxsize > 0 else MAX_ITEMS
    if nbytes > 0:
        stream.shared.words[MAX_BYTES] = nbytes
    return stream


def claim_stream(ticket: Ticket) -> OpenStream:
    return _opened(ticket.claim())


def _opened(grant: Grant) -> OpenStream:
    key = (grant.hold.connection, grant.hold.version_id)
    stream = _open.get(key) or _open.setdefault(key, OpenStream(grant))
    stream.shared.hold = grant.hold  # in a forked child, the one before was the parent's
    return stream


@forks.in_child
def _leave_arenas_to_the_parent() -> None:
    for stream in list(_open.values()):
        stream._outbox = None
        stream._arenas.by_key.clear()
