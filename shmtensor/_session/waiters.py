"""How a caller waits: by blocking its thread, or by yielding to its event loop.

Code that waits is written only once, as a coroutine that takes a waiter. `InLoop` makes it an
ordinary coroutine. `InThread` blocks instead of suspending, so `finish` can run the same coroutine
from start to end as a plain function call, with no event loop.
"""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol, TypeVar

from shmtensor._os.handles import Handle
from shmtensor._os.late_imports import asyncio
from shmtensor._os.unpatched import Lock, in_greenlet, poll

T = TypeVar("T")

_FOREVER = threading.TIMEOUT_MAX / 2
_SPIN = 0.0001  # seconds for which a thread looks at an fd before it goes to sleep on it
_LONGEST_POLL = 86400  # poll() cannot take much longer timeouts
# A greenlet's pauses between two looks for a reply grow from the first of these to the second.
_MOMENT = 0.001
_LONGEST_PAUSE = 0.02


class Waiter(Protocol):
    """One caller's way to wait."""

    reads_replies: bool  # whether the caller may first block for a moment, to read its own reply

    @property
    def wake(self) -> Callable[[], object]:
        """Ends one `wait`, from any thread."""

    async def wait(self, seconds: float | None) -> bool:
        """Wait for `wake`, forever if `seconds` is None. Returns False if the time ran out."""

    async def until_readable(self, fd: int, seconds: float) -> None:
        """Wait until this can be read, or the time is up. It may also return early."""

    async def aside(self, work: Callable[[], T]) -> T:
        """Call something that may block: in an event loop, on another thread."""


class Stopped(BaseException):
    """Ends a thread's wait, as cancelling ends a task's."""


def _unlock(lock: Lock) -> None:
    # A finalizer may get here as Python exits, when this module's globals are gone.
    try:  # noqa: SIM105
        lock.release()
    except RuntimeError:  # an earlier wake has not been used yet
        pass


class InThread:
    """Blocks the calling thread.

    Under gevent or eventlet, other greenlets run during a long wait, if it `may_switch`.
    """

    def __init__(
        self, *, may_switch: bool = True, reads_replies: bool = False, spins: bool = True
    ) -> None:
        self.reads_replies = reads_replies
        self._spins = spins
        # It is locked until a wake. A `SimpleQueue` would not do: its `get` waits for ever if the
        # timeout runs out while the thread is in a signal's handler, or has lost its core.
        self._asleep = Lock()
        self._asleep.acquire()
        self._must_stop = False
        self._may_switch = may_switch
        self.wake = partial(_unlock, self._asleep)

    def stop(self) -> None:
        """Make `wait` raise `Stopped`. Takes no lock, so a finalizer may call it."""
        self._must_stop = True
        self.wake()

    async def wait(self, seconds: float | None) -> bool:
        seconds = _FOREVER if seconds is None else min(seconds, _FOREVER)
        if not (self._may_switch and in_greenlet()):
            return self._block(seconds)
        # A real thread cannot wake a greenlet. Most replies come at once, so block for a moment.
        # After that, let the other greenlets run, and look now and then.
        deadline = time.monotonic() + seconds
        pause = _MOMENT
        woken = self._block(min(seconds, _MOMENT))
        while not woken:
            left = deadline - time.monotonic()
            if left <= 0:
                break
            time.sleep(min(pause, left))
            woken = self._block(0)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return woken

    def _block(self, seconds: float) -> bool:
        woken = self._asleep.acquire(timeout=seconds)
        if self._must_stop:
            self._must_stop = False
            raise Stopped
        return woken

    async def until_readable(self, fd: int, seconds: float) -> None:
        if in_greenlet():
            select.select([fd], [], [], min(seconds, _LONGEST_POLL))  # which is the patched one
            return
        events = poll()
        events.register(fd, select.POLLIN)
        # Waking a sleeper costs both sides more than a small item does, so first look for a moment.
        patience = time.monotonic() + min(seconds, _SPIN)
        while self._spins and time.monotonic() < patience:
            if events.poll(0):
                return
        events.poll(1000 * min(seconds, _LONGEST_POLL))

    async def aside(self, work: Callable[[], T]) -> T:
        return work()


class InLoop:
    """Suspends the calling task, so that the rest of its asyncio loop goes on."""

    reads_replies = False

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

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

    async def until_readable(self, fd: int, seconds: float) -> None:
        # A loop has one reader for each fd, and several tasks may wait.
        with Handle(os.dup(fd)) as own:
            self._loop.add_reader(own.fd, self._woken.set)
            try:
                await self.wait(min(seconds, _LONGEST_POLL))
            finally:
                self._loop.remove_reader(own.fd)

    async def aside(self, work: Callable[[], T]) -> T:
        future = self._loop.run_in_executor(None, work)
        try:
            return await future
        finally:
            del future, work  # or a cancelled task's traceback would keep their leases


def finish(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through an `InThread`, and so never suspends."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")
