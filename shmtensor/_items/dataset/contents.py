"""Checksums of all that an array, a tensor or a record holds."""

import datetime
import functools
import marshal
import mmap
import os
import pathlib
import re
import types
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from shmtensor import _identity
from shmtensor._identity import arrays, objects, stamps
from shmtensor._items.dataset import summaries
from shmtensor._tree.node_types import imported
from shmtensor._units import GIB, MIB

_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes])
# Nothing in these can be edited. A path only fills in attributes as it is used.
ATOMS = _PLAIN | {range, datetime.date, datetime.datetime, pathlib.PosixPath, pathlib.PurePosixPath}
# Their objects change by themselves, and say nothing about samples.
MACHINERY = frozenset(
    ["shmtensor", "logging", "threading", "queue", "socket", "asyncio", "concurrent", "weakref"]
) | {"multiprocessing"}
MARSHAL_VERSION = 2  # later ones record which objects are shared or interned

_MOST_MAPPED = GIB  # that we read through, of what may be a file far larger than memory
_CODE = (type, types.ModuleType, types.FunctionType)
_MAPPING = re.compile(
    rb"^(\w+)-(\w+) (\S+) \S+ \S+ \d+ *([^\n]*).*?^Anonymous: +(\d+).*?^Swap: +(\d+)", re.M | re.S
)


def sum_within(root: Any, enters: Callable[[Any], bool]) -> int:
    """Of `root` and what it leads to. An object that `enters` rejects counts only by its id."""
    total = 0
    met = {id(root)}
    waiting = [root]
    while waiting:
        own, parts = _split(waiting.pop())
        total = zlib.crc32(own, total)
        for part in parts:
            if id(part) not in met:
                met.add(id(part))
                if enters(part):
                    waiting.append(part)
    return total


def _split(thing: Any) -> tuple[bytes, list[Any]]:
    """Its own bytes, and the objects in it that have theirs."""
    if is_array(thing):
        return repr(sum_of_array(thing)).encode(), []
    values = values_in(thing)
    if summaries.is_image(thing):
        values.append(sum_of_array(thing))
    kinds = set(map(type, values))
    if kinds <= _PLAIN:
        return marshal.dumps(values, MARSHAL_VERSION), []
    own = [each if type(each) in _PLAIN else _stand_in(each) for each in values]
    return marshal.dumps(own, MARSHAL_VERSION), [each for each in values if type(each) not in ATOMS]


def _stand_in(value: Any) -> object:
    return [str(value) if type(value) in ATOMS else id(value)]


def is_array(thing: Any) -> bool:
    """Whether it is a tensor, or an array of numbers or texts."""
    if isinstance(thing, np.ndarray):
        return bool(thing.dtype != object)
    return isinstance(thing, imported("torch", "Tensor"))


def values_in(thing: Any) -> list[Any]:
    """The items and attributes of anything but an array."""
    kind: type = type(thing)
    values: list[Any] = []
    if kind in _PLAIN:
        return [thing]
    if isinstance(thing, dict):
        values = [*dict.keys(thing), *dict.values(thing)]
    elif isinstance(thing, list | tuple | set | deque):
        values = list(thing)
    elif isinstance(thing, np.ndarray):
        return list(thing.flat)
    elif isinstance(thing, bytearray | np.generic):
        return [bytes(thing.data if isinstance(thing, np.generic) else thing)]
    elif summaries.is_frame(thing):
        return summaries.stores_of(thing)
    elif isinstance(thing, _CODE) or str(kind.__module__).partition(".")[0] in MACHINERY:
        return []
    if kind.__dictoffset__:
        attributes = object.__getattribute__(thing, "__dict__")
        values += [*attributes, *attributes.values()]
    return values + [getattr(thing, name, None) for name in _slot_names(kind)]


@functools.lru_cache(1024)
def _slot_names(kind: type) -> list[str]:
    return [slot.__name__ for slot in objects.slots_of(kind)]


def sum_of_array(thing: Any) -> object:
    if summaries.is_image(thing):
        return _sum_of_image(thing)
    if not isinstance(thing, np.ndarray):
        return _sum_of_tensor(thing)
    if isinstance(thing, np.memmap) and thing.filename and thing.mode != "c":
        stamp = _stamp_of(os.fsencode(thing.filename), thing.flags.writeable)
        if stamp:
            return stamp
    if not thing.flags.writeable:
        return thing.shape
    if thing.nbytes <= MIB:
        return thing.shape, zlib.crc32(thing.tobytes())
    stamp = _mapped_file(thing.ctypes.data, thing.nbytes) if is_mapped(thing) else None
    if stamp:
        return stamp
    total = 0
    flags: Any = ["external_loop", "buffered", "refs_ok"]
    for piece in np.nditer(thing, flags, buffersize=max(1, MIB // thing.itemsize)):
        total = zlib.crc32(piece.tobytes(), total)  # type: ignore[attr-defined]
    return total


def _sum_of_image(image: Any) -> int | None:
    """None if it is closed, or if its file has yet to be decoded."""
    try:
        return None if getattr(image, "tile", None) else zlib.crc32(image.tobytes())
    except ValueError:
        return None


def _sum_of_tensor(tensor: Any) -> object:
    """None if this process cannot read it, as with one on a GPU after a fork."""
    memory = summaries.memory_of(tensor)
    if len(memory) and len(memory) <= tensor.nbytes:
        return _mapped_file(tensor.data_ptr(), len(memory)) or zlib.crc32(memory)
    try:
        if summaries.is_dense(tensor) and not hasattr(tensor, "__tensor_flatten__"):
            return arrays.digest_of_tensor(tensor)
        return _identity.of(tensor)
    except (_identity.Underivable, RuntimeError, TypeError):
        return None


def is_mapped(memory: Any) -> bool:
    """A mapped file may be far larger than the machine's memory."""
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    return isinstance(memory, mmap.mmap)


def _mapped_file(address: int, nbytes: int) -> bytes | None:
    """A stamp that stands for this memory, if it is large and only shows a file."""
    if nbytes <= _MOST_MAPPED:
        return None
    for start, end, access, path, private, swapped in _MAPPING.findall(_proc("smaps")):
        if int(start, 16) <= address <= int(end, 16) - nbytes and path.startswith(b"/"):
            if access.endswith(b"p") and (int(private) or int(swapped)):
                return None  # this process has written to its own copy
            if access == b"rw-s":
                return _stamp_of(path, is_written=True)
            return _stamp_of(path, is_written=False) or bytes(path)
    return None


def _stamp_of(path: bytes, is_written: bool) -> bytes | None:
    """None if the file is gone, or if a write through a mapping would leave its times alone."""
    status = stamps.status_of(path)
    if status is None or (is_written and _is_in_memory(status.st_dev)):
        return None
    if is_written:  # only the first write to a page since its last flush moves the times
        with open(path, "rb") as file:
            os.fdatasync(file)
    return stamps.take((stamps.FILE, path))


@functools.cache
def _is_in_memory(device: int) -> bool:
    mount = rb"(?m)^\d+ \d+ %d:%d .* - (tmpfs|ramfs|hugetlbfs) "
    return bool(re.search(mount % (os.major(device), os.minor(device)), _proc("mountinfo")))


def _proc(name: str) -> bytes:
    return pathlib.Path("/proc/self", name).read_bytes()
