"""NumPy's .npy, which is one array, and .npz, which is a zip archive of them."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy

from shmtensor._checkpoints import files
from shmtensor._checkpoints.contents import Checkpoint, Opaque, SavedStorage, Stored
from shmtensor._checkpoints.files import Cursor, File, truncated, unreadable
from shmtensor._checkpoints.formats.archives import Archive
from shmtensor._tree.dtypes import name_of_numpy
from shmtensor._tree.manifest import Layout
from shmtensor.errors import InvalidRequestError

MAGIC = npy.MAGIC_PREFIX
_MAX_HEADER_BYTES = 16384  # enough for any header, since NumPy refuses those over 10,000 bytes


def read_npy(file: File) -> Checkpoint:
    stream = files.stream(file)
    shape, fortran, dtype = _header(stream)
    start = stream.tell()
    storage = SavedStorage(
        file.name, file.size - start, lambda at: Cursor(file, start + at), not dtype.isnative
    )
    found = array(dtype, shape, fortran, storage)
    if isinstance(found, Stored):
        end = start + found.layout.extent
        if end > file.size:
            raise truncated(file, end)
        if files.read_range(file, end, len(MAGIC)) == MAGIC:
            raise unreadable(file.name, "it holds several arrays", "save them with numpy.savez")
    return Checkpoint(file.name, "NumPy .npy", found)


def read_npz(archive: Archive) -> Checkpoint:
    tree = {name.removesuffix(".npy"): _member(archive, name) for name in archive.infos}
    return Checkpoint(archive.file.name, "NumPy .npz", tree, archive=archive.members())


def _member(archive: Archive, name: str) -> Stored | Opaque | bytes:
    """Describe one array of an .npz file."""
    head = archive.head(name, _MAX_HEADER_BYTES)
    if not head.startswith(MAGIC):
        return archive.read(name)  # as numpy.load gives it
    with io.BytesIO(head) as stream:
        shape, fortran, dtype = _header(stream)
        storage = archive.storage(name, stream.tell(), big_endian=not dtype.isnative)
    found = array(dtype, shape, fortran, storage)
    if isinstance(found, Stored) and found.layout.extent > storage.nbytes:
        raise unreadable(archive.file.name, f"its member {name!r} is truncated")
    return found


def _header(stream: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an array's shape, whether it is in Fortran order, and its dtype."""
    major, _ = npy.read_magic(stream)
    # The reader for version 2 serves for version 3 too. They differ only in how the field names of
    # a record are encoded, and records are refused anyway.
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    return shape, fortran, checked(dtype)


def checked(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Refuse a datetime or timedelta dtype whose unit is zero, such as 'M8[0s]'.

    NumPy accepts one from a file, but comparing it then kills the process with SIGFPE.
    """
    if re.search(r"\[0[A-Za-z]", repr(dtype)):
        raise ValueError(f"the dtype {dtype} counts time in units of zero")
    return dtype


def array(
    dtype: np.dtype[Any], shape: Sequence[int], fortran: bool, storage: SavedStorage
) -> Stored | Opaque:
    """Describe the array that fills `storage`. It is `Opaque` if its dtype cannot be shared."""
    if dtype.hasobject:
        cure = "reading that would run a pickle, so save plain arrays"
        return Opaque("NumPy array of Python objects", cure)
    try:
        name = name_of_numpy(dtype)
    except InvalidRequestError:
        cure = "save its fields with numpy.savez" if dtype.names else "save it in a plain dtype"
        return Opaque(f"NumPy array of dtype {dtype}", cure)
    if min(shape, default=0) < 0:
        raise ValueError(f"an array has the shape {shape}")
    strides = Layout.contiguous(name, shape[::-1] if fortran else shape).strides
    return Stored(Layout(name, tuple(shape), strides[::-1] if fortran else strides), storage)
