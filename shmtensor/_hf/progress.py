"""Waiting for another process's load, for as long as that makes progress.

A loader may be in another container, where we cannot see it. So it shows its progress through the
daemon. Time is cut into beats, each of which has a lock, and a thread of the loader's holds the
locks of the last few. A waiter that finds none of those held knows that the loader is suspended,
or has done no work for a long time.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from shmtensor._entries.publish import one_at_a_time
from shmtensor._hf import revisions
from shmtensor._os.threads import start_thread
from shmtensor._os.unpatched import Lock
from shmtensor._session.connection import Connection
from shmtensor.errors import NotFoundError, ShmTensorError

BEAT = 2.0  # seconds
IDLE_LIMIT = 40.0  # seconds without work, after which a loader that is running counts as stuck
_RECENT_BEATS = 3
# Less than these is what an idle process's background threads use.
_SOME_CPU = 0.05  # seconds
_SOME_BYTES = 1 << 16

T = TypeVar("T")
Working = Callable[[], contextlib.AbstractContextManager[None]]


class Stalled(Exception):
    """The process whose turn it is makes no progress."""


def in_turn(connection: Connection, name: str, attempt: Callable[[float, Working], T]) -> T:
    """Call `attempt(wait, working)` until it has not run out of time. May raise `Stalled`.

    It waits for its turn for `wait` seconds, and does its own work inside `with working():`.
    """
    has_begun = False

    def working() -> contextlib.AbstractContextManager[None]:
        nonlocal has_begun
        has_begun = True
        return _shown(connection, name)

    was_alive = True
    while True:
        try:
            return attempt(BEAT, working)
        except NotFoundError:
            if has_begun:
                raise
        is_alive = any(_is_held(connection, _lock(name, beat)) for beat in _recent_beats())
        if not (is_alive or was_alive):  # one miss may fall between two loaders' turns
            raise Stalled(f"another process has stopped in the middle of loading {name!r}")
        was_alive = is_alive


def _recent_beats() -> range:
    now = int(time.time() / BEAT)
    return range(now, now - _RECENT_BEATS, -1)


def _lock(name: str, beat: int) -> str:
    return f"loading/{revisions.digest(name)}/{beat}"


def _is_held(connection: Connection, lock: str) -> bool:
    try:
        with one_at_a_time(connection, lock, 0):
            return False
    except NotFoundError:
        return True


@contextlib.contextmanager
def _shown(connection: Connection, name: str) -> Iterator[None]:
    """Inside, waiters can see that this process is at work."""
    loading = Lock()
    beating = Lock()
    loading.acquire()
    try:
        start_thread(_beat, (connection, name, loading, beating))
        yield
    finally:
        loading.release()
        with beating:  # the caller may fork next
            pass


def _beat(connection: Connection, name: str, loading: Lock, beating: Lock) -> None:
    held: dict[int, contextlib.ExitStack] = {}
    work = _Work()
    with beating:
        try:
            while not loading.acquire(timeout=BEAT / 4):
                recent = _recent_beats()
                for beat in held.keys() - set(recent):
                    held.pop(beat).close()
                if recent[0] not in held and work.goes_on():
                    # A waiter may be trying the lock just now, or the daemon may be restarting.
                    with contextlib.suppress(ShmTensorError):
                        stack = contextlib.ExitStack()
                        stack.enter_context(one_at_a_time(connection, _lock(name, recent[0]), 0))
                        held[recent[0]] = stack
        finally:
            for stack in held.values():
                stack.close()


class _Work:
    """Watches the computing, reading and writing of this process's other threads."""

    def __init__(self) -> None:
        self._done = _work_done()
        self._idle_beats = 0  # counted, since a clock would run on while we are suspended

    def goes_on(self) -> bool:
        done = _work_done()
        if done >= self._done + 1:
            self._done = done
            self._idle_beats = 0
        self._idle_beats += 1
        return self._idle_beats * BEAT <= IDLE_LIMIT


def _work_done() -> float:
    """A number that grows by one for each small piece of work."""
    moved = 0
    with contextlib.suppress(OSError):  # a kernel need not count these
        moved = sum(map(int, Path("/proc/self/io").read_text().split()[1::2]))
    return (time.process_time() - time.thread_time()) / _SOME_CPU + moved / _SOME_BYTES
