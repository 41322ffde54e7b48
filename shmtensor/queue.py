"""A queue of trees between processes. An item is copied once, and never goes through the daemon."""

from typing import Any, TypeVar

from shmtensor._items.codecs import Codec, Coder
from shmtensor._items.producer import Producer
from shmtensor._items.queue.inbox import NOTHING, Taking
from shmtensor._items.queue.open_queue import OpenQueue
from shmtensor._items.waiting import deadline_of, one_task_at_a_time
from shmtensor._session.waiters import InLoop, InThread, finish
from shmtensor.client import Client, connect

T = TypeVar("T")


class _QueueCoder(Coder):
    """`_session.pickles` finds this frame on the stack, and keeps a lease until it is received."""

    def encode(self, value: object) -> Any:
        return super().encode(value)


class Queue(Producer[T, OpenQueue]):
    """As `multiprocessing.Queue`. With a `name`, any process may open it, and it lasts until it is
    deleted. Without one, it lasts as long as a process has it, and travels by pickle or fork.

    `put` waits while the queue holds `maxsize` items, or the item would take it past `max_bytes`.
    `Queue(8)` means `maxsize=8`. `codec`, such as the `pickle` module, is used for the objects that
    a tree cannot hold.
    """

    _kind = OpenQueue

    def __init__(
        self,
        name: str | int | None = None,
        *,
        maxsize: int = 0,
        max_bytes: int | str | None = None,
        codec: Codec | None = None,
        client: Client | None = None,
    ) -> None:
        connection = (client or connect()).connection
        super().__init__(name, maxsize or None, max_bytes, _QueueCoder.of(codec), connection)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        state = f"{self.qsize()} items" if self._opened else "closed"
        return f"<Queue{name}, {state}>"

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """The next item, which no one else will change. Raises `queue.Empty` if none comes."""
        queue = self._opened or self._open()
        taking = Taking()
        try:
            item: T = queue.try_take(taking, self._coder)
            if item is NOTHING:
                deadline = deadline_of(block, timeout)
                item = finish(queue.wait_to_take(InThread(), taking, self._coder, deadline))
            return item
        except BaseException:
            taking.give_back()
            raise

    def get_nowait(self) -> T:
        return self.get(block=False)

    async def aget(self, block: bool = True, timeout: float | None = None) -> T:
        """As `get`. If it is cancelled, no item is lost."""
        queue = self._open()
        taking = Taking()
        try:
            item: T = queue.try_take(taking, self._coder)
            if item is NOTHING:
                deadline = deadline_of(block, timeout)
                async with one_task_at_a_time(queue.shared.notes.fd, deadline):
                    item = queue.try_take(taking, self._coder)
                    if item is NOTHING:
                        item = await queue.wait_to_take(InLoop(), taking, self._coder, deadline)
            return item
        except BaseException:
            taking.give_back()
            raise

    # The rest of `multiprocessing.Queue`

    def qsize(self) -> int:
        return self._open().depth()

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return not self._open().shared.has_room()

    def join_thread(self) -> None:
        """Does nothing. An item is in the queue when `put` returns, so there is no thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, as `join_thread`."""
