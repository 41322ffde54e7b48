"""From `begin` to `commit`."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shmtensor._os import handles, headroom
from shmtensor._os.handles import Handle
from shmtensor._tree import manifest
from shmtensor._tree.devices import HOST, is_gpu, segment_size
from shmtensor._wire import commands, metadata
from shmtensor._wire.limits import check_name, new_id
from shmtensor._wire.replies import Allocation, Description, Reply, Revision, Room
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
    ShmTensorError,
)
from shmtensord.backends import file_descriptor
from shmtensord.backends.open_files import Inode, inode
from shmtensord.backends.registry import kind_for
from shmtensord.net.context import Context
from shmtensord.net.handlers.read import described, grant
from shmtensord.net.request import Busy, Incoming, InSteps, NotYet, Steps
from shmtensord.recovery.journal import FolderFullError
from shmtensord.state import access, reports, usage
from shmtensord.state.model import Key, Record, Segment, Terms, Version, changed, require_kind

_checker = ThreadPoolExecutor(1, "checker")
_CHECK_PAUSE = 0.002


def begin(
    context: Context,
    request: Incoming,
    command: commands.Publication[Any],
    *,
    as_builder: bool = False,
) -> Reply:
    terms, owner = request.terms(command, context.default_strategy), request.owner(command)
    access.require_owner(request.peer, owner, "publish")
    if terms.writable:
        access.require_no_readers(terms)
        if owner != request.peer.uid:
            raise InvalidRequestError("writable memory is for one user; omit owner=")
    context.store.begin(request.peer, request.id, terms, time.monotonic(), as_builder=as_builder)
    return Reply()


def put(context: Context, request: Incoming, command: commands.Put) -> Description:
    store, last_step = context.store, commands.Commit(request.id, command.manifest)
    if request.first_sent is not None:
        if request.id in store.versions:
            return commit(context, request, last_step)
        _require_unchanged(context, Key(request.owner(command), command.name or ""), request)
    if len(request.handles) != command.count:  # the kernel drops the fds that we have no room for
        raise handles.out_of_fds("the daemon")
    if command.writable or command.strategy != "file_descriptor":
        raise InvalidRequestError("put is for snapshots with the strategy file_descriptor")
    begin(context, request, command)
    draft = store.versions[request.id]
    try:
        for handle in request.handles:
            segment = file_descriptor.identify(handle, request.side.cgroup)
            if segment.id in store.accounts.total.references:
                raise InvalidRequestError("that memfd is a segment already")
            store.add_segments(draft, [segment], context.peers.fds_for_segments())
            context.free_what_ended()
            # A copy, since a request that waits for room is run again, with the same handles.
            context.backends.files.add(segment, Handle(os.dup(handle.fd)))
        return commit(context, request, last_step)
    except Exception:
        _abort(context, request, draft)
        raise


def _require_unchanged(context: Context, key: Key, repeat: Incoming) -> None:
    """If the name has changed since the first attempt, that attempt may have been carried out."""
    if current := context.store.current.get(key):
        is_unchanged = (current.record.published or 0) < (repeat.first_sent or 0)
    else:
        is_unchanged = context.store.next_number(key) == 1
    if not is_unchanged:
        raise DaemonUnavailableError("the version may have been published; publish it again")


def get_or_begin(context: Context, request: Incoming, command: commands.GetOrBegin) -> Reply:
    key, store = Key(request.owner(command), check_name(command.name)), context.store
    terms, wanted = request.terms(command, context.default_strategy), command.min_version or 0
    version = store.current.get(key)
    if (
        version
        and version.record.terms.kind == terms.kind
        and terms.fingerprint in (None, version.record.terms.fingerprint)
        and all(terms.device in (None, segment.device) for segment in version.record.segments)
        and version.record.number >= wanted
    ):
        return described(context, grant(context, request, version), version, command.describe)
    access.require_owner(request.peer, key.owner, "build")
    if wanted > store.next_number(key):
        raise InvalidRequestError(
            f"building {key.name!r} would give version {store.next_number(key)}, "
            f"short of min_version={wanted}; wait for that with get()"
        )
    _require_no_builder(context, key)
    earlier = _built_before(context, key, terms)
    if not (earlier and access.may_read(request.peer, earlier.record)):
        return begin(context, request, command, as_builder=True)
    # As when old and new workers start in turn. The new version shares all of its segments, and
    # has the metadata that was published with them.
    command.metadata = earlier.record.terms.metadata
    reply = begin(context, request, command, as_builder=True)
    if earlier.record.id not in store.versions:  # it was evicted to make room for the draft
        return reply
    record, draft = earlier.record, store.versions[request.id]
    again = commands.Commit(request.id, record.absolute_manifest, False, record.id)
    again.segments = list(range(len(record.segments)))
    checked = manifest.Summary(record.nbytes, record.num_tensors)
    try:
        commit(context, request, again, lambda *_: checked)
    except ShmTensorError:
        _abort(context, request, draft)
        raise
    return described(context, grant(context, request, draft), draft, command.describe)


def _built_before(context: Context, key: Key, terms: Terms) -> Version | None:
    """A version that has been replaced, and that holds what a build on these terms would give."""
    if terms.fingerprint is None or terms.writable:
        return None
    for version in context.store.history.replaced(key, terms.fingerprint):
        old = version.record.terms
        if (old.strategy, old.readers, old.device) == (terms.strategy, terms.readers, terms.device):
            return version
    return None


def revise(context: Context, request: Incoming, command: commands.Revise) -> Revision:
    key, new_metadata = request.key(command), command.metadata and metadata.check(command.metadata)
    access.require_owner(request.peer, key.owner, "update")
    _require_no_builder(context, key)
    base = context.store.find(key).record
    access.require_reader(request.peer, base)
    require_kind(base, "tree")
    if base.terms.writable:
        raise InvalidRequestError(
            f"{key.name!r} was made by share(), so it has no snapshot to update; "
            "write to its tensors in place"
        )
    terms = changed(
        base.terms,
        metadata=new_metadata or base.terms.metadata,
        if_version=base.number if command.if_version is None else command.if_version,
        owner=key.owner,
        keep=None,
    )
    context.store.begin(request.peer, request.id, terms, time.monotonic(), as_builder=True)
    return Revision(base.id)


def allocate(context: Context, request: Incoming, command: commands.Allocate) -> Allocation:
    draft, device = context.store.draft(request.peer, command.version_id), command.device or HOST
    if not command.sizes or min(command.sizes) <= 0:
        raise InvalidRequestError("sizes must be one or more positive ints")
    kind = kind_for(device, draft.record.terms.strategy)
    if is_gpu(device):
        access.require_no_readers(draft.record.terms)
    elif context.backends.files.still_freeing or request.side.is_congested():
        raise Busy  # the publisher may be counting on the memory of an entry that it just deleted
    sizes = [segment_size(size, device) for size in command.sizes]
    segments = [Segment(new_id(), size, kind, device, request.side.cgroup) for size in sizes]
    context.store.add_segments(draft, segments, context.peers.fds_for_segments())
    context.free_what_ended()  # the new segments may need the fds of those that were evicted
    try:
        for segment in segments:
            context.backends.of(segment).allocate(segment)
        context.hand_over(request, segments, reply := Allocation(strategy=kind))
    except ShmTensorError:
        _abort(context, request, draft)
        raise
    return reply


def make_room(context: Context, request: Incoming, command: commands.MakeRoom) -> Room:
    draft = context.store.draft(request.peer, command.version_id).record
    cgroup = usage.charged_to(request.side.cgroup)
    resource = {"machine": HOST, "cgroup": cgroup, "tmpfs": usage.TMPFS}[command.where]
    return Room(context.evict(resource, command.size, draft))


def resize(context: Context, request: Incoming, command: commands.Resize) -> Reply:
    draft = context.store.draft(request.peer, command.version_id)
    last = draft.record.segments[-1] if draft.record.segments else None
    if not (command.size and last and context.backends.of(last).is_resizable(last)):
        raise InvalidRequestError("only a segment just allocated can be resized, and not to 0")
    try:
        context.backends.of(last).resize(context.store.resize_last_segment(draft, command.size))
    except OSError as error:
        _abort(context, request, draft)
        raise InvalidRequestError(f"cannot resize the segment: {error.strerror}") from None
    return Reply()


def adopt(context: Context, request: Incoming, command: commands.Adopt) -> Reply:
    draft, owner = context.store.draft(request.peer, command.version_id), request.peer.uid
    if not draft.record.terms.writable:
        raise InvalidRequestError("only a writable version can adopt memory")
    if len(request.handles) != command.count:  # the kernel drops the fds that we have no room for
        raise handles.out_of_fds("the daemon")
    files, strategy = context.backends.files, draft.record.terms.strategy
    by_inode: dict[Inode, Segment] = {}  # a file that is sent twice is one segment
    segments = [
        by_inode.setdefault(inode(handle.fd), files.identify(handle, owner, strategy))
        for handle in request.handles
    ]
    context.store.add_segments(draft, segments, context.peers.fds_for_segments())
    for segment, handle in zip(segments, request.handles, strict=True):
        files.add(segment, handle, writable_by=owner)
    return Reply()


def commit_soon(context: Context, request: Incoming, command: commands.Commit) -> Description:
    """As `commit`, but other requests are served while a large manifest is checked."""
    if len(command.manifest) <= manifest.QUICK_TO_CHECK:
        return commit(context, request, command)
    raise InSteps(_commit_in_steps(context, request, command))


def _commit_in_steps(context: Context, request: Incoming, command: commands.Commit) -> Steps:
    checks: dict[tuple[int, ...], Future[manifest.Summary]] = {}  # by the segments' sizes

    def validate(packed: bytes, sizes: Sequence[int]) -> manifest.Summary:
        if (key := tuple(sizes)) not in checks:
            checks[key] = _checker.submit(manifest.validate, packed, sizes)
        if not checks[key].done():
            raise Busy
        return checks[key].result()

    try:
        while True:
            with contextlib.suppress(Busy):  # nothing has changed yet
                return commit(context, request, command, validate)
            while not all(check.done() for check in checks.values()):
                yield _CHECK_PAUSE
    finally:  # if the publisher has died, others need not wait for its check
        for check in checks.values():
            check.cancel()


def commit(
    context: Context,
    request: Incoming,
    command: commands.Commit,
    validate: Callable[[bytes, Sequence[int]], manifest.Summary] = manifest.validate,
) -> Description:
    store, peer, now = context.store, request.peer, time.monotonic()
    version = store.versions.get(command.version_id)
    if version and version.state != "pending" and version.record.creator.uid == peer.uid:
        # Our first reply was lost.
        return Description(reports.entry(store, version), command.version_id)
    draft, reused = store.draft(peer, command.version_id), []
    if command.segments:
        reused = store.reusable(draft, store.find_by_id(peer, command.base or ""), command.segments)
    own, writable = draft.record.segments, draft.record.terms.writable
    if draft.record.terms.kind != "tree" and not draft.is_equipped:
        raise InvalidRequestError("a queue or a cache must be equipped before its commit")
    for segment in own:
        context.backends.of(segment).check(segment, writable=writable)
    summary = validate(command.manifest, [segment.size for segment in (*own, *reused)])
    record = store.finish(draft, command.manifest, summary, now, reused)
    try:
        for segment in own:
            context.backends.of(segment).seal(segment, peer.uid, writable=writable)
        write_down(context, [record])
    except Exception:
        _abort(context, request, draft)
        raise
    store.commit(draft)
    if not command.stay_leased:
        store.release(peer, record.id, now)
    return Description(reports.entry(store, draft), record.id)


def write_down(context: Context, records: Sequence[Record]) -> None:
    """Make sure that finished versions can last, or raise. They must be committed next."""
    # Plain values lie in the daemon's own memory, whose limits the publisher cannot see.
    short = (nbytes := sum(map(usage.record_bytes, records))) and headroom.shortage(nbytes)
    if short and not context.evict(HOST, short.nbytes, records[0]):
        raise OutOfSpaceError(f"the daemon is short of memory: {short.message}")
    while True:
        try:
            return context.journal.keep(records)
        except FolderFullError as full:
            if not context.evict(full.resource, full.shortfall, records[0]):
                raise OutOfSpaceError(str(full)) from None


def _abort(context: Context, request: Incoming, draft: Version) -> None:
    context.store.release(request.peer, draft.record.id, time.monotonic())


def _require_no_builder(context: Context, key: Key) -> None:
    if builder := context.store.builders.get(key):
        pid = builder.record.creator.pid
        raise NotYet(key, NotFoundError(f"{key.name!r} is still being built, by pid {pid}"))
