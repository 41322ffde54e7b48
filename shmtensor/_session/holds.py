"""A lease as the library holds it, and how it passes to another process."""

import logging
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self

from shmtensor._os.handles import Handle
from shmtensor._session.connection import Connection
from shmtensor._session.ledger import Registration, unclaimed
from shmtensor._wire import commands
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import new_ids
from shmtensor._wire.replies import VersionReply
from shmtensor.errors import DeviceError


class Hold(Registration):
    """One lease. It ends when this object dies, so whatever uses the memory must refer to it.

    Make the hold first, and pass it to the request that takes the lease. Then no interrupt can
    leave a lease without an owner.
    """

    lost: str | None = None  # if its `cuda_ipc` memory is gone, the message that says so
    on_loss: tuple[Callable[[str], object], ...] = ()  # each is then called with that message
    marked_pages: tuple[object, ...] = ()  # they have its mark, where torch maps its memory
    _before_transfer: tuple[Callable[[], None], ...] = ()

    def __init__(self, connection: Connection, version_id: str = "", lease_id: str = "") -> None:
        self.connection = connection.usable()
        self.version_id = version_id
        super().__init__(self.connection.ledger, lease_id)

    @classmethod
    def many(cls, connection: Connection, count: int) -> list[Self]:
        """Quicker than making each on its own, which would ask the kernel for every id."""
        connection = connection.usable()
        holds = [cls.__new__(cls) for _ in range(count)]
        for hold, lease_id in zip(holds, new_ids(count), strict=True):
            hold.connection = connection
            Registration.__init__(hold, connection.ledger, lease_id)
        return holds

    def end(self) -> None:
        self._ledger.on_gpus.pop(self.id, None)
        super().end()

    def check(self) -> None:
        """Raise if the leased memory is gone."""
        if self.lost:
            raise DeviceError(self.lost)

    def watch_for_loss(self, before_transfer: Callable[[], None]) -> None:
        """Mark a lease on `cuda_ipc` memory, which is lost if the daemon or the GPU's keeper dies.

        `before_transfer` must wait until this process's writes to that memory are complete.
        """
        # The callback must not refer to `self`, or the lease would never end.
        on_gpus = self._ledger.on_gpus
        lease_id = self.id
        on_gpus[lease_id] = weakref.WeakMethod(self._lose, lambda _: on_gpus.pop(lease_id, None))
        self._before_transfer = (*self._before_transfer, before_transfer)

    def _lose(self, why: str) -> None:
        self.lost = f"tensors on a GPU are no longer valid, since {why}; publish and get them again"
        for tell in self.on_loss:
            tell(self.lost)
        logging.getLogger("shmtensor").critical("shmtensor: %s", self.lost)

    def ticket(self) -> "Ticket":
        """It takes no lease, so it serves only while something else keeps the version alive."""
        return Ticket(self.connection, self.version_id)

    def finish_writes(self) -> None:
        """Wait until another process would see all that this one has written to the memory."""
        for wait in self._before_transfer:
            wait()

    def transfer(self) -> "Ticket":
        """Keep the version alive until another process claims it, or this one exits."""
        self.finish_writes()
        hold = Hold(self.connection, self.version_id)
        # Before the request: if the daemon crashes right after its reply, another thread takes
        # this lease again, and must take it as a transfer.
        hold.is_transfer = True
        self.connection.call(commands.Transfer(self.version_id), hold=hold, patience=0)
        unclaimed[hold.id] = hold
        return Ticket(self.connection, self.version_id, hold.id)


class Grant(NamedTuple):
    """A lease that has just been granted, with all that it takes to build the version's tensors."""

    hold: Hold
    reply: VersionReply
    handles: list[Handle]  # one for each segment, unless it is `cuda_ipc`

    def entry(self) -> Entry:
        """Only if the command asked the daemon to `describe` it."""
        assert self.reply.entry
        return self.reply.entry.unpacked()


class Ticket(NamedTuple):
    """What a process needs to lease a version by its id. It can be pickled."""

    connection: Connection
    version_id: str
    lease_id: str | None = None  # the transfer lease to end, if that is what keeps the version

    def claim(self, segment: int | None = None) -> Grant:
        """A lease, with the manifest and every handle, or with one segment's handle alone."""
        hold = Hold(self.connection, self.version_id)
        command = commands.Claim(self.version_id, self.lease_id, segment, describe=segment is None)
        return Grant(hold, *self.connection.call(command, hold=hold))
