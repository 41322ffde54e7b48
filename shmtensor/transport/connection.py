"""A process's connection to a daemon, and the leases that it holds there.

Clients, leases and tensors all refer to their connection, and it hangs up when the last of them
is gone. It opens a new channel when it has none: after a fork, or after the daemon went away.
"""

import errno
import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shmtensor import protocol
from shmtensor.errors import DaemonUnavailableError
from shmtensor.finalizing import Finalized
from shmtensor.memory import handles
from shmtensor.protocol import Message
from shmtensor.transport import launch
from shmtensor.transport.channel import Call, Channel
from shmtensor.transport.releases import Releases


class Settings(NamedTuple):
    path: Path
    timeout: float
    label: str | None


class Connection:
    def __init__(self, settings: Settings) -> None:
        self.channel: Channel | None = None
        self.settings = settings
        self._lock = threading.Lock()
        self.releases = Releases()

    def open(self, *, patience: float | None = None, start: bool = False) -> Channel:
        """The live channel, waiting up to `patience` (by default, the timeout) for a daemon.

        Only `connect` may `start` one: replacing a daemon that died would hide its entries' loss.
        """
        if (channel := self.channel) and not channel.closed:
            channel.start()
            return channel
        path, timeout, label = self.settings
        deadline = time.monotonic() + (timeout if patience is None else patience)
        pause = 0.002
        while True:
            try:
                with self._lock:
                    if self.channel is None or self.channel.closed:
                        left = timeout if patience is not None else deadline - time.monotonic()
                        self.channel = Channel(
                            path, label, max(left, 0.05), self.releases, _on_event
                        )
                    self.channel.start()
                    return self.channel
            except TimeoutError:
                raise self._silent() from None
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise handles.out_of_fds("this process") from None
            if time.monotonic() > deadline:
                raise DaemonUnavailableError(
                    f"no daemon is running at {path}; start one with 'shmtensord --address {path}'"
                )
            if start:
                launch.start_daemon(path)
            time.sleep(pause)
            pause = min(pause * 2, 0.05)

    def call(
        self,
        op: str,
        fields: Message,
        *,
        hold: "Hold | None" = None,
        wait: float | None = 0,
        fds: Sequence[int] = (),
    ) -> Call:
        """Make a request. A lease that it takes belongs to `hold`.

        The daemon may keep it for `wait` seconds (None: forever) until it can be granted.
        """
        channel, timeout = self.open(), self.settings.timeout
        request_id = hold.id if hold else protocol.new_id()
        answered = threading.Lock()
        answered.acquire()
        call = Call(answered.release)
        try:
            channel.submit({"op": op, "id": request_id, "wait": wait, **fields}, call, timeout, fds)
            limit = -1 if wait is None else min(wait + timeout, threading.TIMEOUT_MAX)
            if not answered.acquire(timeout=limit):
                raise self._silent()
            protocol.raise_if_error(call.reply)
        except BaseException:
            channel.cancel(request_id)
            call.handles.clear()
            raise
        return call

    def _silent(self) -> DaemonUnavailableError:
        path, timeout, _ = self.settings
        return DaemonUnavailableError(f"the daemon at {path} did not answer within {timeout:g} s")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.settings,)

    def __del__(self) -> None:
        if self.channel and not self.channel.closed:
            self.channel.stop()


class Hold(Finalized):
    """One lease. It ends when this object dies, so hang it on whatever uses the memory."""

    def __init__(self, connection: Connection, version_id: str = "") -> None:
        self.connection = connection
        self.id = protocol.new_id()
        self.version_id = version_id
        self._releases = connection.releases
        self.finalize_with(self._releases.steps(self.id))

    def end(self) -> None:
        self.finalize()

    def disown(self) -> None:
        """The daemon has ended this lease already."""
        self.finalize_with([])

    def transfer(self) -> "Ticket":
        """Keep the version alive until another process claims it, or this one exits."""
        self.connection.open(patience=0)
        hold = Hold(self.connection, self.version_id)
        self.connection.call("transfer", {"version_id": self.version_id}, hold=hold)
        _unclaimed[hold.id] = hold
        return Ticket(self.connection, self.version_id, hold.id)


class Ticket(NamedTuple):
    """What another process needs to take over a transfer lease."""

    connection: Connection
    version_id: str
    lease_id: str

    def claim(self, segment: int | None = None) -> tuple[Hold, Call]:
        """A lease, with the manifest and every handle, or with one segment's handle alone."""
        hold = Hold(self.connection, self.version_id)
        fields = {"version_id": self.version_id, "transfer": self.lease_id, "segment": segment}
        return hold, self.connection.call("claim", fields | {"describe": True}, hold=hold)


_connections: weakref.WeakValueDictionary[Settings, Connection] = weakref.WeakValueDictionary()
_unclaimed: dict[str, Hold] = {}
_last_unpickled: list[Connection] = []
_inherited: list[Channel] = []


def connection_to(settings: Settings) -> Connection:
    """This process's one connection with these settings."""
    with _registry_lock:
        return _connections.get(settings) or _connections.setdefault(settings, Connection(settings))


def _unpickle(settings: Settings) -> Connection:
    # Kept, or a process that drops each tensor before the next arrives would redial for each.
    _last_unpickled[:] = [connection := connection_to(settings)]
    return connection


def _on_event(event: Message) -> None:
    if event["event"] == "claimed" and (hold := _unclaimed.pop(event["lease"], None)):
        hold.disown()


def _after_fork() -> None:
    global _registry_lock
    _registry_lock = threading.Lock()
    for connection in list(_connections.values()):
        if connection.channel:
            connection.channel.abandon()
            _inherited.append(connection.channel)  # collecting it would touch the parent's sockets
        connection.releases.abandon()
        connection.__init__(connection.settings)  # type: ignore[misc]
    _unclaimed.clear()


_registry_lock = threading.Lock()
os.register_at_fork(after_in_child=_after_fork)
