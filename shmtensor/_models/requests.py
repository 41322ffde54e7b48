"""The `with` block of a request, whose end is noticed wherever a signal's exception lands.

Such an exception can cut `__enter__` short after it has done its work, or `__exit__` before it has
done any. So no line of Python has to run for a request to end. A `with` statement looks up
`__exit__` before it enters, and drops it when it is left, by whatever way. Each lookup here gives a
new object, and a request lasts only as long as that object does.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from shmtensor._os.late_imports import asyncio
from shmtensor._session.waiters import InLoop, InThread, Waiter, finish
from shmtensor._wire.entry import Entry
from shmtensor.errors import InvalidRequestError

M = TypeVar("M")
M_co = TypeVar("M_co", covariant=True)


class Visit(weakref.ref[object]):
    """A follower's record of a request. It refers to the object that the request lasts for."""

    thread: int
    task: object  # in `async with`, and else None
    bound: object = None  # what the follower has given it

    # A weak reference would go by its object, which may be gone.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def is_in_this_thread(self) -> bool:
        return self.thread == threading.get_ident()

    def would_block(self, other: "Visit") -> bool:
        """Whether the other request could not go on while this one waits."""
        return self.thread == other.thread and self.task in (None, other.task)


class Host(Protocol[M_co]):
    """The follower's side."""

    _visits: set[Visit]

    async def _enter(self, waiter: Waiter, visit: Visit) -> tuple[M_co, Entry]: ...

    async def _after_request(self, waiter: Waiter) -> None: ...


class _Exit:
    """A method whose bound form, if it is looked up before the request begins, ends it by dying."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, request: "Request[Any] | None", _: object = None) -> Callable[..., Any]:
        if request is None:
            return self._method
        bound = partial(self._method, request)
        if request._visit is None:
            request._block = weakref.ref(bound)
        return bound


class Request(Generic[M]):
    """What `ModuleFollower.current` returns: a context manager for one use."""

    _block: Callable[[], object] = type(None)  # gives the `__exit__` that a `with` statement holds
    _visit: Visit | None = None

    def __init__(self, follower: Host[M]) -> None:
        self._follower = follower
        self._entered = threading.Lock()

    async def _enter(self, waiter: Waiter, task: object) -> tuple[M, Entry]:
        if not self._entered.acquire(blocking=False):
            raise InvalidRequestError("call current() again for each 'with'")
        visits = self._follower._visits
        # `_block()` must not go into a variable, which a traceback would keep. An `ExitStack` has
        # not looked it up, and then the request lasts at most as long as this object.
        visit = self._visit = Visit(self._block() or self, visits.discard)
        visit.thread = threading.get_ident()
        visit.task = task
        try:
            return await self._follower._enter(waiter, visit)
        except BaseException:
            visits.discard(visit)
            raise

    async def _leave(self, waiter: Waiter) -> None:
        if self._visit:
            self._follower._visits.discard(self._visit)
        await self._follower._after_request(waiter)

    def __enter__(self) -> tuple[M, Entry]:
        return finish(self._enter(InThread(), None))

    @_Exit
    def __exit__(self, *_: object) -> None:
        finish(self._leave(InThread()))

    async def __aenter__(self) -> tuple[M, Entry]:
        return await self._enter(InLoop(), asyncio.current_task())

    @_Exit
    async def __aexit__(self, *_: object) -> None:
        await self._leave(InLoop())
