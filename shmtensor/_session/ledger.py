"""The leases that this process holds at one daemon.

A daemon that restarts has forgotten all leases, so the client keeps this list to take them again.
"""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from shmtensor._os.finalizer import Finalized
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session.channel import Call, Channel
from shmtensor._session.releases import Releases
from shmtensor._wire import commands
from shmtensor._wire.limits import new_id
from shmtensor._wire.replies import Event
from shmtensor.errors import DeviceError, ShmTensorError


class LedgerItem(Finalized):
    """What a ledger knows of one lease. The lease ends when this object dies."""

    lost: str | None = None  # if its memory on a GPU is gone, the message that says so
    on_loss: tuple[Callable[[str], object], ...] = ()  # each is then called with that message
    ended = is_transfer = False

    def __init__(self, ledger: "Ledger", version_id: str, lease_id: str = "") -> None:
        self.id, self.version_id, self._ledger = lease_id or new_id(), version_id, ledger
        self.finalize_with(ledger.releases.steps(self.id))

    def end(self) -> None:
        self._ledger.on_gpus.pop(self.id, None)
        self.ended = True
        self.finalize()

    def check(self) -> None:
        """Raise if the leased memory is gone."""
        if self.lost:
            raise DeviceError(self.lost)


class Notice(LedgerItem):
    """Something that the daemon should know until this object dies, also after a restart.

    `compose` is a method that takes the notice's id, and returns the command that says it.
    """

    def __init__(self, ledger: "Ledger", compose: Callable[[str], commands.Command[Any]]) -> None:
        super().__init__(ledger, "")
        self._compose = weakref.WeakMethod(compose)
        ledger.notices.add(self)

    def post(self, channel: Channel | None) -> None:
        """Does not wait. If the daemon is away, it is told when it is back."""
        if not (channel and (compose := self._compose())) or channel.is_interrupted_here():
            return
        with contextlib.suppress(ShmTensorError):  # the next channel posts it again
            self._ledger.send(channel, compose(self.id), [self])


# The transfer leases that wait for another process to claim them. Nothing else refers to them, so
# this keeps them alive, and with them their connection.
unclaimed: dict[str, LedgerItem] = {}


class Ledger:
    def __init__(self) -> None:
        self.releases = Releases()
        self.granted: WeakRegistry[LedgerItem] = WeakRegistry()
        self.notices: WeakRegistry[Notice] = WeakRegistry()
        # Host memory outlives the daemon for as long as it is mapped. Memory on a GPU does not.
        self.on_gpus: weakref.WeakValueDictionary[str, LedgerItem] = weakref.WeakValueDictionary()

    def held(self) -> list[LedgerItem]:
        return [item for item in self.granted if not item.ended]

    def resume(self, channel: Channel, items: Sequence[LedgerItem]) -> None:
        """Take these leases again, on a new channel."""
        if items:
            leases = [(it.id, it.version_id, it.is_transfer) for it in items]
            self.send(channel, commands.Resume(leases), items)

    def send(
        self, channel: Channel, command: commands.Command[Any], about: Sequence[LedgerItem]
    ) -> None:
        """There is no need to wait for the answer, since the daemon serves requests in order."""
        channel.submit(command, Call(new_id(), done=lambda: None), threading.TIMEOUT_MAX)
        for item in about:
            # If it ended a moment ago, its release may have overtaken our request. Send it again.
            if item.ended:
                self.releases.add(item.id)

    def on_event(self, event: Event) -> None:
        if event.event == "claimed" and (item := unclaimed.pop(event.lease, None)):
            item.end()
        elif event.event == "lost":
            self._report_loss(event.lease, "its GPU's keeper died")

    def on_daemon_gone(self) -> None:
        for item in self.held():
            self._report_loss(item.id, "the daemon went away")

    def _report_loss(self, lease_id: str, why: str) -> None:
        if item := self.on_gpus.pop(lease_id, None):
            item.lost = (
                f"tensors on a GPU are no longer valid, since {why}; publish and get them again"
            )
            for tell in item.on_loss:
                tell(item.lost)
            logging.getLogger("shmtensor").critical("shmtensor: %s", item.lost)
