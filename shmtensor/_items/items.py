"""An item of a queue or a cache: one record, in one range of bytes.

where the record starts and stops | its tensors | the record
"""

import struct
from typing import Any, Self, TypeAlias

import numpy as np

from shmtensor._items import records
from shmtensor._items.codecs import Coder
from shmtensor._os import libc
from shmtensor._tree.leaves import Buffer
from shmtensor.errors import InvalidRequestError

Copy: TypeAlias = "bytearray | Buffer"  # of an item; a bytearray is the quicker to make

HEAD = struct.Struct("QQ")
_read_head = HEAD.unpack_from
_BYTE = np.dtype(np.uint8)


class Item(records.Encoder):
    """A value that is ready to be copied. Its tensors must not change until it has been."""

    def __init__(self, value: object, coder: Coder | None, failure: str) -> None:
        """If the value cannot be shared, the error begins with `failure`."""
        super().__init__(HEAD.size, coder, as_is=True)
        self.record = self.encode(value, failure)
        self.size = self.end + len(self.record)

    @classmethod
    def stored(cls, buffer: Copy) -> Self:
        """The item that begins `buffer`, to be copied as it is."""
        item = cls(None, None, "")
        view = np.asarray(buffer).data
        item.end, item.size = HEAD.unpack_from(view)
        item.pieces = [(0, item.end, view[: item.end], None)]
        item.record = bytes(view[item.end : item.size])
        return item

    @property
    def nbytes(self) -> int:
        """What it counts for in a queue's `max_bytes`."""
        return self.counted(sum([piece[1] for piece in self.pieces]), self.record)

    @staticmethod
    def counted(nbytes: int, record: bytes) -> int:
        """A record that is small beside its tensors does not count: four of 1 MiB fit in 4 MiB."""
        return nbytes + len(record) if len(record) * 16 > nbytes else nbytes

    def write(self, view: memoryview, address: int) -> None:
        """Copy the item to the start of `view`, whose address is `address`."""
        for offset, nbytes, source, _ in self.pieces:
            if isinstance(source, int):
                libc.memmove(address + offset, source, nbytes)
            elif isinstance(source, memoryview):
                view[offset : offset + nbytes] = source
            else:
                source(np.asarray(view[offset : offset + nbytes]))
        HEAD.pack_into(view, 0, self.end, self.size)
        view[self.end : self.size] = self.record

    def copy(self) -> Buffer:
        """The item's bytes, in this process's own memory."""
        buffer = np.empty(self.size, np.uint8)
        self.write(buffer.data, buffer.ctypes.data)
        return buffer

    def value(self) -> Any:
        """A new copy of the value, as a reader would get it."""
        plain = self.plain_copy
        self.plain_copy = None
        return read(self.copy(), self._coder) if plain is None else plain


def read(buffer: Copy, coder: Coder | None) -> Any:
    """The item that begins `buffer`. Its tensors are views of that."""
    view = buffer if isinstance(buffer, bytearray) else buffer.data
    try:
        start, stop = _read_head(view)
    except struct.error:
        raise InvalidRequestError("a record is malformed (cut short); store it again") from None
    if not isinstance(buffer, bytearray):
        return records.decode(buffer.data[start:stop], buffer, coder and coder.loads)
    packed = bytes(buffer[start:stop])
    lone = records.lone_array(packed) if packed[:3:2] == records.LONE_ARRAY else None
    if lone:
        shape, dtype, offset, strides, end = lone
        if end <= start:
            return np.ndarray(shape, dtype, buffer, offset, strides)
    return records.decode(packed, np.frombuffer(buffer, _BYTE), coder and coder.loads)
