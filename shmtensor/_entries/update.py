"""`update`: a next version that shares the last one's segments, and copies what is worth moving.

A sealed segment cannot be trimmed, so replaced tensors stay in it as dead bytes. An update moves
what still lives in a segment to its own new one when the dead bytes, or the segments, grow many.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shmtensor import _frameworks as frameworks
from shmtensor._entries import gate
from shmtensor._entries.draft import Draft
from shmtensor._entries.publish import not_reentered
from shmtensor._segments.attachment import Attachment
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Ticket
from shmtensor._tree.devices import HOST, alignment_on, segment_size
from shmtensor._tree.leaves import Source
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.merge import Merge, Piece
from shmtensor._tree.plan import Copy, Plan, Plans
from shmtensor._wire.commands import Begin
from shmtensor._wire.entry import Entry
from shmtensor.errors import NotFoundError, VersionConflictError

MAX_OVERHEAD = 1.5  # an entry's segments may take this many times the size of its tensors
MAX_SEGMENTS = 32  # on each device

_CURE = (
    "pass the module itself, as in update(name, module), or else publish the new model under "
    "another name"
)


def update(
    connection: Connection,
    terms: Begin,
    changes: Callable[[Ticket], Any],
    dtype: object,
    wait: float | None,
) -> Entry:
    """`changes` is given the version that is being updated, and returns what to merge into it."""
    with not_reentered(connection, terms.name):
        while True:
            with contextlib.suppress(_BaseReplaced), Draft(connection, terms) as draft:
                base = draft.begin_revision(wait)
                with racing_with_put(terms):
                    grant = base.claim()
                return _write(draft, grant, changes(base), dtype)


class _BaseReplaced(Exception):
    """Updates wait for each other, but a `put` waits for no one. Start again from its version."""


@contextlib.contextmanager
def racing_with_put(terms: Begin) -> Iterator[None]:
    """Turn the errors that mean "a put has replaced our base" into `_BaseReplaced`.

    Wrap only our own requests in this. The caller's code may raise them for other reasons.
    """
    try:
        yield
    except NotFoundError:
        raise _BaseReplaced from None
    except VersionConflictError:
        if terms.if_version is None:
            raise _BaseReplaced from None
        raise


def _write(draft: Draft, grant: Grant, changed: Any, dtype: object) -> Entry:
    """Merge the changes into the granted version, and commit the result."""
    base = Attachment.of(grant, "read_only")  # a segment is opened only if bytes move out of it
    try:
        sizes = grant.reply.sizes
        devices = grant.reply.devices
        old = Manifest.decode(grant.reply.manifest)
        merge = Merge(old, changed, frameworks.describe)
        if dtype is not None:
            from shmtensor._frameworks.torch import casting

            casting.cast_floats(merge.flat, casting.floating_dtype(dtype), old)
        plans = Plans(merge.flat, devices[0] if len(set(devices)) == 1 else None)
        reused = []
        kind = next(iter(base.kinds.values()), "")
        for device in dict.fromkeys(devices):
            pieces = [piece for piece in merge.pieces if devices[piece.segment] == device]
            reused += _worth_reusing(pieces, sizes, plans.get(device), device, kind)
        source_of = functools.cache(base.as_source)
        for piece in merge.pieces:
            if piece.segment not in reused:
                plan = plans[devices[piece.segment]]
                merge.place(piece, _move(piece, source_of(piece.segment), plan))
        # In the new manifest, the reused segments come after the new ones.
        indexes = {segment: index for index, segment in enumerate(reused, len(plans))}
        for piece in merge.pieces:
            if piece.segment in indexes:
                index = indexes[piece.segment]
                merge.place(piece, plans.manifest.add_storage(index, piece.offset, piece.size))
        manifest = merge.complete(plans.manifest)
        with racing_with_put(draft.terms):
            gate.require_bindable(draft, manifest, _CURE)
        draft.fill(plans)
        with racing_with_put(draft.terms):
            return draft.commit(manifest, base=base.hold.version_id, reused=reused)
    finally:
        # Let go now, even if a traceback keeps this frame. But memory that is open on a GPU needs
        # its lease, which then ends when that memory is closed.
        base.buffers.unmapped.clear()
        if not base.opened:
            base.hold.end()


def _move(piece: Piece, source: Source, plan: Plan) -> int:
    """Plan to copy a piece from its old segment into the new one. Returns its new storage."""
    offset = plan.claim(piece.size)
    plan.add_copy(Copy(offset, source.address + piece.offset, piece.size), source)
    return plan.manifest.add_storage(plan.segment, offset, piece.size)


def _worth_reusing(
    pieces: Sequence[Piece], sizes: Sequence[int], plan: Plan | None, device: str, kind: str
) -> list[int]:
    """Measure what one device's pieces and plan take, for `segments_to_reuse`."""
    live: Counter[int] = Counter()
    alignment = alignment_on(device)
    for piece in pieces:
        live[piece.segment] += piece.size + -piece.size % alignment
    added = plan.size if plan else 0
    own = sum(piece.size for piece in pieces) + (plan.nbytes if plan else 0)
    return segments_to_reuse(live, sizes, added, own, device, kind)


def segments_to_reuse(
    live: Mapping[int, int],
    sizes: Sequence[int],
    added: int,
    own: int,
    device: str = HOST,
    kind: str = "",
) -> list[int]:
    """The old segments that the new version should share. The rest have their bytes moved.

    `live` is how many bytes of each old segment are still in use, and `sizes` is how large each
    is. The new segment has `added` bytes so far, and the version's tensors take `own` in all. On a
    GPU, `kind` is the kind of their memory.
    """
    # While the segments waste too much, give up the emptiest. At least a third of such a segment
    # is dead, so we never copy more than twice the bytes that we free.
    reused = sorted(live, key=lambda segment: live[segment] / sizes[segment], reverse=True)
    while reused and (
        segment_size(added, device, kind) + sum(sizes[segment] for segment in reused)
        > own * MAX_OVERHEAD
    ):
        added += live[reused.pop()]
    # If there are too many segments, give up the smallest. We go on down to half the limit, so
    # that the next updates have room, but only while each is no larger than the new segment is by
    # then. A byte that moves thus lands in a segment twice as large, and so it moves seldom.
    if len(reused) >= MAX_SEGMENTS:
        reused.sort(key=live.__getitem__, reverse=True)
        while len(reused) >= MAX_SEGMENTS or (
            len(reused) > MAX_SEGMENTS // 2 and live[reused[-1]] <= added
        ):
            added += live[reused.pop()]
    return reused
