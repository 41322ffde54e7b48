"""Asking the daemon to change a cache's size."""

import math
import os
import time
from collections.abc import Callable

from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_layout import EVICTS, LEVELS, LOG_SIZE
from shmtensor._items.cache.cache_sizing import Sizer
from shmtensor._os import headroom, locks
from shmtensor._session.holds import Hold
from shmtensor._wire.cache_commands import ClearCache
from shmtensor._wire.commands import Claim, Grow
from shmtensor.errors import DaemonUnavailableError, NotFoundError, OutOfSpaceError

_REST = 0.25  # seconds after a refusal in which a cache that evicts does not ask again
_NO_ROOM = "memory or the daemon's quota is nearly used up; delete entries, or raise --max-bytes"
_LONG_REST = 30  # the same if the daemon gave no answer, since finding that out may take long
_MOMENT = 1.0


class Growth:
    """One process's way to the daemon, for one cache."""

    def __init__(self, hold: Hold, fd: int, header: memoryview) -> None:
        self._hold = hold
        self._holder = os.getpid()
        self._fd = fd
        self._header = header
        self._rests_until = -math.inf
        self._silent_until = -math.inf
        self.refusal = _NO_ROOM  # why it last failed to grow

    def grow_log(self, needed: int) -> None:
        size = cache_layout.next_log_size(self._header, needed)
        headroom.require(size - self._header[LOG_SIZE])
        self._grow(0, needed)

    def offer_to_grow_log(self, more: int, *, is_urgent: bool) -> None:
        """For a ring that is smaller than it may be, and that can also go on as it is."""
        needed = self._header[LOG_SIZE] + more
        self._if_possible(lambda: self.grow_log(needed), is_urgent=is_urgent)

    def grow_index(self) -> bool:
        """Returns False if it has no more levels than before."""
        levels = self._header[LEVELS] + 1
        if not cache_layout.has_room_for(self._header, levels):
            return False

        def grow() -> None:
            size = cache_layout.level_start(levels)
            headroom.require(size - cache_layout.level_start(levels - 1))
            self._grow(levels, 0)

        if self._header[EVICTS]:
            self._if_possible(grow, is_urgent=False)
        else:
            grow()
        return self._header[LEVELS] >= levels

    def repair(self) -> None:
        """Returns once no change of the log's shape is left unfinished."""
        self._grow(0, 0)

    def clear(self) -> None:
        def alone(sizer: Sizer) -> None:
            counted = cache_layout.counted(sizer.header)
            sizer.clear()
            for _ in sizer.free_the_rest(counted):
                pass

        self._ask(ClearCache(self._hold.version_id), alone, patience=None)

    def _if_possible(self, grow: Callable[[], None], *, is_urgent: bool) -> None:
        now = time.monotonic()
        if now < self._silent_until or (now < self._rests_until and not is_urgent):
            return
        counted = cache_layout.counted(self._header)
        try:
            grow()
        except OutOfSpaceError as error:
            self.refusal = str(error)
        except DaemonUnavailableError as error:
            self.refusal = str(error)
            self._silent_until = time.monotonic() + _LONG_REST
        if cache_layout.counted(self._header) == counted:
            self._rests_until = time.monotonic() + _REST

    def _grow(self, levels: int, log_size: int) -> None:
        command = Grow(self._hold.version_id, levels, log_size)
        self._ask(command, lambda sizer: sizer.grow(levels, log_size, lambda _: None), patience=0)

    def _ask(
        self, command: Grow | ClearCache, alone: Callable[[Sizer], None], patience: float | None
    ) -> None:
        """Make the change `alone` if the daemon has forgotten the cache.

        It does once a deleted cache has no lease: a forked child has only borrowed its parent's,
        and a process may be late to take its own again after a restart. The cache then ends with
        the last process that has it open.
        """
        try:
            if self._holder != os.getpid():
                hold = Hold(self._hold.connection, self._hold.version_id)
                claim = Claim(hold.version_id, segment=0)
                hold.connection.call(claim, hold=hold, patience=patience)
                self._hold = hold
                self._holder = os.getpid()
            reply = self._hold.connection.call(command, patience=patience).reply
        except NotFoundError:
            self._change_alone(alone)
        else:
            self.refusal = reply.message or self.refusal

    def _change_alone(self, change: Callable[[Sizer], None]) -> None:
        deadline = time.monotonic() + _MOMENT
        with locks.reopen(self._fd) as own, Sizer(self._fd) as sizer:
            while not locks.try_lock(own.fd, 0):
                if time.monotonic() > deadline:
                    raise OutOfSpaceError(
                        "a stopped process is changing the cache's size; continue it, or end it"
                    )
                time.sleep(0.001)
            try:
                sizer.repair()
                change(sizer)
            finally:
                locks.unlock(own.fd, 0)  # closing is not enough if another thread has forked
