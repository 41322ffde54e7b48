"""The versions of a name, as they are published."""

import logging
import time
from typing import Self

from shmtensor._entries import options
from shmtensor._session.connection import Connection
from shmtensor._session.waiters import InLoop, InThread, Waiter, finish
from shmtensor._wire import protocol
from shmtensor.entry import Entry
from shmtensor.errors import DaemonUnavailableError

_REDIAL_PAUSE = 0.05


class Watch:
    """An iterator of `Entry`, for `for` and for `async for`. It holds no lease.

    Each step is one request, which the daemon keeps until there is a version to tell of. So
    nothing queues up behind a slow watcher, which gets the newest version when it next asks.
    """

    def __init__(
        self, connection: Connection, name: str, given: options.GetOptions, seen: str | None = None
    ) -> None:
        self._connection, self._wait = connection, options.waiting(given, default=None)
        self._fields = options.selection(protocol.check_name(name), given)
        # By id, since a daemon that has lost its runtime folder numbers versions from 1 again.
        self.seen = seen
        # The time stands in for a first request, which would block an event loop.
        self._since = time.time() if given.get("min_version") is None else 0

    async def next(self, waiter: Waiter) -> Entry:
        began, warned = time.monotonic(), False
        while True:
            left = self._wait and max(self._wait - (time.monotonic() - began), 0)
            try:
                call = await self._connection.request(
                    waiter, "info", self._fields | {"after": self.seen}, wait=left, patience=0
                )
            except DaemonUnavailableError as error:
                if left == 0:
                    raise
                if not warned:
                    logging.getLogger("shmtensor").warning(
                        "shmtensor: still watching %r, though %s", self._fields["name"], error
                    )
                warned = True
                await waiter.wait(_REDIAL_PAUSE)
                continue
            entry, since = Entry.from_wire(call.reply["entry"]), self._since
            self.seen, self._since, self._fields["min_version"] = call.reply["version_id"], 0, None
            if entry.created >= since:
                return entry

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return finish(self.next(InThread()))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Entry:
        return await self.next(InLoop())
