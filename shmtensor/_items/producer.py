"""What `Queue` and `Stream` have in common: opening one, passing it on, and putting into it."""

from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from shmtensor._items import messages
from shmtensor._items.codecs import Coder
from shmtensor._items.queue.open_queue import OpenQueue, Reserver
from shmtensor._items.reservation import Reservation
from shmtensor._items.waiting import deadline_of
from shmtensor._session import pickles
from shmtensor._session.connection import Connection
from shmtensor._session.waiters import InLoop, InThread, finish
from shmtensor.errors import InvalidRequestError

T = TypeVar("T")
Opened = TypeVar("Opened", bound=OpenQueue)


class Producer(Generic[T, Opened]):
    """The producer's calls. A subclass adds the way to get items."""

    _kind: type[Opened]

    def __init__(
        self,
        name: str | int | None,
        maxsize: int | None,
        max_bytes: int | str | None,
        coder: Coder | None,
        connection: Connection,
    ) -> None:
        """A limit of None stays as it is."""
        if isinstance(name, int):
            if maxsize is not None:
                call = f"{type(self).__name__}({name})"
                raise InvalidRequestError(f"{call} means maxsize={name}; give just one")
            maxsize = name
            name = None
        self.name = name
        self._coder = coder
        self._opened: Opened | None = self._kind.open(connection, name, maxsize, max_bytes)

    def __copy__(self) -> Self:
        """Another opening, which stays open if this one is closed."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _opened=self._open())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """One with no name could end before its pickle is loaded, so the pickle holds it."""
        hold = self._open().shared.hold
        return vars(self) | {"_opened": hold.ticket() if self.name else pickles.ticket_for(hold)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _opened=self._kind.of(state["_opened"].claim()))

    def _open(self) -> Opened:
        opened = self._opened
        if opened is None:
            raise ValueError(f"the {self._kind.kind} is closed")
        return opened

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Copy `obj` into shared memory, once. Raises `queue.Full` if there is no room in time."""
        opened = self._opened or self._open()
        message = messages.pack(obj, self._coder)
        slot = opened.try_put(message, copies_ahead=block)
        if slot is not True:
            waiter = InThread(spins=opened.spins)
            finish(opened.wait_to_put(waiter, message, slot or None, deadline_of(block, timeout)))

    def put_nowait(self, obj: T) -> None:
        self.put(obj, block=False)

    async def aput(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """As `put`. If it is cancelled, the item is not sent."""
        opened = self._open()
        message = messages.pack(obj, self._coder)
        slot = opened.try_put(message, copies_ahead=False)
        if slot is not True:
            await opened.wait_to_put(InLoop(), message, slot or None, deadline_of(block, timeout))

    def reserve(
        self,
        shape: int | Sequence[int],
        dtype: Any,
        block: bool = True,
        timeout: float | None = None,
    ) -> Reservation:
        """`with queue.reserve(shape, dtype) as tensor:` fills an item in place, with no copy.

        It is a torch tensor for one of torch's dtypes, and otherwise an array. Its values are
        arbitrary at first. It is sent on a clean exit, and is no longer yours after that. Entry
        and exit each wait for room, as `put` does. `async with` works too.
        """
        return Reservation(Reserver(self._open(), block, timeout), shape, dtype)

    def close(self) -> None:
        """Let go of it. What was put can still be got, and what was got stays valid."""
        self._opened = None
