"""Checksums of the rows of a large array or list, so that a read can check just those it wants."""

import array
import marshal
import mmap
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmtensor._items.dataset import summaries
from shmtensor._tree.node_types import imported
from shmtensor._units import KIB, MIB

_RUN = 4 * KIB  # of an array's short rows, which share a checksum
_LONGEST_ROW = 4 * MIB  # a longer one is hardly a sample, and is too slow to check on each read
_MOST_MAPPED = 1024 * MIB  # that we read through, of what may be a file far larger than memory
_MARSHAL_VERSION = 2  # later ones record which objects are shared or interned


class RowSums:
    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self._length = len(rows)
        self._step = max(1, _RUN // rows[:1].nbytes) if isinstance(rows, np.ndarray) else 1
        self._sums = array.array("I", map(self._sum, range(0, self._length, self._step)))

    def _sum(self, start: int) -> int:
        if isinstance(self._rows, np.ndarray):
            return zlib.crc32(self._rows[start : start + self._step].tobytes())
        return zlib.crc32(_bytes_of(self._rows[start]))

    def differ(self, indices: Iterable[object] | None = None) -> bool:
        """Whether one of these rows has changed, or with no `indices`, any row."""
        if len(self._rows) != self._length:
            return True
        runs = range(len(self._sums)) if indices is None else self._runs(indices)
        return any(self._sum(run * self._step) != self._sums[run] for run in runs)

    def accept(self, indices: Iterable[object]) -> None:
        """Take these rows as they are now."""
        if len(self._rows) == self._length:
            for run in self._runs(indices):
                self._sums[run] = self._sum(run * self._step)

    def _runs(self, indices: Iterable[object]) -> set[int]:
        length = self._length
        numbers = [n for n in indices if type(n) is int and -length <= n < length]
        return {n % length // self._step for n in numbers}


class WholeSum:
    """In place of `RowSums`, for a large tensor or array whose rows we cannot check one by one."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing
        self._seen = self._sum()

    @staticmethod
    def suits(thing: Any) -> bool:
        """Whether the summary of it leaves some of its bytes out."""
        if isinstance(thing, np.ndarray):
            return thing.flags.writeable and thing.nbytes > summaries.MOST_HASHED
        is_tensor = isinstance(thing, imported("torch", "Tensor"))
        return is_tensor and len(summaries.memory_of(thing)) > summaries.SMALL_TENSOR

    def _sum(self) -> object:
        thing = self._thing
        if not isinstance(thing, np.ndarray):
            memory = summaries.memory_of(thing)
            return zlib.crc32(memory) if len(memory) <= _MOST_MAPPED else None
        if thing.nbytes > _MOST_MAPPED and _is_mapped(thing):
            if not isinstance(thing, np.memmap) or thing.filename is None:
                return None
            thing.flush()  # only the first write to a page since its last flush moves the times
            return summaries.file_status(thing)
        total = 0
        flags: Any = ["external_loop", "buffered", "refs_ok"]
        for piece in np.nditer(thing, flags, buffersize=max(1, MIB // thing.itemsize)):
            total = zlib.crc32(piece.tobytes(), total)  # type: ignore[attr-defined]
        return total

    def differ(self, indices: Iterable[object] | None = None) -> bool:
        return indices is None and self._sum() != self._seen

    def accept(self, indices: Iterable[object]) -> None:
        """It knows no rows, so it has none to take as they are."""


def can_sum(rows: Any) -> bool:
    """Whether it has rows that can be edited in place, and are cheap enough to go through."""
    if isinstance(rows, np.ndarray):
        return rows.ndim > 0 and 0 < rows[:1].nbytes <= _LONGEST_ROW and not _is_mapped(rows)
    if not isinstance(rows, list) or not rows:
        return False
    return isinstance(rows[0], list | dict) or type(rows[0]).__dictoffset__ != 0


def _is_mapped(memory: Any) -> bool:
    """A mapped file may be far larger than the machine's memory."""
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    return isinstance(memory, mmap.mmap)


def _bytes_of(record: Any) -> bytes:
    """Its plain fields by their values, and the others by which objects they are."""
    fields = record if isinstance(record, list | dict) else getattr(record, "__dict__", [record])
    try:
        return marshal.dumps(fields, _MARSHAL_VERSION)
    except ValueError:
        values = fields.values() if isinstance(fields, dict) else fields
        return b"".join(map(_field_bytes, values))


def _field_bytes(value: Any) -> bytes:
    try:
        return marshal.dumps(value, _MARSHAL_VERSION)
    except ValueError:
        return id(value).to_bytes(8)
