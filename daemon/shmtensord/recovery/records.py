"""The file that holds a version's record. `docs/protocol.md` describes its format.

Only a `durable` file is synced, since segments in memory do not outlive a boot anyway.
"""

import contextlib
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterator

from msgspec import Struct

from shmtensor._os.handles import Handle
from shmtensor._tree import manifest
from shmtensor._tree.devices import HOST
from shmtensor._wire import codec, metadata
from shmtensor._wire.address import inside
from shmtensor._wire.entry import State
from shmtensor._wire.limits import check_name
from shmtensord.backends.cuda_ipc import DEVICE
from shmtensord.backends.open_files import Inode
from shmtensord.state.model import Record

FORMAT = 3
_READABLE = (1, FORMAT)  # format 2 changed only the file of numbers, so no record has it
MAX_NUMBER = 1 << 63

_SUFFIXES: dict[State, str] = {"current": ".record", "kept": ".kept", "retired": ".retired"}
# Where records share a file, one byte gives the state of each. None is for a version that is gone.
LETTERS: dict[State | None, bytes] = {"current": b"c", "kept": b"k", "retired": b"r", None: b"-"}
STATES = {letter[0]: state for state, letter in LETTERS.items()}
_PARTIAL = ".partial"
_FILE_NAME = re.compile(r"[0-9a-f]{24}\.(record|kept|retired|batch|partial)")
_SEGMENT_ID = re.compile(r"[0-9a-f]{24}")  # it is used as a path


class OtherFormatError(Exception):
    """A file of a newer shmtensor, which must be left as it is."""

    def __init__(self, found: int, newest: int = FORMAT) -> None:
        super().__init__(f"it has format {found}, and this daemon reads {newest}")


class Saved(Struct, frozen=True):
    """A record as it is stored."""

    record: Record
    state: State  # an unnamed version counts as retired
    # For a version in the fd store: that store's epoch, and what it knows each of its fds by.
    # For one on disk, `epoch` is the id of the boot in which it was published.
    epoch: str | None = None
    inodes: tuple[Inode, ...] = ()


class _AnyFormat(Struct):
    format: int


class _RecordFile(_AnyFormat):
    crc32: int
    body: bytes  # one map, with the fields of a `Record` and those of `_PlaceInFdStore`


class _PlaceInFdStore(Struct):
    epoch: str | None
    inodes: tuple[Inode, ...]


def stem_of(record: Record) -> str:
    # A version's id is its publisher's choice, so it is never used as a path.
    return hashlib.sha256(record.id.encode()).hexdigest()[:24]


def sync(path: str) -> None:
    with Handle(os.open(path, os.O_RDONLY)) as file:
        os.fsync(file.fd)


def partial_name(name: str) -> str:
    return name.partition(".")[0] + _PARTIAL


def write_whole(
    folder: Handle,
    name: str,
    data: bytes,
    *,
    durable: bool = False,
    before_rename: Callable[[], None] | None = None,
) -> None:
    """Write under another name first, so that a crash never leaves half a file under this one."""
    partial = partial_name(name)
    try:
        with open(inside(folder, partial), "wb") as file:
            file.write(data)
        if durable:
            sync(inside(folder, partial))
        if before_rename:
            before_rename()
        os.rename(inside(folder, partial), inside(folder, name))
    except OSError:
        remove_file(folder, partial)
        raise


def remove_file(folder: Handle, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder.fd)


def checksummed(body: object) -> bytes:
    packed = codec.encode(body)
    return codec.encode(_RecordFile(FORMAT, zlib.crc32(packed), packed))


def body_of(data: bytes) -> bytes:
    """Undo `checksummed`. The format is read first, since another may have other fields."""
    found = codec.decode(data, _AnyFormat).format
    if found not in _READABLE:
        raise OtherFormatError(found)
    outer = codec.decode(data, _RecordFile)
    if zlib.crc32(outer.body) != outer.crc32:
        raise ValueError("its checksum is wrong")
    return outer.body


def write(folder: Handle, saved: Saved, *, durable: bool = False) -> None:
    place = {"epoch": saved.epoch, "inodes": saved.inodes}
    data = checksummed(codec.fields_of(saved.record) | place)
    write_whole(folder, stem_of(saved.record) + _SUFFIXES[saved.state], data, durable=durable)


def set_state(folder: Handle, record: Record, state: State | None) -> None:
    """A file's suffix is its version's state, so one rename changes that. None removes the file."""
    stem = stem_of(record)
    if state is None:
        for suffix in _SUFFIXES.values():
            remove_file(folder, stem + suffix)
        return
    path = inside(folder, stem)
    for before in ("current", "kept"):
        with contextlib.suppress(FileNotFoundError):
            os.rename(path + _SUFFIXES[before], path + _SUFFIXES[state])
            return


def file_names(folder: Handle) -> Iterator[str]:
    """The names of the record files. Any that a crash left half written is removed."""
    for file in list(os.scandir(inside(folder, "."))):
        if _FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
            if file.name.endswith(_PARTIAL):
                remove_file(folder, file.name)
            else:
                yield file.name


def merge_doubles(folder: Handle) -> None:
    """An earlier release wrote a cache down as current when it grew, even if it was retired.

    Of its two records, that one has the right size, and the other the right state.
    """
    names = set(file_names(folder))
    for name in names:
        stem, _, suffix = name.partition(".")
        newer = stem + _SUFFIXES["current"]
        if suffix in ("kept", "retired") and newer in names:
            with contextlib.suppress(FileNotFoundError):
                os.rename(inside(folder, newer), inside(folder, name))


def read(folder: Handle, name: str) -> Saved:
    """Raises ValueError if the file is damaged."""
    with open(inside(folder, name), "rb") as file:
        body = body_of(file.read())
    record = codec.decode(body, Record)
    place = codec.decode(body, _PlaceInFdStore)
    if not name.startswith(stem_of(record)):
        raise ValueError("its id is not that of its file")
    check(record)
    state = next(state for state, suffix in _SUFFIXES.items() if name.endswith(suffix))
    return Saved(record, state, place.epoch, place.inodes)


def check(record: Record) -> None:
    """The checksum shows only that the file is as it was written, not that it makes sense.

    One senseless record must cost only its own entry, and not crash the daemon at every start.
    """
    for each in record.segments:
        is_on_its_device = each.device == HOST
        if each.strategy == "cuda_vmm":
            is_on_its_device = bool(DEVICE.fullmatch(each.device)) and not each.parked
        if not (_SEGMENT_ID.fullmatch(each.id) and is_on_its_device):
            raise ValueError("it names a segment that no daemon keeps")
    if record.terms.name is not None:
        check_name(record.terms.name)
    if not 0 < record.number < MAX_NUMBER:
        raise ValueError(f"its number is {record.number}")
    if not (0 <= record.owner < 1 << 32 and -1 <= (record.terms.readers or 0) < 1 << 32):
        raise ValueError("its owner or its readers are out of range")
    metadata.check(record.terms.metadata)
    sizes = [segment.size for segment in record.segments]
    if record.is_relative:
        window = record.window if len(sizes) == 1 else None
        if not window:
            raise ValueError("it has no window")
        sizes = [manifest.check_window(*window, sizes[0])]
    manifest.validate(record.manifest, sizes)
