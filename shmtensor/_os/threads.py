"""Threads that are safe to start, and to wait for, while the user may press Ctrl-C."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable

from shmtensor._os.unpatched import RLock, start_new_thread

_MAX_THREADS = 8

# `threading.Thread.start` is written in Python. An interrupt in the middle of it can come out as a
# RuntimeError, or leave the new thread stuck on a lock. This function is a single C call instead.
# Like a daemon thread, the thread that it starts does not keep the process alive.
start_thread = start_new_thread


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
