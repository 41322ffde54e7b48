"""A queue of trees between processes. An item is copied once, and never goes through the daemon."""

import copy
from typing import Generic, TypeVar

from shmtensor._items import items
from shmtensor._items.codecs import Codec, Coder
from shmtensor._items.queue.open_queue import OpenQueue, check_limits
from shmtensor._session.waiters import InLoop, InThread, finish
from shmtensor.client import Client, connect
from shmtensor.errors import InvalidRequestError

T = TypeVar("T")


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
        limits = check_limits(maxsize, max_bytes)
        coder = Coder.of(codec)
        self.name = name
        self._queue = OpenQueue.open((client or connect()).connection, name, limits, coder)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        state = "closed" if self._queue.is_closed else f"{self.qsize()} items"
        return f"<Queue{name}, {state}>"

    def __copy__(self) -> "Queue[T]":
        """Another opening of the same queue, which stays open if this one is closed."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _queue=copy.copy(self._queue))
        return twin

    # Producing

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Copy `obj` into the queue. Raises `queue.Full` if there is no room in time."""
        unsent = self._queue.try_put(obj, block)
        if unsent:
            finish(self._queue.wait_to_put(InThread(), unsent, block, timeout))

    def put_nowait(self, obj: T) -> None:
        self.put(obj, block=False)

    async def aput(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """As `put`. If it is cancelled, the item is not queued."""
        unsent = self._queue.try_put(obj, block)
        if unsent:
            await self._queue.wait_to_put(InLoop(), unsent, block, timeout)

    # Consuming

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """The next item, which no one else will change. Raises `queue.Empty` if none comes."""
        buffer = self._queue.try_take()
        if buffer is None:
            buffer = finish(self._queue.wait_to_take(InThread(), block, timeout))
        item: T = items.read(buffer, self._queue.coder)
        return item

    def get_nowait(self) -> T:
        return self.get(block=False)

    async def aget(self, block: bool = True, timeout: float | None = None) -> T:
        """As `get`. If it is cancelled, no item is lost."""
        buffer = self._queue.try_take()
        if buffer is None:
            buffer = await self._queue.wait_to_take(InLoop(), block, timeout)
        item: T = items.read(buffer, self._queue.coder)
        return item

    # The rest of `multiprocessing.Queue`

    def qsize(self) -> int:
        return self._queue.depth()

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return not self._queue.shared().has_room()

    def close(self) -> None:
        """Let go of the queue. What was put stays in it, and what was got stays valid."""
        self._queue.close()

    def join_thread(self) -> None:
        """Does nothing. An item is in the queue when `put` returns, so there is no thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, as `join_thread`."""
