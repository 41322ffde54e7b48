"""Send the host's part of a plan to a segment on a GPU, through two small pinned buffers.

While the GPU reads one buffer, several threads fill the other. So a cast or a file's read overlaps
the transfer, and small tensors travel together.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shmtensor._os import libc
from shmtensor._os.threads import in_parallel
from shmtensor._tree.leaves import Buffer, Deferred
from shmtensor._tree.plan import Plan
from shmtensor._units import MIB

_BUFFER = 16 * MIB
_PIECE = 2 * MIB  # what one thread writes at a time

_Fill = Callable[[Buffer, int], object]  # writes the bytes of a source from an offset on
Chunk = tuple[int, int, Callable[[Buffer], object]]  # an offset in the segment, a size, its writer


def upload(plan: Plan, target: Tensor) -> None:
    """The last transfers may still be under way when this returns. Gaps between tensors get 0."""
    stages: list[tuple[Tensor, torch.Event]] = []
    for number, window in enumerate(_windows(plan)):
        if len(stages) < 2:
            size = min(_BUFFER, plan.size)
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            stages.append((pinned, torch.cuda.Event()))
        pinned, was_read = stages[number % 2]
        was_read.synchronize()
        start, _, _ = window[0]
        last_offset, last_size, _ = window[-1]
        stop = last_offset + last_size
        _fill(pinned.numpy(), window)
        target[start:stop].copy_(pinned[: stop - start], non_blocking=True)
        was_read.record(torch.cuda.current_stream(target.device))


def _fill(buffer: Buffer, window: list[Chunk]) -> None:
    """Write a window's chunks into a buffer, with zeros between them."""

    def write(index: int) -> None:
        offset, nbytes, fill = window[index]
        start = offset - window[0][0]
        fill(buffer[start : start + nbytes])
        if index + 1 < len(window):
            buffer[start + nbytes : window[index + 1][0] - window[0][0]] = 0

    in_parallel(write, range(len(window)))


def _windows(plan: Plan) -> Iterator[list[Chunk]]:
    """Chunks that fit one buffer together."""
    window: list[Chunk] = []
    for chunk in _chunks(plan):
        if window and chunk[0] + chunk[1] - window[0][0] > _BUFFER:
            yield window
            window = []
        window.append(chunk)
    if window:
        yield window


def _chunks(plan: Plan) -> Iterator[Chunk]:
    """All that comes from the host, in order of offset, cut so that each chunk fits a buffer."""
    sources: list[tuple[int, int, int | Deferred]] = [
        *((offset, nbytes, address) for offset, address, nbytes in plan.copies),
        *((at, leaf.layout.extent, leaf) for at, leaf in plan.deferred if not leaf.fill_on_gpu),
    ]
    for offset, nbytes, source in sorted(sources, key=lambda each: each[0]):
        fill: _Fill
        if isinstance(source, int):
            fill = partial(_from_address, source, None)
        elif source.fill_part:
            fill = source.fill_part
        elif nbytes <= _BUFFER:
            yield offset, nbytes, source.fill
            continue
        else:
            whole = np.zeros(nbytes, np.uint8)
            source.fill(whole)
            fill = partial(_from_address, whole.ctypes.data, whole)
        for done in range(0, nbytes, _PIECE):
            yield offset + done, min(_PIECE, nbytes - done), partial(_part, fill, done)


def _part(fill: _Fill, done: int, buffer: Buffer) -> None:
    fill(buffer, done)


def _from_address(address: int, owner: object, buffer: Buffer, done: int) -> None:
    """`owner` is passed only so that the memory at `address` stays alive."""
    libc.memmove(buffer.ctypes.data, address + done, buffer.size)
