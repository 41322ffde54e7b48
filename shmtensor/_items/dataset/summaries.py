"""Short forms of an array, a tensor or a frame, which differ once it has been changed in place."""

import ctypes
import operator
import os
import sys
import zlib
from collections import deque
from typing import Any

import numpy as np

from shmtensor._tree.node_types import imported
from shmtensor._units import KIB, MIB

MOST_HASHED = 32 * MIB
SMALL_TENSOR = 16 * KIB  # one that is hashed whole at every look
_GLANCE = 32  # items, of a large container or array
C_VALUES = (ctypes._SimpleCData, ctypes.Array)  # as in a `multiprocessing.Value`


class _SameObjects(list[Any]):
    """It equals another only if they hold the very same objects."""

    def __eq__(self, other: Any) -> bool:
        return len(self) == len(other) and all(map(operator.is_, self, other))


def is_frame(thing: object) -> bool:
    return isinstance(thing, imported("pandas", "DataFrame", "Series"))


def is_image(thing: object) -> bool:
    """Whether it is Pillow's, whose pixels lie in native memory and not among its attributes."""
    return isinstance(thing, imported("PIL.Image", "Image"))


def stores_of(frame: Any) -> list[Any]:
    """What holds a frame's values. pandas' public ways to them copy, or are too slow for a hit."""
    stores = []
    for block in frame._mgr.blocks:
        names = ("_ndarray", "_pa_array", "_data", "_mask")  # in its extension arrays
        inner = [getattr(block.values, name) for name in names if hasattr(block.values, name)]
        stores += inner or [block.values]
    return stores


def glance(thing: Any) -> object:
    """A few of the items, which is enough to notice a shuffle or another length."""
    if isinstance(thing, list):
        return len(thing), thing[:: len(thing) // _GLANCE + 1]
    if isinstance(thing, np.ndarray) and thing.flags.writeable:
        return thing.shape, thing.flat[:: thing.size // _GLANCE + 1].tobytes()
    return len(thing) if isinstance(thing, tuple | dict | set | deque) else summary(thing)


def shows_a_file(thing: object) -> bool:
    """Whether it is a read-only memory map, which changes when its file is written."""
    return isinstance(thing, np.memmap) and thing.filename is not None and not thing.flags.writeable


def file_status(mapped: Any) -> object:
    try:
        status = os.stat(mapped.filename)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def memory_of(tensor: Any) -> Any:
    """From a tensor's first byte to its last, or nothing if it is not plain host memory.

    Not through `numpy()`, after which the tensor could never be resized. Use it at once, since it
    does not keep the memory alive.
    """
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not _is_readable(tensor):
        return b""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    nbytes = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
    end = tensor.storage_offset() * tensor.itemsize + nbytes
    if not tensor.numel() or end > tensor.untyped_storage().nbytes() or not tensor.data_ptr():
        return b""
    return (ctypes.c_char * nbytes).from_address(tensor.data_ptr())


def is_dense(tensor: Any) -> bool:
    is_strided = not tensor.is_nested and tensor.layout is sys.modules["torch"].strided
    return is_strided and not tensor.is_quantized


def _is_readable(tensor: Any) -> bool:
    return is_dense(tensor) and tensor.is_cpu


def summary(thing: Any) -> object:
    if shows_a_file(thing):
        return file_status(thing)
    if isinstance(thing, np.ndarray):
        if thing.nbytes > MOST_HASHED:
            thing = thing.flat[:: thing.size // 4096 + 1]
        return thing.shape, zlib.crc32(thing.tobytes())
    if isinstance(thing, (bytearray, *C_VALUES)):
        return zlib.crc32(thing)
    if is_frame(thing):
        return _SameObjects([*thing.axes, *stores_of(thing)])
    return thing.size if is_image(thing) else _tensor_summary(thing)


def _tensor_summary(tensor: Any) -> object:
    """torch counts changes, but not those made through `.data`, NumPy or another process."""
    torch = sys.modules["torch"]
    is_readable = _is_readable(tensor)
    if is_readable and tensor.numel() <= _GLANCE:
        return repr(tensor.tolist())
    version = None if tensor.is_inference() else tensor._version
    memory = memory_of(tensor)
    if len(memory) <= SMALL_TENSOR:
        return version, zlib.crc32(memory)
    if tensor.is_contiguous():
        some = tensor.detach().view(-1)[:: tensor.numel() // _GLANCE + 1]
        return version, some.clone().view(torch.uint8).tolist()
    return version
