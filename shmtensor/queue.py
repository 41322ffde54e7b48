"""A queue of trees between processes. An item is copied once, and never goes through the daemon."""

import math
import time
from functools import partial
from queue import Empty, Full
from typing import Any, Generic, TypeVar

from shmtensor._entries.containers import open_container
from shmtensor._items import items, slots
from shmtensor._items.codecs import Codec, Coder
from shmtensor._items.queue import queue_layout
from shmtensor._items.queue.ends import Inbox, Outbox, Shared
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.holds import Grant, Ticket
from shmtensor._session.waiters import InLoop, InThread, Waiter, finish
from shmtensor._tree.leaves import Buffer
from shmtensor._units import MIB, byte_count, format_size
from shmtensor.client import Client, connect
from shmtensor.errors import InvalidRequestError

T = TypeVar("T")

_RECHECK = 0.1  # seconds; a consumer may be killed between taking an item and ringing the bell
_SLOW_TO_COPY = MIB


class Queue(Generic[T]):
    """As `multiprocessing.Queue`. With a `name`, any process may open it, and it lasts until it is
    deleted. Without one, it lasts as long as a process has it, and travels by pickle or fork.

    `put` waits while the queue holds `maxsize` items, or the item would take it past `max_bytes`.
    `codec`, such as the `pickle` module, is used for the objects that a tree cannot hold.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        maxsize: int = 0,
        max_bytes: int | str | None = None,
        codec: Codec | None = None,
        client: Client | None = None,
    ) -> None:
        if isinstance(name, int):
            raise InvalidRequestError(f"a queue's first argument is its name; use maxsize={name}")
        if not isinstance(maxsize, int) or maxsize > queue_layout.MAX_ITEMS:
            raise InvalidRequestError(
                f"maxsize is an int of at most {queue_layout.MAX_ITEMS}, not {maxsize!r:.80}"
            )
        limit = 0 if max_bytes is None else byte_count(max_bytes, "max_bytes")
        coder = Coder.of(codec)
        self._attach(open_container((client or connect()).connection, name, "queue"), name, coder)
        # The limits are the queue's, so a process that states none keeps those that it finds.
        for word, value in ((queue_layout.MAXSIZE, maxsize), (queue_layout.MAX_BYTES, limit)):
            if value > 0:
                self._open().header[word] = value

    def _attach(self, grant: Grant, name: str | None, coder: Coder | None) -> None:
        self.name, self._coder = name, coder
        self._shared: Shared | None = Shared(grant)
        self._outbox: Outbox | None = None
        self._inbox: Inbox | None = None
        _queues.add(self)

    def __getstate__(self) -> tuple[Ticket, str | None, Coder | None]:
        hold = self._open().hold
        ticket = hold.ticket() if self.name else hold.transfer()
        return ticket, self.name, self._coder

    def __setstate__(self, state: tuple[Ticket, str | None, Coder | None]) -> None:
        self._attach(state[0].claim(), *state[1:])

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<Queue{name}, {f'{self.qsize()} items' if self._shared else 'closed'}>"

    def _open(self) -> Shared:
        forks.notice()
        if (shared := self._shared) is None:
            raise ValueError("the queue is closed")
        return shared

    # Producing

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Copy `obj` into the queue. Raises `queue.Full` if there is no room in time."""
        if rest := self._try_put(obj, block):
            finish(self._put(InThread(), *rest, _deadline(block, timeout)))

    def put_nowait(self, obj: T) -> None:
        self.put(obj, block=False)

    async def aput(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """As `put`. If it is cancelled, the item is not queued."""
        if rest := self._try_put(obj, block):
            await self._put(InLoop(), *rest, _deadline(block, timeout))

    def _try_put(self, obj: T, block: bool) -> tuple[Outbox, items.Item, slots.Slot | None] | None:
        """All of a put that takes no waiting. If that is not enough, it returns how far it got."""
        shared, item = self._open(), items.Item(obj, self._coder, "cannot put item")
        if 0 < (limit := shared.header[queue_layout.MAX_BYTES]) < item.nbytes:
            raise InvalidRequestError(
                f"an item of {format_size(item.nbytes)} can never fit a queue of "
                f"{format_size(limit)}; raise max_bytes"
            )
        if not block and not shared.has_room(item):
            raise Full
        if (outbox := self._outbox) is None:
            with forks.lock:
                outbox = self._outbox = self._outbox or Outbox(shared)
        if item.size >= _SLOW_TO_COPY or not (slot := outbox.pool.take_free(item.size)):
            return outbox, item, None
        item.write(slot.view, slot.address)
        return None if outbox.send(slot, item) else (outbox, item, slot)

    async def _put(
        self,
        waiter: Waiter,
        outbox: Outbox,
        item: items.Item,
        slot: slots.Slot | None,
        deadline: float,
    ) -> None:
        slot, shared = slot or await waiter.aside(partial(outbox.copy, item)), self._open()
        has_waited = False
        while not outbox.send(slot, item):
            if (left := deadline - time.monotonic()) <= 0:
                raise Full
            shared.ask_for_ring()
            has_waited = True
            if outbox.send(slot, item):
                break
            await waiter.until_readable(shared.bell.fd, min(left, _RECHECK))
        if has_waited:  # other producers may be waiting for the ring that we have used up
            shared.pass_ring_on()

    # Consuming

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """The next item, which no one else will change. Raises `queue.Empty` if none comes."""
        if (buffer := self._take()) is None:
            buffer = finish(self._wait(InThread(), _deadline(block, timeout)))
        item: T = items.read(buffer, self._coder)
        return item

    def get_nowait(self) -> T:
        return self.get(block=False)

    async def aget(self, block: bool = True, timeout: float | None = None) -> T:
        """As `get`. If it is cancelled, no item is lost."""
        if (buffer := self._take()) is None:
            buffer = await self._wait(InLoop(), _deadline(block, timeout))
        item: T = items.read(buffer, self._coder)
        return item

    def _take(self) -> "Buffer | None":
        shared = self._open()
        if (inbox := self._inbox) is None:
            with forks.lock:
                inbox = self._inbox = self._inbox or Inbox(shared)
        return inbox.take()

    async def _wait(self, waiter: Waiter, deadline: float) -> Buffer:
        """It never suspends while it has an item, which is why a cancelled task loses none."""
        shared = self._open()
        while (left := deadline - time.monotonic()) > 0:
            await waiter.until_readable(shared.notes.fd, left)
            if (buffer := self._take()) is not None:
                return buffer
        raise Empty

    # The rest of `multiprocessing.Queue`

    def qsize(self) -> int:
        return queue_layout.depth(self._open().notes.fd) + (
            len(self._inbox.notes) if self._inbox else 0
        )

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return not self._open().has_room()

    def close(self) -> None:
        """Let go of the queue. What was put stays in it, and what was got stays valid."""
        self._shared = self._outbox = self._inbox = None

    def join_thread(self) -> None:
        """Does nothing. An item is in the queue when `put` returns, so there is no thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, as `join_thread`."""


def _deadline(block: bool, timeout: float | None) -> float:
    if not block:
        return 0
    return math.inf if timeout is None else time.monotonic() + timeout


_queues: WeakRegistry[Queue[Any]] = WeakRegistry()


@forks.in_child
def _start_afresh() -> None:
    """The parent's slots and locks stay the parent's."""
    for queue in _queues:
        queue._outbox = queue._inbox = None
