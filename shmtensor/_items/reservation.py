"""An item that is filled in its slot, and so is never copied."""

import math
import operator
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, Protocol

import numpy as np

from shmtensor._items import messages, records
from shmtensor._items.messages import Message
from shmtensor._items.receiver import use_type
from shmtensor._items.slots import Slot
from shmtensor._os import variables
from shmtensor._session.waiters import InLoop, InThread, Waiter, finish
from shmtensor._tree import dtypes
from shmtensor._tree.manifest import Layout
from shmtensor.errors import InvalidRequestError, ShmTensorError


class Outlet(Protocol):
    """Where the item goes. Both calls raise `queue.Full` if there is no room in time."""

    async def lend(self, waiter: Waiter, room: int, nbytes: int) -> Slot:
        """A slot of `room` bytes, once there is room for an item that counts for `nbytes`."""

    async def send(self, waiter: Waiter, message: Message, slot: Slot | None) -> None:
        """Send the message. If there is a slot, the message lies in it already."""


class Reservation:
    """A context manager that gives a tensor to fill, and sends it on a clean exit.

    The item must not change once it is sent. So on exit an array becomes read-only and a torch
    tensor becomes empty, and if some other view of it is still alive, a copy is sent in its place.
    So it is after a fork within the block, since the child may write to the slot too.
    """

    def __init__(self, outlet: Outlet, shape: int | Sequence[int], dtype: Any) -> None:
        self._outlet = outlet
        self._is_torch = type(dtype).__module__ == "torch"
        self._layout = Layout.contiguous(_dtype_name(dtype, self._is_torch), _checked_shape(shape))
        name, sizes, *_ = self._layout
        kind = records.Extension.TENSOR if self._is_torch else records.Extension.ARRAY
        nbytes = math.prod(sizes) * dtypes.itemsize(name)
        self._frame = messages.frame_of(kind.value, name, sizes, nbytes)
        self._viewer = records.viewer(kind.value, self._layout)
        self._slot: Slot | None = None
        self._tensor: Any = None
        self._base: Any = None

    def __enter__(self) -> Any:
        return finish(self._begin(InThread()))

    def __exit__(self, kind: object, *_: object) -> None:
        finish(self._end(InThread(), sys._getframe(1), is_clean=kind is None))

    async def __aenter__(self) -> Any:
        return await self._begin(InLoop())

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self._end(InLoop(), sys._getframe(1), is_clean=kind is None)

    async def _begin(self, waiter: Waiter) -> Any:
        if self._slot:
            raise InvalidRequestError("this reservation is in use; call reserve() for each item")
        self._slot = await self._outlet.lend(waiter, self._frame.size, self._frame.nbytes)
        self._make_tensor(self._slot)
        self._slot.arena.reserved.add(self._slot.number)
        if not self._is_torch:
            # NumPy makes each further view refer to this first array, and not to the user's. So
            # its references count the views, whatever becomes of the user's variable.
            self._base = self._tensor
            self._tensor = self._base.view()
            self._base_references = sys.getrefcount(self._base)
            self._references = sys.getrefcount(self._tensor)
        return self._tensor

    def _make_tensor(self, slot: Slot) -> None:
        use = use_type(slot.arena.slot_size).from_address(slot.address)
        use.slot = slot
        self._use = weakref.ref(use)
        buffer = np.frombuffer(use, np.uint8) if self._is_torch else use
        self._tensor = self._viewer(buffer, self._frame.start)
        self._where = self._describe()

    def _describe(self) -> tuple[object, ...]:
        """What changes if the tensor is given another shape or other memory."""
        tensor = self._tensor
        if self._is_torch:
            return tensor.shape, tensor.stride(), tensor.data_ptr()
        return tensor.shape, tensor.dtype

    async def _end(self, waiter: Waiter, caller: FrameType, *, is_clean: bool) -> None:
        slot = self._slot
        assert slot
        try:
            slot.arena.reserved.discard(slot.number)
            if not is_clean:
                return
            if self._describe() != self._where:  # as by an `out=` of another shape
                await self._outlet.send(waiter, messages.pack(self._tensor, None), None)
                return
            is_alone = self._withdraw_tensor(caller) and slot.number not in slot.arena.forked
            self._frame.write(slot)
            message = messages.Lone(self._frame, slot.address + self._frame.start, slot)
            await self._outlet.send(waiter, message, slot if is_alone else None)
        finally:
            self._slot = None
            self._tensor = None
            self._base = None

    def _withdraw_tensor(self, caller: FrameType) -> bool:
        """Keep the tensor from writing to the slot. Returns whether nothing else can."""
        if self._is_torch:
            self._tensor.data = self._tensor.new_empty(0)
            return self._use() is None
        self._tensor.flags.writeable = False
        named = variables.ids_in(caller).count(id(self._tensor))
        has_views = sys.getrefcount(self._base) > self._base_references
        # A buffer or a tensor over the array refers to it, as the caller's variables do.
        return not has_views and sys.getrefcount(self._tensor) <= self._references + named


def _dtype_name(dtype: Any, is_torch: bool) -> str:
    try:
        if is_torch:
            name: str = records.torch_adapter().tensors.dtype_name(dtype)
            return name
        return dtypes.name_of_numpy(np.dtype(dtype))
    except ShmTensorError:
        raise
    except (KeyError, TypeError, ValueError):
        raise InvalidRequestError(
            f"dtype is one of torch's or NumPy's, such as torch.float32, not {dtype!r:.80}"
        ) from None


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise InvalidRequestError(f"shape is a tuple of ints from 0 up, not {shape!r:.80}")
    return sizes
