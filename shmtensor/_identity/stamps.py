"""Stamps: what a file, a folder, a variable or an entry was like at one moment.

A subject is a kind and a name, such as `(FILE, b"labels.txt")`. Its stamp is a few bytes that
differ once it has changed. A relative path stays relative, so that a job in another working
directory looks at the file that it would read itself.
"""

import hashlib
import os
import posix  # the functions of `os`, but never replaced by a spy
import re
import stat
import struct
import time
from collections.abc import Callable, Iterator

from shmtensor._identity import branches, entries
from shmtensor._os import unpatched

Subject = tuple[int, bytes]

FILE = 0  # a file's contents, or only the presence of anything else
LISTING = 1  # the names in a folder; its name is the path, a zero byte, and a regex for the names
TREE = 2  # every file below a folder
LINK = 3  # where a symbolic link points
VARIABLE = 4
VARIABLE_NAMES = 5
WORKING_DIRECTORY = 6
SERVER = 7  # it has no stamp
ENTRY = 8
BRANCH = 9  # on the Hugging Face Hub; its name has the commit, so it needs no stamp

ABSENT = b""
MAX_TREE = 2_000_000  # names below one folder

_STATUS = struct.Struct("<QQqq")
_SECOND = 10**9
_TICK = 12_000_000  # nanoseconds; the kernel's clock for files moves at least every 10 ms
_SYSTEM = re.compile(rb"/(proc|sys|dev(?!/shm/))(/|$)|/dev/shm/(shmtensor|torch_|psm_|sem\.|pym-)")


def is_system(path: bytes) -> bool:
    """Whether this is a view of the kernel, or memory that a library shares between processes."""
    return _SYSTEM.match(path) is not None


def status_of(path: bytes | int) -> os.stat_result | None:
    try:
        return posix.stat(path)
    except (OSError, ValueError):
        return None


def packed(status: os.stat_result) -> bytes:
    """The change time is there because no program can set it back, as `cp -p` does the mtime."""
    modified = status.st_mtime_ns % 2**63
    return _STATUS.pack(status.st_ino, status.st_size, modified, status.st_ctime_ns)


def settled(path: bytes | int, status: os.stat_result) -> bytes:
    """A stamp that any later write will change.

    Two writes within one tick of the file system's clock leave the same times. So this waits for
    the end of the tick in which the file last changed, which only a brand-new file needs.
    """
    for _ in range(3):
        has_whole_seconds = status.st_ctime_ns % _SECOND == 0
        tick = 2 * _SECOND if has_whole_seconds else _TICK
        age = time.time_ns() - status.st_ctime_ns
        if abs(age) >= tick:
            return packed(status)
        unpatched.sleep((tick - age) / _SECOND)
        status = status_of(path) or status
    return os.urandom(16)  # it is being written, so nothing that was made from it can be reused


def files_below(
    folder: bytes, enters: Callable[[bytes], bool] = lambda name: True
) -> Iterator[os.DirEntry[bytes]]:
    """All but folders, in a fixed order, through symbolic links and into each folder once."""
    pending = [folder]
    seen = set()
    while pending:
        path = pending.pop()
        try:
            status = posix.stat(path)
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with posix.scandir(path) as listing:
                found = sorted(listing, key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in found:
            if not _is_folder(entry):
                yield entry
            elif entry.name != b"__pycache__" and enters(entry.name):
                pending.append(entry.path)


def _is_folder(entry: os.DirEntry[bytes]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of symbolic links
        return False


def take(subject: Subject) -> bytes:
    """The stamp of `subject`, to be taken before it is read."""
    kind, name = subject
    if kind == FILE:
        return _file(name, settled)
    if kind == LISTING:
        folder = name.partition(b"\0")[0]
        status = status_of(folder)
        return settled(folder, status) + _names(name) if status else ABSENT
    if kind == TREE:
        return _tree(name)
    if kind == LINK:
        try:
            return posix.readlink(name)
        except (OSError, ValueError):
            return ABSENT
    if kind == VARIABLE:
        value = os.environb.get(name)
        return ABSENT if value is None else _hashed(value)  # it may be a secret
    if kind == ENTRY:
        return entries.stamp(name)
    if kind == BRANCH:
        return ABSENT
    if kind == VARIABLE_NAMES:
        return _hashed(b"\0".join(sorted(os.environb)))
    return _hashed(os.getcwdb())


def still_holds(subject: Subject, stamp: bytes) -> bool:
    kind, name = subject
    if kind == FILE:
        return _file(name, lambda _, status: packed(status)) == stamp
    if kind == BRANCH:
        return branches.is_unmoved(name)
    if kind == LISTING and stamp != ABSENT:
        # The folder's own times also move for names that came and went, or that do not match.
        status = status_of(name.partition(b"\0")[0])
        if status is None:
            return False
        return stamp.startswith(packed(status)) or stamp.endswith(_names(name))
    return take(subject) == stamp


def _file(path: bytes, stamp_of: Callable[[bytes, os.stat_result], bytes]) -> bytes:
    status = status_of(path)
    if status is None:
        return ABSENT
    if stat.S_ISREG(status.st_mode):
        return stamp_of(path, status)
    return b"%o" % stat.S_IFMT(status.st_mode)


def _names(name: bytes) -> bytes:
    folder, _, pattern = name.partition(b"\0")
    try:
        names = posix.listdir(os.fsdecode(folder))
    except OSError:
        return _hashed(b"/")
    matches = re.compile(os.fsdecode(pattern)).match
    wanted = sorted(each for each in names if each != "__pycache__" and matches(each))
    return _hashed(os.fsencode("\0".join(wanted)))


def _tree(folder: bytes) -> bytes:
    digest = hashlib.sha256()
    for count, entry in enumerate(files_below(folder)):
        if count == MAX_TREE:
            return os.urandom(16)
        digest.update(entry.path + b"\0" + _file(entry.path, settled))
    return digest.digest()[:16]


def _hashed(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
