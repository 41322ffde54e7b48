"""A model that moves to each new version, while every request runs on one whole version.

If no request is using the model when a version arrives, it is bound to that version in place.
Otherwise it is left alone until its last request ends, and new requests wait for that. So all
running requests are on the version that the model has, however they reach the model, and from
whichever thread.

The exception is a model that nothing but the follower holds, which a request can reach only through
what `current` gives it. New requests then need not wait. They get a *twin*: a second set of module
objects, bound to the new version. A running request may yet store the model where others find it,
so for as long as there are twins, the model refuses a call from their requests.

So a follower is in one of three states:

    _pending    _twin    A new request
    None        None     gets the user's own model, which is up to date
    set         set      gets the twin
    set         None     waits for the own model to become idle

`_take` leaves the first state, and `_settle` returns to it. A call of the own model outside any
request keeps it busy too, and `strays` finds those.

A signal's handler may raise, fork or make a request between any two steps of the main thread. So
the state changes only on threads of our own, under `_gate`. A request takes no lock, and changes
nothing but its own place in `_visits`. It adds itself, and then checks that its model `is_open`.
Whoever is about to change a model closes it, and then checks that it has no visits. So at least
one of the two sees the other, and steps back.
"""

import os
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from shmtensor._entries.following import Following
from shmtensor._frameworks.trees import Viewing
from shmtensor._models import strays, weights
from shmtensor._models.requests import Request, Visit
from shmtensor._models.weights import Weights
from shmtensor._os import libc, unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._session.waiters import InThread, Waiter, finish
from shmtensor._tree.needs import Needs
from shmtensor._units import format_size
from shmtensor._wire.commands import Info
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import MAX_PACKED_NEEDS_BYTES
from shmtensor.errors import InvalidRequestError, ShmTensorError

M = TypeVar("M")

_PAUSE = 0.1  # between two looks for what nobody announces: an interrupted request's end, a fork
_PATIENCE_INSIDE = 1.0  # of a request that another has started, and so may be waiting for
_FOR_REQUESTS = (
    "give the client a timeout above the longest request's time, or in an event loop use "
    "'async with'"
)
_FOR_STRAYS = "put each call of the model inside 'with follower.current()'"

# The requests that this code runs inside. New tasks and `asyncio.to_thread` inherit them.
_enclosing: ContextVar[tuple[Visit, ...]] = ContextVar("shmtensor_requests", default=())


@dataclass(eq=False)
class _Bound(Generic[M]):
    """A version, and the twin that is on it, or None for the user's own model."""

    entry: Entry
    twin: M | None = None
    is_open: bool = True
    roots: tuple[int, ...] = ()  # the ids of the outermost modules of the user's own model


class _Pending(NamedTuple):
    """A version that the user's own model has yet to be bound to."""

    weights: Weights
    entry: Entry


class _NeverIdle(ShmTensorError):
    """The follower's `error` while overlapping calls hold the model on an old version."""


class ModuleFollower(Following, Generic[M]):
    """Binds a model to each new version of a name. Get one from `Client.follow_module`.

    Run each request inside `with follower.current() as (model, entry):`.
    """

    _binds_module = True
    _needs: bytes | None = None  # the encoded `Needs` of the model, as it was last bound
    _own: _Bound[M]

    def __init__(
        self,
        connection: Connection,
        first: Info,
        wait: float | None,
        viewing: Viewing,
        model: M,
        keep_private: bool,
    ) -> None:
        weights.check_shareable(model, keep_private)
        self._model = model
        self._viewing = viewing
        self._patience = connection.settings.timeout
        self._twin: _Bound[M] | None = None
        self._retired: list[_Bound[M]] = []  # twins that still have requests
        self._pending: _Pending | None = None
        self._since = 0.0  # when requests began to wait for it, by `time.monotonic`
        self._visits: set[Visit] = set()
        self._roots = tuple(map(id, strays.roots_of(model)))
        self._guard: ExitStack | None = None  # of the own model, while there are twins
        self._has_holders: Callable[[], bool] = lambda: True
        self._was_held = True  # what that said when the own model was last idle
        self._after_fork = ExitStack()  # hooks, until a forked child has its own thread
        self._before_request = weights.before_each_request(model)
        super().__init__(connection, first, wait)
        libc.return_free_memory()

    def _reset(self) -> None:
        """At the start, and in a forked child, where the other threads' requests never end."""
        super()._reset()
        self._gate = unpatched.RLock()
        self._waiting: set[Waiter] = set()
        self._is_settling = False
        self._visits -= {visit for visit in self._visits.copy() if not visit.is_in_this_thread()}
        self._after_fork.close()
        if self._serving and self._connection:
            wake = partial(_catch_up_after_fork, weakref.ref(self))
            self._after_fork = strays.before_each_call(strays.parts_of(self._model), wake)

    def current(self) -> Request[M]:
        """For `with` or `async with`: the model and its entry, on one version until the end."""
        return Request(self)

    # On a request's thread

    async def _enter(self, waiter: Waiter, visit: Visit) -> tuple[M, Entry]:
        deadline = None
        while True:
            must_ask = self._is_behind() and self._may_wait()
            if must_ask and not await _shielded(waiter, self._catch_up):
                continue
            if self._can_settle() and self._may_wait():
                await _shielded(waiter, self._settle)
            bound = self._twin or self._own
            left = _PAUSE
            if self._pending and bound.twin is None:
                deadline = deadline or self._deadline(visit)
                left = deadline - time.monotonic()
                if left <= 0 and self._is_overdue() and self._may_wait():
                    await _shielded(waiter, self._report_never_idle)
                if left > 0:
                    await self._wait(waiter, left)
                    continue
            if self._admit(visit, bound):
                return self._model if bound.twin is None else bound.twin, bound.entry
            await self._wait(waiter, _PAUSE)

    def _deadline(self, visit: Visit) -> float:
        """When a request goes ahead on the old version, as the running ones may be waiting for it.

        Those that wait go ahead together, so that each round is a new chance for an idle model.
        """
        now = time.monotonic()
        running = self._visits_of(self._own)
        if any(map(visit.would_block, running)):
            return now
        left = self._patience - (now - self._since) % self._patience
        if not set(running).isdisjoint(_enclosing.get()):
            left = min(left, _PATIENCE_INSIDE)
        return now + left

    def _admit(self, visit: Visit, bound: _Bound[M]) -> bool:
        """Count the request as running, unless its model is being changed."""
        if bound.twin is None and not self._visits_of(bound):
            self._was_held = self._has_holders()  # later, the requests themselves hold it
        visit.bound = bound
        self._visits.add(visit)
        if not bound.is_open:
            self._visits.discard(visit)
            return False
        self._before_request()
        _enclosing.set((*(each for each in _enclosing.get() if each() is not None), visit))
        return True

    async def _wait(self, waiter: Waiter, seconds: float) -> None:
        self._waiting.add(waiter)
        bound = self._twin or self._own
        # What it waits for may have happened just before it was on the list.
        if not bound.is_open or (self._pending and bound.twin is None):
            await waiter.wait(min(seconds, _PAUSE))
        self._waiting.discard(waiter)

    async def _after_request(self, waiter: Waiter) -> None:
        if self._can_settle():
            forks.notice()
            await _shielded(waiter, self._settle, wait=self._may_wait())

    def _may_wait(self) -> bool:
        """Not for our other threads, in a signal's handler that has interrupted the library."""
        connection = self._connection
        channel = connection and connection.channel
        locks: tuple[Any, ...] = (self._taking, forks.lock)
        is_interrupted = channel and channel.is_interrupted_here()
        return not (is_interrupted or any(lock._is_owned() for lock in locks))

    def _visits_of(self, bound: _Bound[M]) -> list[Visit]:
        return [visit for visit in self._visits.copy() if visit.bound is bound]

    def _can_settle(self) -> bool:
        outdated = [*self._retired, self._own] if self._pending else self._retired
        return not all(map(self._visits_of, outdated))

    def _is_overdue(self) -> bool:
        is_late = time.monotonic() - self._since >= self._patience
        return is_late and not isinstance(self.error, _NeverIdle)

    def _move_to(self, grant: Grant) -> None:
        """`refresh` comes here on the caller's thread. The first version disturbs no request."""
        move = partial(super()._move_to, grant)
        if self._serving:
            finish(_shielded(InThread(may_switch=False), move))
        else:
            move()

    # On threads of our own

    def _catch_up(self) -> None:
        with self._taking:
            try:
                super()._catch_up()
            finally:
                self._after_fork.close()

    def _take(self, grant: Grant) -> None:
        """A new version has arrived. If it does not fit, raise, and serve on as before."""
        new = _Pending(Weights(self._name, grant, self._viewing), grant.entry())
        with self._gate:
            if self._needs:
                new.weights.check_followable(Needs.decode(self._needs))
            if not self._bind_if_idle(new):
                twin = None if self._was_held else new.weights.bind_twin(self._model)
                if twin is None:  # so nothing has yet shown that the version fits
                    new.weights.check(self._model)
                elif not self._guard:
                    roots = strays.roots_of(self._model)
                    self._guard = strays.before_each_call(roots, _refuse_stored_model)
                if self._twin or not self._pending:  # else requests are waiting already
                    self._since = time.monotonic()
                self._pending = new
                self._serve(None if twin is None else _Bound(new.entry, twin, roots=self._roots))
            self._settle()
            if (self._pending or self._retired) and not self._is_settling:
                start_thread(_settle_in_background, (weakref.ref(self),))
                self._is_settling = True

    def _bind_if_idle(self, new: _Pending) -> bool:
        """Move the user's own model to this version, unless a request is using it."""
        old = self._own if self._serving else _Bound(new.entry)
        if self._visits_of(old):
            return False
        try:
            with forks.lock:  # a child must not get a model that is half bound
                old.is_open = False
                try:
                    if self._visits_of(old):
                        return False
                    with strays.held_back(self._model) as is_idle:
                        if self._serving and not is_idle:
                            return False
                        new.weights.bind(self._model)
                    self._needs = _packed(new.weights.needs_of(self._model))
                    self._has_holders = weights.watch_holders(self._model)
                    self._own = _Bound(new.entry, roots=self._roots)
                    self._pending = None
                finally:
                    if self._serving:
                        self._own.is_open = True
        finally:
            self._wake()
        if isinstance(self.error, _NeverIdle):
            self.error = None
            self._refusal = None
        self._serve(None)
        return True

    def _settle(self) -> None:
        """Do what was waiting for requests to end."""
        with self._gate:
            try:
                if self._pending:
                    self._bind_if_idle(self._pending)
            except Exception as error:  # a request has changed the model, or a hook has raised
                self._pending = None
                self._version_id = None
                self._serve(None)
                self._refuse(error)
            # The variable of a `with` statement outlives its block, and would keep the old version.
            for bound in self._retired.copy():
                if not self._visits_of(bound):
                    weights.empty_twin(bound.twin)
                    self._retired.remove(bound)
            if self._guard and not (self._twin or self._retired):
                self._guard.close()
                self._guard = None

    def _serve(self, twin: _Bound[M] | None) -> None:
        """Give new requests this twin, or with None the own model."""
        with forks.lock:
            earlier = self._twin
            self._twin = twin
            if earlier:
                earlier.is_open = False
                self._retired.append(earlier)
        self._wake()
        version = (twin or self._own).entry.version
        if version != self._serving:
            self._serving = version
            self._announce()

    def _wake(self) -> None:
        for waiter in self._waiting.copy():
            self._waiting.discard(waiter)
            waiter.wake()

    def _report_never_idle(self) -> None:
        with self._gate:
            if self._pending and not self._twin:
                fault = f"the model has no twin, and has not been idle for {self._patience:g} s"
                cure = _FOR_REQUESTS if self._visits_of(self._own) else _FOR_STRAYS
                self._refuse(_NeverIdle(f"{fault}; {cure}"))

    def _let_go(self) -> None:
        """The model keeps its last version, as one from `bind` does."""
        self._after_fork.close()


def _packed(needs: Needs) -> bytes:
    packed = needs.encode()
    if len(packed) > MAX_PACKED_NEEDS_BYTES:
        raise InvalidRequestError(
            f"cannot follow a module of {len(needs.tensors):,} tensors, whose names and shapes "
            f"take over {format_size(MAX_PACKED_NEEDS_BYTES)}; follow its parts under several names"
        )
    return packed


def _refuse_stored_model(module: object) -> None:
    """Raise if the caller was given a twin of this module, and so was told another version."""
    given: list[Any] = [visit.bound for visit in _enclosing.get() if visit() is not None]
    twins = [bound.twin for bound in given if id(module) in bound.roots]
    if twins and all(twin is not None for twin in twins):
        raise InvalidRequestError(
            "this request called a model that another request has stored, and that may be on "
            "another version; call the model that current() gives, or build what requests "
            "share from the module that you pass to follow_module()"
        )


def _catch_up_after_fork(reference: weakref.ref[ModuleFollower[Any]], _: object) -> None:
    """A child that never calls `current` would stay on the version that it was forked with."""
    follower = reference()
    if follower and follower._connection and follower._is_behind() and follower._may_wait():
        with strays.parked():
            finish(_shielded(InThread(may_switch=False), follower._catch_up))


def _settle_in_background(reference: weakref.ref[ModuleFollower[Any]]) -> None:
    """A request that is interrupted as it ends does not settle, and no other may come after it."""
    while True:
        unpatched.sleep(_PAUSE)
        follower = reference()
        if follower is None:
            return
        with follower._gate:
            follower._settle()
            if follower._is_overdue() and not follower._visits_of(follower._own):
                follower._report_never_idle()  # no request is there to notice
            follower._is_settling = bool(follower._pending or follower._retired)
            if not follower._is_settling:
                return
        del follower


async def _shielded(waiter: Waiter, work: Callable[[], object], wait: bool = True) -> bool:
    """Call `work` on a new thread, where no signal's handler runs, so that it is done whole.

    Returns False if it may not have run, as the caller has since become a forked child.
    """
    outcome: list[BaseException | None] = []
    jobs = [work]  # the thread takes it out, so that it holds nothing once it has woken us

    def run() -> None:
        try:
            jobs.pop()()
            outcome.append(None)
        except BaseException as error:
            outcome.append(error)
        waiter.wake()

    pid = os.getpid()
    start_thread(run, ())
    while wait and not outcome:
        if os.getpid() != pid:
            return False
        await waiter.wait(_PAUSE)
    if outcome and outcome[0]:
        raise outcome.pop()  # type: ignore[misc]
    return True
