"""How a caller waits: by blocking its thread, or by yielding to its event loop.

Code that waits is written only once, as a coroutine that takes a waiter. `InLoop` makes it an
ordinary coroutine. `InThread` blocks instead of suspending, so `finish` can run the same coroutine
from start to end as a plain function call, with no event loop.
"""

import contextlib
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from shmtensor._os.late_imports import asyncio

T = TypeVar("T")


class Waiter(Protocol):
    @property
    def wake(self) -> Callable[[], object]:
        """Ends one `wait`, from any thread."""

    async def wait(self, seconds: float | None) -> bool:
        """Wait for `wake`, forever if `seconds` is None. Returns False if the time ran out."""

    async def aside(self, work: Callable[[], T]) -> T:
        """Call something that may block: in an event loop, on another thread."""


class Stopped(BaseException):
    """Ends a thread's wait, as cancelling ends a task's."""


class InThread:
    def __init__(self) -> None:
        self._wakes: SimpleQueue[bool] = SimpleQueue()
        self.wake = partial(self._wakes.put, True)

    def stop(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._wakes.put(False)

    async def wait(self, seconds: float | None) -> bool:
        try:
            if not self._wakes.get(timeout=seconds and min(seconds, threading.TIMEOUT_MAX / 2)):
                raise Stopped
        except Empty:
            return False
        return True

    async def aside(self, work: Callable[[], T]) -> T:
        return work()


class InLoop:
    def __init__(self) -> None:
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, seconds: float | None) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await self._woken.wait()
        except TimeoutError:
            return False
        self._woken.clear()
        return True

    async def aside(self, work: Callable[[], T]) -> T:
        future = self._loop.run_in_executor(None, work)
        try:
            return await future
        finally:
            del future, work  # or a cancelled task's traceback would keep their leases


def finish(steps: Coroutine[Any, Any, T]) -> T:
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")
