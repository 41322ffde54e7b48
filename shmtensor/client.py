"""`connect`, and the `Client` that it returns: the calls, their options and what they mean.

The work behind each call is in `_entries`, `_models` or `_checkpoints`. The few imports inside
functions keep torch and NumPy out of programs that only list or delete entries.
"""

from __future__ import annotations

import builtins
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, TypeVar

from shmtensor._checkpoints.options import ExportFormat, FilePath, LoadOptions, Location, Progress
from shmtensor._entries import audit, clone, heirs, many, publish, read, update
from shmtensor._entries.draft import Draft
from shmtensor._entries.following import Follower
from shmtensor._entries.lease import Lease
from shmtensor._entries.terms import Metadata, terms_of
from shmtensor._entries.watching import Watch
from shmtensor._frameworks import Framework, trees
from shmtensor._frameworks.trees import Key, Viewing
from shmtensor._models import building, interning, private_copies, pushing, weights
from shmtensor._models.following_modules import ModuleFollower
from shmtensor._models.interning import InternReport
from shmtensor._segments.mapping import Mode
from shmtensor._session import forks
from shmtensor._session.connection import Connection, connection_to
from shmtensor._session.dialer import Settings
from shmtensor._tree import allowed
from shmtensor._wire import address as addresses
from shmtensor._wire.address import Address
from shmtensor._wire.commands import (
    Delete,
    Get,
    GetMany,
    GetStats,
    Info,
    ListEntries,
    ListFollowers,
)
from shmtensor._wire.entry import Entry, FollowerStatus, Stats
from shmtensor._wire.limits import Strategy, check_name
from shmtensor.errors import InvalidRequestError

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
        check_name(label, "label")
    path = addresses.given(address)
    folder = path or (addresses.default() if start else addresses.find())
    connection = connection_to(Settings(folder, timeout, label))
    if start is None:  # whoever names a daemon, or runs the system's, is the one to start it
        start = path is None and connection.settings.path != addresses.SYSTEM
    connection.open(start=start)
    return Client(connection)


def allow_types(*classes: type) -> None:
    """Let this process publish and rebuild values of these classes.

    They may be named tuples, enums, dataclasses, and tensor subclasses with `__tensor_flatten__`.
    Those in torch's safe globals, such as torchao's once it is imported, are allowed already.
    """
    allowed.allow(*classes)


def empty_parameters() -> AbstractContextManager[None]:
    """Modules that this thread builds inside get their parameters on the meta device.

    Unlike under `torch.device("meta")`, their buffers and other tensors are real.
    """
    from shmtensor._models.torch import skeletons

    return skeletons.empty_parameters()


def unshared(module_or_tree: object) -> list[str]:
    """The names of the tensors that are private: not in a daemon's memory, or copied by a write."""
    return private_copies.unshared(module_or_tree)


class Client:
    """The calls to one daemon. Get one from `connect`.

    It is thread-safe, usable after a fork, and picklable. `put` documents the options of all calls
    that publish, and `get` those of all calls that read.
    """

    address: Path  # the daemon's runtime folder

    def __init__(self, connection: Connection) -> None:
        self._connection: Connection | None = connection
        self.address = connection.settings.path

    # Publishing

    def put(
        self,
        name: str,
        tree: Any,
        *,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> Entry:
        """Publish an immutable snapshot of `tree` as the name's next version.

        Args:
            tree: Tensors, arrays and plain values, nested in dicts, lists and tuples. A state
                dict, a named tuple, a TensorDict and the like come back as themselves.
            metadata: A dict of plain data, shown in the `Entry`.
            strategy: "file_descriptor", "file_system" or "disk". By default, the daemon's. With
                "disk", the version is on the disk when the call returns, and outlives a reboot.
                On a GPU, "cuda_vmm", the default, is read-only and outlives the daemon, and
                "cuda_ipc" can be written by every holder.
            device: "cuda:N" or "cpu" moves the whole tree there. By default nothing moves.
            if_version: Publish only if this is the current version; 0 means only if absent.
            idle_ttl: Delete the entry after this many seconds with no lease.
            evictable: While it has no lease, the entry may be deleted to make room for another.
            readers: A group, or "everyone", that may read the entry too.
            owner: For an admin: the user whose name this is.
            keep: The name keeps this many previous versions, for `rollback`, until a later
                version gives another number.
        """
        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        return publish.put(self.connection, terms, trees.flatten(tree))

    def put_many(
        self,
        trees: Mapping[str, Any],
        *,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> builtins.list[Entry]:
        """Publish each tree under its name: all of them at one moment, or none.

        The options are those of `put`, and apply to each. Small trees share segments.
        """
        options = (metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner)
        terms = terms_of(None, *options, keep, may_be_unnamed=True)
        return many.put(self.connection, terms, trees)

    def create(
        self,
        name: str,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        framework: Framework | None = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> AbstractContextManager[Any]:
        """A context manager: fill a zeroed tensor in place, and a clean exit publishes it.

        Unless `framework` says otherwise, a NumPy dtype gives a NumPy array. The other options are
        those of `put`.
        """
        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        return publish.create(self.connection, terms, shape, dtype, framework)

    def share(
        self,
        name: str,
        tree_or_module: Any,
        *,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> Entry:
        """Move the caller's own tensors into the daemon's memory. All holders see all writes.

        The options are those of `put`.
        """
        from shmtensor._entries import share
        from shmtensor._models.torch import modules

        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        return share.share(self.connection, terms, modules.tree_to_share(tree_or_module))

    def update(
        self,
        name: str,
        changed: Any,
        *,
        metadata: Metadata | None = None,
        if_version: int | None = None,
        dtype: Any = None,
        wait: float | None = None,
        owner: str | int | None = None,
    ) -> Entry:
        """Publish the next version: the current one with `changed` merged in, sharing the rest.

        `changed` is part of the tree, or a torch module. Of a module, the tensors that differ from
        the entry's are pushed, in the entry's own names and dtypes. Under FSDP2, every
        rank calls. A change that a live `follow_module` could not bind is refused.

        `dtype` casts the floating ones among the changed tensors. Updates of one name take turns,
        and `wait` bounds the wait for a turn. The other options are those of `put`.
        """
        terms = terms_of(name, metadata, if_version=if_version, owner=owner)
        if pushing.is_model(changed):
            return pushing.push(self.connection, terms, changed, dtype, wait)
        return update.update(self.connection, terms, lambda _: changed, dtype, wait)

    def clone(
        self,
        source: str,
        name: str,
        *,
        version: int | None = None,
        source_owner: str | int | None = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> Entry:
        """Publish a `version` of `source`, by default the current one, as the next of `name`.

        The two share their memory. `source_owner` is the `owner` of `get`. The other options are
        those of `put`, but `metadata` and `strategy` are by default the source's.
        """
        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        command = Get(source, source_owner, version, describe=True)
        return clone.clone(self.connection, terms, command)

    def rollback(
        self,
        name: str,
        version: int | None = None,
        *,
        if_version: int | None = None,
        owner: str | int | None = None,
    ) -> Entry:
        """Publish an earlier `version` again, as the next. By default, the one before the current.

        That version must be kept or still held. The name's `readers` and `keep` stay as they
        are, and so does an `idle_ttl` that a deploy gave it. The options are those of `put`.
        """
        return clone.rollback(self.connection, name, version, owner, if_version)

    # Reading

    def get(
        self,
        name: str,
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework = "torch",
        mode: Mode | None = None,
        pin: bool = False,
    ) -> Any:
        """The name's tree, as zero-copy tensors. Their lease ends when the last of them dies.

        Args:
            version: That version, instead of the current one. It must be kept, or still held.
            min_version: That version or a later one.
            wait: Seconds to wait for the entry or the version to appear; None is forever.
            owner: The user, by name or uid, whose name this is. By default, the caller.
            keys: Only these top-level keys of a dict, in this order.
            framework: "torch", "numpy", "paddle" or "jax".
            mode: What a write to a tensor does. With "copy_on_write", it changes only this
                process's copy. With "read_only", it is an error, and in torch a segfault. With
                "shared", every holder sees it: that is for entries from `share` or "cuda_ipc", and
                is their default. Other tensors on a GPU are always "read_only", and a write to one
                breaks this process's CUDA context. For the rest the default is "copy_on_write".
            pin: Page-lock the host tensors where they lie, for fast copies to a GPU. They are then
                read-only.
        """
        sys.audit(audit.READ, self.address, name, owner, version)
        command = Get(name, owner, version, min_version)
        return read.get(self.connection, command, wait, Viewing.of(keys, framework, mode, pin))

    def get_many(
        self,
        names: Iterable[str],
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework = "torch",
        mode: Mode | None = None,
        pin: bool = False,
    ) -> builtins.list[Any]:
        """Each name's tree, in this order, as all were at one moment. Each has its own lease.

        The options are those of `get`, and apply to each.
        """
        if isinstance(names, str):
            raise InvalidRequestError(f"get_many takes a list of names; use get({names!r:.80})")
        command = GetMany([*names], [], owner, version, min_version)
        for name in command.names:
            sys.audit(audit.READ, self.address, name, owner, version)
        return many.get(self.connection, command, wait, Viewing.of(keys, framework, mode, pin))

    def lease(
        self,
        name: str,
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework = "torch",
        mode: Mode | None = None,
        pin: bool = False,
    ) -> Lease:
        """As `get`, with the entry beside the tensors, in an object that pickles as a handle."""
        sys.audit(audit.READ, self.address, name, owner, version)
        command = Get(name, owner, version, min_version, describe=True)
        return read.lease(self.connection, command, wait, Viewing.of(keys, framework, mode, pin))

    async def aget(
        self,
        name: str,
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework = "torch",
        mode: Mode | None = None,
        pin: bool = False,
    ) -> Any:
        """As `get`, without blocking the event loop. Cancelling it leaves no lease."""
        sys.audit(audit.READ, self.address, name, owner, version)
        command = Get(name, owner, version, min_version, describe=True)
        viewing = Viewing.of(keys, framework, mode, pin)
        return (await read.lease_in_loop(self.connection, command, wait, viewing)).tensors

    async def alease(
        self,
        name: str,
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework = "torch",
        mode: Mode | None = None,
        pin: bool = False,
    ) -> Lease:
        """As `lease`, without blocking the event loop."""
        sys.audit(audit.READ, self.address, name, owner, version)
        command = Get(name, owner, version, min_version, describe=True)
        viewing = Viewing.of(keys, framework, mode, pin)
        return await read.lease_in_loop(self.connection, command, wait, viewing)

    def get_or_create(
        self,
        name: str,
        build: Callable[[], Any],
        *,
        fingerprint: object = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework = "torch",
        mode: Mode | None = None,
        pin: bool = False,
    ) -> Any:
        """As `get`, but one caller first publishes `build()` while the others wait.

        It is built again when `build`, what that refers to, or the files that it read have
        changed. A `fingerprint` stands in for all of those. A deployed version, as from `put`,
        serves every caller, unless it gives a `fingerprint` that the name has never had.

        If the builder dies or raises, the next caller takes over. `wait` bounds the wait for
        another builder, by default forever. The other options are those of `put` and `get`, but
        `version` must stay None.
        """
        from shmtensor._identity.builders import Builder

        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        viewing = Viewing.of(keys, framework, mode, pin)
        viewing.check()
        builder = Builder(fingerprint, build, "tree")

        def write(draft: Draft) -> None:
            with builder.reading():
                tree = build()
            draft.stamps = builder.stamps
            draft.write(trees.flatten(tree), stay_leased=True)

        grant = builder.get_or_build(self.connection, terms, write, version, min_version, wait)
        return trees.view(grant, viewing)[0]

    # Keeping up with a name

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
        sys.audit(audit.READ, self.address, name, owner, None)
        return Watch(self.connection, Info(name, owner, min_version=min_version), wait)

    def follow(
        self,
        name: str,
        *,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework = "torch",
        mode: Mode | None = None,
        pin: bool = False,
    ) -> Follower:
        """Keep the newest version at hand: `current()` leases it with no round trip.

        The options are those of `get`. `min_version` and `wait` apply to the first version.
        """
        sys.audit(audit.READ, self.address, name, owner, None)
        first = Info(name, owner, min_version=min_version)
        return Follower(self.connection, first, wait, Viewing.of(keys, framework, mode, pin))

    def follow_module(
        self,
        name: str,
        module: M,
        *,
        keep_private: bool = False,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework | None = None,
        mode: Mode | None = None,
        pin: bool = False,
    ) -> ModuleFollower[M]:
        """Bind a module to each new version: `with follower.current() as (model, entry)`.

        The options are those of `bind`. `min_version` and `wait` apply to the first version.
        """
        sys.audit(audit.READ, self.address, name, owner, None)
        first = Info(name, owner, min_version=min_version)
        viewing = weights.viewing(module, keys, framework, mode, pin)
        return ModuleFollower(self.connection, first, wait, viewing, module, keep_private)

    # Whole models

    def intern(self, module_or_tree: Any) -> InternReport:
        """Move the memory under torch tensors onto the machine's one copy of the same bytes.

        No object and no value changes, and other threads may be using the model meanwhile. A later
        write changes only this process's copy. The entry goes when its last holder does.

        On a GPU only parameters move. Their memory is read-only there, and each gets a private
        copy back before a torch operation writes to it.

        What cannot move safely stays where it is, and the report says why.
        """
        return interning.intern(self.connection, module_or_tree)

    def put_module(
        self,
        name: str,
        module: Any,
        *,
        dtype: Any = None,
        keep_private: bool = False,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> Entry:
        """Publish all parameters and buffers of a module, or of a dict of modules, ties kept.

        `dtype` casts the floating ones. `keep_private` leaves out weights that torch has repacked.
        The other options are those of `put`.
        """
        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        return publish.put(self.connection, terms, weights.flatten(module, dtype, keep_private))

    def bind(
        self,
        name: str,
        module: M,
        *,
        keep_private: bool = False,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework | None = None,
        mode: Mode | None = None,
        pin: bool = False,
    ) -> M:
        """Point a module's parameters and buffers at the entry's. On a mismatch, change nothing.

        `keep_private` lets the module keep its own copy of weights that torch has repacked. The
        other options are those of `get`, but a module is bound whole and in its own framework.
        """
        viewing = weights.viewing(module, keys, framework, mode, pin)
        sys.audit(audit.READ, self.address, name, owner, version)
        grant = read.acquire(self.connection, Get(name, owner, version, min_version), wait)
        return weights.bind(name, module, grant, viewing, keep_private)

    def get_or_create_module(
        self,
        name: str,
        build: Callable[[], M],
        *,
        skeleton: Callable[[], M] | None = None,
        fingerprint: object = None,
        dtype: Any = None,
        keep_private: bool = False,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = None,
        keys: Iterable[Key] | None = None,
        framework: Framework | None = None,
        mode: Mode | None = None,
        pin: bool = False,
    ) -> M:
        """A torch model bound to the one shared copy, which the first caller's `build()` provides.

        With a `skeleton`, which is called under `empty_parameters()`, no other caller loads.
        Without, each calls `build()` in turn, and gives up its private weights before the next.
        One that has loaded other weights than an earlier builder's publishes its own.
        The other options are those of `get_or_create`, `put_module` and `bind`.
        """
        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        recipe = building.Recipe(build, skeleton, fingerprint, dtype, keep_private)
        viewing = weights.viewing(None, keys, framework, mode, pin)
        return building.get_or_create(
            self.connection, terms, recipe, viewing, version, min_version, wait
        )

    # Checkpoints

    def put_checkpoint(
        self,
        name: str,
        source: Location,
        *,
        dtype: object = None,
        subtree: Key | Sequence[Key] | None = None,
        strip_prefix: str | Sequence[str] | None = None,
        variant: str | None = None,
        revision: str | None = None,
        num_ranks: int | None = None,
        progress: Progress = None,
        metadata: Metadata | None = None,
        strategy: Strategy | None = None,
        device: object = None,
        if_version: int | None = None,
        idle_ttl: float | None = None,
        evictable: bool = False,
        readers: str | int | None = None,
        owner: str | int | None = None,
        keep: int | None = None,
    ) -> Entry:
        """Publish a checkpoint: a file, a folder, a Hugging Face model id, or a file's bytes.

        Args:
            dtype: Cast the floating tensors to this, except scaled FP8 codes and their scales.
            subtree: Load only the part under this key, or under this path of keys.
            strip_prefix: Take this prefix, or each of these, off the keys.
            variant: Which files of a folder to load, such as "fp16".
            revision: A model id's branch, tag or commit.
            num_ranks: How many ranks saved a distributed checkpoint, which its files do not say.
            progress: Whether to show a bar, or a function that takes (bytes done, total).

        The other options are those of `put`.
        """
        from shmtensor._checkpoints import loader

        terms = terms_of(
            name, metadata, strategy, device, if_version, idle_ttl, evictable, readers, owner, keep
        )
        options = LoadOptions(dtype, subtree, strip_prefix, variant, revision, num_ranks, progress)
        return loader.put_checkpoint(self.connection, terms, source, options)

    def export(
        self,
        name: str,
        path: FilePath | None = None,
        *,
        format: ExportFormat | None = None,
        max_shard_size: int | str | None = None,
        metadata: Mapping[str, str] | None = None,
        version: int | None = None,
        owner: str | int | None = None,
    ) -> bytes | None:
        """Write an entry to a file. With no `path`, return the bytes.

        By default the suffix and the tree choose a format that gives the tree back, or the call
        raises. `format="torch"` keeps any tree, and `format="safetensors"` flattens it.
        With `max_shard_size`, such as "5GB", write shards and an index. `metadata` is added to the
        entry's own. `version` and `owner` are as for `get`.
        """
        from shmtensor._checkpoints import exporter

        command = Get(name, owner, version, describe=True)
        return exporter.export(
            self.connection, command, path, format, max_shard_size, metadata or {}
        )

    # Managing

    def info(
        self,
        name: str,
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = 0,
        owner: str | int | None = None,
    ) -> Entry:
        """Describe a version without taking a lease on it. The options are those of `get`."""
        sys.audit(audit.READ, self.address, name, owner, version)
        command = Info(name, owner, version, min_version)
        return self.connection.call(command, wait=wait).reply.entry.unpacked()

    def list(self, pattern: str = "*", *, all: bool = False) -> builtins.list[Entry]:
        """Entries whose names match a glob. `all` adds the versions that are not current."""
        sys.audit(audit.LIST, self.address, pattern, None, None)
        listing = self.connection.call(ListEntries(pattern, bool(all))).reply
        return heirs.named([entry.unpacked() for entry in listing.entries])

    def followers(
        self, name: str, *, owner: str | int | None = None
    ) -> builtins.list[FollowerStatus]:
        """Which version each follower of the name serves, or why it cannot move on."""
        return self.connection.call(ListFollowers(name, owner)).reply.followers

    def stats(self) -> Stats:
        """The daemon's totals."""
        return self.connection.call(GetStats()).reply.stats

    def delete(
        self, name: str, *, owner: str | int | None = None, if_idle: float | None = None
    ) -> Entry:
        """Free the name now, and its bytes after the last lease. The result says who holds them.

        With `if_idle`, only an entry that has had no lease for that many seconds is deleted.
        """
        return self.connection.call(Delete(name, owner, if_idle)).reply.entry.unpacked()

    def close(self) -> None:
        """Give up this client. Tensors and leases from it stay valid, and keep their leases."""
        forks.notice()
        connection = self._connection
        self._connection = None
        channel = connection.channel if connection else None
        if channel:
            # If nothing else uses the connection, it hangs up now. Wait for its sockets to close.
            still_used = weakref.ref(connection)
            del connection
            if not still_used():
                channel.join()

    @property
    def connection(self) -> Connection:
        """For the rest of the package; not part of the public surface."""
        connection = self._connection
        if connection is None:
            raise InvalidRequestError("this client is closed; call shmtensor.connect() again")
        return connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.connection,)

    def __repr__(self) -> str:
        return f"<Client of {self.address}{'' if self._connection else ', closed'}>"
