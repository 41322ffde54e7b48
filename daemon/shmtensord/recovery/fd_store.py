"""The segments that the service manager holds open for us, so that they outlive a crash."""

import base64
import logging
import os
from collections.abc import Sequence
from typing import Protocol

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor._tree.devices import HOST
from shmtensor._units import KIB
from shmtensor._wire.limits import new_id
from shmtensord.backends.open_files import Inode, inode
from shmtensord.recovery.stored_names import ON_GPU, is_segment
from shmtensord.state.model import Segment

_EPOCH = "epoch"
_SMALL = 256 * KIB


def _identity(name: str, fd: int) -> Inode:
    """What a record knows a stored fd by. No file system has the device number 0."""
    return (0, int.from_bytes(name.encode())) if name.startswith(ON_GPU) else inode(fd)


class FdHolder(Protocol):
    """systemd, or our own supervisor."""

    capacity: int

    def store(self, name: str, fd: int) -> None: ...
    def discard(self, name: str) -> None: ...
    def hurry(self) -> None: ...


class FdStore:
    """A stored fd has a short name that says nothing of its segment, so records go by its inode.

    Inode numbers are reused once the store has been emptied, as by a full stop. So each life of the
    store has a random *epoch*, which is kept in a small memfd in the store itself, and a record
    counts only if it has the same epoch.

    The fds of GPU memory all have one inode, so they go by their names. Those are random: if a name
    were soon used again and the manager missed that, a record would lead to another's memory.
    """

    def __init__(self, holder: FdHolder, passed: list[tuple[str, Handle]]) -> None:
        """`passed` are the named fds that this process was started with."""
        self._holder = holder
        mark = dict(passed).get(_EPOCH)
        self.is_new = mark is None
        if mark is None:
            mark = Handle(libc.memfd_create("epoch"))
            os.write(mark.fd, new_id().encode())
            holder.store(_EPOCH, mark.fd)
        self.epoch = os.pread(mark.fd, 64, 0).decode()
        self._passed = {_identity(name, h.fd): (name, h) for name, h in passed if is_segment(name)}
        self._names: dict[str, str] = {}  # by segment id
        self._unused_names: list[str] = []

    # At start

    def take_back(self, segments: Sequence[Segment], inodes: tuple[Inode, ...]) -> list[Handle]:
        """The fds of a version's segments: all of them, or none."""
        if not all(each in self._passed for each in inodes):
            raise ValueError("its memory is not in the fd store")
        found = list(zip(segments, (self._passed[each] for each in inodes), strict=True))
        for segment, (name, handle) in found:
            if name.startswith(ON_GPU) == (segment.device == HOST):
                raise ValueError("a segment's fd is of another kind of memory")
            size = os.fstat(handle.fd).st_size
            if segment.device == HOST and size < segment.size:
                raise ValueError(f"a segment holds {size} bytes of {segment.size}")
        self._names |= {segment.id: name for segment, (name, _) in found}
        return [handle for _, (_, handle) in found]

    def discard_the_rest(self) -> None:
        """Free the stored fds that no version has taken back."""
        in_use = set(self._names.values())
        orphans = {name for name, _ in self._passed.values()} - in_use
        if orphans:
            logging.getLogger("shmtensord").warning(
                "%d stored segments have no record, and are freed", len(orphans)
            )
        for name in orphans:
            self._holder.discard(name)
        self._passed.clear()
        every_name = (f"s{number:x}" for number in reversed(range(self._holder.capacity)))
        self._unused_names = [name for name in every_name if name not in in_use]

    # While serving

    def add(self, segment: Segment, fd: int) -> Inode:
        """Store a segment's fd, if that is not done yet. Returns what a record knows it by."""
        if segment.id not in self._names:
            on_host = segment.device == HOST
            name = self._unused_names[-1] if on_host else self._new_gpu_name()
            self._holder.store(name, fd)
            self._names[segment.id] = self._unused_names.pop() if on_host else name
        return _identity(self._names[segment.id], fd)

    def _new_gpu_name(self) -> str:
        while True:
            name = ON_GPU + base64.urlsafe_b64encode(os.urandom(3)).decode()
            if name not in self._names.values():
                return name

    def discard(self, segment: Segment) -> None:
        name = self._names.pop(segment.id, None)
        if name:
            self._holder.discard(name)
            if segment.device == HOST:
                self._unused_names.append(name)
            if segment.size > _SMALL:  # the next publisher may be counting on its memory
                self._holder.hurry()
