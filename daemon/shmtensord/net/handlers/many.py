"""Many versions in one request: `put_many` and `get_many`."""

import time

from shmtensor._tree import manifest
from shmtensor._tree.devices import HOST
from shmtensor._units import MIB
from shmtensor._wire import commands
from shmtensor._wire.limits import check_batch
from shmtensor._wire.replies import Opened, Opening, Published, VersionIds
from shmtensor.errors import InvalidRequestError, ShmTensorError
from shmtensord.net.context import Context
from shmtensord.net.handlers.publish import write_down
from shmtensord.net.handlers.read import find_key
from shmtensord.net.request import Busy, Incoming
from shmtensord.state import access, reports
from shmtensord.state.model import Key, Record, Segment, Version, changed, require_kind

_MOST_FDS, _MOST_MANIFEST_BYTES = 64, 4 * MIB  # in one reply to `open`


def commit_many(context: Context, request: Incoming, command: commands.CommitMany) -> Published:
    store, peer = context.store, request.peer
    ids = [f"{command.version_id}.{index}" for index in range(len(command.members))]
    if request.first_sent and all(each in store.versions for each in ids):  # our reply was lost
        return _published(context, [store.find_by_id(peer, each) for each in ids])
    draft = store.draft(peer, command.version_id)
    segments = draft.record.segments
    if draft.record.terms.writable:
        raise InvalidRequestError("only snapshots can be published as a batch")
    for segment in segments:
        context.backends.of(segment).check(segment, writable=False)
    versions = store.finish_many(draft, _records(context, draft.record, command, ids))
    try:
        for segment in segments:
            context.backends.of(segment).seal(segment, peer.uid, writable=False)
        write_down(context, [version.record for version in versions])
    except Exception:
        for version in versions:
            store.abort(version)
        raise
    for version in versions:
        store.commit(version)
    return _published(context, versions)


def _published(context: Context, versions: list[Version]) -> Published:
    reply = Published([], [], [version.record.number for version in versions])
    indexes: dict[object, int] = {}
    for version in versions:
        record = version.record
        likeness = (record.manifest, record.terms.keep, *[each.id for each in record.segments])
        if likeness not in indexes:
            indexes[likeness] = len(reply.entries)
            reply.entries.append(reports.entry(context.store, version))
        reply.indexes.append(indexes[likeness])
    return reply


def _records(
    context: Context, draft: Record, command: commands.CommitMany, ids: list[str]
) -> list[Record]:
    check_batch(names := {member.name for member in command.members})
    if len(names) < len(ids):
        raise InvalidRequestError("a batch has a name twice")
    now, records, filled = time.monotonic(), [], [0] * len(draft.segments)
    draft = changed(draft, created=context.store.to_unix(now), published=now)
    for version_id, member in zip(ids, command.members, strict=True):
        try:
            packed = command.manifests[member.manifest]
            segments = _segments_of(member, draft.segments, filled)
        except IndexError:
            raise InvalidRequestError("a member has an unknown manifest or segment") from None
        sizes = [member.window[1]] if member.window else [each.size for each in segments]
        nbytes, num_tensors = manifest.validate(packed, sizes)
        record = changed(
            draft,
            id=version_id,
            terms=changed(draft.terms, name=member.name),
            number=context.store.next_number(Key(draft.owner, member.name)),
            segments=segments,
            manifest=packed,
            nbytes=nbytes,
            num_tensors=num_tensors,
            is_relative=bool(member.window),
        )
        records.append(record)
    if not all(filled):
        raise InvalidRequestError("a batch has a segment that no member uses")
    return records


def _segments_of(
    member: commands.BatchMember, segments: tuple[Segment, ...], filled: list[int]
) -> tuple[Segment, ...]:
    """`filled` is how far each segment has been given out. No byte may belong to two members."""
    if member.window and (len(member.segments) != 1 or segments[member.segments[0]].device != HOST):
        raise InvalidRequestError("only a member with one segment, on the host, can have a window")
    for index in member.segments:
        offset, size = member.window or (0, segments[index].size)
        if offset < filled[index]:
            raise InvalidRequestError("the members of a batch overlap, or are out of order")
        filled[index] = offset + manifest.check_window(offset, size, segments[index].size)
    return tuple([changed(segments[index], window=member.window) for index in member.segments])


def get_many(context: Context, request: Incoming, command: commands.GetMany) -> VersionIds:
    store, peer, owner, now = context.store, request.peer, request.owner(command), time.monotonic()
    if len(command.leases) != len(command.names):
        raise InvalidRequestError("get_many needs the id of one lease for each name")
    versions = [find_key(context, request, Key(owner, name), command) for name in command.names]
    for index, version in enumerate(versions):
        try:
            access.require_reader(peer, version.record)
            require_kind(version.record, "tree")
            store.acquire(peer, command.leases[index], version, now)
        except ShmTensorError:
            for lease_id in command.leases[:index]:
                store.release(peer, lease_id, now)
            raise
    return VersionIds([version.record.id for version in versions])


def open_many(context: Context, request: Incoming, command: commands.Open) -> Opened:
    if request.side.is_congested():
        raise Busy
    reply, nbytes = Opened(), 0
    segments: list[Segment] = []
    manifest_indexes: dict[bytes, int] = {}
    segment_indexes: dict[str, int] = {}
    for version_id in command.version_ids:
        if len(segments) == _MOST_FDS or nbytes > _MOST_MANIFEST_BYTES:
            break
        record = context.store.find_by_id(request.peer, version_id).record
        own = record.segments
        if record.terms.writable or len(own) > 1 or (own and own[0].device != HOST):
            reply.versions.append(None)
            continue
        if record.manifest not in manifest_indexes:
            manifest_indexes[record.manifest] = len(manifest_indexes)
            nbytes += len(record.manifest)
        if own and own[0].id not in segment_indexes:
            segment_indexes[own[0].id] = len(segments)
            segments.append(own[0])
        segment = segment_indexes[own[0].id] if own else None
        reply.versions.append(Opening(manifest_indexes[record.manifest], segment, record.window))
    reply.manifests = list(manifest_indexes)
    context.hand_over(request, segments, reply)
    return reply
