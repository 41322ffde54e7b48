"""The log of version numbers. `docs/protocol.md` describes its format."""

import os
from collections.abc import Mapping
from typing import Any

import msgpack

from shmtensor._os.handles import Handle
from shmtensor._wire.address import inside
from shmtensor._wire.limits import MAX_NAME_LENGTH
from shmtensord.recovery.records import (
    FORMAT,
    MAX_NUMBER,
    OtherFormatError,
    remove_file,
    write_whole,
)
from shmtensord.state.model import Key

_LINE_START = b"\x93"  # how msgpack begins an array of three items
_MAX_LINE = 4 * MAX_NAME_LENGTH + 32


class NumberLog:
    """Each name's last version number, so that none is used twice, whatever stops the daemon."""

    _NAME = "numbers"

    def __init__(self, folder: Handle) -> None:
        self._folder = folder
        self._file: Handle | None = None  # until the log is known to end with a whole line
        self._lines = 0

    def read(self) -> dict[Key, int]:
        try:
            with open(inside(self._folder, self._NAME), "rb") as file:
                data = file.read()
        except FileNotFoundError:
            return {}
        if type(found := _value_at(data, 0)[0]) is int and found != FORMAT:
            raise OtherFormatError(found)
        numbers: dict[Key, int] = {}
        position = 0
        # A line that is damaged, or that a crash cut short, must not cost those after it.
        while (position := data.find(_LINE_START, position)) >= 0:
            match _value_at(data, position):
                case [int(owner), str(name), int(number)], length if 0 < number < MAX_NUMBER:
                    key = Key(owner, name)
                    numbers[key] = max(number, numbers.get(key, 0))
                    position += length
                case _:
                    position += 1
        return numbers

    def rewrite(self, numbers: Mapping[Key, int]) -> None:
        lines = [FORMAT, *((*key, number) for key, number in numbers.items())]
        write_whole(self._folder, self._NAME, b"".join(map(msgpack.packb, lines)))
        self._file = Handle(os.open(self._NAME, os.O_WRONLY | os.O_APPEND, dir_fd=self._folder.fd))
        self._lines = len(numbers)

    def append(self, key: Key, number: int, numbers: Mapping[Key, int]) -> None:
        if self._file is None or self._lines > 2 * len(numbers) + 1000:
            self.rewrite(numbers)
        assert self._file
        line = msgpack.packb((*key, number))
        self._lines += 1
        if os.write(self._file.fd, line) < len(line):
            self._file = None
            raise OSError("its file system is full")

    def remove(self) -> None:
        remove_file(self._folder, self._NAME)


def _value_at(data: bytes, position: int) -> tuple[Any, int]:
    """The msgpack value that begins here, and its length. None if there is no whole value."""
    unpacker = msgpack.Unpacker(max_buffer_size=_MAX_LINE)
    unpacker.feed(data[position : position + _MAX_LINE])
    try:
        return unpacker.unpack(), unpacker.tell()
    except (ValueError, TypeError, msgpack.OutOfData):
        return None, 0
