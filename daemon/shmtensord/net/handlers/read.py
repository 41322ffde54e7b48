"""Finding a version, and taking or passing a lease on it."""

import contextlib
import time
from typing import Any

from shmtensor._wire import commands, permits
from shmtensor._wire.replies import Event, Reply, VersionReply
from shmtensor.errors import DeviceError, InvalidRequestError, NotFoundError, ShmTensorError
from shmtensord.net.context import Context
from shmtensord.net.handlers import locking
from shmtensord.net.marks import has_marks
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Change, Steps
from shmtensord.state import access, reports
from shmtensord.state.model import Key, Segment, Version, require_kind


def get(context: Context, request: Incoming, command: commands.Get) -> Steps[VersionReply]:
    key = request.key(command)
    while True:
        try:
            version = find(context, request, key, command)
        except NotFoundError as missing:
            yield Change(key, missing)
            continue
        require_kind(version.record, "tree")
        access.require_reader(request.peer, version.record)
        if not request.side.is_congested():
            return grant(context, request, version, describe=command.describe, get=command)
        yield A_MOMENT


def find(
    context: Context,
    request: Incoming,
    key: Key,
    command: commands.Selection[Any] | commands.GetMany,
) -> Version:
    """The version of a name that the command selects."""
    # Access is checked first, since the error for a missing version gives the current one's number.
    if key.owner != request.peer.uid and key in context.store.current:
        access.require_reader(request.peer, context.store.current[key].record, to_see=True)
    return context.store.find(key, command.version, command.min_version)


def grant(
    context: Context,
    request: Incoming,
    version: Version,
    *,
    segment: int | None = None,
    describe: bool = False,
    get: commands.Get | None = None,
) -> VersionReply:
    """Give the client a lease, and the version's fds. With `segment`, just that segment's.

    `get` is the command, if it may have asked for a permit.
    The caller has seen that the client may read the version, and is not congested.
    """
    record = version.record
    segments = record.segments if segment is None else [_segment_of(version, segment)]
    lease = context.store.acquire(request.peer, request.id, version, time.monotonic())
    mark = permits.mark_of(lease.id) if has_marks(record) else 0
    manifest = record.absolute_manifest if segment is None else b""
    reply = VersionReply(version_id=record.id, manifest=manifest, writable=record.terms.writable)
    board = None
    if get and get.wants_permit and mark:
        reply.permit, board = context.permits.issue(lease, mark, needs_board=get.needs_board)
    try:
        context.hand_over(request, segments, reply, mark=mark, board=board)
    except ShmTensorError:
        context.store.release(request.peer, request.id, time.monotonic())
        raise
    context.permits.marks.note(lease, mark)
    if describe:
        context.permits.look(version)
        reply.entry = reports.entry(context.store, version, request.peer)
    return reply


def _segment_of(version: Version, index: int) -> Segment:
    if index >= len(version.record.segments):
        raise InvalidRequestError(f"the version has no segment {index}")
    return version.record.segments[index]


def export(context: Context, request: Incoming, command: commands.Export) -> Steps[Reply]:
    """Ask a GPU's keeper for a handle. If the GPU is full and evicting makes room, ask again."""
    store = context.store
    lease = store.leases.get(command.lease)
    if not lease or lease.peer is not request.peer:
        raise DeviceError("the lease has ended, as it does when a GPU's keeper dies")
    segment = _segment_of(lease.version, command.segment)
    answers: list[tuple[Reply, int]] = []

    def on_export(reply: Reply, shortfall: int) -> None:
        answers.append((reply, shortfall))
        context.waiting.changed.add(request)

    while True:
        context.backends.of(segment).export(segment, lease.id, on_export)
        while not answers:
            yield Change(request)
        reply, shortfall = answers.pop()
        if not shortfall or lease.id not in store.leases:
            return reply
        if not context.evict(segment.device, shortfall, lease.version.record):
            return reply


def transfer(context: Context, request: Incoming, command: commands.Transfer) -> Reply:
    version = context.store.find_by_id(request.peer, command.version_id)
    context.store.acquire(request.peer, request.id, version, time.monotonic(), transfer=True)
    return Reply()


def claim(context: Context, request: Incoming, command: commands.Claim) -> Steps[VersionReply]:
    store = context.store
    version = store.find_by_id(request.peer, command.version_id)
    while request.side.is_congested():
        yield A_MOMENT
        version = store.find_by_id(request.peer, command.version_id)
    sent = version.leases.get(command.transfer or "")
    reply = grant(context, request, version, segment=command.segment)
    # The claim is noted even if we have no such lease: after a restart, its sender may have yet to
    # take it again, and must then be told that it was claimed.
    if command.transfer:
        context.journal.claims.add(version.record.id, command.transfer)
    if sent and sent.transfer:
        store.release(sent.peer, sent.id, time.monotonic())
        context.router.tell(sent.peer, Event("claimed", sent.id))
    if command.describe:  # only now, so that the sender is not among the holders
        context.permits.look(version)
        reply.entry = reports.entry(store, version, request.peer)
    return reply


def resume(context: Context, request: Incoming, command: commands.Resume) -> Reply:
    """A lease that cannot be taken again, as when its version was lost, is passed over."""
    store = context.store
    peer = request.peer
    for lease_id, version_id, is_transfer in command.leases:
        with contextlib.suppress(ShmTensorError):
            if version_id.startswith(commands.LOCK_PREFIX):
                locking.take_again(context, peer, lease_id, version_id)
            elif is_transfer and context.journal.claims.has(version_id, lease_id):
                context.router.tell(peer, Event("claimed", lease_id))
            else:
                version = store.find_by_id(peer, version_id)
                now = time.monotonic()
                lease = store.acquire(peer, lease_id, version, now, transfer=is_transfer)
                if has_marks(version.record):
                    context.permits.marks.note(lease, permits.mark_of(lease_id))
    return Reply()
