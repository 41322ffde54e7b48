"""An entry's live bytes, cut into chunks that pass down a chain of ranks, one for each node.

Each rank of the chain sends every byte once, however long the chain is. Whatever fails, it takes
and passes on every chunk: that leaves no one waiting, and no message in the group.
"""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shmtensor.distributed.ranks import Ranks, Wait
from shmtensor.errors import ShmTensorError
from shmtensor.leaves import Buffer
from shmtensor.manifest import Manifest
from shmtensor.memory.fill import WritableSegment
from shmtensor.memory.mapping import HUGE_PAGE
from shmtensor.packing import ALIGNMENT, aligned

_CHUNK = HUGE_PAGE  # `WritableSegment.fill` allocates whole ones, so no chunk straddles its steps


@dataclass
class _Span:
    segment: int
    start: int
    stop: int
    shift: int  # from its offsets in that segment to those in the new one


def compact(manifest: Manifest, segments: Mapping[int, Buffer]) -> dict[int, Tensor]:
    """Move the manifest's storages into one new segment. Returns its chunks, in order of offset."""
    spans: list[_Span] = []
    places = zip(manifest.storage_segments, manifest.storage_offsets, strict=True)
    offsets = list(manifest.storage_offsets)
    for index, (segment, start) in sorted(enumerate(places), key=lambda item: item[1]):
        last = spans[-1] if spans else None
        if not last or segment != last.segment or start - last.stop >= ALIGNMENT:
            size = last.stop + last.shift if last else 0
            spans.append(last := _Span(segment, start, start, aligned(size - start)))
        last.stop = max(last.stop, start + manifest.storage_sizes[index])
        offsets[index] = start + last.shift
    manifest.storage_segments, manifest.storage_offsets = [0] * len(offsets), offsets

    chunks = {}
    for span in spans:
        start = span.start
        while start < span.stop:
            stop = min(start + _CHUNK - (start + span.shift) % _CHUNK, span.stop)
            chunks[start + span.shift] = torch.from_numpy(segments[span.segment][start:stop])
            start = stop
    return chunks


def send(ranks: Ranks, chunks: Iterable[Tensor], after: int) -> None:
    _raise_first(_finish([ranks.send(chunk, after, tag) for tag, chunk in enumerate(chunks, 1)]))


def receive(
    ranks: Ranks,
    segment: WritableSegment,
    chunks: Sequence[Sequence[int]],
    before: int,
    after: int | None,
) -> None:
    """Fill and seal a segment. `chunks` are pairs of offset and size."""
    buffer = torch.from_numpy(np.asarray(segment.mapping))
    offsets = [offset for offset, _ in chunks]
    left = set(range(len(chunks)))
    sends: list[Wait] = []
    failures: list[Exception] = []

    def relay(targets: dict[int, Tensor]) -> None:
        left.difference_update(targets)
        failures.extend(_finish([ranks.receive(t, before, n + 1) for n, t in targets.items()]))
        if after is not None:
            sends.extend([ranks.send(t, after, n + 1) for n, t in targets.items()])

    def relay_range(low: int, high: int) -> None:
        indexes = range(bisect.bisect_left(offsets, low), bisect.bisect_left(offsets, high))
        relay({n: buffer[offsets[n] : offsets[n] + chunks[n][1]] for n in indexes})

    try:
        # Some of its threads allocate while others receive, into pages that are still in cache.
        segment.fill(then=relay_range)
    except Exception as error:
        failures.append(error)
        scratch = torch.zeros(_CHUNK, dtype=torch.uint8)
        for index in sorted(left):
            relay({index: scratch[: chunks[index][1]]})
    _raise_first(failures + _finish(sends))
    segment.seal()


def _finish(waits: Iterable[Wait]) -> list[Exception]:
    failures: list[Exception] = []
    for wait in waits:
        try:
            wait()
        except ShmTensorError as error:
            failures.append(error)
    return failures


def _raise_first(failures: list[Exception]) -> None:
    if failures:
        raise failures[0]
