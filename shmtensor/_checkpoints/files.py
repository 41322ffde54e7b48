"""A checkpoint's bytes, on disk or in memory, and the errors that name them."""

import contextlib
import io
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shmtensor.errors import CheckpointError, ShmTensorError

FETCH_AGAIN = "download or save it again"


def unreadable(name: object, cause: str, cure: str = FETCH_AGAIN) -> CheckpointError:
    """The error for any fault in a checkpoint: which one, what is wrong, and what to do."""
    return CheckpointError(f"cannot read {name}: {cause}; {cure}")


def truncated(file: "File", needed: int) -> CheckpointError:
    return unreadable(file.name, f"it is truncated, with {file.size:,} of {needed:,} bytes")


def some(names: Iterable[object], limit: int = 5) -> str:
    """List the first few names for an error message, and say how many more there are."""
    texts = [repr(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if texts[limit:] else "")


@contextlib.contextmanager
def blaming(name: object) -> Iterator[None]:
    """Turn any exception into a `CheckpointError` that names the file.

    Parsers raise all kinds of exceptions on a damaged file, and callers should have to catch only
    one.
    """
    try:
        yield
    except ShmTensorError:
        raise
    except RecursionError:
        raise unreadable(name, "it is corrupt, with values nested too deeply to read") from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            cure = "check the path, its links and its permissions"
            raise unreadable(name, error.strerror.lower(), cure) from error
        detail = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        raise unreadable(name, f"it is truncated or corrupt ({detail})") from error


class File(Protocol):
    """Bytes that any thread can read at any position. `name` is what errors call them."""

    name: str
    size: int

    def read_into(self, buffer: memoryview, position: int) -> None:
        """Fill `buffer`. The caller has checked the range against `size`."""


class DiskFile:
    """A file on disk.

    It is opened again for each read and not kept open, so that a checkpoint of a thousand shards
    does not need a thousand file descriptors.
    """

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        with blaming(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise unreadable(path, "it is not a regular file", "save its contents to one first")
        self.size = status.st_size
        self._identity = _identity(status)

    def read_into(self, buffer: memoryview, position: int) -> None:
        """Fill `buffer`, then raise if the file has changed or been replaced since `__init__`."""
        fd = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
        try:
            while buffer:
                count = os.preadv(fd, [buffer], position)
                if not count:  # the file has shrunk
                    break
                buffer = buffer[count:]
                position = position + count
            if buffer or _identity(os.fstat(fd)) != self._identity:
                raise self._changed()
        finally:
            os.close(fd)

    def _changed(self) -> CheckpointError:
        return unreadable(self.name, "it changed while being read", "wait for its writer to finish")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class MemoryFile:
    """Bytes that are already in memory, as a `File`. They are not copied."""

    def __init__(self, data: bytes | bytearray | memoryview, name: str = "the given bytes") -> None:
        self._data = np.frombuffer(data, np.uint8)
        self.name = name
        self.size = len(self._data)

    def read_into(self, buffer: memoryview, position: int) -> None:
        np.copyto(np.asarray(buffer), self._data[position : position + len(buffer)])


class Cursor(io.RawIOBase):
    """A file as a stream with a position of its own, so that threads need no lock."""

    def __init__(self, file: File, position: int = 0) -> None:
        self._file = file
        self._position = position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._file.size - self._position, 0)]
        self._file.read_into(view, self._position)
        self._position += len(view)
        return len(view)


class _Buffered(io.BufferedReader):
    def __init__(self, file: File) -> None:
        super().__init__(Cursor(file))
        self._size = file.size

    def read(self, size: int | None = -1) -> bytes:
        """Never ask for more bytes than the file has.

        Python allocates the whole size before it reads, and a length taken from a damaged file can
        be enormous.
        """
        return super().read(size and min(size, self._size))


def stream(file: File) -> io.BufferedReader:
    """The file as a buffered stream, for parsers such as zipfile and pickle."""
    return _Buffered(file)


def read_range(file: File, position: int, nbytes: int) -> bytes:
    """Read `nbytes` from `position`, or fewer if the file ends first."""
    return Cursor(file, position).read(min(nbytes, file.size))
