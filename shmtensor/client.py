"""`connect`, and the `Client` that it returns.

The calls that touch tensors import their modules late: those need NumPy, and the daemon and the
CLI, which import this package too, do not.
"""

from __future__ import annotations

import builtins
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from shmtensor import _checkpoints as checkpoints
from shmtensor._checkpoints import ExportOptions, FilePath, LoadOptions, Location
from shmtensor._entries import options as opts
from shmtensor._entries.options import (
    FollowOptions,
    GetOptions,
    PutAndGetOptions,
    PutOptions,
    Viewing,
)
from shmtensor._frameworks import Framework
from shmtensor._session.channel import Call
from shmtensor._session.connection import Connection, Hold, Settings, connection_to
from shmtensor._session.waiters import InLoop, InThread, Waiter, finish
from shmtensor._wire import address as addresses
from shmtensor._wire import protocol
from shmtensor._wire.address import Address
from shmtensor._wire.protocol import Message
from shmtensor.entry import Entry, Stats
from shmtensor.errors import InvalidRequestError
from shmtensor.following import Follower
from shmtensor.following_modules import ModuleFollower
from shmtensor.lease import Lease
from shmtensor.watching import Watch

M = TypeVar("M")


def connect(
    address: Address | None = None,
    *,
    start: bool | None = None,
    timeout: float = 10.0,
    label: str | None = None,
) -> Client:
    """Connect to the daemon whose runtime folder is `address`.

    The default is `$SHMTENSOR_ADDRESS`, else a private per-user folder, or the system's daemon if
    only that is running. With no address given either way, or with `start=True`, a missing daemon
    is started. `timeout` bounds the wait for the daemon, now and in every call. `label` names this
    process in listings.
    """
    if not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise InvalidRequestError(f"timeout is a positive number of seconds, not {timeout!r}")
    if label is not None:
        protocol.check_name(label)
    path = addresses.given(address)
    connection = connection_to(
        Settings(path or (addresses.default() if start else addresses.find()), timeout, label)
    )
    if start is None:
        start = path is None and connection.settings.path != addresses.SYSTEM
    connection.open(start=start)
    return Client(connection)


class Client:
    """Thread-safe, usable after a fork, and picklable. Get one from `connect`."""

    def __init__(self, connection: Connection) -> None:
        self._connection: Connection | None = connection
        self.address: Path = connection.settings.path

    def put(self, name: str, tree: Any, **options: Unpack[PutOptions]) -> Entry:
        """Publish an immutable snapshot of `tree` as the name's next version."""
        from shmtensor._entries.draft import Draft
        from shmtensor._tree.nodes import flatten

        terms, flat = _terms(name, options), flatten(tree)
        with Draft(self.connection, terms).begin() as draft:
            return draft.write(flat)

    def create(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        framework: Framework | None = None,
        **options: Unpack[PutOptions],
    ) -> AbstractContextManager[Any]:
        """A context manager: fill a zeroed tensor in place, and a clean exit publishes it.

        A NumPy dtype gives a NumPy array.
        """
        from shmtensor._entries import publish as publishing

        return publishing.create(self.connection, _terms(name, options), shape, dtype, framework)

    def share(self, name: str, tree_or_module: Any, **options: Unpack[PutOptions]) -> Entry:
        """Move the caller's own tensors into the daemon's memory. All holders see all writes."""
        from shmtensor._entries import share as sharing
        from shmtensor._entries.draft import Draft

        with Draft(self.connection, _terms(name, options), writable=True).begin() as draft:
            return sharing.share(draft, tree_or_module)

    def get(self, name: str, **options: Unpack[GetOptions]) -> Any:
        """The name's tree, as zero-copy tensors. Their lease ends when the last of them dies."""
        from shmtensor._frameworks import trees as reading

        viewing = Viewing.of(options)
        return reading.attach(*finish(self._acquire(InThread(), name, options)), viewing)[0]

    def lease(self, name: str, **options: Unpack[GetOptions]) -> Lease:
        """As `get`, with the entry beside the tensors, in an object that pickles as a handle."""
        viewing = Viewing.of(options)
        return Lease(*finish(self._acquire(InThread(), name, options, describe=True)), viewing)

    async def aget(self, name: str, **options: Unpack[GetOptions]) -> Any:
        """As `get`, without blocking the event loop. Cancelling it leaves no lease."""
        return (await self.alease(name, **options)).tensors

    async def alease(self, name: str, **options: Unpack[GetOptions]) -> Lease:
        """As `lease`, without blocking the event loop."""
        waiter = InLoop()
        viewing = await waiter.aside(lambda: Viewing.of(options))  # which imports the framework
        return await waiter.aside(
            partial(Lease, *await self._acquire(waiter, name, options, describe=True), viewing)
        )

    def update(
        self,
        name: str,
        changed: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        if_version: int | None = None,
        dtype: Any = None,
        wait: float | None = None,
        owner: str | int | None = None,
    ) -> Entry:
        """Publish the next version: the current one with `changed` merged in, sharing the rest.

        `dtype` casts the floating ones among the changed tensors. Updates of one name take turns,
        and `wait` bounds the wait for a turn.
        """
        from shmtensor._entries import update as updating

        terms = _terms(name, PutOptions(metadata=metadata, if_version=if_version, owner=owner))
        return updating.update(self.connection, terms, changed, dtype, opts.waiting({"wait": wait}))

    def watch(
        self,
        name: str,
        *,
        min_version: int | None = None,
        wait: float | None = None,
        owner: str | int | None = None,
    ) -> Watch:
        """Each version published from now on, or from `min_version` on, in `for` or `async for`.

        A slow watcher skips to the newest. `wait` bounds each step.
        """
        options = GetOptions(min_version=min_version, wait=wait, owner=owner)
        return Watch(self.connection, name, options)

    def follow(self, name: str, **options: Unpack[FollowOptions]) -> Follower:
        """Keep the newest version at hand: `current()` leases it with no round trip."""
        opts.check(options, FollowOptions)
        return Follower(self.connection, name, options)

    def follow_module(
        self, name: str, module: M, *, keep_private: bool = False, **options: Unpack[FollowOptions]
    ) -> ModuleFollower[M]:
        """Bind a module to each new version: `with follower.current() as (model, entry)`."""
        opts.check(options, FollowOptions)
        return ModuleFollower(self.connection, name, module, keep_private, options)

    def get_or_create(
        self,
        name: str,
        build: Callable[[], Any],
        *,
        fingerprint: object = None,
        **options: Unpack[PutAndGetOptions],
    ) -> Any:
        """As `get`, but one caller first publishes `build()` while the others wait.

        If the builder dies or raises, the next caller takes over. A current version with another
        `fingerprint` is rebuilt. `wait` bounds the wait for another builder, by default forever.
        """
        from shmtensor._entries import publish as publishing
        from shmtensor._frameworks import trees as reading
        from shmtensor._tree.nodes import flatten

        opts.check(options, PutAndGetOptions)
        viewing = Viewing.of(options)
        hold, call = publishing.get_or_build(
            self.connection,
            name,
            lambda draft: draft.write(flatten(build()), keep=True),
            fingerprint,
            options,
        )
        return reading.attach(hold, call, viewing)[0]

    def put_module(
        self,
        name: str,
        module: Any,
        *,
        dtype: Any = None,
        keep_private: bool = False,
        **options: Unpack[PutOptions],
    ) -> Entry:
        """Publish all parameters and buffers of a module, or of a dict of modules, ties kept.

        `dtype` casts the floating ones. `keep_private` leaves out weights that torch has repacked.
        """
        from shmtensor._entries.draft import Draft
        from shmtensor._models import weights as models

        terms, flat = _terms(name, options), models.flatten(module, dtype, keep_private)
        with Draft(self.connection, terms).begin() as draft:
            return draft.write(flat)

    def bind(
        self, name: str, module: M, *, keep_private: bool = False, **options: Unpack[GetOptions]
    ) -> M:
        """Point a module's parameters and buffers at the entry's. On a mismatch, change nothing."""
        from shmtensor._models import weights as models

        viewing = models.viewing(module, options)
        hold, call = finish(self._acquire(InThread(), name, options))
        return models.bind(name, module, hold, call, viewing, keep_private)

    def get_or_create_module(
        self,
        name: str,
        build: Callable[[], M],
        *,
        skeleton: Callable[[], M] | None = None,
        fingerprint: object = None,
        dtype: Any = None,
        keep_private: bool = False,
        **options: Unpack[PutAndGetOptions],
    ) -> M:
        """A torch model bound to the one shared copy, which the first caller's `build()` provides.

        With a `skeleton`, which is called under `empty_parameters()`, no other caller loads.
        Without, each calls `build()` in turn, and gives up its private weights before the next.
        """
        from shmtensor._models import weights as models

        opts.check(options, PutAndGetOptions)
        return models.get_or_create(
            self.connection, name, build, skeleton, fingerprint, dtype, keep_private, options
        )

    def put_checkpoint(self, name: str, source: Location, **options: Unpack[LoadOptions]) -> Entry:
        """Publish a checkpoint: a file, a folder, a Hugging Face model id, or a file's bytes."""
        return checkpoints.load(self, name, source, **options)

    def export(
        self, name: str, path: FilePath | None = None, **options: Unpack[ExportOptions]
    ) -> bytes | None:
        """Write an entry as safetensors. With no `path`, return the bytes."""
        return checkpoints.export(self, name, path, **options)

    def info(
        self,
        name: str,
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
    ) -> Entry:
        """Describe a version without taking a lease on it."""
        options = GetOptions(version=version, min_version=min_version, wait=wait, owner=owner)
        call = self.connection.call(
            "info", opts.selection(name, options), wait=opts.waiting(options)
        )
        return Entry.from_wire(call.reply["entry"])

    def list(self, pattern: str = "*", *, all: bool = False) -> builtins.list[Entry]:
        """Entries whose names match a glob. `all` adds retired, pending and unnamed versions."""
        reply = self.connection.call("list", {"pattern": pattern, "all": bool(all)}).reply
        return [Entry.from_wire(fields) for fields in reply["entries"]]

    def stats(self) -> Stats:
        return Stats(**self.connection.call("stats", {}).reply["stats"])

    def delete(
        self, name: str, *, owner: str | int | None = None, if_idle: float | None = None
    ) -> Entry:
        """Free the name now, and its bytes after the last lease. The result says who holds them.

        With `if_idle`, only an entry that has had no lease for that many seconds is deleted.
        """
        fields = {"name": name, "owner": owner, "if_idle": if_idle}
        return Entry.from_wire(self.connection.call("delete", fields).reply["entry"])

    def close(self) -> None:
        """Give up this client. Tensors and leases from it stay valid, and keep their leases."""
        connection, self._connection = self._connection, None
        if connection and (channel := connection.channel):
            still_used = weakref.ref(connection)
            del connection
            if not still_used():
                channel.join()

    @property
    def connection(self) -> Connection:
        """For the rest of the package; not part of the public surface."""
        if (connection := self._connection) is None:
            raise InvalidRequestError("this client is closed; call shmtensor.connect() again")
        return connection

    async def _acquire(
        self, waiter: Waiter, name: str, options: GetOptions, *, describe: bool = False
    ) -> tuple[Hold, Call]:
        opts.check(options, GetOptions)
        hold, fields = Hold(self.connection), opts.selection(name, options) | {"describe": describe}
        wait = opts.waiting(options)
        return hold, await hold.connection.request(waiter, "get", fields, hold=hold, wait=wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.connection,)

    def __repr__(self) -> str:
        return f"<Client of {self.address}{'' if self._connection else ', closed'}>"


def _terms(name: str, options: PutOptions) -> Message:
    opts.check(options, PutOptions)
    return opts.terms(protocol.check_name(name), options)
