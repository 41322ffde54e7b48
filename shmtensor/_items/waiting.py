"""Waiting for an item, or for room for one."""

import contextlib
import math
import time
import weakref
from collections.abc import AsyncIterator
from typing import Any

from shmtensor._os import limits
from shmtensor._os.late_imports import asyncio

# By event loop and fd. Each lock lasts as long as a task waits for it or has it.
_lines: weakref.WeakValueDictionary[tuple[object, int], Any] = weakref.WeakValueDictionary()


def deadline_of(block: bool, timeout: float | None) -> float:
    """When to give up, by `time.monotonic`."""
    if not block:
        return 0
    return math.inf if timeout is None else time.monotonic() + timeout


@contextlib.asynccontextmanager
async def one_task_at_a_time(fd: int, deadline: float) -> AsyncIterator[None]:
    """Line up the tasks that wait for this fd, so that only the first watches it.

    Each would otherwise take an fd of its own, and all would wake for every item. A task whose time
    is up leaves the line and goes ahead, to try once more.
    """
    lock = _lines.setdefault((asyncio.get_running_loop(), fd), asyncio.Lock())
    left = deadline - time.monotonic()
    is_first = False
    try:
        if left > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if left == math.inf else left):
                    is_first = await lock.acquire()
        with limits.refusing():  # a wait takes an fd, and a large copy a thread
            yield
    finally:
        if is_first:
            lock.release()
