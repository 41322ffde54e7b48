"""A stream of trees between processes. Each item goes to every subscriber, from one copy."""

from typing import Generic, NoReturn, Self, TypeVar

from shmtensor._items.codecs import Codec, Coder
from shmtensor._items.producer import Producer
from shmtensor._items.queue.inbox import NOTHING
from shmtensor._items.stream.open_stream import OpenStream
from shmtensor._items.stream.stream_layout import DEFAULT_MAXSIZE
from shmtensor._items.stream.subscription import Attempt, Subscription
from shmtensor._items.waiting import deadline_of, one_task_at_a_time
from shmtensor._session.waiters import InLoop, InThread, finish
from shmtensor.client import Client, connect
from shmtensor.errors import InvalidRequestError

T = TypeVar("T")


class _Unstated(int):
    """A default that can be told from the same number, given by the caller."""


_UNSTATED = _Unstated(DEFAULT_MAXSIZE)


class Stream(Producer[T, OpenStream]):
    """Each item that is put goes to every subscriber. With a `name`, any process may open it, and
    it lasts until it is deleted. Without one, it lasts as long as a process has it, and travels by
    pickle or fork.

    `put` waits while a subscriber is `maxsize` items behind, or the item would put it more than
    `max_bytes` behind. The limits are the stream's, so a process that states none keeps those that
    it finds. `codec`, such as the `pickle` module, is used for the objects that a tree cannot hold.
    """

    __module__ = "shmtensor"
    _kind = OpenStream

    def __init__(
        self,
        name: str | int | None = None,
        *,
        maxsize: int = _UNSTATED,
        max_bytes: int | str | None = None,
        codec: Codec | None = None,
        client: Client | None = None,
    ) -> None:
        stated = None if maxsize is _UNSTATED else maxsize
        super().__init__(name, stated, max_bytes, Coder.of(codec), (client or connect()).connection)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<Stream{name}{'' if self._opened else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def subscribe(self, *, latest: bool = False) -> "Subscriber[T]":
        """A subscriber to the items that are put from now on, for use in this process.

        It gets every item, and producers wait for it. With `latest`, it gets only the newest item,
        and they never do.
        """
        stream = self._open()
        return Subscriber(stream, stream.subscribe(self._coder, is_latest=bool(latest)))


class Subscriber(Generic[T]):
    """From `Stream.subscribe`. A loop over it waits for each item, and ends when it is closed."""

    __module__ = "shmtensor"

    def __init__(self, stream: OpenStream, subscription: Subscription) -> None:
        self._stream: OpenStream | None = stream  # so that the process opens the stream only once
        self._subscription: Subscription | None = subscription
        self._skipped_at_close = 0

    def __repr__(self) -> str:
        return f"<Subscriber, {f'{self.skipped} skipped' if self._subscription else 'closed'}>"

    def __reduce__(self) -> NoReturn:
        raise InvalidRequestError(
            "a subscriber serves only the process that made it; send the stream, and call "
            "subscribe() there"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Subscription:
        subscription = self._subscription
        if subscription is None:
            raise ValueError("the subscriber is closed")
        return subscription

    @property
    def skipped(self) -> int:
        """How many items it has passed over in all, on its way to those that it got."""
        subscription = self._subscription
        return subscription.skipped if subscription else self._skipped_at_close

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """The next item, which no one else will change. Raises `queue.Empty` if none comes."""
        subscription = self._open()
        attempt = Attempt()
        try:
            item: T = subscription.take(attempt)
            if item is NOTHING:
                deadline = deadline_of(block, timeout)
                item = finish(subscription.wait_to_take(InThread(spins=False), attempt, deadline))
            return item
        except BaseException:
            subscription.give_back(attempt)
            raise

    def get_nowait(self) -> T:
        return self.get(block=False)

    async def aget(self, block: bool = True, timeout: float | None = None) -> T:
        """As `get`. If it is cancelled, no item is lost."""
        subscription = self._open()
        attempt = Attempt()
        try:
            item: T = subscription.take(attempt)
            if item is NOTHING:
                deadline = deadline_of(block, timeout)
                async with one_task_at_a_time(subscription.fileno(), deadline):
                    item = await subscription.wait_to_take(InLoop(), attempt, deadline)
            return item
        except BaseException:
            subscription.give_back(attempt)
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.get()
        except ValueError:
            if self._subscription:
                raise
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.aget()
        except ValueError:
            if self._subscription:
                raise
        raise StopAsyncIteration

    def close(self) -> None:
        """Producers no longer wait for it. What it has got stays valid."""
        subscription = self._subscription
        if subscription:
            self._skipped_at_close = subscription.skipped
            self._subscription = None
            self._stream = None
            subscription.close()
