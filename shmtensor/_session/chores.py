"""Background threads that run only while they have work."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from shmtensor._os import unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session import forks


class Chore:
    """Calls `step` again and again, for as long as `work` is not empty. A child starts with none.

    Nothing here waits for a lock, so a finalizer or a signal handler may call `start`.
    """

    def __init__(
        self, work: set[Any] | dict[Any, Any] | deque[Any], step: Callable[[], None]
    ) -> None:
        self._work = work
        self._step = step
        self._running = unpatched.Lock()
        forks.in_child(self._reset)

    def start(self) -> None:
        """Call this after adding to the work."""
        if not self._running.locked():
            with contextlib.suppress(RuntimeError):  # no room for a thread: the next call tries too
                start_thread(self._run, ())

    def _run(self) -> None:
        # No thread is started while this one has the lock, so look again after each release.
        while self._work and self._running.acquire(blocking=False):
            try:
                while self._work:
                    self._step()
            finally:
                self._running.release()

    def _reset(self) -> None:
        self._work.clear()
        self._running = unpatched.Lock()
