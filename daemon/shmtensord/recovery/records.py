"""What the daemon writes down: a file for each version's record, and a log of version numbers.

`docs/protocol.md` describes both. Nothing is synced, since the segments do not outlive a boot.
"""

import contextlib
import functools
import math
import operator
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import msgpack

from shmtensor._os.digests import sha256
from shmtensor._os.handles import Handle
from shmtensor._tree import manifest
from shmtensor._wire import protocol
from shmtensor._wire.address import inside
from shmtensord.state.model import Key, Peer, Record, Segment, Terms

FORMAT = 1

_CURRENT, _RETIRED, _PARTIAL = ".record", ".retired", ".partial"
_FILE_NAME = re.compile(r"[0-9a-f]{24}\.(record|retired|partial)")
_SEGMENT_ID = re.compile(r"[0-9a-f]{24}")  # it is used as a path
_MAX_NUMBER = 1 << 63
_LINE_START, _MAX_LINE = b"\x93", 4 * protocol.MAX_NAME_LENGTH + 32


class OtherFormatError(Exception):
    """A file of a newer shmtensor, which must be left as it is."""


@dataclass(frozen=True)
class Saved:
    record: Record
    current: bool
    # For a version in the fd store: that store's mark, and the inode of each segment.
    epoch: str | None = None
    inodes: tuple[tuple[int, int], ...] = ()


def _stem(record: Record) -> str:
    # A version's id is its publisher's choice, so it is never used as a path.
    return sha256(record.id.encode()).hex()[:24]


def _write_whole(folder: Handle, partial: str, name: str, data: bytes) -> None:
    try:
        with open(inside(folder, partial), "wb") as file:
            file.write(data)
        os.rename(inside(folder, partial), inside(folder, name))
    except OSError:
        remove_file(folder, partial)
        raise


def remove_file(folder: Handle, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder.fd)


def write(folder: Handle, saved: Saved) -> None:
    fields = {**vars(saved.record), "epoch": saved.epoch, "inodes": saved.inodes}
    body = msgpack.packb(fields, default=vars)
    data = msgpack.packb({"format": FORMAT, "crc32": zlib.crc32(body), "body": body})
    stem = _stem(saved.record)
    _write_whole(folder, stem + _PARTIAL, stem + (_CURRENT if saved.current else _RETIRED), data)


def retire(folder: Handle, record: Record) -> None:
    stem = inside(folder, _stem(record))
    with contextlib.suppress(FileNotFoundError):
        os.rename(stem + _CURRENT, stem + _RETIRED)


def remove(folder: Handle, record: Record) -> None:
    for suffix in (_CURRENT, _RETIRED):
        remove_file(folder, _stem(record) + suffix)


def file_names(folder: Handle) -> Iterator[str]:
    """Of whole records. Those that a crash cut short are removed."""
    for file in list(os.scandir(inside(folder, "."))):
        if _FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
            if file.name.endswith(_PARTIAL):
                remove_file(folder, file.name)
            else:
                yield file.name


def read(folder: Handle, name: str) -> Saved:
    """Raises ValueError if the file is damaged."""
    with open(inside(folder, name), "rb") as file:
        data = file.read()
    try:
        outer = msgpack.unpackb(data)
        if (found := operator.index(outer["format"])) != FORMAT:
            raise OtherFormatError(f"it has format {found}, and this daemon reads {FORMAT}")
        if zlib.crc32(outer["body"]) != outer["crc32"]:
            raise ValueError("its checksum is wrong")
        fields: dict[str, Any] = msgpack.unpackb(outer["body"], use_list=False)
        epoch, inodes = fields.pop("epoch"), fields.pop("inodes")
        fields["terms"], fields["creator"] = Terms(**fields["terms"]), Peer(**fields["creator"])
        fields["segments"] = tuple(Segment(**segment) for segment in fields["segments"])
        saved = Saved(Record(**fields), name.endswith(_CURRENT), epoch, inodes)
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"it is malformed ({error!r:.200})") from None
    _check(saved, name)
    return saved


def _check(saved: Saved, name: str) -> None:
    """A checksum shows only that it is as it was written, and one bad record would stop all."""
    record = saved.record
    for part in (saved, record, record.terms, record.creator, *record.segments):
        for field, kind in type(part).__annotations__.items():
            if not _test_for(kind)(getattr(part, field)):
                raise ValueError(f"its {field} has the wrong type, or is out of range")
    if not name.startswith(_stem(record)):
        raise ValueError("its id is not that of its file")
    if not all(_SEGMENT_ID.fullmatch(each.id) and each.device == "cpu" for each in record.segments):
        raise ValueError("it names a segment that no daemon keeps")
    if record.terms.name is not None:
        protocol.check_name(record.terms.name)
    if not 0 < record.number < _MAX_NUMBER:
        raise ValueError(f"its number is {record.number}")
    if not (0 <= record.owner < 1 << 32 and -1 <= (record.terms.readers or 0) < 1 << 32):
        raise ValueError("its owner or its readers are out of range")
    protocol.check_metadata(record.terms.metadata)
    manifest.validate(record.manifest, [segment.size for segment in record.segments])


@functools.cache
def _test_for(kind: Any) -> Callable[[Any], bool]:
    """Whether a value is of the type that an annotation gives."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind is float:  # for which an int will do, as it does in a request
        return lambda value: type(value) in (int, float) and 0 <= value < math.inf
    if origin is None:
        return lambda value: type(value) is kind
    if origin is Literal:
        return parts.__contains__
    if origin is tuple:
        test = _test_for(parts[0])
        return lambda value: type(value) is tuple and all(map(test, value))
    tests = [_test_for(part) for part in parts]
    return lambda value: any(test(value) for test in tests)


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
            raise OtherFormatError(f"it has format {found}, and this daemon reads {FORMAT}")
        numbers: dict[Key, int] = {}
        position = 0
        # A line that is damaged, or that a crash cut short, must not cost those after it.
        while (position := data.find(_LINE_START, position)) >= 0:
            match _value_at(data, position):
                case [int(owner), str(name), int(number)], length if 0 < number < _MAX_NUMBER:
                    key = Key(owner, name)
                    numbers[key] = max(number, numbers.get(key, 0))
                    position += length
                case _:
                    position += 1
        return numbers

    def rewrite(self, numbers: Mapping[Key, int]) -> None:
        lines = [FORMAT, *((*key, number) for key, number in numbers.items())]
        _write_whole(
            self._folder, self._NAME + _PARTIAL, self._NAME, b"".join(map(msgpack.packb, lines))
        )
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
    """With its length. None if there is no whole value there."""
    unpacker = msgpack.Unpacker(max_buffer_size=_MAX_LINE)
    unpacker.feed(data[position : position + _MAX_LINE])
    try:
        return unpacker.unpack(), unpacker.tell()
    except (ValueError, TypeError, msgpack.OutOfData):
        return None, 0
