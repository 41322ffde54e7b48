"""A subscriber's end of a stream.

Threads and signal handlers may get at once, with no lock. Each opens the next item, and then tries
to replace the subscriber's `Progress` in one step. Whoever fails drops the item and starts again.
"""

import itertools
import operator
import sys
import time
from dataclasses import dataclass, replace
from queue import Empty
from typing import Any

from shmtensor._items import messages, undecodable
from shmtensor._items.codecs import Coder
from shmtensor._items.queue.inbox import NOTHING
from shmtensor._items.queue.queue_layout import IS_AWAITED
from shmtensor._items.queue.shared import CUT_OFF, End
from shmtensor._items.stream.arenas import Arenas
from shmtensor._items.stream.shared import SharedStream
from shmtensor._items.stream.stream_layout import CURSORS, IS_LATEST, MAX_SEATS, PIDS, READY, TAKEN
from shmtensor._os import locks
from shmtensor._os.edges import Edges
from shmtensor._session import forks
from shmtensor._session.waiters import Waiter
from shmtensor.errors import InvalidRequestError, NotFoundError, OutOfSpaceError

# Seconds between two looks for what wakes nobody: the stream's end, and an item whose producer was
# killed just after it had put it.
_RECHECK = 0.5
_CLOSED = sys.maxsize  # a cursor that is behind nothing


@dataclass(frozen=True, slots=True, eq=False)
class Progress:
    cursor: int
    skipped: int = 0
    given_back: tuple[Any, ...] = ()  # items before the cursor whose `get` raised


class Attempt:
    """How far one call of `get` has come. The call keeps this until it has returned."""

    def __init__(self) -> None:
        self.item: Any = NOTHING
        self.won: list[None] = []  # not empty once the item is this call's to deliver


class Subscription(End):
    """A seat, which ends when this is closed or dies. A forked child has no part in it."""

    _shared: SharedStream

    def __init__(
        self, shared: SharedStream, arenas: Arenas, coder: Coder | None, *, is_latest: bool
    ) -> None:
        super().__init__(shared)
        self.is_latest = is_latest
        self.is_closed = False
        self._arenas = arenas
        self._coder = coder
        self._log = shared.log
        self._seat = self._take_seat()
        words = self._header.words
        words[CURSORS + self._seat] = self._log.end()
        words[PIDS + self._seat] = self.pid
        words[IS_LATEST + self._seat] = is_latest
        self._header.flags[self._seat] = 1
        locks.try_lock(self._locks, READY + self._seat)
        # Until now producers did not see us, and may have freed what they put.
        self._progress = [Progress(self._log.end())]
        self._show_cursor()

    def _take_seat(self) -> int:
        for seat in range(MAX_SEATS):
            if locks.try_lock(self._locks, TAKEN + seat):
                return seat
        raise OutOfSpaceError(f"the stream has {MAX_SEATS} subscribers, its limit; close idle ones")

    @property
    def skipped(self) -> int:
        return self._progress[0].skipped

    def close(self) -> None:
        """The seat stays taken until this dies, since another thread may yet move its cursor."""
        self.is_closed = True
        forks.notice()
        if not self.is_inherited:
            self._header.flags[self._seat] = 0
            self._show_cursor()
            self._shared.wake_subscribers()

    def require_usable(self) -> None:
        forks.notice()
        if self.is_closed:
            raise ValueError("the subscriber is closed")
        if self.is_inherited:
            raise InvalidRequestError(
                "a subscriber serves only the process that made it; call subscribe() in this one"
            )

    # Taking

    def take(self, attempt: Attempt) -> Any:
        """The next item, or NOTHING. If its arena is new to us, this asks the daemon."""
        while not attempt.won:
            self.require_usable()
            before = self._progress[0]
            end = self._log.end()
            if before.given_back and not (self.is_latest and before.cursor < end):
                attempt.item = before.given_back[0]
                self._swap(before, replace(before, given_back=before.given_back[1:]), attempt.won)
            elif before.cursor < end:
                self._take_at(end - 1 if self.is_latest else before.cursor, before, attempt)
            else:
                attempt.item = NOTHING
                return NOTHING
        self._show_cursor()
        return attempt.item

    def _take_at(self, position: int, before: Progress, attempt: Attempt) -> None:
        skipped = before.skipped + position - before.cursor + len(before.given_back)
        after = Progress(position + 1, skipped)
        ((place, _, generation),) = self._log.notes(position, position + 1)
        try:
            use = self._arenas.open(place, generation)
        except CUT_OFF:
            self.require_usable()
            raise
        if use is None:
            is_outdated = self.is_latest and self._log.end() > position + 1
            self.require_usable()
            if not is_outdated and self._pass_over(before, after):
                raise NotFoundError("an item is lost: the daemon no longer has its memory")
            return
        try:
            attempt.item = messages.unpack(use, self._coder)
        except Exception as error:
            if undecodable.takes_item(error, use, self._coder):
                self._pass_over(before, after)
            raise
        self._swap(before, after, attempt.won)

    def _pass_over(self, before: Progress, after: Progress) -> bool:
        """Skip an item that cannot be got. Returns False if another call has moved on meanwhile."""
        won: list[None] = []
        self._swap(before, replace(after, skipped=after.skipped + 1), won)
        return bool(won)

    def give_back(self, attempt: Attempt) -> None:
        """After an exception, wherever it came from: leave the item for the next `get`."""
        done: list[None] = []
        while attempt.won and not done:
            before = self._progress[0]
            self._swap(before, replace(before, given_back=(attempt.item, *before.given_back)), done)
        attempt.item = NOTHING  # a traceback may keep `attempt` for long
        self._show_cursor()

    def _swap(self, before: Progress, after: Progress, won: list[None]) -> None:
        """If the progress is still `before`, make it `after` and add an element to `won`.

        The iterators are lazy, so all of that happens within `extend`, which runs no bytecode.
        """
        index_if_same = itertools.compress([0], map(operator.is_, self._progress, [before]))
        won.extend(map(operator.setitem, [self._progress], index_if_same, [after]))

    def _cursor(self) -> int:
        return _CLOSED if self.is_closed else self._progress[0].cursor

    def _show_cursor(self) -> None:
        """Tell the producers how far we are. It repeats if another call has got further."""
        words = self._header.words
        while words[CURSORS + self._seat] != self._cursor():
            words[CURSORS + self._seat] = self._cursor()
        if not self.is_latest:
            locks.fence()
            if words[IS_AWAITED] and self._shared.has_room():
                self._shared.ring()

    # Waiting

    async def wait_to_take(self, waiter: Waiter, attempt: Attempt, deadline: float) -> Any:
        """It never suspends while it has an item, which is why a cancelled task loses none."""
        with Edges(self._shared.news.fd) as news:
            while True:
                news.clear()
                item = self.take(attempt)
                if item is not NOTHING:
                    return item
                if self._log.end() <= self._cursor():  # what was put before its end can be got
                    self._shared.require_alive()
                left = deadline - time.monotonic()
                if not left > 0:  # also if the timeout is NaN
                    raise Empty
                await waiter.until_readable(news.fd, min(left, _RECHECK))

    def fileno(self) -> int:
        """A number that no other subscriber of this process has."""
        return self._opening.fd
