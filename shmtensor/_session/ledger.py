"""What one daemon knows about this process, and would forget in a restart.

The client keeps this list so that it can tell the next serving process all of it again.
"""

import contextlib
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
from shmtensor.errors import ShmTensorError


class Registration(Finalized):
    """Anything that the daemon remembers for this process under an id, until this object dies.

    There are two kinds. A `Hold` registers a lease, and a `Notice` a follower's status.
    """

    ended = False
    version_id = ""  # of the version that it keeps alive, if it keeps one
    is_transfer = False  # whether it waits for another process to claim it

    def __init__(self, ledger: "Ledger", given_id: str = "") -> None:
        self.id = given_id or new_id()
        self._ledger = ledger
        self.finalize_with(ledger.releases.steps(self.id))

    def end(self) -> None:
        """Tell the daemon to forget it now, without waiting for this object to die."""
        self.ended = True
        self.finalize()


class Notice(Registration):
    """A status that the daemon shows to others. It keeps no memory alive.

    `compose` is a method that takes the notice's id, and returns the command with the status.
    """

    deleted_at = 0.0  # when the name that it is about last ended, by the daemon's clock

    def __init__(self, ledger: "Ledger", compose: Callable[[str], commands.Command[Any]]) -> None:
        super().__init__(ledger)
        self._compose = weakref.WeakMethod(compose)
        ledger.notices.add(self)

    def post(self, channel: Channel | None) -> None:
        """Send the status, without waiting. If the daemon is away, it is told when it is back."""
        compose = self._compose()
        if not (channel and compose) or channel.is_interrupted_here():
            return
        with contextlib.suppress(ShmTensorError):  # the next channel posts it again
            self._ledger.send(channel, compose(self.id), [self])


# The transfer leases that wait for another process to claim them. Nothing else refers to them, so
# this keeps them alive, and with them their connection.
unclaimed: dict[str, Registration] = {}


class Ledger:
    """One connection's registrations. It refers to them weakly, so it keeps none from ending."""

    def __init__(self) -> None:
        self.releases = Releases()
        self.granted: WeakRegistry[Registration] = WeakRegistry()  # the holds that have a lease
        self.repeated: WeakRegistry[Registration] = WeakRegistry()  # and those of repeated gets
        self.notices: WeakRegistry[Notice] = WeakRegistry()
        # Memory outlives the daemon for as long as it is mapped, unless it is `cuda_ipc`.
        # For each lease on such memory, this has the method to call with the cause of its loss.
        self.on_gpus: dict[str, weakref.WeakMethod[Callable[[str], None]]] = {}

    def held(self) -> list[Registration]:
        return [hold for hold in (*self.granted, *self.repeated) if not hold.ended]

    def resume(self, channel: Channel, holds: Sequence[Registration]) -> None:
        """Take these leases again, on a new channel."""
        if holds:
            leases = [(hold.id, hold.version_id, hold.is_transfer) for hold in holds]
            self.send(channel, commands.Resume(leases), holds)

    def send(
        self, channel: Channel, command: commands.Command[Any], about: Sequence[Registration]
    ) -> None:
        """There is no need to wait for the answer, since the daemon serves requests in order."""
        channel.submit(command, Call(new_id(), done=lambda: None), threading.TIMEOUT_MAX)
        for registration in about:
            # If it ended a moment ago, its release may have overtaken our request. Send it again.
            if registration.ended:
                self.releases.add(registration.id)

    def on_event(self, event: Event) -> None:
        """Act on a message that the daemon has sent unasked."""
        if event.event == "claimed":
            transfer = unclaimed.pop(event.lease, None)
            if transfer:
                transfer.end()
        elif event.event == "lost":
            self._report_loss(event.lease, "its GPU's keeper died")
        elif event.event == "deleted":
            for notice in self.notices:
                if notice.id == event.lease:
                    notice.deleted_at = event.time or 0

    def on_daemon_gone(self) -> None:
        for hold in self.held():
            self._report_loss(hold.id, "the daemon went away")

    def _report_loss(self, lease_id: str, why: str) -> None:
        reference = self.on_gpus.pop(lease_id, None)
        lose = reference() if reference else None
        if lose:
            lose(why)
