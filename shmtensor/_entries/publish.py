"""Publishing a version: from a tree, from a tensor filled in place, or by one caller for all."""

import contextlib
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shmtensor import _frameworks as frameworks
from shmtensor._entries import audit
from shmtensor._entries.draft import Draft, commit_listeners
from shmtensor._entries.terms import fingerprint_text
from shmtensor._frameworks import Framework
from shmtensor._os import libc
from shmtensor._os.late_imports import np
from shmtensor._segments import file_descriptor
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.mapping import MappedSegment
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Hold
from shmtensor._tree import dtypes
from shmtensor._tree.devices import HOST, is_gpu
from shmtensor._tree.leaves import Source
from shmtensor._tree.manifest import QUICK_TO_CHECK, Layout, Manifest
from shmtensor._tree.nodes import Flat
from shmtensor._tree.plan import Plans
from shmtensor._wire import codec
from shmtensor._wire.commands import LOCK_PREFIX, Begin, GetOrBegin, Lock, Put
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import check_name
from shmtensor.errors import (
    DeviceError,
    InvalidRequestError,
    OutOfSpaceError,
    ShmTensorError,
    VersionConflictError,
)


def put(connection: Connection, terms: Begin, flat: Flat) -> Entry:
    """Publish a copy of a tree: with one request if it is small, and else step by step."""
    plans = Plans(flat, terms.device)
    entry = _put_at_once(connection, terms, plans)
    if entry:
        return entry
    with Draft(connection, terms) as draft:
        draft.begin().fill(plans)
        return draft.commit(plans.manifest)


def _put_at_once(connection: Connection, terms: Begin, plans: Plans) -> Entry | None:
    """Returns None, having done nothing, if the tree or its strategy needs a draft."""
    strategy = terms.strategy or connection.open().default_strategy
    if strategy != "file_descriptor":
        return None
    if not all(device == HOST and file_descriptor.fits(plan) for device, plan in plans.items()):
        return None
    command = Put(**codec.fields_of(terms), manifest=plans.manifest.encode(), count=len(plans))
    if len(command.manifest) > QUICK_TO_CHECK:
        return None
    command.strategy = strategy
    try:
        if plans:
            with file_descriptor.sealed(plans[HOST]) as memfd:
                reply = connection.call(command, fds=[memfd.fd]).reply
        else:
            reply = connection.call(command).reply
    except OutOfSpaceError as error:
        raise OutOfSpaceError(f"cannot publish {terms.name!r}: {error}") from None
    for listener in commit_listeners:
        listener(connection.settings.path, terms.name)
    return reply.entry.unpacked()


@contextlib.contextmanager
def create(
    connection: Connection,
    terms: Begin,
    shape: int | Sequence[int],
    dtype: Any,
    framework: Framework | None,
) -> Iterator[Any]:
    """Yield a new tensor in shared memory, and publish it once the caller has filled it."""
    if framework == "jax":
        raise InvalidRequestError("a JAX array cannot be filled in place; use framework='numpy'")
    name, usual_framework = _dtype_name(dtype)
    framework = framework or usual_framework
    device = terms.device or HOST
    adapter = frameworks.adapter(framework)
    layout = Layout.contiguous(name, _shape(shape))
    adapter.check(layout)
    if is_gpu(device) and framework != "torch":
        raise DeviceError("only a torch tensor can be created on a GPU; pass a torch dtype")
    manifest = Manifest.of_views(0, [layout])
    with Draft(connection, terms).begin() as draft:
        attachment = Attachment(draft.hold, "copy_on_write")
        if not (layout.extent or is_gpu(device)):  # an empty host tensor needs no segment
            yield adapter.prepare(manifest, [0])(attachment)[0]
            draft.commit(manifest)
            return
        size = layout.extent or 1
        manifest.place(0, manifest.add_storage(0, 0, size), 0)
        (writer,) = draft.allocate_on(device, [size])
        attachment.add(0, device, writer.expose())
        (tensor,) = adapter.prepare(manifest, [0])(attachment)
        place = _place_of(tensor)
        yield tensor
        if _place_of(tensor) != place or not writer.is_open:
            raise InvalidRequestError(
                f"cannot publish {terms.name!r}: its tensor was reshaped, or left the shared "
                "memory, while it was being filled; set_(), .data =, share_memory_() and passing "
                "it to another process all do that. Fill it in place, as with copy_()"
            )
        writer.seal()
        draft.commit(manifest, stay_leased=True)
        # Only now is the tensor part of an entry. Until then it could not be sent as a handle.
        for number, mapping in attachment.mappings.items():
            mapping.set_hold(draft.hold, number)
            _map_as_a_reader(mapping, draft.hold)


def _map_as_a_reader(mapping: MappedSegment, hold: Hold) -> None:
    """Change to an opening that has a mark, so that the daemon sees a child that inherits it.

    Only the daemon can make one: the file may be private to its user, or be a parked copy.
    """
    with contextlib.suppress(ShmTensorError):  # the commit cannot be taken back
        grant = hold.ticket().claim(mapping.segment)
        mapping.map(grant.handles[0].fd, "copy_on_write")
        mapping.set_hold(grant.hold, mapping.segment)
        hold.end()


def _place_of(tensor: Any) -> tuple[int, Layout] | None:
    """Where and how a tensor lies in memory."""
    leaf = frameworks.describe(tensor)
    return (leaf.address, leaf.layout) if isinstance(leaf, Source) else None


def _shape(shape: Any) -> list[int]:
    with contextlib.suppress(TypeError):
        lengths = [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
        if min(lengths, default=0) >= 0 and math.prod(filter(None, lengths)) < 1 << 58:
            return lengths
    raise InvalidRequestError(
        f"a shape is a sequence of non-negative ints of a size that can exist, not {shape!r}"
    )


def _dtype_name(dtype: Any) -> tuple[str, Framework]:
    """A torch dtype or a torch dtype's name asks for a tensor, and a NumPy one for an array."""
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in dtypes.ITEMSIZES:
        return dtype, "torch"
    try:
        return dtypes.name_of_numpy(np.dtype("object" if dtype is None else dtype)), "numpy"
    except (TypeError, InvalidRequestError):
        raise InvalidRequestError(f"cannot create a tensor of dtype {dtype!r}") from None


def get_or_build(
    connection: Connection,
    terms: Begin,
    build: Callable[[Draft], object],
    fingerprint: object,
    version: int | None = None,
    min_version: int | None = None,
    wait: float | None = None,
    *,
    aliases: Sequence[object] = (),
    is_fresh: Callable[[Grant], bool] = lambda _: True,
) -> Grant:
    """Lease the name's deployed version, or a built one that fits. Else one caller builds it.

    That caller's `build` gets a draft that has begun, and must commit it with `stay_leased`. A
    built version fits if it has this fingerprint and `is_fresh`. A name that has had one of the
    `aliases` counts as having had the fingerprint.
    """
    if version is not None:
        raise InvalidRequestError(
            "a given version= cannot be built; ask for it with get() or bind()"
        )
    if terms.kind == "tree":
        sys.audit(audit.BUILD, connection.settings.path, terms.name, terms.owner, None)
    terms.fingerprint = fingerprint_text(fingerprint)
    command = GetOrBegin(**codec.fields_of(terms), min_version=min_version, describe=True)
    command.aliases = [text for text in map(fingerprint_text, aliases) if text is not None]
    with not_reentered(connection, terms.name):
        while True:
            draft = Draft(connection, terms)
            grant = draft.begin_unless_current(command, wait)
            if grant:
                if _takes(grant, command, is_fresh):
                    return grant
            elif _is_built(draft, build):
                return draft.lease()


def _takes(grant: Grant, command: GetOrBegin, is_fresh: Callable[[Grant], bool]) -> bool:
    """Whether the caller gets this version. If not, the lease ends, and `command` notes why."""
    entry = grant.entry()
    version_id = grant.reply.version_id
    was_just_approved = version_id == grant.hold.id
    if entry.origin == "deployed" or entry.kind != "tree" or was_just_approved:
        return True
    is_taken = False
    try:
        if not is_fresh(grant):
            command.stale.append(version_id)
        elif entry.state == "current":
            is_taken = True
        else:
            command.approved = version_id
    finally:
        if not is_taken:
            grant.handles.clear()
            grant.hold.end()
    return is_taken


def _is_built(draft: Draft, build: Callable[[Draft], object]) -> bool:
    """False if a deploy has come in between, which the caller must then take."""
    try:
        with draft:
            build(draft)
    except VersionConflictError:
        if not draft.has_conflict:  # it is from the user's own code
            raise
    libc.end_openmp_threads()  # a server may load its model this way, and then fork from C
    return not draft.has_conflict


@contextlib.contextmanager
def one_at_a_time(connection: Connection, name: str | None, wait: float | None) -> Iterator[None]:
    """Hold this user's lock of this name, which is released even if its holder is killed.

    Callers get it in the order in which they ask. If the daemon restarts, the holder takes the lock
    again as it does its leases, and the daemon gives it to no one else during the grace.
    """
    name = check_name(name)
    hold = Hold(connection, LOCK_PREFIX + name)
    with not_reentered(connection, name, is_lock=True):
        try:
            connection.call(Lock(name), hold=hold, wait=wait)
            yield
        finally:
            hold.end()


_turns: set[object] = set()  # the builds and the locks that threads of this process are in


@contextlib.contextmanager
def not_reentered(
    connection: Connection, name: str | None, *, is_lock: bool = False
) -> Iterator[None]:
    """Raise if this thread is already building this name, or with `is_lock`, holds its lock."""
    turn = (os.getpid(), threading.get_ident(), connection.settings.path, name, is_lock)
    if turn in _turns:
        raise InvalidRequestError(
            f"build() for {name!r} asked for that same name, and would wait for itself"
        )
    try:
        _turns.add(turn)
        yield
    finally:
        _turns.discard(turn)
