"""The `file_system` strategy: a named file, in a private folder on tmpfs."""

import os
import re

from shmtensor._os.handles import Handle
from shmtensor.errors import OutOfSpaceError
from shmtensor.sizes import format_size

SUFFIX = ".segment"
_FILE_NAME = re.compile(r"([0-9a-f]{24})\.segment")


def create(folder: Handle, segment_id: str) -> Handle:
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    return Handle(os.open(segment_id + SUFFIX, flags, 0o600, dir_fd=folder.fd))


def freeze(folder: Handle, segment_id: str) -> Handle:
    """A file cannot be sealed, so readers get an fd that cannot write."""
    handle = Handle(os.open(segment_id + SUFFIX, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder.fd))
    os.fchmod(handle.fd, 0o400)
    return handle


def remove(folder: Handle, segment_id: str) -> None:
    os.unlink(segment_id + SUFFIX, dir_fd=folder.fd)


def segment_ids(folder: Handle) -> list[str]:
    files = [file.name for file in os.scandir(folder.fd) if file.is_file(follow_symlinks=False)]
    return [match[1] for name in files if (match := _FILE_NAME.fullmatch(name))]


def require_room(fd: int, nbytes: int) -> None:
    usage = os.fstatvfs(fd)
    # A memfd's file system, like a tmpfs with no limit, reports no blocks at all.
    if usage.f_blocks and usage.f_bavail * usage.f_frsize < nbytes:
        raise full(fd, nbytes)


def full(fd: int, nbytes: int) -> OutOfSpaceError:
    usage = os.fstatvfs(fd)
    return OutOfSpaceError(
        f"{format_size(nbytes)} more is needed, and the daemon's tmpfs has "
        f"{format_size(usage.f_bavail * usage.f_frsize)} free of "
        f"{format_size(usage.f_blocks * usage.f_frsize)}; "
        "enlarge it, or use strategy='file_descriptor', which needs no tmpfs"
    )
