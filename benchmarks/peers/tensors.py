"""Making a job's tensors, reading them, and checking that the right ones arrived."""

import mmap
import zlib
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers.jobs import Job

Entries = list[dict[str, torch.Tensor]]


class Source:
    """A job's bytes in a publisher, already faulted in.

    They are one file of noise, mapped as often as it takes: a copy of 5 GiB in each of six
    publishers would not fit in memory.
    """

    def __init__(self, job: Job, noise: Path) -> None:
        self._job = job
        self._blocks: list[np.ndarray] = []
        count = job.entries * job.tensors
        fit = noise.stat().st_size // job.tensor_bytes
        for first in range(0, count, fit):
            shape = (min(fit, count - first), job.tensor_bytes // 4 // 64, 64)
            block = np.memmap(noise, np.float32, "c", shape=shape)
            block.reshape(-1)[:: mmap.PAGESIZE // 4].copy()
            self._blocks.append(np.asarray(block))

    def entries(self) -> Entries:
        """New tensors each time, since `share_memory_()` moves those that it is given."""
        arrays = (array for block in self._blocks for array in block)
        return [
            {f"layers.{n}.weight": torch.from_numpy(next(arrays)) for n in range(self._job.tensors)}
            for _ in range(self._job.entries)
        ]


def read_every_page(entries: Entries) -> None:
    for entry in entries:
        for tensor in entry.values():
            _words(tensor)[:: mmap.PAGESIZE // 4].copy()


def digest(entries: Entries, *, whole: bool) -> int:
    """Of the names, dtypes and shapes, and of every value or of one in each page."""
    crc = 0
    for entry in entries:
        for key, tensor in sorted(entry.items()):
            total = _words(tensor)[:: 1 if whole else mmap.PAGESIZE // 4].sum(dtype=np.uint32)
            crc = zlib.crc32(f"{key} {tensor.dtype} {tuple(tensor.shape)} {total}".encode(), crc)
    return crc


def _words(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype != torch.float32:  # NumPy has no bfloat16
        tensor = tensor.view(torch.float32)
    return tensor.numpy().ravel().view(np.uint32)
