"""A queue of trees between processes. An item is copied once, and never goes through the daemon."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from shmtensor._items import messages
from shmtensor._items.codecs import Codec, Coder
from shmtensor._items.queue.inbox import NOTHING, Taking
from shmtensor._items.queue.open_queue import OpenQueue, Reserver, claim_queue, open_queue
from shmtensor._items.reservation import Reservation
from shmtensor._items.waiting import deadline_of, one_task_at_a_time
from shmtensor._session import pickles
from shmtensor._session.waiters import InLoop, InThread, finish
from shmtensor.client import Client, connect
from shmtensor.errors import InvalidRequestError

T = TypeVar("T")


class Queue(Generic[T]):
    """As `multiprocessing.Queue`. With a `name`, any process may open it, and it lasts until it is
    deleted. Without one, it lasts as long as a process has it, and travels by pickle or fork.

    `put` waits while the queue holds `maxsize` items, or the item would take it past `max_bytes`.
    `Queue(8)` means `maxsize=8`. `codec`, such as the `pickle` module, is used for the objects that
    a tree cannot hold.
    """

    def __init__(
        self,
        name: str | int | None = None,
        *,
        maxsize: int = 0,
        max_bytes: int | str | None = None,
        codec: Codec | None = None,
        client: Client | None = None,
    ) -> None:
        if isinstance(name, int):
            if maxsize:
                raise InvalidRequestError(f"Queue({name}) means maxsize={name}; give just one")
            maxsize = name
            name = None
        self.name = name
        self._coder = Coder.of(codec)
        connection = (client or connect()).connection
        self._queue: OpenQueue | None = open_queue(connection, name, maxsize, max_bytes)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        state = f"{self.qsize()} items" if self._queue else "closed"
        return f"<Queue{name}, {state}>"

    def __copy__(self) -> "Queue[T]":
        """Another opening of the same queue, which stays open if this one is closed."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _queue=self._open())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A queue with no name could end before its pickle is loaded, so the pickle holds it."""
        hold = self._open().shared.hold
        return vars(self) | {"_queue": hold.ticket() if self.name else pickles.ticket_for(hold)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _queue=claim_queue(state["_queue"]))

    def _open(self) -> OpenQueue:
        queue = self._queue
        if queue is None:
            raise ValueError("the queue is closed")
        return queue

    # Producing

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Copy `obj` into the queue. Raises `queue.Full` if there is no room in time."""
        queue = self._queue or self._open()
        message = messages.pack(obj, self._coder)
        slot = queue.try_put(message, copies_ahead=block)
        if slot is not True:
            finish(
                queue.wait_to_put(InThread(), message, slot or None, deadline_of(block, timeout))
            )

    def put_nowait(self, obj: T) -> None:
        self.put(obj, block=False)

    async def aput(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """As `put`. If it is cancelled, the item is not queued."""
        queue = self._open()
        message = messages.pack(obj, self._coder)
        slot = queue.try_put(message, copies_ahead=False)
        if slot is not True:
            await queue.wait_to_put(InLoop(), message, slot or None, deadline_of(block, timeout))

    def reserve(
        self,
        shape: int | Sequence[int],
        dtype: Any,
        block: bool = True,
        timeout: float | None = None,
    ) -> Reservation:
        """`with queue.reserve(shape, dtype) as tensor:` fills an item in place, with no copy.

        It is a torch tensor for one of torch's dtypes, and otherwise an array. Its values are
        arbitrary at first. It is queued on a clean exit, and is no longer yours after that. Entry
        and exit each wait for room, as `put` does. `async with` works too.
        """
        return Reservation(Reserver(self._open(), block, timeout), shape, dtype)

    # Consuming

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """The next item, which no one else will change. Raises `queue.Empty` if none comes."""
        queue = self._queue or self._open()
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

    def close(self) -> None:
        """Let go of the queue. What was put stays in it, and what was got stays valid."""
        self._queue = None

    def join_thread(self) -> None:
        """Does nothing. An item is in the queue when `put` returns, so there is no thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, as `join_thread`."""
