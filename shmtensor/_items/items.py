"""An item of a queue or a cache: one record, in one range of bytes.

where the record starts and stops | its tensors | the record
"""

import struct
from typing import Any

from shmtensor._items import records
from shmtensor._items.codecs import Coder
from shmtensor._os import libc
from shmtensor._tree.leaves import Buffer, Leaf, Source

HEAD = struct.Struct("QQ")


class Item:
    """A value that is ready to be copied. Its tensors must not change until it has been."""

    def __init__(self, value: object, coder: Coder | None, failure: str) -> None:
        """If the value cannot be shared, the error begins with `failure`."""
        self._leaves: list[tuple[int, int, Leaf]] = []
        self._end = HEAD.size
        self._record = records.Encoder(self._place, coder, as_is=True).encode(value, failure)
        self.size = self._end + len(self._record)
        # What it counts for in a queue's `max_bytes`. The small record of a tensor's shape does
        # not count, so that four tensors of 1 MiB fit in 4 MiB.
        self.nbytes = sum([nbytes for _, nbytes, _ in self._leaves])
        if len(self._record) * 16 > self.nbytes:
            self.nbytes += len(self._record)

    def _place(self, leaf: Leaf, nbytes: int) -> int:
        offset = self._end + -self._end % records.alignment(nbytes)
        self._leaves.append((offset, nbytes, leaf))
        self._end = offset + nbytes
        return offset

    def write(self, buffer: Buffer, address: int) -> None:
        """`address` is that of `buffer`."""
        for offset, nbytes, leaf in self._leaves:
            if isinstance(leaf, Source):
                libc.memmove(address + offset, leaf.address, nbytes)
            else:
                leaf.fill(buffer[offset : offset + nbytes])
        view = buffer.data
        HEAD.pack_into(view, 0, self._end, self.size)
        view[self._end : self.size] = self._record


def read(buffer: Buffer, coder: Coder | None) -> Any:
    """The item that begins `buffer`. Its tensors are views of that."""
    start, stop = HEAD.unpack_from(view := buffer.data)
    return records.decode(view[start:stop], buffer, coder and coder.loads)
