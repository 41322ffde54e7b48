"""Threads that are safe to start, and to wait for, while the user may press Ctrl-C."""

import contextlib
import ctypes
import operator
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from shmtensor._os import libc
from shmtensor._os.unpatched import RLock, start_new_thread

T = TypeVar("T")

_MAX_THREADS = 8
# The kernel sends these to the thread at fault, and skips their handlers if it has them blocked.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}
_BLOCKED = libc.signal_set(signal.valid_signals() - _FAULTS)

_set_mask = libc.holding_gil.pthread_sigmask
# In a thread of ours: the signals that it would have blocked if the program had started it.
_programs_mask: ContextVar[bytes | None] = ContextVar("shmtensor_signal_mask", default=None)


def _current_mask() -> bytes:
    mask = ctypes.create_string_buffer(len(_BLOCKED))
    _set_mask(signal.SIG_BLOCK, None, mask)
    return mask.raw


def without_signals(start: Callable[[], T]) -> T:
    """Call something that starts threads, so that they never take a signal sent to the process.

    A thread that took Ctrl-C would leave the main thread asleep. uWSGI's handler ends Python in
    the thread that it runs in, and hangs if that is not the main one. A new thread may take a
    waiting signal before its first line, so it must inherit a mask that blocks them.
    """
    block = partial(_set_mask, signal.SIG_BLOCK, _BLOCKED, None)
    restore = partial(_set_mask, signal.SIG_SETMASK, _current_mask(), None)
    steps: list[Callable[[], Any]] = [block, start, restore]
    try:
        result: T = list(map(operator.call, steps))[1]  # so no interrupt falls between
    except BaseException:
        restore()
        raise
    return result


def start_thread(function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    """Like a daemon thread, the new one does not keep the process alive.

    `threading.Thread.start` is written in Python. An interrupt in the middle of it can come out as
    a RuntimeError, or leave the new thread stuck on a lock. `start_new_thread` is one C call.
    """
    mask = _programs_mask.get() or _current_mask()
    without_signals(partial(start_new_thread, _run, (mask, function, arguments)))


def _run(mask: bytes, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    _programs_mask.set(mask)
    function(*arguments)


@contextlib.contextmanager
def programs_signals() -> Iterator[None]:
    """For the user's own code on a thread of ours. A process that it starts inherits the mask."""
    mask = _programs_mask.get()
    with contextlib.ExitStack() as stack:
        if mask:
            stack.callback(_set_mask, signal.SIG_SETMASK, _current_mask(), None)
            _set_mask(signal.SIG_SETMASK, mask, None)
        yield


def in_parallel(work: Callable[[int], object], items: Iterable[int]) -> None:
    """Call `work` on each item, on several cores. No call outlasts this one, even on Ctrl-C."""
    queue = deque(items)
    failures: list[BaseException] = []

    def drain(busy: RLock) -> None:
        """Hold `busy` while working, so that taking it is a way to wait for this thread."""
        try:
            with busy:
                while True:
                    try:
                        item = queue.popleft()
                    except IndexError:
                        return
                    work(item)
        except BaseException as error:
            queue.clear()
            failures.append(error)

    count = min(len(os.sched_getaffinity(0)), _MAX_THREADS, len(queue))
    helpers = [RLock() for _ in range(count - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # no room for a thread: fewer then do the work
            for busy in helpers:
                start_thread(drain, (busy,))
        drain(RLock())
    finally:
        # The caller goes on to unmap and close what a helper may still be writing to.
        while helpers:
            try:
                queue.clear()
                with helpers[-1]:
                    helpers.pop()
            except BaseException as interrupt:
                failures.append(interrupt)
    if failures:
        raise failures.pop(0)
