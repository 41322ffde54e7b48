"""An entry's live bytes, cut into chunks that pass down a chain of ranks, one for each node.

Each rank of the chain sends every byte once, however long the chain is. Whatever fails, it takes
and passes on every chunk: that leaves no one waiting, and no message in the group.
"""

import bisect
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import numpy as np
import torch
from torch import Tensor

from shmtensor._segments.host import STEP, HostWriter
from shmtensor._tree.devices import ALIGNMENT, aligned
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import Manifest
from shmtensor.distributed._links import Inbound, Outbound

_CHUNK = STEP  # so that a chunk's pages are all allocated at once
_AHEAD = 2  # chunks asked for and not yet awaited, so that the connection never idles


@dataclass
class _Stretch:
    """Storages that lie next to each other in an old segment."""

    segment: int
    start: int
    stop: int
    shift: int  # from its offsets in that segment to those in the new one


def compact(manifest: Manifest, segments: Mapping[int, Buffer]) -> dict[int, Tensor]:
    """Move the manifest's storages into one new segment. Returns its chunks, in order of offset."""
    spans: list[_Stretch] = []
    places = zip(manifest.storage_segments, manifest.storage_offsets, strict=True)
    offsets = list(manifest.storage_offsets)
    for index, (segment, start) in sorted(enumerate(places), key=lambda item: item[1]):
        last = spans[-1] if spans else None
        if not last or segment != last.segment or start - last.stop >= ALIGNMENT:
            size = last.stop + last.shift if last else 0
            last = _Stretch(segment, start, start, aligned(size - start))
            spans.append(last)
        last.stop = max(last.stop, start + manifest.storage_sizes[index])
        offsets[index] = start + last.shift
    manifest.storage_segments = [0] * len(offsets)
    manifest.storage_offsets = offsets

    chunks = {}
    for span in spans:
        start = span.start
        while start < span.stop:
            stop = min(start + _CHUNK - (start + span.shift) % _CHUNK, span.stop)
            chunks[start + span.shift] = torch.from_numpy(segments[span.segment][start:stop])
            start = stop
    return chunks


def send(chunks: Iterable[Tensor], sender: Outbound) -> None:
    for tag, chunk in enumerate(chunks, 1):
        sender.send(chunk, tag)
    sender.close()


def receive(
    segment: HostWriter,
    chunks: Sequence[Sequence[int]],
    receiver: Inbound,
    sender: Outbound | None,
) -> None:
    """Fill and seal a segment. `chunks` are pairs of offset and size."""
    buffer = torch.from_numpy(np.asarray(segment.mapping))
    offsets = [offset for offset, _ in chunks]
    left = set(range(len(chunks)))
    under_way: SimpleQueue[tuple[int, Tensor, Callable[[], None]]] = SimpleQueue()

    def pass_on(leave: int) -> None:
        """Await the oldest chunks and send them on, until only `leave` are under way."""
        with contextlib.suppress(Empty):  # another thread took it
            while under_way.qsize() > leave:
                tag, chunk, wait = under_way.get_nowait()
                wait()
                if sender:
                    sender.send(chunk, tag)

    def relay(index: int, target: Tensor) -> None:
        tag = index + 1
        chunk = target[: chunks[index][1]]
        under_way.put((tag, chunk, receiver.receive(chunk, tag)))
        left.remove(index)
        pass_on(leave=_AHEAD)

    def relay_range(low: int, high: int) -> None:
        for index in range(bisect.bisect_left(offsets, low), bisect.bisect_left(offsets, high)):
            relay(index, buffer[offsets[index] :])

    failure = None
    try:
        # gloo's thread receives into pages that are still in cache, while the next are allocated.
        segment.fill(then=relay_range)
    except Exception as error:
        failure = error
        # The ranks after this one still need the rest, so it passes through a spare buffer.
        scratch = torch.from_numpy(np.zeros(_CHUNK, np.uint8))
        for index in sorted(left):
            relay(index, scratch)
    pass_on(leave=0)
    with contextlib.closing(sender) if sender else contextlib.nullcontext():
        receiver.close()
    if failure:
        raise failure
    segment.seal()
