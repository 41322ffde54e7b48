"""Keep up with a name: a thread takes each new version, so that no request has to."""

import contextlib
import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from typing import Self

from shmtensor._entries import options
from shmtensor._entries.options import FollowOptions, GetOptions, Viewing
from shmtensor._os.finalizer import start_thread
from shmtensor._session.channel import Call
from shmtensor._session.connection import Connection, Hold
from shmtensor._session.waiters import InThread, Stopped, finish
from shmtensor.errors import DaemonUnavailableError, InvalidRequestError, OutOfSpaceError
from shmtensor.lease import Lease
from shmtensor.watching import Watch

_RETRY_PAUSE = 0.5

_followers: set["weakref.ref[Following]"] = set()


class Following(ABC):
    """What the two kinds of follower share. A version that cannot be taken leaves the last."""

    error: Exception | None = None  # why the newest version is not the one in use
    _waiter: InThread | None = None

    def __init__(self, connection: Connection, name: str, given: FollowOptions) -> None:
        self._connection: Connection | None = connection
        self._address, self._name, self._owner = connection.settings.path, name, given.get("owner")
        self._reset()
        _followers.add(weakref.ref(self, _followers.discard))
        self._met = self._due
        self.refresh(min_version=given.get("min_version"), wait=given.get("wait", 0))

    def _reset(self) -> None:
        """A forked child needs a lock, a thread and a lease of its own."""
        self._taking, self._waiter = threading.RLock(), None
        self._version_id: str | None = None
        self._due = object()  # while this is not `_met`, `current` must ask the daemon itself

    @abstractmethod
    def _take(self, hold: Hold, call: Call) -> None:
        """Put the version that `call` leased to use, or raise and change nothing."""

    @abstractmethod
    def _let_go(self) -> None: ...

    def refresh(self, *, min_version: int | None = None, wait: float | None = 0) -> None:
        """Take the newest version now, without waiting to be told of it."""
        self._refresh(GetOptions(owner=self._owner, min_version=min_version, wait=wait), None)

    def _refresh(self, wanted: GetOptions, patience: float | None) -> None:
        connection, fields = self._open(), options.selection(self._name, wanted)
        # Outside the lock, so that earlier versions are still taken meanwhile.
        call = connection.call("info", fields, wait=options.waiting(wanted), patience=patience)
        with self._taking:
            if call.reply["version_id"] != self._version_id:
                hold = Hold(self._open())
                try:
                    fields["describe"] = True
                    self._take(hold, connection.call("get", fields, hold=hold, patience=patience))
                except BaseException:
                    hold.end()
                    raise
                self._version_id = hold.version_id
            self.error = None
            self._keep_watching()

    def _keep_watching(self) -> None:
        if self._waiter is None and self._connection:
            given = GetOptions(owner=self._owner, min_version=0)
            watch = Watch(self._connection, self._name, given, self._version_id)
            self._waiter = InThread()
            start_thread(_keep_up, (weakref.ref(self), watch, self._waiter))

    def _try_refresh(self) -> bool:
        """False if it is worth trying again."""
        try:
            self._refresh(GetOptions(owner=self._owner), patience=0)
        except Exception as error:
            self._report(error)
            return not isinstance(error, DaemonUnavailableError | OutOfSpaceError)
        return True

    def _report(self, error: Exception) -> None:
        if self._connection and str(error) != str(self.error):
            logging.getLogger("shmtensor").error(
                "shmtensor: keeping the last version of %r: %s", self._name, str(error)
            )
        # Its frames would keep this follower, and the refused version's memory, alive.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        self.error = error

    def _catch_up(self) -> None:
        with self._taking:
            if (due := self._due) is not self._met:
                self._open()
                self._try_refresh()
                self._keep_watching()
                self._met = due

    def _open(self) -> Connection:
        if (connection := self._connection) is None:
            raise InvalidRequestError(f"the follower of {self._name!r} is closed")
        return connection

    def close(self) -> None:
        """Stop following. What `current` has given out stays valid."""
        with self._taking:
            self._connection, self._due = None, object()
            self.__del__()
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

    def __init__(self, connection: Connection, name: str, given: FollowOptions) -> None:
        self._viewing = Viewing.of(given)
        super().__init__(connection, name, given)

    def current(self) -> Lease:
        """A lease of the caller's own. It keeps its version, whatever is published later."""
        if self._due is not self._met:
            self._catch_up()
        return self._lease.copy()

    def _take(self, hold: Hold, call: Call) -> None:
        self._lease = Lease(hold, call, self._viewing)

    def _let_go(self) -> None:
        self._lease.release()


def _keep_up(reference: weakref.ref[Following], watch: Watch, waiter: InThread) -> None:
    """Holds the follower only while at work, so that dropping a follower ends this thread."""
    with contextlib.suppress(Stopped):
        while True:
            seen, failure = watch.seen, None
            try:
                finish(watch.next(waiter))
            except Exception as error:
                failure = error
            if (follower := reference()) is None:
                return
            if failure:
                follower._report(failure)
            done = not failure and follower._try_refresh()
            del follower
            if not done:
                watch.seen = seen
                finish(waiter.wait(_RETRY_PAUSE))


def _alive() -> list[Following]:
    return [follower for reference in _followers.copy() if (follower := reference())]


def note_published(connection: Connection, name: str | None) -> None:
    """A process that publishes a version finds it in its own followers at once."""
    for follower in _alive():
        if (follower._address, follower._name) == (connection.settings.path, name):
            follower._due = object()


def _after_fork() -> None:
    for follower in _alive():
        follower._reset()


os.register_at_fork(after_in_child=_after_fork)
