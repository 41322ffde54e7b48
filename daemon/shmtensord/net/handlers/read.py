"""Finding a version, and taking or passing a lease on it."""

import contextlib
import time
from typing import Any

from shmtensor._wire import commands
from shmtensor._wire.replies import Event, Reply, VersionReply
from shmtensor.errors import DeviceError, InvalidRequestError, NotFoundError, ShmTensorError
from shmtensord.net.context import Context
from shmtensord.net.request import AnsweredLater, Busy, Incoming, NotYet
from shmtensord.state import access, reports
from shmtensord.state.model import Key, Segment, Version, require_kind


def get(context: Context, request: Incoming, command: commands.Get) -> VersionReply:
    version = find(context, request, command)
    require_kind(version.record, "tree")
    return described(context, grant(context, request, version), version, command.describe)


def find(context: Context, request: Incoming, command: commands.Selection[Any]) -> Version:
    return find_key(context, request, request.key(command), command)


def find_key(
    context: Context,
    request: Incoming,
    key: Key,
    command: commands.Selection[Any] | commands.GetMany,
) -> Version:
    # Access is checked first, since the error for a missing version gives the current one's number.
    if current := context.store.current.get(key):
        access.require_reader(request.peer, current.record, to_see=True)
    try:
        return context.store.find(key, command.version, command.min_version)
    except NotFoundError as error:
        raise NotYet(key, error) from None


def grant(
    context: Context, request: Incoming, version: Version, segment: int | None = None
) -> VersionReply:
    """Give the client a lease, and the version's fds. With `segment`, just that segment's."""
    record = version.record
    access.require_reader(request.peer, record)
    segments = record.segments if segment is None else [_segment_of(version, segment)]
    if request.side.is_congested():
        raise Busy
    context.store.acquire(request.peer, request.id, version, time.monotonic())
    manifest = record.absolute_manifest if segment is None else b""
    reply = VersionReply(version_id=record.id, manifest=manifest, writable=record.terms.writable)
    try:
        context.hand_over(request, segments, reply)
    except ShmTensorError:
        context.store.release(request.peer, request.id, time.monotonic())
        raise
    return reply


def described(
    context: Context, reply: VersionReply, version: Version, describe: bool | None
) -> VersionReply:
    reply.entry = reports.entry(context.store, version) if describe else None
    return reply


def _segment_of(version: Version, index: int) -> Segment:
    if index >= len(version.record.segments):
        raise InvalidRequestError(f"the version has no segment {index}")
    return version.record.segments[index]


def export(context: Context, request: Incoming, command: commands.Export) -> Reply:
    store = context.store
    lease = store.leases.get(command.lease)
    if not lease or lease.peer is not request.peer:
        raise DeviceError("the lease has ended, as it does when a GPU's keeper dies")
    segment = _segment_of(lease.version, command.segment)
    backend = context.backends.of(segment)

    def on_export(reply: Reply, shortfall: int) -> None:
        """If the device is full, and evicting entries makes room, try again."""
        still_wanted, draft = lease.id in store.leases, lease.version.record
        if shortfall and still_wanted and context.evict(segment.device, shortfall, draft):
            backend.export(segment, lease.id, on_export)
        else:
            reply.id = request.id
            context.router.tell(request.peer, reply)

    backend.export(segment, lease.id, on_export)
    raise AnsweredLater


def transfer(context: Context, request: Incoming, command: commands.Transfer) -> Reply:
    version = context.store.find_by_id(request.peer, command.version_id)
    context.store.acquire(request.peer, request.id, version, time.monotonic(), transfer=True)
    return Reply()


def claim(context: Context, request: Incoming, command: commands.Claim) -> VersionReply:
    version = context.store.find_by_id(request.peer, command.version_id)
    sent = version.leases.get(command.transfer or "")
    reply = grant(context, request, version, command.segment)
    # The claim is noted even if we have no such lease: after a restart, its sender may have yet to
    # take it again, and must then be told that it was claimed.
    if command.transfer:
        context.journal.claims.add(version.record.id, command.transfer)
    if sent and sent.transfer:
        context.store.release(sent.peer, sent.id, time.monotonic())
        context.router.tell(sent.peer, Event("claimed", sent.id))
    return described(context, reply, version, command.describe)


def resume(context: Context, request: Incoming, command: commands.Resume) -> Reply:
    """A lease that cannot be taken again, as when its version was lost, is passed over."""
    store, peer = context.store, request.peer
    for lease_id, version_id, is_transfer in command.leases:
        if is_transfer and context.journal.claims.has(version_id, lease_id):
            context.router.tell(peer, Event("claimed", lease_id))
            continue
        with contextlib.suppress(ShmTensorError):
            version = store.find_by_id(peer, version_id)
            store.acquire(peer, lease_id, version, time.monotonic(), transfer=is_transfer)
    return Reply()
