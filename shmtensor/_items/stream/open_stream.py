"""A stream as one process has it. It waits for room as a queue does."""

from shmtensor._items.arena_layout import QUEUED
from shmtensor._items.codecs import Coder
from shmtensor._items.messages import Message
from shmtensor._items.queue.open_queue import OpenQueue
from shmtensor._items.queue.outbox import Outbox
from shmtensor._items.queue.queue_layout import MAX_ITEMS, note_of
from shmtensor._items.slots import Slot
from shmtensor._items.stream.arenas import Arenas
from shmtensor._items.stream.shared import SharedStream
from shmtensor._items.stream.stream_layout import NOTE
from shmtensor._items.stream.stream_pool import StreamPool, generation_of
from shmtensor._items.stream.subscription import Subscription
from shmtensor._session import forks
from shmtensor._session.holds import Grant


class StreamOutbox(Outbox):
    """A producer's end, which appends its notes to the log."""

    _shared: SharedStream

    def __init__(self, shared: SharedStream) -> None:
        super().__init__(shared)
        self.pool = StreamPool(shared, lambda _: False)  # no note is ever sent again

    def _count(self, nbytes: int) -> None:
        """Each note has its item's size."""

    def _queue(self, slot: Slot, message: Message) -> bool:
        slot.mark(QUEUED)
        place = note_of(slot.arena.key, slot.number)
        self._pipe.write(NOTE.pack(place, message.nbytes, generation_of(slot)))
        self._shared.wake_subscribers()
        return True


class OpenStream(OpenQueue):
    """All of a process's `Stream` objects for one stream share this, and so its fds and slots."""

    kind = "stream"
    spins = False  # its subscribers all wait together, and would take the CPU from a producer
    shared: SharedStream
    _outbox_type = StreamOutbox

    def __init__(self, grant: Grant) -> None:
        self.shared = SharedStream(grant)
        self._arenas = Arenas(self.shared)

    def _set_maxsize(self, maxsize: int) -> None:
        super()._set_maxsize(maxsize if maxsize > 0 else MAX_ITEMS)

    def leave_to_the_parent(self) -> None:
        super().leave_to_the_parent()
        self._arenas.by_key.clear()

    def subscribe(self, coder: Coder | None, *, is_latest: bool) -> Subscription:
        forks.notice()
        self.shared.require_alive()
        return Subscription(self.shared, self._arenas, coder, is_latest=is_latest)
