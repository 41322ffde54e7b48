"""A model that moves to each new version, while every request runs on one whole version.

If no request is using the model when a version arrives, it is bound to that version in place.
Otherwise it is left alone until its last request ends. Meanwhile, new requests get a *twin*: a
second set of module objects, bound to the new version. If a model cannot have a twin, new requests
wait for it to become idle instead.

So a follower is in one of three states, which change only under its lock, `_gate`:

    _pending    _twin    A new request
    None        None     gets the user's own model, which is up to date
    set         set      gets the twin
    set         None     waits for the own model to become idle

`_take` leaves the first state, and `_settle` returns to it.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from shmtensor._entries.following import Following
from shmtensor._frameworks.trees import Viewing
from shmtensor._models.weights import Weights, before_each_request, check_shareable
from shmtensor._os import libc
from shmtensor._os.late_imports import asyncio
from shmtensor._os.unpatched import RLock
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._session.waiters import InLoop, InThread, Waiter, finish
from shmtensor._wire.commands import Info
from shmtensor._wire.entry import Entry
from shmtensor.errors import InvalidRequestError, ShmTensorError

M = TypeVar("M")


class _User(NamedTuple):
    """Who makes a request: a thread, and in an event loop, a task of it."""

    thread: int
    task: object = None


@dataclass(eq=False)
class _Bound(Generic[M]):
    """The user's own model or a twin, with the version that it is on."""

    model: M
    entry: Entry
    users: list[_User] = field(default_factory=list)  # one for each request


class _Pending(NamedTuple):
    """A version that the user's own model has yet to be bound to."""

    weights: Weights
    entry: Entry
    since: float  # when the wait for an idle model began, by `time.monotonic`


class _NeverIdle(ShmTensorError):
    """The follower's `error` while overlapping requests hold the model on an old version."""


class ModuleFollower(Following, Generic[M]):
    """Binds a model to each new version of a name. Get one from `Client.follow_module`.

    Run each request inside `with follower.current() as (model, entry):`.
    """

    _binds_module = True

    def __init__(
        self,
        connection: Connection,
        first: Info,
        wait: float | None,
        viewing: Viewing,
        model: M,
        keep_private: bool,
    ) -> None:
        check_shareable(model, keep_private)
        self._model = model
        self._viewing = viewing
        self._patience = connection.settings.timeout
        self._own: _Bound[M] | None = None
        self._twin: _Bound[M] | None = None
        self._pending: _Pending | None = None
        self._dtypes: dict[str, object] = {}
        self._private: dict[str, str] = {}
        self._before_request = before_each_request(model)
        super().__init__(connection, first, wait)
        libc.return_free_memory()

    def _reset(self) -> None:
        """At the start, and in a forked child, where the other threads' requests never end."""
        super()._reset()
        self._gate = RLock()
        self._waiting: set[Waiter] = set()
        for bound in filter(None, (self._own, self._twin)):
            bound.users = [user for user in bound.users if user.thread == threading.get_ident()]

    def current(self) -> "Request[M]":
        """For `with` or `async with`: the model and its entry, on one version until the end."""
        return Request(self)

    async def _enter(self, waiter: Waiter, user: _User) -> _Bound[M]:
        """Start a request. One that is nested in another of the same user does not wait."""
        if self._is_behind():
            await waiter.aside(self._catch_up)
        # The requests that are running may themselves be waiting for this one, which would be a
        # deadlock. So after the client's timeout, this one goes ahead on the old version.
        deadline = time.monotonic() + self._patience
        while True:
            with self._gate:
                self._settle_or_report()
                left = deadline - time.monotonic()
                bound = self._twin or self._own
                assert bound
                if not self._is_outdated(bound) or user in bound.users or left <= 0:
                    self._before_request()
                    bound.users.append(user)
                    return bound
                self._waiting.add(waiter)
            await waiter.wait(left)

    def _is_outdated(self, bound: _Bound[M]) -> bool:
        """Whether a newer version waits for this model. Reports a wait that is too long."""
        if self._pending is None or bound is self._twin:
            return False
        if time.monotonic() - self._pending.since >= self._patience:
            self._refuse(
                _NeverIdle(
                    f"the model has no twin, and has not been idle for {self._patience:g} s; "
                    "raise the client's timeout, or in an event loop use 'async with'"
                )
            )
        return True

    def _leave(self, bound: _Bound[M], user: _User) -> None:
        """End a request, which may leave the model idle for a pending version."""
        with self._gate:
            bound.users.remove(user)
            self._empty_if_done(bound)
            self._settle_or_report()

    def _take(self, grant: Grant) -> None:
        """A new version has arrived. If it does not fit, raise, and serve on as before."""
        weights = Weights(self._name, grant, self._viewing)
        entry = grant.entry()
        dtypes = weights.same_dtypes(self._dtypes)
        private = weights.same_private(self._private)
        with self._gate:
            twin = None
            if self._own and self._own.users:
                twin = weights.bind_twin(self._model)
                if twin is None:  # so nothing has yet shown that the version fits
                    weights.check(self._model)
            earlier = self._pending
            # If requests were waiting already, a newer version does not restart their clock.
            since = earlier.since if earlier and not self._twin else time.monotonic()
            self._pending = _Pending(weights, entry, since)
            self._serve_twin(None if twin is None else _Bound(twin, entry))
            try:
                self._settle()
            except ShmTensorError:
                self._pending = earlier
                raise
            self._dtypes = dtypes
            self._private = private

    def _settle(self) -> None:
        """If a version is pending and the user's own model is idle, bind it, and drop the twin."""
        pending = self._pending
        if pending and not (self._own and self._own.users):
            pending.weights.bind(self._model)  # if Ctrl-C cuts this short, it is done again
            self._own = _Bound(self._model, pending.entry)
            self._pending = None
            if isinstance(self.error, _NeverIdle):
                self.error = None
                self._refusal = None
            self._serve_twin(None)

    def _settle_or_report(self) -> None:
        """A request may have changed the model, so that a pending version no longer fits it."""
        try:
            self._settle()
        except ShmTensorError as error:
            self._pending = None
            self._version_id = None
            self._serve_twin(None)
            self._refuse(error)

    def _serve_twin(self, twin: _Bound[M] | None) -> None:
        """Give new requests this twin, or with None the own model, and wake those that wait."""
        earlier = self._twin
        self._twin = twin
        if earlier:
            self._empty_if_done(earlier)
        bound = twin or self._own
        if bound and bound.entry.version != self._serving:
            self._serving = bound.entry.version
            self._announce()
        while self._waiting:
            self._waiting.pop().wake()

    def _empty_if_done(self, bound: _Bound[M]) -> None:
        """Take the tensors out of a twin that will serve no more requests.

        The variable of a `with` statement outlives its block, and would keep the old version.
        """
        if not bound.users and bound is not self._twin and bound.model is not self._model:
            from shmtensor._models.torch import twins

            twins.empty(bound.model)

    def _let_go(self) -> None:
        """The model keeps its last version, as one from `bind` does."""


class Request(Generic[M]):
    """What `ModuleFollower.current` returns: a context manager for one use."""

    def __init__(self, follower: ModuleFollower[M]) -> None:
        self._follower = follower
        self._entered = threading.Lock()

    async def _enter(self, waiter: Waiter, user: _User) -> tuple[M, Entry]:
        if not self._entered.acquire(blocking=False):
            raise InvalidRequestError("call current() again for each 'with'")
        self._bound = await self._follower._enter(waiter, user)
        self._user = user
        return self._bound.model, self._bound.entry

    def __enter__(self) -> tuple[M, Entry]:
        return finish(self._enter(InThread(), _User(threading.get_ident())))

    def __exit__(self, *_: object) -> None:
        self._follower._leave(self._bound, self._user)

    async def __aenter__(self) -> tuple[M, Entry]:
        return await self._enter(InLoop(), _User(threading.get_ident(), asyncio.current_task()))

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
