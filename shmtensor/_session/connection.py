"""A process's connection to a daemon: it sends a command, and waits for the reply.

Clients, leases and tensors all refer to their connection, which hangs up when the last of them
is gone.
"""

import contextlib
import math
import time
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from shmtensor._os import uwsgi
from shmtensor._os.handles import Handle
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.channel import Call, Channel, CutOff
from shmtensor._session.dialer import Dialer, Settings
from shmtensor._session.ledger import Registration, unclaimed
from shmtensor._session.waiters import InThread, Waiter, finish
from shmtensor._wire import codec
from shmtensor._wire.commands import Command, Commit, CommitMany, Put, reply_type
from shmtensor._wire.limits import check_wait, new_id
from shmtensor._wire.replies import Reply, VersionIds, VersionReply
from shmtensor.errors import DaemonUnavailableError, ShmTensorError

R = TypeVar("R", bound=Reply)

_MAX_CRASHES = 3  # a request that kills the daemon must not do so for ever
_DEFAULT_TIMEOUT = 10.0
_LAST_CHANCE = 0.05  # seconds that any wait for the daemon gets, even when the time is up


class Answer(NamedTuple, Generic[R]):
    reply: R
    handles: list[Handle]  # the fds that came with it


class Connection(Dialer):
    """Any number of threads and tasks may share one. Get it from `connection_to`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        uwsgi.make_forks_safe()
        self._spare: Connection | None = None
        _all.add(self)

    def usable(self) -> "Connection":
        """The connection that the calling thread should use now, which is nearly always this one.

        The garbage collector may run a finalizer while a thread is inside this connection's own
        code. A call from that finalizer would wait for the code that it has interrupted. So it
        gets a spare connection, with sockets and a thread of its own.
        """
        forks.notice()
        if not self.is_interrupted_here():
            return self
        self._spare = self._spare or Connection(self.settings)
        return self._spare.usable()

    def open(self, *, patience: float | None = None, start: bool = False) -> Channel:
        return Dialer.open(self.usable(), patience=patience, start=start)

    def call(
        self,
        command: Command[R],
        *,
        hold: Registration | None = None,
        holds: Sequence[Registration] = (),
        wait: float | None = 0,
        fds: Sequence[int] = (),
        patience: float | None = None,
    ) -> Answer[R]:
        """As `request`, but it blocks the calling thread."""
        waiter = InThread(reads_replies=True)
        return finish(
            self.request(
                waiter, command, hold=hold, holds=holds, wait=wait, fds=fds, patience=patience
            )
        )

    async def request(
        self,
        waiter: Waiter,
        command: Command[R],
        *,
        hold: Registration | None = None,
        holds: Sequence[Registration] = (),
        wait: float | None = 0,
        fds: Sequence[int] = (),
        patience: float | None = None,
    ) -> Answer[R]:
        """Send a command, again if a crash cuts it off and that is safe, and return the answer.

        If the command takes a lease, that lease belongs to `hold`; if several, to `holds`. The
        daemon may keep the request for `wait` seconds (None: forever) until it can be granted.
        `patience` is how long to wait for a daemon to be there at all, by default the connection's
        timeout. The whole call, with any retries, takes at most that timeout plus `wait`.
        """
        usable = self.usable()
        if usable is not self:
            return await usable.request(
                waiter, command, hold=hold, holds=holds, wait=wait, fds=fds, patience=patience
            )
        request_id = hold.id if hold else new_id()
        wait = check_wait(wait)
        began = time.monotonic()
        ends = began + (math.inf if wait is None else wait)
        crashes = 0

        def timeout() -> float:
            """What is left of the timeout, which starts to run out when the wait is over."""
            return max(self.settings.timeout - max(time.monotonic() - ends, 0), _LAST_CHANCE)

        while True:
            channel = self._live() or await self._open(waiter, timeout(), patience)
            left = wait and max(ends - time.monotonic(), 0)
            try:
                call = Call(
                    request_id, waiter.wake, began if crashes else None, waiter.reads_replies
                )
                answer = await self._exchange(waiter, channel, command, call, timeout(), left, fds)
                break
            except CutOff as error:
                crashes += 1
                if not command.repeatable or (crashes > _MAX_CRASHES and wait == 0):
                    raise DaemonUnavailableError(
                        f"{error}, and the {command.op} may not be done"
                    ) from None
                await waiter.aside(partial(channel.join, timeout()))
            except DaemonUnavailableError:
                if not (crashes and isinstance(command, Commit | CommitMany | Put)):
                    raise
                raise DaemonUnavailableError(
                    "the daemon restarted during the commit: the version was lost, or else it was "
                    "published and has been replaced since"
                ) from None
        # Note what each hold now leases, so that it can be taken again after a restart.
        if isinstance(answer.reply, VersionIds):
            for each, version_id in zip(holds, answer.reply.version_ids, strict=True):
                each.version_id = version_id
        elif hold:
            holds = [hold]
            if isinstance(answer.reply, VersionReply) and answer.reply.version_id:
                hold.version_id = answer.reply.version_id
        for each in holds:
            self.ledger.granted.add(each)
        # If the daemon has just restarted, a new channel may already have taken the ledger's
        # leases again, without these. The call has succeeded, even if that daemon refuses us.
        if holds and channel.closed:
            with contextlib.suppress(ShmTensorError):
                self.ledger.resume(await self._open(waiter, timeout(), 0), holds)
        return answer

    async def _exchange(
        self,
        waiter: Waiter,
        channel: Channel,
        command: Command[R],
        call: Call,
        timeout: float,
        wait: float | None,
        fds: Sequence[int],
    ) -> Answer[R]:
        """One attempt, on one channel. If it fails or is interrupted, the request is cancelled."""
        try:
            channel.submit(command, call, timeout, wait, fds)
            while not (call.header or call.cut_off):  # an earlier call may wake the waiter late
                woken = await waiter.wait(None if wait is None else wait + timeout)
                # If it was this process that stood still, stopped or busy in a long C call, the
                # reply is there already. Give the channel's thread a moment to deliver it.
                if not (woken or await waiter.wait(_LAST_CHANCE) or call.header):
                    raise self._no_answer()
            if call.header is None:
                raise channel.gone()
            call.header.raise_if_error()
            reply = codec.decode(call.frame, reply_type(type(command)))
            if isinstance(reply, VersionReply) and reply.kinds:
                with_fds = [kind for kind in reply.kinds if kind != "cuda_ipc"]
                for kind, handle in zip(with_fds, call.handles, strict=False):
                    if kind == "cuda_vmm":
                        forks.close_in_child(handle)
            return Answer(reply, call.handles)
        except BaseException as error:
            # A release would go to the next daemon, and there cancel the repeat of this request.
            channel.cancel(call.id, release=not isinstance(error, CutOff))
            call.handles.clear()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the settings travel. The receiver uses its own connection to the same daemon."""
        return _unpickle, (self.settings,)


_connections: weakref.WeakValueDictionary[Settings, Connection] = weakref.WeakValueDictionary()
_all: WeakRegistry[Connection] = WeakRegistry()  # with the spares
_last_unpickled: list[Connection] = []


def connection_to(settings: Settings) -> Connection:
    """This process's one connection with these settings."""
    forks.notice()
    with forks.lock:  # any other lock could be left held in a forked child
        return _connections.get(settings) or _connections.setdefault(settings, Connection(settings))


def any_connection_to(path: Path) -> Connection:
    """One that this process has to that daemon already, whatever its settings, or a new one."""
    forks.notice()
    alike = (each for each in _all if each.settings.path == path)
    return next(alike, None) or connection_to(Settings(path, _DEFAULT_TIMEOUT, None))


def _unpickle(settings: Settings) -> Connection:
    # The last one stays open. Otherwise a process that receives a stream of tensors, and drops
    # each before the next arrives, would hang up and dial again for every one.
    connection = connection_to(settings)
    _last_unpickled[:] = [connection]
    return connection


@forks.in_child
def _reset_connections() -> None:
    for connection in list(_all):
        connection.reset_after_fork()
    # Last, since these may be all that keeps a connection alive, and it must be reset first.
    unclaimed.clear()
