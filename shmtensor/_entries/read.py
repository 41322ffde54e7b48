"""Reading an entry: ask the daemon for a lease, then view the leased memory as tensors."""

from functools import partial
from typing import Any

from shmtensor._entries import repeating
from shmtensor._entries.lease import Lease
from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._segments import mapping
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Hold
from shmtensor._session.waiters import InLoop
from shmtensor._wire.commands import Get
from shmtensor._wire.limits import check_wait


def acquire(connection: Connection, command: Get, wait: float | None = 0) -> Grant:
    """Take a lease, and map nothing yet."""
    hold = Hold(connection)
    return Grant(hold, *connection.call(command, hold=hold, wait=wait))


def get(connection: Connection, command: Get, wait: float | None, viewing: Viewing) -> Any:
    if wait != 0:
        check_wait(wait)
    tree = repeating.get(connection, command, viewing)
    if tree is not repeating.MISS:
        return tree
    viewing.check()
    channel = connection.channel
    grant = acquire(connection, command, wait)
    repeating.remember(channel, command, grant)
    try:
        tree, _ = trees.view(grant, viewing)
    except Exception:
        mapping.clear_all_of(grant.hold)
        raise
    return tree


def lease(connection: Connection, command: Get, wait: float | None, viewing: Viewing) -> Lease:
    viewing.check()
    return Lease(acquire(connection, command, wait), viewing)


async def lease_in_loop(
    connection: Connection, command: Get, wait: float | None, viewing: Viewing
) -> Lease:
    """Importing the framework and building the tensors may be slow, so other threads do both."""
    waiter = InLoop()
    await waiter.aside(viewing.check)

    async def acquire_in_loop() -> Grant:
        hold = Hold(connection)
        return Grant(hold, *await connection.request(waiter, command, hold=hold, wait=wait))

    # The lease is in no variable here, or the traceback of a cancelled task would keep it alive.
    return await waiter.aside(partial(Lease, await acquire_in_loop(), viewing))
