"""A process's connection to a daemon, and the leases that it holds there.

Clients, leases and tensors all refer to their connection, and it hangs up when the last of them
is gone. It opens a new channel when it has none: after a fork, or after the daemon went away.
"""

import contextlib
import errno
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shmtensor._os import handles
from shmtensor._os.finalizer import Finalized, start_thread
from shmtensor._session import launch
from shmtensor._session.channel import Call, Channel, CutOff
from shmtensor._session.releases import Releases
from shmtensor._session.waiters import InThread, Waiter, finish
from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import AccessDeniedError, DaemonUnavailableError, DeviceError, ShmTensorError

# Safe to send again after a crash: they change nothing that outlives it, or take a version's id.
_REPEATABLE = frozenset(
    {"get", "get_or_begin", "transfer", "claim", "info", "list", "stats"}
    | {"begin", "revise", "commit"}
)
_MAX_CRASHES = 3  # a request that kills the daemon must not do so for ever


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
        self._granted: set[weakref.ref[Hold]] = set()

    def _live(self) -> Channel | None:
        channel = self.channel
        return channel if channel and channel.resumed and not channel.closed else None

    def open(self, *, patience: float | None = None, start: bool = False) -> Channel:
        """The live channel, waiting up to `patience` (by default, the timeout) for a daemon.

        Only `connect` may `start` one: replacing a daemon that died would hide its entries' loss.
        """
        return self._live() or finish(self._open(InThread(), patience, start))

    async def _open(self, waiter: Waiter, patience: float | None, start: bool = False) -> Channel:
        path, timeout, _ = self.settings
        deadline = time.monotonic() + (timeout if patience is None else patience)
        pause = 0.002
        while not (channel := self._live()):
            left = deadline - time.monotonic()
            if left <= 0 or not self._lock.locked():  # many callers must not each block a thread
                dial = partial(self._dial, max(left, 0.05) if patience is None else timeout)
                if channel := await waiter.aside(dial):
                    break
                if time.monotonic() > deadline:
                    raise DaemonUnavailableError(
                        f"no daemon is running at {path}; "
                        f"start one with 'shmtensord --address {path}'"
                    )
                if start:
                    launch.start_daemon(path)
            await waiter.wait(pause)
            pause = min(pause * 2, 0.05)
        return channel

    def _dial(self, seconds: float) -> Channel | None:
        path, _, label = self.settings
        try:
            with self._lock:
                if self.channel is None or self.channel.closed:
                    self.channel = Channel(path, label, seconds, self.releases, _on_event)
                self.channel.start()
                if not self.channel.resumed:
                    self._resume(self.channel, self.holds())
                    self.channel.resumed = True
                return self.channel
        except TimeoutError:
            raise self._silent() from None
        except PermissionError:
            raise AccessDeniedError(
                f"the daemon at {path} is not open to you; its 'users' setting, or its "
                "sockets' group, says who may connect"
            ) from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise handles.out_of_fds("this process") from None
        return None

    def call(
        self,
        op: str,
        fields: Message,
        *,
        hold: "Hold | None" = None,
        wait: float | None = 0,
        fds: Sequence[int] = (),
        patience: float | None = None,
    ) -> Call:
        """Make a request, and block until it is answered."""
        return finish(
            self.request(InThread(), op, fields, hold=hold, wait=wait, fds=fds, patience=patience)
        )

    async def request(
        self,
        waiter: Waiter,
        op: str,
        fields: Message,
        *,
        hold: "Hold | None" = None,
        wait: float | None = 0,
        fds: Sequence[int] = (),
        patience: float | None = None,
    ) -> Call:
        """A lease that the request takes belongs to `hold`.

        The daemon may keep it for `wait` seconds (None: forever) until it can be granted.
        """
        request = {"op": op, "id": hold.id if hold else protocol.new_id(), **fields}
        began, crashes = time.monotonic(), 0
        while True:
            channel = self._live() or await self._open(waiter, patience)
            request["wait"] = (
                wait and max(wait - (time.monotonic() - began), 0) if crashes else wait
            )
            try:
                call = await self._exchange(waiter, channel, request, fds)
                break
            except CutOff as error:
                crashes += 1
                if op not in _REPEATABLE or (crashes > _MAX_CRASHES and wait == 0):
                    raise DaemonUnavailableError(f"{error}, and the {op} may not be done") from None
                await waiter.aside(partial(channel.join, self.settings.timeout))
            except DaemonUnavailableError:
                if not (crashes and op == "commit"):
                    raise
                raise DaemonUnavailableError(
                    "the daemon restarted during the commit: the version was lost, or else it was "
                    "published and has been replaced since"
                ) from None
        if hold:
            hold.version_id = call.reply.get("version_id", hold.version_id)
            self._granted.add(weakref.ref(hold, self._granted.discard))
            if channel.closed:  # too late for the list that a new channel has sent
                with contextlib.suppress(DaemonUnavailableError):
                    self._resume(await self._open(waiter, 0), [hold])
        return call

    async def _exchange(
        self, waiter: Waiter, channel: Channel, request: Message, fds: Sequence[int]
    ) -> Call:
        timeout, wait = self.settings.timeout, request["wait"]
        call = Call(waiter.wake)
        try:
            channel.submit(request, call, timeout, fds)
            while not (call.reply or call.cut_off):  # an earlier call may wake the waiter late
                if not await waiter.wait(None if wait is None else wait + timeout):
                    raise self._silent()
            if call.cut_off:
                raise channel.gone()
            protocol.raise_if_error(call.reply)
        except BaseException:
            channel.cancel(request["id"])
            call.handles.clear()
            raise
        return call

    def holds(self) -> list["Hold"]:
        alive = (reference() for reference in self._granted.copy())
        return [hold for hold in alive if hold and not hold.ended]

    def _resume(self, channel: Channel, holds: list["Hold"]) -> None:
        """Register leases again. No one waits for the answer: later requests follow it in order."""
        if holds:
            leases = [
                {"id": hold.id, "version_id": hold.version_id, "transfer": hold.is_transfer}
                for hold in holds
            ]
            request = {"op": "resume", "id": protocol.new_id(), "leases": leases}
            channel.submit(request, Call(tuple), threading.TIMEOUT_MAX)
            for hold in holds:
                if hold.ended:  # just now, so its release may have gone first
                    self.releases.add(hold.id)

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

    lost: str | None = None
    ended = is_transfer = False
    _before_transfer: tuple[Callable[[], None], ...] = ()

    def __init__(self, connection: Connection, version_id: str = "") -> None:
        self.connection = connection
        self.id = protocol.new_id()
        self.version_id = version_id
        self._releases = connection.releases
        self.finalize_with(self._releases.steps(self.id))

    def end(self) -> None:
        _on_gpus.pop(self.id, None)
        self.ended = True
        self.finalize()

    def watch_for_loss(self, before_transfer: Callable[[], None]) -> None:
        """For memory on a GPU, which is valid only while its keeper lives."""
        _on_gpus[self.id] = self
        self._before_transfer = (*self._before_transfer, before_transfer)

    def check(self) -> None:
        if self.lost:
            raise DeviceError(self.lost)

    def transfer(self) -> "Ticket":
        """Keep the version alive until another process claims it, or this one exits."""
        for finish_writes in self._before_transfer:
            finish_writes()
        hold = Hold(self.connection, self.version_id)
        hold.is_transfer = True  # already, since a crash may follow the reply at once
        self.connection.call("transfer", {"version_id": self.version_id}, hold=hold, patience=0)
        _unclaimed[hold.id] = hold
        return Ticket(self.connection, self.version_id, hold.id)


class Ticket(NamedTuple):
    """What another process needs to take over a transfer lease."""

    connection: Connection
    version_id: str
    lease_id: str | None = None  # None where something else keeps the version alive

    def claim(self, segment: int | None = None) -> tuple[Hold, Call]:
        """A lease, with the manifest and every handle, or with one segment's handle alone."""
        hold = Hold(self.connection, self.version_id)
        fields = {"version_id": self.version_id, "transfer": self.lease_id, "segment": segment}
        return hold, self.connection.call("claim", fields | {"describe": True}, hold=hold)


_connections: weakref.WeakValueDictionary[Settings, Connection] = weakref.WeakValueDictionary()
_unclaimed: dict[str, Hold] = {}
_on_gpus: weakref.WeakValueDictionary[str, Hold] = weakref.WeakValueDictionary()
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
        hold.end()
    elif event["event"] == "lost" and (hold := _on_gpus.get(event["lease"])):
        _report_loss(hold, "its GPU's keeper died")
    elif event["event"] == "closed":
        with _registry_lock:
            owners = [each for each in _connections.values() if each.releases is event["releases"]]
        for connection in owners:
            holds = connection.holds()
            for hold in holds:
                if hold.id in _on_gpus:
                    _report_loss(hold, "the daemon went away")
            if holds:
                start_thread(_redial, (weakref.ref(connection),))


def _redial(reference: weakref.ref[Connection]) -> None:
    """Reconnect unasked while there are leases, so that an idle holder's memory stays counted."""
    pause = 0.01
    while (connection := reference()) and connection.holds():
        with contextlib.suppress(ShmTensorError):
            connection.open(patience=0)
            return
        del connection
        time.sleep(pause := min(pause * 2, 1))


def _report_loss(hold: Hold, why: str) -> None:
    _on_gpus.pop(hold.id, None)
    hold.lost = f"tensors on a GPU are no longer valid, since {why}; publish and get them again"
    logging.getLogger("shmtensor").critical("shmtensor: %s", hold.lost)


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
    _on_gpus.clear()


_registry_lock = threading.Lock()
os.register_at_fork(after_in_child=_after_fork)
