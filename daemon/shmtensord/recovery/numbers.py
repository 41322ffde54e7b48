"""The file of version numbers. `docs/protocol.md` describes its format."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator
from typing import Any

import msgpack

from shmtensor._os.handles import Handle
from shmtensor._wire.address import inside
from shmtensor._wire.limits import MAX_NAME_LENGTH
from shmtensord.recovery.records import MAX_NUMBER, OtherFormatError, remove_file, write_whole
from shmtensord.state.model import Key
from shmtensord.state.numbers import FLOOR, LastNumbers

NAME = "numbers"
_FORMAT = 2
# The file begins with this, in place of a digest. To a daemon of format 1 it reads as msgpack's 2.
_MARK = _FORMAT.to_bytes(8, "little")
_ROW = struct.Struct("<8sQ")

_LINE_START = b"\x93"  # how msgpack begins an array of three items
_MAX_LINE = 4 * MAX_NAME_LENGTH + 32


class NumberFile:
    """Keeps each name's last number, so that none is used twice, whatever stops the daemon.

    Each name has one row, which is overwritten in place. No row crosses a page, so a crash cannot
    leave one half written.
    """

    def __init__(self, folder: Handle, numbers: LastNumbers) -> None:
        self._folder = folder
        self._numbers = numbers
        self._file: Handle | None = None  # None while it may lack something that `numbers` has

    def load(self) -> None:
        """Read the file, in either format. A damaged row costs only itself."""
        try:
            with open(inside(self._folder, NAME), "rb") as file:
                data = file.read()
        except FileNotFoundError:
            return
        if data.startswith(_MARK):
            for row, digest, number in _rows_in(data):
                self._numbers.load(row, digest, number)
            self._open()
            return
        found, _ = _value_at(data, 0)
        if type(found) is int and found not in (1, _FORMAT):
            raise OtherFormatError(found, _FORMAT)
        for key, number in _lines_of_format_1(data):
            self._numbers.raise_to(key, number)

    def merge(self, other_folder: Handle) -> bool:
        """Take in any higher numbers from the copy in another folder. False if it is damaged."""
        try:
            with open(inside(other_folder, NAME), "rb") as file:
                data = file.read()
        except FileNotFoundError:
            return True
        found = int.from_bytes(data[: len(_MARK)], "little")
        if _FORMAT < found < 256:
            raise OtherFormatError(found, _FORMAT)
        if not data.startswith(_MARK):
            return False
        for row, digest, number in _rows_in(data):
            self._numbers.merge(digest if row else FLOOR, number)
        self._file = None
        return len(data) % _ROW.size == 0

    def contents(self) -> bytes:
        """The whole table as it is stored. Reading the file is far quicker than packing it."""
        if self._file:
            with contextlib.suppress(OSError), open(inside(self._folder, NAME), "rb") as file:
                return file.read()
        table = bytearray(self._numbers.num_rows * _ROW.size)
        for row, digest, number in self._numbers.rows():
            table[row * _ROW.size : (row + 1) * _ROW.size] = _packed(row, digest, number)
        return bytes(table)

    def require_current(self) -> None:
        """Write the whole file, if it is missing, is of format 1, or has missed a change."""
        if self._file is None:
            write_whole(self._folder, NAME, self.contents())
            self._open()

    def raise_to(self, key: Key, number: int) -> None:
        """Raise a name's number, in the file and then in memory."""
        self.require_current()
        self._numbers.raise_to(key, number, self._write_row)

    def catch_up(self, key: Key, number: int) -> None:
        """Write a number that was found in a record now if we can, and else at the next chance."""
        try:
            if self._file:
                self.raise_to(key, number)
        except OSError:
            self._file = None

    def remove(self) -> None:
        remove_file(self._folder, NAME)

    def _open(self) -> None:
        self._file = Handle(os.open(NAME, os.O_WRONLY, dir_fd=self._folder.fd))

    def _write_row(self, row: int, digest: bytes, number: int) -> None:
        assert self._file
        if os.pwrite(self._file.fd, _packed(row, digest, number), row * _ROW.size) < _ROW.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _rows_in(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    whole_rows = data[: len(data) - len(data) % _ROW.size]
    for row, (digest, number) in enumerate(_ROW.iter_unpack(whole_rows)):
        if 0 < number < MAX_NUMBER:
            yield row, digest, number


def _packed(row: int, digest: bytes, number: int) -> bytes:
    return _ROW.pack(digest if row else _MARK, number)


def _lines_of_format_1(data: bytes) -> Iterator[tuple[Key, int]]:
    """Format 1 is the msgpack value 1, and then a *line* `[uid, name, number]` for each commit."""
    position = data.find(_LINE_START)
    # A line that is damaged, or that a crash cut short, must not cost those after it.
    while position >= 0:
        match _value_at(data, position):
            case [int(owner), str(name), int(number)], length if 0 < number < MAX_NUMBER:
                yield Key(owner, name), number
                position += length
            case _:
                position += 1
        position = data.find(_LINE_START, position)


def _value_at(data: bytes, position: int) -> tuple[Any, int]:
    """The msgpack value that begins here, and its length. None if there is no whole value."""
    unpacker = msgpack.Unpacker(max_buffer_size=_MAX_LINE)
    unpacker.feed(data[position : position + _MAX_LINE])
    try:
        return unpacker.unpack(), unpacker.tell()
    except (ValueError, TypeError, msgpack.OutOfData):
        return None, 0
