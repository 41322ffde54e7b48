"""Many versions in one request: `put_many` and `get_many`."""

import time

from shmtensor._tree import manifest
from shmtensor._tree.devices import HOST
from shmtensor._units import MIB
from shmtensor._wire import commands, permits
from shmtensor._wire.limits import check_batch
from shmtensor._wire.replies import Opened, Opening, Published, VersionIds
from shmtensor.errors import InvalidRequestError, NotFoundError, ShmTensorError
from shmtensord.net.context import Context
from shmtensord.net.handlers.committing import commit_draft
from shmtensord.net.handlers.read import find
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Change, Steps
from shmtensord.state import access, reports
from shmtensord.state.model import Key, Record, Segment, Version, changed, require_kind
from shmtensord.state.usage import VERSIONS

# In one reply to `open`.
_MOST_FDS = 64
_MOST_MANIFEST_BYTES = 4 * MIB


def commit_many(
    context: Context, request: Incoming, command: commands.CommitMany
) -> Steps[Published]:
    store = context.store
    ids = [f"{command.version_id}.{index}" for index in range(len(command.members))]
    if request.first_sent and all(each in store.versions for each in ids):  # our reply was lost
        return _published(context, request, [store.find_by_id(request.peer, each) for each in ids])
    begun = store.draft(request.peer, command.version_id).record
    owner = begun.owner
    if begun.terms.writable:
        raise InvalidRequestError("only snapshots can be published as a batch")

    def finish(draft: Version) -> list[Version]:
        return store.finish_many(draft, _records(context, draft.record, command, ids))

    names = [member.name for member in command.members]
    added = sum(Key(owner, name) not in store.current for name in names)
    versions = yield from commit_draft(context, request, command.version_id, finish, names)
    reply = _published(context, request, versions)
    # To evict an entry that the batch then replaced made no room, so others must go in its place.
    excess = min(store.accounts.total[VERSIONS] - store.limits.max_entries, added)
    if excess > 0:
        context.evict(VERSIONS, int(excess))
    return reply


def _published(context: Context, request: Incoming, versions: list[Version]) -> Published:
    """Versions that differ only in name and number share one entry in the reply."""
    reply = Published([], [], [version.record.number for version in versions])
    indexes: dict[object, int] = {}
    for version in versions:
        record = version.record
        likeness = (record.manifest, record.terms.keep, *[each.id for each in record.segments])
        if likeness not in indexes:
            indexes[likeness] = len(reply.entries)
            reply.entries.append(reports.entry(context.store, version, request.peer))
        reply.indexes.append(indexes[likeness])
    return reply


def _records(
    context: Context, draft: Record, command: commands.CommitMany, ids: list[str]
) -> list[Record]:
    """A record for each member of a batch, with its manifest checked, on the draft's terms."""
    names = {member.name for member in command.members}
    check_batch(names)
    if len(names) < len(ids):
        raise InvalidRequestError("a batch has a name twice")
    now = time.monotonic()
    owner = draft.owner
    records = []
    filled = [0] * len(draft.segments)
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
            number=context.store.next_number(Key(owner, member.name)),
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


def get_many(context: Context, request: Incoming, command: commands.GetMany) -> Steps[VersionIds]:
    """It takes no lease until every name is there, and then takes all of them or none."""
    store = context.store
    peer = request.peer
    owner = request.owner(command)
    if len(command.leases) != len(command.names):
        raise InvalidRequestError("get_many needs the id of one lease for each name")
    versions: list[Version] = []
    while len(versions) < len(command.names):
        key = Key(owner, command.names[len(versions)])
        try:
            versions.append(find(context, request, key, command))
        except NotFoundError as missing:
            versions.clear()  # those found so far may be replaced during the wait
            yield Change(key, missing)
    now = time.monotonic()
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


def open_many(context: Context, request: Incoming, command: commands.Open) -> Steps[Opened]:
    """Versions often share a manifest or a segment, and the reply has each of those once."""
    while request.side.is_congested():
        yield A_MOMENT
    reply = Opened()
    nbytes = 0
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
    context.hand_over(request, segments, reply, mark=permits.mark_of(request.id))
    return reply
