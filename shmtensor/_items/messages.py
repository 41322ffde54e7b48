"""A value on its way through a slot: an item, as `items` lays it out, and its codec's name.

A lone tensor is the most common item, and takes a short way both in and out.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmtensor._items import records
from shmtensor._items.codecs import Coder
from shmtensor._items.items import HEAD, Item
from shmtensor._items.receiver import Use
from shmtensor._items.slots import Slot
from shmtensor._os import libc
from shmtensor._units import MIB
from shmtensor.errors import InvalidRequestError

# An item that needs a codec is followed by this, and then by the codec's name. The items that
# release 0.1.0 queued have neither.
_NAME_FOLLOWS = b"\xffcodec:\xff"
_NAME_SIZE = 56

_BYTE = np.dtype(np.uint8)
_LONGEST_LONE_RECORD = 258
_ARRAY = records.Extension.ARRAY.value
_TENSOR = records.Extension.TENSOR.value
_read_head = HEAD.unpack_from
_write_head = HEAD.pack_into


class WrongCodecError(InvalidRequestError):
    """The item is sound, but needs another codec than the reader's."""


class Message(Protocol):
    """A value that is ready to be copied. Its tensors must not change until it has been."""

    room: int  # the bytes that it needs of a slot

    @property
    def nbytes(self) -> int:
        """What it counts for in `max_bytes`."""

    def fill(self, slot: Slot) -> None: ...


class Tree(Item):
    """A message of any value."""

    def __init__(self, value: object, coder: Coder | None) -> None:
        super().__init__(value, coder, "cannot put item")
        self.room = self.size
        self._label = b""
        if coder and self.needs_codec:
            self._label = _NAME_FOLLOWS + _name_of(coder).ljust(_NAME_SIZE)
            self.room += len(self._label)

    def fill(self, slot: Slot) -> None:
        view = slot.arena.flags[slot.offset :]
        self.write(view, slot.address)
        if self._label:
            view[self.size : self.room] = self._label


class Frame(NamedTuple):
    """All of an item but the bytes of its one tensor, which go from `start` to `stop`."""

    start: int
    stop: int
    record: bytes
    size: int
    nbytes: int

    def write(self, slot: Slot) -> None:
        _, stop, record, size, _ = self
        memory = slot.arena.flags
        offset = slot.offset
        _write_head(memory, offset, stop, size)
        memory[offset + stop : offset + size] = record


@functools.lru_cache(1024)
def frame_of(kind: int, dtype: str, shape: tuple[int, ...], nbytes: int) -> Frame:
    """For a contiguous tensor. `kind` is its `records.Extension`."""
    start = max(HEAD.size, records.alignment(nbytes))
    record = records.of_lone_tensor(start, kind, dtype, shape)
    stop = start + nbytes
    return Frame(start, stop, record, stop + len(record), Item.counted(nbytes, record))


class Lone:
    """A message of one contiguous tensor."""

    __slots__ = ("_frame", "_owner", "_source", "nbytes", "room")

    def __init__(self, frame: Frame, source: int | memoryview, owner: object) -> None:
        """`source` is the tensor's bytes, or their address. `owner` keeps them alive."""
        self._frame = frame
        self._source = source
        self._owner = owner
        self.room = frame.size
        self.nbytes = frame.nbytes

    def fill(self, slot: Slot) -> None:
        frame = self._frame
        source = self._source
        if isinstance(source, int):
            libc.memmove(slot.address + frame.start, source, frame.stop - frame.start)
        else:
            slot.arena.flags[slot.offset + frame.start : slot.offset + frame.stop] = source
        frame.write(slot)


def pack(value: Any, coder: Coder | None) -> Message:
    """Raises with the cause and the cure if the value cannot be sent."""
    kind = type(value)
    if kind is np.ndarray:
        dtype = records.SIMPLE_DTYPES.get(value.dtype)
        nbytes = value.nbytes
        if dtype and nbytes and value.flags.c_contiguous:
            # A large one goes by its address, so that other threads can run while it is copied.
            source = value.data.cast("B") if nbytes < MIB else value.ctypes.data
            return Lone(frame_of(_ARRAY, dtype, value.shape, nbytes), source, value)
    elif kind.__module__ == "torch":
        found = records.torch_adapter().simple_bytes(value)
        if found:
            address, name = found
            return Lone(frame_of(_TENSOR, name, value.shape, value.nbytes), address, value)
    return Tree(value, coder)


def unpack(use: Use, coder: Coder | None) -> Any:
    """The value in a slot. Its tensors are views of `use`."""
    start, stop = _read_head(use)
    is_short = stop - start <= _LONGEST_LONE_RECORD
    packed = use[start:stop] if is_short else memoryview(use).cast("B")[start:stop]
    if is_short and packed[:3:2] == records.LONE_ARRAY:
        lone = records.lone_array(packed)
        if lone and lone.end <= start:
            shape, dtype, offset, strides, _ = lone
            return np.ndarray(shape, dtype, use, offset, strides)
    loads = functools.partial(_load, use, stop, coder)
    return records.decode(packed, np.frombuffer(use, _BYTE), loads)


def _load(use: Use, stop: int, coder: Coder | None, coded: Any) -> Any:
    """The codec's `loads`, unless the item that ends at `stop` was made with another."""
    label = use[stop : stop + len(_NAME_FOLLOWS) + _NAME_SIZE]
    is_named = label.startswith(_NAME_FOLLOWS)
    needed = label.removeprefix(_NAME_FOLLOWS).rstrip()
    if coder and not (is_named and needed != _name_of(coder)):
        return coder.loads(coded)
    theirs = f"the codec {needed.decode(errors='replace')}" if is_named else "a codec"
    ours = _name_of(coder).decode(errors="replace") if coder else "none"
    raise WrongCodecError(
        f"the next item was put with {theirs}, and this consumer has {ours}; "
        "give it the producer's codec=. The item has not been taken"
    )


def _name_of(coder: Coder) -> bytes:
    """A module's name, or a class's. It goes by `loads`, so cloudpickle counts as pickle."""
    loads: Callable[[Any], Any] = coder.loads
    name = getattr(loads, "__qualname__", type(loads).__qualname__)
    if "." in name:  # a method, whose module may be `__main__` in one process and not in another
        return name.split(".")[-2].encode()[:_NAME_SIZE]
    module = str(getattr(loads, "__module__", None) or name).partition(".")[0]
    return module.strip("_").removeprefix("mp_").encode()[:_NAME_SIZE]
