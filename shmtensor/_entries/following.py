"""Keep up with a name: a thread takes each new version, so that no request has to."""

import contextlib
import itertools
import logging
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from shmtensor._entries import draft
from shmtensor._entries.lease import Lease
from shmtensor._entries.republishing import Original
from shmtensor._entries.watching import Watch
from shmtensor._frameworks.trees import Viewing
from shmtensor._os.terminal import printable
from shmtensor._os.threads import start_thread
from shmtensor._os.unpatched import RLock
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Hold
from shmtensor._session.ledger import Notice
from shmtensor._session.waiters import InThread, Stopped, finish
from shmtensor._wire.commands import Follow, Get, Info, Republish
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    OutOfSpaceError,
    VersionConflictError,
)

_RETRY_PAUSE = 0.5
_LONGEST_REFUSAL = 1000


class _FullStop(Exception):
    """The daemon is not the one that the follower had its version from."""


@contextlib.contextmanager
def _noticing_full_stop() -> Iterator[None]:
    """Wrap only our own requests in this. A module's hooks may raise that error too."""
    try:
        yield
    except VersionConflictError:
        raise _FullStop from None


class Following(ABC):
    """What the two kinds of follower share. If a version cannot be taken, the last one stays.

    Normally a background thread takes each new version, and `current` makes no request. But there
    are times when `current` must ask the daemon itself: after a fork, which the thread does not
    survive, and after this process has published a version, which it expects to see at once.
    `close` takes the same path, so that `current` finds the follower closed, and raises.

    Each such event puts a new token in `_due`. Catching up copies the token that it saw at its
    start to `_met`, so the follower is behind while the two differ. A boolean would not do: an
    event that came in the middle of catching up would be forgotten when the flag was cleared.

    Every request carries `_epoch`, and so fails if the daemon has had a full stop. The follower
    then takes no version until its own deploy is published again, or has been rightly replaced.
    """

    error: Exception | None = None  # why the newest version is not the one in use
    _waiter: InThread | None = None  # the background thread's, while that runs
    _notice: Notice | None = None
    _binds_module = False
    _refusal: str | None = None  # as `error`, but only if it is about the version `_newest`
    _serving = 0  # the number of the version in use
    _newest = 0  # and that of the last one seen
    _needs: bytes | None = None  # what its module needs of a version, for publishers to check
    _epoch: str | None = None  # of the daemon that it last had a version or a verdict from
    _original: Original | None = None  # the version in use, if that is deployed
    _given_up: Original | None = None  # the same, once it must not be published again

    def __init__(self, connection: Connection, first: Info, wait: float | None) -> None:
        """`first` says which version to wait for before this returns."""
        self._connection: Connection | None = connection
        self._address = connection.settings.path
        self._name = first.name
        self._owner = first.owner
        forks.notice()
        self._uid = os.geteuid()
        self._owner_found = first.owner
        self._serials = itertools.count()
        self._reset()
        _followers.add(self)
        self._met = self._due
        self.refresh(min_version=first.min_version, wait=wait)
        if self._notice:
            connection.call(self._status(self._notice.id))  # so that it is known when we return

    def _reset(self) -> None:
        """At first, and again in a forked child, which needs its own lock, thread and lease."""
        self._taking = RLock()
        self._waiter = None
        self._version_id: str | None = None
        self._note_deletion()
        self._notice = None
        self._due = object()

    def _whose(self) -> str | int | None:
        """Names are per user. A worker that has given up root must still follow root's entry."""
        return self._owner if os.geteuid() == self._uid else self._owner_found

    def _announce(self) -> None:
        """Tell the daemon how we stand, for `Client.followers`. Call this after each change."""
        # Each is read once, since another thread may close the follower meanwhile.
        connection = self._connection
        notice = self._notice
        if connection and notice:
            notice.post(connection.channel)

    def _status(self, notice_id: str) -> Follow:
        return Follow(
            self._name,
            self._whose(),
            follower=notice_id,
            serial=next(self._serials),  # first, so that the highest comes with the latest state
            version=self._serving,
            newest=self._newest,
            error=self._refusal,
            binds_module=self._binds_module,
            needs=self._needs,
        )

    @abstractmethod
    def _take(self, grant: Grant) -> None:
        """Put this version to use, or raise and change nothing."""

    @abstractmethod
    def _let_go(self) -> None:
        """Drop the version in use, since the follower is closing."""

    def refresh(self, *, min_version: int | None = None, wait: float | None = 0) -> None:
        """Take the newest version now, waiting up to `wait` seconds for `min_version`."""
        self._refresh(min_version, wait, patience=None)

    def _refresh(self, min_version: int | None, wait: float | None, patience: float | None) -> None:
        while True:
            try:
                self._take_newest(min_version, wait, patience)
                return
            except _FullStop:
                pass
            # If another version comes in the way of its commit, the daemon must judge again.
            with contextlib.suppress(VersionConflictError):
                self._after_full_stop()

    def _after_full_stop(self) -> None:
        """Publish our deploy again if it is lost. Raises if it is, and we cannot do so now."""
        self._note_deletion()
        original = self._original
        if original is None or original is self._given_up:
            self._epoch = None
            return
        newest = max(self._serving, self._newest)
        command = Republish(self._name, self._whose(), deploy=original.deploy, newest=newest)
        verdict = original.republish(self._connection_unless_closed(), command)
        if verdict.outcome == "ended":
            self._given_up = original
        self._epoch = verdict.epoch

    def _note_deletion(self) -> None:
        original = self._original
        if original and self._notice and self._notice.deleted_at > original.deploy.time:
            self._given_up = original

    def _take_newest(
        self, min_version: int | None, wait: float | None, patience: float | None
    ) -> None:
        connection = self._connection_unless_closed()
        wanted = (self._name, self._whose(), None, min_version)
        # We wait outside the lock, so that the background thread can still take earlier versions.
        info = Info(*wanted, epoch=self._epoch)
        with _noticing_full_stop():
            newest = connection.call(info, wait=wait, patience=patience).reply
        self._owner_found = newest.entry.owner
        with self._taking:
            if newest.version_id != self._version_id:
                hold = Hold(self._connection_unless_closed())
                command = Get(*wanted, describe=True, follows=True, epoch=self._epoch)
                # The lock belongs to the thread, so it would not keep out another greenlet.
                waiter = InThread(may_switch=False)
                with _noticing_full_stop():
                    request = connection.request(waiter, command, hold=hold, patience=patience)
                    grant = Grant(hold, *finish(request))
                self._move_to(grant)
            self.error = None
            self._ensure_watching()

    def _move_to(self, grant: Grant) -> None:
        """Take a version. Whether that works or not, tell the daemon how we stand."""
        number = grant.entry().version
        self._refusal = None
        self._newest = number
        self._epoch = grant.reply.epoch
        deploy = grant.reply.deploy
        if grant.entry().origin == "built":  # it has rightly replaced our deploy, fit or not
            self._given_up = self._original
        original = None
        try:
            original = Original(grant, deploy) if deploy else None  # before `_take` closes the fds
            self._take(grant)
        except BaseException as error:
            if original:
                original.close()
            grant.hold.end()
            self._refusal = (str(error) or repr(error))[:_LONGEST_REFUSAL]
            raise
        else:
            self._version_id = grant.hold.version_id
            self._original = original
            self._given_up = None
        finally:
            if self._serving and self._connection and not self._notice:
                self._notice = Notice(self._connection.ledger, self._status)
            self._announce()

    def _refuse(self, error: Exception) -> None:
        """The newest version was taken, but it turns out that it cannot be served."""
        self._report(error)
        if self._refusal is None:
            self._refusal = str(error)[:_LONGEST_REFUSAL]
            self._announce()

    def _ensure_watching(self) -> None:
        """Start the background thread, unless it runs already or the follower is closed."""
        if self._waiter is None and self._connection:
            command = Info(self._name, self._whose(), min_version=0, after=self._version_id)
            command.epoch = self._epoch
            watch = Watch(self._connection, command, None)
            self._waiter = InThread()
            start_thread(_follow_in_background, (weakref.ref(self), watch, self._waiter))

    def _try_refresh(self) -> bool:
        """Returns whether we are done: it worked, or it failed in a way that no retry can cure."""
        try:
            self._refresh(None, 0, patience=0)
        except Exception as error:
            self._report(error)
            return not isinstance(error, DaemonUnavailableError | OutOfSpaceError)
        return True

    def _report(self, error: Exception) -> None:
        """Put a failure in `error`, and log it unless it repeats the last one."""
        if self._connection and str(error) != str(self.error):
            logging.getLogger("shmtensor").error(
                "shmtensor: keeping the last version of %r: %s", self._name, printable(str(error))
            )
        # The traceback's frames would keep this follower, and the refused version's memory, alive.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        self.error = error

    def _is_behind(self) -> bool:
        forks.notice()
        return self._due is not self._met

    def _catch_up(self) -> None:
        with self._taking:
            due = self._due
            if due is not self._met:
                self._connection_unless_closed()
                self._try_refresh()
                self._ensure_watching()
                self._met = due

    def _connection_unless_closed(self) -> Connection:
        connection = self._connection
        if connection is None:
            raise InvalidRequestError(f"the follower of {self._name!r} is closed")
        return connection

    def close(self) -> None:
        """Stop following. What `current` has given out stays valid."""
        forks.notice()
        with self._taking:
            # In this order, so that an interrupt cannot leave it closed but seemingly up to date.
            self._due = object()
            self._connection = None
            self.__del__()
            if self._notice:
                self._notice.end()
            self._original = None
            self._given_up = None
            self._let_go()

    def __del__(self) -> None:
        if self._waiter:
            self._waiter.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Follower(Following):
    """Holds the newest version of a name. Get one from `Client.follow`."""

    def __init__(
        self, connection: Connection, first: Info, wait: float | None, viewing: Viewing
    ) -> None:
        viewing.check()
        self._viewing = viewing
        super().__init__(connection, first, wait)

    def current(self) -> Lease:
        """A lease of the caller's own. It keeps its version, whatever is published later."""
        if self._is_behind():
            self._catch_up()
        return self._lease.copy()

    def _take(self, grant: Grant) -> None:
        self._lease = Lease(grant, self._viewing)
        self._serving = self._lease.entry.version

    def _let_go(self) -> None:
        self._lease.release()


def _follow_in_background(
    reference: weakref.ref[Following], watch: Watch, waiter: InThread
) -> None:
    """The background thread.

    While it waits, it refers to the follower only weakly, so a follower that the user drops is
    collected, and its `__del__` stops this thread.
    """
    with contextlib.suppress(Stopped):
        while True:
            seen = watch.seen
            failure = None
            try:
                finish(watch.next(waiter))
            except Exception as error:
                failure = error
            follower = reference()
            if follower is None:
                return
            if isinstance(failure, VersionConflictError):  # the daemon has had a full stop
                failure = None
            if failure:
                follower._report(failure)
            done = not failure and follower._try_refresh()
            if watch.seen == seen and watch.epoch == follower._epoch:
                done = False  # its deploy is still lost, and the watch would fail again at once
            watch.epoch = follower._epoch
            del follower
            if not done:
                watch.seen = seen  # so that the watch reports the same version again
                finish(waiter.wait(_RETRY_PAUSE))


_followers: WeakRegistry[Following] = WeakRegistry()


def _after_commit(address: Path, name: str | None) -> None:
    """This process has published a version, so its followers of that name are behind."""
    for follower in _followers:
        if (follower._address, follower._name) == (address, name):
            follower._due = object()


draft.commit_listeners.append(_after_commit)


@forks.in_child
def _reset_followers() -> None:
    for follower in _followers:
        follower._reset()
