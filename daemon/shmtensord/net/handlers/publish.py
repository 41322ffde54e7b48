"""From `begin` to `commit`: a publisher's draft, its segments, and its manifest."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shmtensor._os import handles
from shmtensor._tree import manifest
from shmtensor._tree.devices import HOST, is_gpu, segment_size
from shmtensor._units import format_size
from shmtensor._wire import commands, permits
from shmtensor._wire.limits import MAX_GPU_SEGMENT_BYTES, MemoryKind, new_id
from shmtensor._wire.replies import Description, Reply, RoomMade, Segments
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    OutOfSpaceError,
    ShmTensorError,
)
from shmtensord.backends import file_descriptor
from shmtensord.backends.cuda_ipc import DEVICE
from shmtensord.backends.open_files import Inode, inode
from shmtensord.backends.registry import kind_for
from shmtensord.net.context import Context
from shmtensord.net.handlers.committing import commit_draft
from shmtensord.net.marks import has_marks
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Pause, Steps, with_room
from shmtensord.state import access, reports, usage
from shmtensord.state.model import Key, Segment, Version

# Checks a manifest against the sizes of its segments, as `manifest.validate` does.
Validate = Callable[[bytes, Sequence[int]], manifest.Summary]

_checker = ThreadPoolExecutor(1, "checker")
_WHILE_CHECKING = Pause(0.002)


# Beginning


def begin(context: Context, request: Incoming, command: commands.Begin) -> Steps[Reply]:
    yield from with_room(context.store, lambda: begin_draft(context, request, command))
    return Reply()


def begin_draft(
    context: Context,
    request: Incoming,
    command: commands.Publication[Any],
    *,
    as_builder: bool = False,
    segments: tuple[Segment, ...] = (),
) -> Version:
    """Begin a version on the command's terms, with the request's id."""
    terms = request.terms(command, context.default_strategy)
    owner = request.owner(command)
    access.require_owner(request.peer, owner, "publish")
    if terms.writable:
        access.require_no_readers(terms)
        if owner != request.peer.uid:
            raise InvalidRequestError("writable memory is for one user; omit owner=")
    if terms.strategy == "disk":
        context.journal.shelf.require_open()
    return context.store.begin(
        request.peer,
        request.id,
        terms,
        time.monotonic(),
        as_builder=as_builder,
        segments=segments,
        free_fds=context.peers.fds_for_segments(),
    )


def abort_draft(context: Context, request: Incoming, version_id: str) -> None:
    """A draft ends with its publisher's lease. This does nothing if it has ended already."""
    context.store.release(request.peer, version_id, time.monotonic())


# Segments


def allocate(context: Context, request: Incoming, command: commands.Allocate) -> Steps[Segments]:
    segments = yield from with_room(context.store, lambda: _new_segments(context, request, command))
    reply = Segments(kinds=tuple(segment.strategy for segment in segments))
    try:
        for segment in segments:
            context.backends.of(segment).allocate(segment)
        context.hand_over(request, segments, reply)
    except ShmTensorError:
        abort_draft(context, request, command.version_id)
        raise
    return reply


def _new_segments(
    context: Context, request: Incoming, command: commands.Allocate
) -> Steps[list[Segment]]:
    """Add the segments to the draft, which reserves their room."""
    device = command.device or HOST
    while True:
        draft = context.store.draft(request.peer, command.version_id)
        if not command.sizes or min(command.sizes) <= 0:
            raise InvalidRequestError("sizes must be one or more positive ints")
        kind = kind_for(device, draft.record.terms)
        if is_gpu(device):
            access.require_no_readers(draft.record.terms)
            if max(command.sizes) > MAX_GPU_SEGMENT_BYTES:
                size = format_size(max(command.sizes))
                raise OutOfSpaceError(f"no GPU has room for {size}; check the tensors' shapes")
        elif _is_freeing(context, kind, sum(command.sizes)) or request.side.is_congested():
            # The publisher may be counting on the memory of an entry that it has just deleted.
            yield A_MOMENT
            continue
        sizes = [segment_size(n, device) if kind == "cuda_ipc" else n for n in command.sizes]
        segments = [Segment(new_id(), size, kind, device, request.side.cgroup) for size in sizes]
        context.add_segments(draft, segments)
        return segments


def _is_freeing(context: Context, kind: MemoryKind, nbytes: int) -> bool:
    """Whether room is about to come free. A disk is slow, so it is waited for only if need be."""
    if kind != "disk":
        return context.backends.files.still_freeing
    disk = context.backends.disk
    return (context.journal.shelf.is_busy or disk.still_freeing) and not disk.has_room_for(nbytes)


def provide(context: Context, request: Incoming, command: commands.Provide) -> Reply:
    draft = context.store.draft(request.peer, command.draft)
    segments = draft.record.segments
    exported = context.backends.exported
    if command.segment >= len(segments) or segments[command.segment].id not in exported.awaited:
        raise InvalidRequestError(
            f"segment {command.segment} awaits no memory; provide each new cuda_vmm segment once"
        )
    size = segments[command.segment].size
    if command.nbytes < size:
        raise InvalidRequestError(f"a segment of {size} bytes does not fit in {command.nbytes}")
    if len(request.handles) > 1:
        raise InvalidRequestError(f"a segment takes one fd, and {len(request.handles)} were sent")
    if not request.handles:  # the kernel drops an fd that we have no room for
        raise InvalidRequestError(
            "no fd came with the segment; send one, or raise the daemon's 'ulimit -n'"
        )
    segment = context.store.resize_segment(draft, command.segment, command.nbytes)
    exported.provide(segment, request.handles[0])
    return Reply()


def make_room(context: Context, request: Incoming, command: commands.MakeRoom) -> Steps[RoomMade]:
    cgroup = usage.charged_to(request.side.cgroup)
    resources = {"machine": HOST, "cgroup": cgroup, "tmpfs": usage.TMPFS, "disk": usage.DISK}
    resource = command.where if DEVICE.fullmatch(command.where) else resources.get(command.where)
    if not resource:
        raise InvalidRequestError(
            f"room is made on a GPU or in one of {', '.join(resources)}, not {command.where!r:.80}"
        )
    while True:
        draft = context.store.draft(request.peer, command.version_id).record
        made = context.evict(resource, command.size, draft)
        if made or not context.store.grace.shields_evictables:
            return RoomMade(made)
        yield A_MOMENT


def resize(context: Context, request: Incoming, command: commands.Resize) -> Steps[Reply]:
    def reserve() -> Segment:
        draft = context.store.draft(request.peer, command.version_id)
        last = draft.record.segments[-1] if draft.record.segments else None
        if not (command.size and last and context.backends.of(last).is_resizable(last)):
            raise InvalidRequestError("only a segment just allocated can be resized, and not to 0")
        return context.store.resize_segment(draft, -1, command.size)

    resized = yield from with_room(context.store, reserve)
    try:
        context.backends.of(resized).resize(resized)
    except OSError as error:
        abort_draft(context, request, command.version_id)
        raise InvalidRequestError(f"cannot resize the segment: {error.strerror}") from None
    return Reply()


def adopt(context: Context, request: Incoming, command: commands.Adopt) -> Steps[Reply]:
    files = context.backends.files
    owner = request.peer.uid
    if not context.store.draft(request.peer, command.version_id).record.terms.writable:
        raise InvalidRequestError("only a writable version can adopt memory")
    _require_handles(request, command.count)

    def reserve() -> list[Segment]:
        draft = context.store.draft(request.peer, command.version_id)
        strategy = draft.record.terms.strategy
        by_inode: dict[Inode, Segment] = {}  # a file that is sent twice is one segment
        segments = [
            by_inode.setdefault(inode(handle.fd), files.identify(handle, owner, strategy))
            for handle in request.handles
        ]
        context.add_segments(draft, segments)
        return segments

    segments = yield from with_room(context.store, reserve)
    for segment, handle in zip(segments, request.handles, strict=True):
        files.add(segment, handle, writable_by=owner)
    return Reply()


def _require_handles(request: Incoming, count: int) -> None:
    if len(request.handles) != count:  # the kernel drops the fds that we have no room for
        raise handles.out_of_fds("the daemon")


# Committing


def commit(context: Context, request: Incoming, command: commands.Commit) -> Steps[Description]:
    validate: Validate = manifest.validate
    is_long = len(command.manifest) > manifest.QUICK_TO_CHECK
    if is_long and not _committed_before(context, request, command.version_id):
        validate = yield from _validate_in_thread(context, request, command)
    version = _committed_before(context, request, command.version_id)
    if version is None:
        version = yield from commit_one(context, request, command, validate)
    return Description(reports.entry(context.store, version, request.peer), command.version_id)


def _committed_before(context: Context, request: Incoming, version_id: str) -> Version | None:
    """The version, if this request is the repeat of a commit whose reply was lost."""
    version = context.store.versions.get(version_id)
    if version and version.state != "pending" and version.record.creator.uid == request.peer.uid:
        return version
    return None


def commit_one(
    context: Context,
    request: Incoming,
    command: commands.Commit,
    validate: Validate = manifest.validate,
) -> Steps[Version]:
    """Commit a draft as one version."""

    def finish(draft: Version) -> list[Version]:
        reused = _reused_segments(context, request, command, draft)
        if draft.record.terms.kind != "tree" and not draft.is_equipped:
            raise InvalidRequestError("a queue or a cache must be equipped before its commit")
        sizes = [segment.size for segment in (*draft.record.segments, *reused)]
        summary = validate(command.manifest, sizes)
        if context.store.is_overtaken(draft):  # or the next builder would undo that deploy
            context.remember_fingerprint(draft.record)
        now = time.monotonic()
        context.store.finish(draft, command.manifest, summary, now, reused, command.stamps)
        return [draft]

    (version,) = yield from commit_draft(context, request, command.version_id, finish)
    if not command.stay_leased:
        context.store.release(request.peer, command.version_id, version.last_used)
    elif has_marks(version.record) and command.version_id in version.leases:
        lease = version.leases[command.version_id]
        context.permits.marks.note(lease, permits.mark_of(lease.id))
    return version


def _reused_segments(
    context: Context, request: Incoming, command: commands.Commit, draft: Version
) -> list[Segment]:
    if not command.segments:
        return []
    base = context.store.find_by_id(request.peer, command.base or "")
    return context.store.reusable(draft, base, command.segments)


def _validate_in_thread(
    context: Context, request: Incoming, command: commands.Commit
) -> Steps[Validate]:
    """Check a long manifest while others are served. Returns a function that has the result."""
    draft = context.store.draft(request.peer, command.version_id)
    segments = (*draft.record.segments, *_reused_segments(context, request, command, draft))
    checked_sizes = [segment.size for segment in segments]
    check = _checker.submit(manifest.validate, command.manifest, checked_sizes)
    try:
        while not check.done():
            yield _WHILE_CHECKING
    finally:  # if the publisher has died, others need not wait for its check
        check.cancel()

    def result(_: bytes, sizes: Sequence[int]) -> manifest.Summary:
        if list(sizes) != checked_sizes:
            raise InvalidRequestError("the version's segments changed during its commit")
        return check.result()

    return result


# All in one request


def put(context: Context, request: Incoming, command: commands.Put) -> Steps[Description]:
    store = context.store
    last_step = commands.Commit(request.id, command.manifest)
    if request.first_sent is not None:
        if request.id in store.versions:
            return (yield from commit(context, request, last_step))
        _require_unchanged(context, Key(request.owner(command), command.name or ""), request)
    _require_handles(request, command.count)
    if command.writable or command.strategy != "file_descriptor":
        raise InvalidRequestError("put is for snapshots with the strategy file_descriptor")
    yield from with_room(store, lambda: _begin_filled(context, request, command))
    try:
        version = yield from commit_one(context, request, last_step)
    except Exception:
        abort_draft(context, request, request.id)
        raise
    return Description(reports.entry(store, version, request.peer), request.id)


def _begin_filled(context: Context, request: Incoming, command: commands.Put) -> None:
    """Begin a draft whose segment, if it has one, is a memfd that the publisher has filled."""
    if not request.handles:
        begin_draft(context, request, command)
        return
    (memfd,) = request.handles
    segment = file_descriptor.identify(memfd, request.side.cgroup)
    if segment.id in context.store.accounts.total.references:
        raise InvalidRequestError("that memfd is a segment already")
    begin_draft(context, request, command, segments=(segment,))
    context.apply_changes()  # it may need the place in the fd store of one that it has evicted
    context.backends.files.add(segment, memfd)


def _require_unchanged(context: Context, key: Key, repeat: Incoming) -> None:
    """If the name has changed since the first attempt, that attempt may have been carried out."""
    current = context.store.current.get(key)
    if current:
        is_unchanged = (current.record.published or 0) < (repeat.first_sent or 0)
    else:
        is_unchanged = context.store.next_number(key) == 1
    if not is_unchanged:
        raise DaemonUnavailableError("the version may have been published; publish it again")
