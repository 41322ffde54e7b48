"""`update`: a next version that shares the last one's segments, and copies what is worth moving.

A sealed segment cannot be trimmed, so replaced tensors stay in it as dead bytes. An update moves
what still lives in a segment to its own new one when the dead bytes, or the segments, grow many.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shmtensor._entries import publish as publishing
from shmtensor._entries.draft import Draft
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.host import Copy
from shmtensor._session.channel import Call
from shmtensor._session.connection import Connection, Hold, Ticket
from shmtensor._tree import plan as packing
from shmtensor._tree.leaves import Source
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.merge import Merge, Piece
from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.entry import Entry
from shmtensor.errors import NotFoundError, VersionConflictError

MAX_OVERHEAD = 1.5  # an entry's segments, over its own size
MAX_SEGMENTS = 32  # on each device


def update(
    connection: Connection, terms: Message, changed: Any, dtype: object, wait: float | None
) -> Entry:
    with publishing.not_reentered(connection, terms["name"]):
        while True:
            with Draft(connection, terms) as draft:
                base = Ticket(connection, draft.revise(wait).reply["base"])
                try:
                    return _write(draft, *base.claim(), changed, dtype)
                except NotFoundError:  # a `put` takes no turn, and one has come in between
                    continue
                except VersionConflictError:
                    if terms["if_version"] is not None:
                        raise


def _write(draft: Draft, hold: Hold, call: Call, changed: Any, dtype: object) -> Entry:
    base = _Base(hold, call)
    try:
        sizes, devices = call.reply["sizes"], call.reply["devices"]
        merge = Merge(Manifest.decode(call.reply["manifest"]), changed)
        if dtype is not None:
            from shmtensor._frameworks.torch import casting

            casting.cast_floats(merge.flat, casting.floating_dtype(dtype))
        plans = packing.Plans(merge.flat, devices[0] if len(set(devices)) == 1 else None)
        kept = []
        for device in dict.fromkeys(devices):
            pieces = [piece for piece in merge.pieces if devices[piece.segment] == device]
            kept += _worth_keeping(pieces, sizes, plans.get(device), device)
        for piece in merge.pieces:
            if piece.segment not in kept:
                merge.place(piece, base.move(piece, plans[devices[piece.segment]]))
        indexes = {segment: index for index, segment in enumerate(kept, len(plans))}
        for piece in merge.pieces:
            if (index := indexes.get(piece.segment)) is not None:
                merge.place(piece, plans.manifest.add_storage(index, piece.offset, piece.size))
        draft.fill(plans)
        reuse = {"base": hold.version_id, "segments": kept}
        return draft.commit(merge.complete(plans.manifest), reuse=reuse)
    finally:
        base.close()


def _worth_keeping(
    pieces: Sequence[Piece], sizes: Sequence[int], plan: packing.Plan | None, device: str
) -> list[int]:
    live: Counter[int] = Counter()
    alignment = packing.alignment_on(device)
    for piece in pieces:
        live[piece.segment] += piece.size + -piece.size % alignment
    added = plan.size if plan else 0
    own = sum(piece.size for piece in pieces) + (plan.nbytes if plan else 0)
    return segments_to_keep(live, sizes, added, own, device)


def segments_to_keep(
    live: Mapping[int, int], sizes: Sequence[int], added: int, own: int, device: str = "cpu"
) -> list[int]:
    """Of the segments that have `live` bytes, beside a new one of `added` for `own` in all."""
    # The emptiest go first. They are a third dead at least, which bounds the copying.
    kept = sorted(live, key=lambda segment: live[segment] / sizes[segment], reverse=True)
    while kept and (
        protocol.segment_size(added, device) + sum(sizes[segment] for segment in kept)
        > own * MAX_OVERHEAD
    ):
        added += live[kept.pop()]
    # Then up to half, the smallest first, while each at most doubles the new one: a byte moves
    # seldom, and the next updates have room.
    if len(kept) >= MAX_SEGMENTS:
        kept.sort(key=live.__getitem__, reverse=True)
        while len(kept) >= MAX_SEGMENTS or (
            len(kept) > MAX_SEGMENTS // 2 and live[kept[-1]] <= added
        ):
            added += live[kept.pop()]
    return kept


class _Base:
    """The version being updated. A segment is opened only if something moves out of it."""

    def __init__(self, hold: Hold, call: Call) -> None:
        self._attachment = Attachment(hold, "read_only").take_segments(call)
        self._on_gpus: dict[int, Source] = {}
        self._opened: list[object] = []

    def move(self, piece: Piece, plan: packing.Plan) -> int:
        """Plan a copy into the new segment. Returns the storage there."""
        offset, segment = plan.claim(piece.size), piece.segment
        if segment in self._attachment.devices:
            source = self._on_gpus.get(segment) or self._open_on_gpu(segment)
            copy = Copy(offset, source.address + piece.offset, piece.size)
            plan.device_copies.append((copy, source))
        else:
            address = self._attachment.buffers[segment].ctypes.data
            plan.copies.append(Copy(offset, address + piece.offset, piece.size))
        return plan.manifest.add_storage(plan.segment, offset, piece.size)

    def _open_on_gpu(self, segment: int) -> Source:
        from shmtensor._segments import cuda_ipc as devices

        device = self._attachment.devices[segment]
        self._opened.append(opened := devices.open_segment(self._attachment.hold, segment, device))
        return self._on_gpus.setdefault(segment, devices.as_source(opened, device))

    def close(self) -> None:
        """Even if a traceback keeps this object. Memory open on a GPU ends the lease on closing."""
        self._attachment.buffers.unmapped.clear()
        if not self._opened:
            self._attachment.hold.end()
