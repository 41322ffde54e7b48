"""The versions of a name, as they are published."""

import logging
import time
from typing import Self

from shmtensor._session.connection import Connection
from shmtensor._session.waiters import InLoop, InThread, Waiter, finish
from shmtensor._wire.commands import Info
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import check_wait
from shmtensor._wire.replies import Description
from shmtensor.errors import DaemonUnavailableError

_REDIAL_PAUSE = 0.05


class Watch:
    """An iterator of `Entry`, for `for` and for `async for`. It holds no lease.

    Each step is one request, which the daemon keeps until there is a version to tell of. So
    nothing queues up behind a slow watcher, which gets the newest version when it next asks.
    """

    def __init__(self, connection: Connection, command: Info, wait: float | None) -> None:
        self._connection = connection
        self._command = command
        self._wait = check_wait(wait)
        # The id of the last version told of. Its number would not do, since a daemon that has
        # lost its runtime folder numbers versions from 1 again.
        self.seen = command.after
        self.epoch = command.epoch  # a follower's watch ends at a full stop
        # With no `min_version`, the version that is current now must be skipped. Asking which one
        # that is would block an event loop, so we note the time, and skip what is older.
        self._since = (time.monotonic(), time.time()) if command.min_version is None else None

    async def next(self, waiter: Waiter) -> Entry:
        """The next version. While there is no daemon, this tries again until `wait` runs out."""
        began = time.monotonic()
        warned = False
        command = self._command
        while True:
            command.after = self.seen
            command.epoch = self.epoch
            left = self._wait and max(self._wait - (time.monotonic() - began), 0)
            try:
                reply, _ = await self._connection.request(waiter, command, wait=left, patience=0)
            except DaemonUnavailableError as error:
                if left == 0:
                    raise
                if not warned:
                    logging.getLogger("shmtensor").warning(
                        "shmtensor: still watching %r, though %s", command.name, error
                    )
                warned = True
                await waiter.wait(_REDIAL_PAUSE)
                continue
            since = self._since
            self.seen = reply.version_id
            command.min_version = None
            self._since = None
            if since is None or _is_newer(reply, *since, asked=began):
                return reply.entry.unpacked()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return finish(self.next(InThread()))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Entry:
        return await self.next(InLoop())


def _is_newer(reply: Description, monotonic: float, unix: float, asked: float) -> bool:
    """Whether a version was published after a moment, which is given by both of our clocks."""
    # The monotonic clock is better, since no one can set it back. But a record that the first
    # release stored has only the wall clock's time, and such records outlast an upgrade.
    if reply.published is None:
        return reply.entry.created >= unix
    assert reply.clock is not None  # every reply to `info` has it
    # The daemon's monotonic clock is ours too, unless one of us is in a time namespace.
    now = time.monotonic()
    offset = 0 if asked <= reply.clock <= now else reply.clock - now
    return reply.published - offset >= monotonic
