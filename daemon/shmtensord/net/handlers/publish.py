"""From `begin` to `commit`."""

import time
from dataclasses import replace

from shmtensor._os import handles
from shmtensor._tree import manifest
from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import InvalidRequestError, NotFoundError, ShmTensorError
from shmtensord.backends.cuda_ipc import DEVICE
from shmtensord.net.context import Busy, Host, NotYet, connection_of, hand_over
from shmtensord.net.handlers.read import grant
from shmtensord.net.request import Request
from shmtensord.state import access, reports
from shmtensord.state.model import Key, Segment, Version


def begin(host: Host, request: Request, *, as_builder: bool = False) -> Message:
    terms = request.terms(host.config.strategy)
    access.require_owner(request.peer, request.owner, "publish")
    if terms.writable:
        access.require_immutable(terms)
        if request.owner != request.peer.uid:
            raise InvalidRequestError("writable memory is for one user; omit owner=")
    host.store.begin(request.peer, request.id, terms, time.time(), as_builder=as_builder)
    return {}


def get_or_begin(host: Host, request: Request) -> Message:
    key, terms = request.key, request.terms(host.config.strategy)
    version = host.store.current.get(key)
    if (
        version
        and terms.fingerprint in (None, version.record.terms.fingerprint)
        and all(terms.device in (None, segment.device) for segment in version.record.segments)
        and version.record.number >= (request.optional("min_version", int) or 0)
    ):
        return grant(host, request, version)
    access.require_owner(request.peer, key.owner, "build")
    if (wanted := request.optional("min_version", int) or 0) > host.store.next_number(key):
        raise InvalidRequestError(
            f"building {key.name!r} would give version {host.store.next_number(key)}, "
            f"short of min_version={wanted}; wait for that with get()"
        )
    _require_no_builder(host, key)
    return begin(host, request, as_builder=True)


def revise(host: Host, request: Request) -> Message:
    key, asked = request.key, request.terms(host.config.strategy)
    access.require_owner(request.peer, key.owner, "update")
    _require_no_builder(host, key)
    base = host.store.find(key).record
    access.require_reader(request.peer, base)
    if base.terms.writable:
        raise InvalidRequestError(
            f"{key.name!r} was made by share(), so it has no snapshot to update; "
            "write to its tensors in place"
        )
    terms = replace(
        base.terms,
        metadata=asked.metadata if request.optional("metadata", bytes) else base.terms.metadata,
        if_version=base.number if asked.if_version is None else asked.if_version,
        owner=key.owner,
    )
    host.store.begin(request.peer, request.id, terms, time.time(), as_builder=True)
    return {"base": base.id}


def allocate(host: Host, request: Request) -> Message:
    draft, sizes = _draft_of(host, request), request.list_of("sizes", int)
    if not sizes or min(sizes) <= 0:
        raise InvalidRequestError("sizes must be one or more positive ints")
    if (device := request.optional("device", str) or "cpu") != "cpu":
        if not DEVICE.fullmatch(device):
            raise InvalidRequestError(f"a device is 'cpu' or 'cuda:GPU-<uuid>', not {device!r}")
        access.require_immutable(draft.record.terms)
        on_gpu = [
            Segment(protocol.new_id(), protocol.segment_size(size, device), "cuda_ipc", device)
            for size in sizes
        ]
        host.store.add_segments(draft, on_gpu)  # their first export allocates them
        return {}
    # The publisher may be counting on the room that a delete is still making.
    if host.files.still_freeing or connection_of(host, request).is_congested():
        raise Busy
    _require_room(host, draft, len(sizes))
    strategy = draft.record.terms.strategy
    segments = [Segment(protocol.new_id(), size, strategy) for size in sizes]
    host.store.add_segments(draft, segments)
    try:
        for segment in segments:
            host.files.create(segment)
        return {"strategy": strategy} | hand_over(host, request, segments)
    except ShmTensorError:
        host.store.release(request.peer, draft.record.id, time.time())
        raise


def resize(host: Host, request: Request) -> Message:
    draft, size = _draft_of(host, request), request.need("size", int)
    segments = draft.record.segments
    if not (size and segments and host.files.is_unfinished(segments[-1])):
        raise InvalidRequestError("only a segment just allocated can be resized, and not to 0")
    try:
        host.files.resize(host.store.resize_last_segment(draft, size))
    except OSError as error:
        host.store.release(request.peer, draft.record.id, time.time())
        raise InvalidRequestError(f"cannot resize the segment: {error.strerror}") from None
    return {}


def adopt(host: Host, request: Request) -> Message:
    draft, owner = _draft_of(host, request), request.peer.uid
    if not draft.record.terms.writable:
        raise InvalidRequestError("only a writable version can adopt memory")
    if len(request.handles) != request.need("count", int):
        raise handles.out_of_fds("the daemon")
    _require_room(host, draft, len(request.handles))
    for handle in request.handles:
        segment = host.files.identify(handle, owner, draft.record.terms.strategy)
        host.store.add_segments(draft, [segment])
        host.files.adopt(segment, handle, owner)
    return {}


def commit(host: Host, request: Request) -> Message:
    version = host.store.versions.get(request.need("version_id", str))
    if version and version.state != "pending" and version.record.creator.uid == request.peer.uid:
        return {"entry": reports.entry(version)}  # a repeat, whose first answer was lost
    draft, packed, now = _draft_of(host, request), request.need("manifest", bytes), time.time()
    keep = request.optional("keep", bool)
    reused = _reused(host, request, draft)
    segments, writable = draft.record.segments, draft.record.terms.writable
    for segment in segments:
        if segment.device != "cpu" and segment.id not in host.keepers.allocated:
            raise InvalidRequestError("a segment on a GPU was never exported, so never filled")
        host.files.check(segment, writable=writable)
    summary = manifest.validate(packed, [segment.size for segment in (*segments, *reused)])
    record = host.store.finished(draft, packed, summary, now, reused)
    for segment in segments:
        host.files.finish(segment, request.peer.uid, writable=writable)
    host.recovery.keep(record)
    host.store.commit(record)
    if not keep:
        host.store.release(request.peer, draft.record.id, now)
    return {"entry": reports.entry(draft)}


def _draft_of(host: Host, request: Request) -> Version:
    return host.store.draft(request.peer, request.need("version_id", str))


def _require_no_builder(host: Host, key: Key) -> None:
    if builder := host.store.builders.get(key):
        pid = builder.record.creator.pid
        raise NotYet(key, NotFoundError(f"{key.name!r} is still being built, by pid {pid}"))


def _require_room(host: Host, draft: Version, count: int) -> None:
    host.connections.require_fds(count)
    host.recovery.require_room(draft.record, count)


def _reused(host: Host, request: Request, draft: Version) -> list[Segment]:
    if not (indexes := request.list_of("segments", int)):
        return []
    base = host.store.find_by_id(request.peer, request.need("base", str))
    return host.store.reusable(draft, base, indexes)
