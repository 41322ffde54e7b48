"""What queues, streams and caches have in common.

The daemon makes and counts their memory, but their items never pass through it. `queues.py`,
`streams.py` and `caches.py` have what is special to each.
"""

import fcntl
import os
from collections.abc import Callable

from shmtensor._os import libc, locks
from shmtensor._os.handles import Handle
from shmtensor._wire.limits import new_id
from shmtensor.errors import InvalidRequestError, OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.handlers.publish import abort_draft
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Steps, with_room
from shmtensord.state.model import Segment, Version


def equip(
    context: Context,
    request: Incoming,
    version_id: str,
    sizes: list[int],
    create_files: Callable[[list[Segment]], list[Handle]],
) -> Steps[None]:
    """Give a draft segments that count for these `sizes`. `create_files` makes one for each."""
    cgroup = request.side.cgroup
    segments = [Segment(new_id(), size, "file_descriptor", cgroup=cgroup) for size in sizes]

    def reserve() -> Version:
        draft = context.store.draft(request.peer, version_id)
        terms = draft.record.terms
        may_be_lost = terms.kind != "cache" and terms.evictable
        if terms.kind == "tree" or draft.record.segments or not terms.writable or may_be_lost:
            raise InvalidRequestError("only a new, writable queue or cache can be equipped")
        context.add_segments(draft, segments)
        return draft

    draft = yield from with_room(context.store, reserve)
    try:
        files = create_files(segments)
    except OSError as error:
        abort_draft(context, request, version_id)
        kind = draft.record.terms.kind
        raise OutOfSpaceError(f"the daemon cannot create a {kind}: {error}") from None
    for segment, file in zip(segments, files, strict=True):
        context.backends.files.add(segment, file)
    draft.is_equipped = True


def sparse_file(segment: Segment, size: int) -> Handle:
    """A memfd of a fixed size, which takes memory only where it is written to."""
    file = Handle(libc.memfd_create(f"shmtensor-{segment.id}"))
    os.ftruncate(file.fd, size)
    fcntl.fcntl(file.fd, libc.F_ADD_SEALS, libc.FIXED_SIZE_SEALS)
    return file


def pipe() -> Handle:
    """One fd for both ends, so that the pipe never closes while anyone has it."""
    reading, writing = os.pipe()
    with Handle(reading), Handle(writing):
        return locks.reopen(reading)


def fds_of(context: Context, version: Version) -> list[int]:
    return [context.backends.files.handles[segment.id].fd for segment in version.record.segments]
