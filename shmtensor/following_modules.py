"""A model that moves to each new version, while every request runs on one whole version.

An idle model is bound in place. A model in use is left alone until its last request ends, and
meanwhile new requests get a twin that is bound to the new version. Where there can be no twin,
they wait for the model instead.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from shmtensor.entry import Entry
from shmtensor.errors import ShmTensorError
from shmtensor.following import Following
from shmtensor.options import FollowOptions
from shmtensor.transport.channel import Call
from shmtensor.transport.connection import Connection, Hold

if TYPE_CHECKING:
    from shmtensor.models import Weights

M = TypeVar("M")


class _Pending(NamedTuple, Generic[M]):
    weights: "Weights"
    entry: Entry
    twin: M | None


class ModuleFollower(Following, Generic[M]):
    """Get one from `Client.follow_module`."""

    def __init__(
        self, connection: Connection, name: str, model: M, keep_private: bool, given: FollowOptions
    ) -> None:
        from shmtensor import models
        from shmtensor.memory import libc

        models.check_shareable(model, keep_private)
        self._model, self._viewing = model, models.viewing(model, given)
        self._patience = connection.settings.timeout
        self._pending: _Pending[M] | None = None
        self._users: list[int] = []  # the thread of each request that is using the model
        super().__init__(connection, name, given)
        libc.return_free_memory()

    def _reset(self) -> None:
        super()._reset()
        self._gate = threading.Condition()
        self._users = [user for user in self._users if user == threading.get_ident()]

    @contextlib.contextmanager
    def current(self) -> Iterator[tuple[M, Entry]]:
        """The model and its entry. It stays on that version until the block ends."""
        if self._due is not self._met:
            self._catch_up()
        user: int | None = threading.get_ident()
        with self._gate:
            self._settle()
            # The requests to wait for may be waiting for this one, so the wait has an end.
            self._gate.wait_for(self._may_enter, self._patience)
            if self._pending and self._pending.twin is not None:
                model, entry, user = self._pending.twin, self._pending.entry, None
            else:
                model, entry = self._model, self._entry
                self._users.append(threading.get_ident())
        try:
            yield model, entry
        finally:
            if user is not None:
                with self._gate:
                    self._users.remove(user)
                    self._settle()

    def _may_enter(self) -> bool:
        pending = self._pending
        return not pending or pending.twin is not None or threading.get_ident() in self._users

    def _take(self, hold: Hold, call: Call) -> None:
        from shmtensor.models import Weights

        weights = Weights(self._name, hold, call, self._viewing)
        with self._gate:
            twin = weights.bind_twin(self._model) if self._users else None
            if self._users and twin is None:
                weights.check(self._model)
            earlier, entry = self._pending, Entry.from_wire(call.reply["entry"])
            self._pending = _Pending(weights, entry, twin)
            self._gate.notify_all()
            try:
                self._settle()
            except ShmTensorError:
                self._pending = earlier
                raise

    def _settle(self) -> None:
        if (pending := self._pending) and not self._users:
            pending.weights.bind(self._model)  # if Ctrl-C cuts this short, it is done again
            self._entry, self._pending = pending.entry, None
            self._gate.notify_all()

    def _let_go(self) -> None:
        """The model keeps its last version, as one from `bind` does."""
