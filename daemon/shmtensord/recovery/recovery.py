"""Keep what a new serving process needs, and rebuild the store from it.

A version's record is written before it is committed, and removed before its segments are. So after
a crash at any point, each record is of a whole version, and whatever no record names is an orphan.

| A version of | Its segments | Its record | Outlives |
|---|---|---|---|
| `put` under `file_system` | named files | beside them | a full stop |
| any other host memory | the manager's fd store | the runtime folder | a crash or a restart |
| a GPU | the keeper | none | nothing |
"""

import contextlib
import fcntl
import logging
import os
import re
from dataclasses import replace

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor._wire import protocol
from shmtensor.errors import OutOfSpaceError, ShmTensorError
from shmtensord.backends.files import SegmentFiles, inode
from shmtensord.recovery import records
from shmtensord.recovery.claims import Claims
from shmtensord.recovery.records import NumberLog, OtherFormatError, Saved
from shmtensord.service.manager import Manager
from shmtensord.state.model import Record, Segment
from shmtensord.state.store import Store

log = logging.getLogger("shmtensord")

_EPOCH = "epoch"  # a memfd that marks one life of the fd store
_STORED_NAME = re.compile(r"s[0-9a-f]{1,4}")


def _is_durable(record: Record) -> bool:
    return record.terms.strategy == "file_system" and not record.terms.writable


def _is_kept(record: Record) -> bool:
    return all(segment.device == "cpu" for segment in record.segments)


class Recovery:
    def __init__(self, folder: Handle, store: Store, files: SegmentFiles, manager: Manager) -> None:
        self._store, self._files, self._manager = store, files, manager
        with contextlib.suppress(FileExistsError):
            os.mkdir("state", 0o700, dir_fd=folder.fd)
        self._state = Handle(os.open("state", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder.fd))
        fcntl.flock(self._state.fd, fcntl.LOCK_SH)  # which keeps systemd-tmpfiles from ageing it
        self._numbers = NumberLog(self._state)
        self.claims = Claims(self._state)
        self._names: dict[str, str] = {}  # in the fd store, by segment id
        self._unused_names: list[str] = []
        self._epoch = ""
        self.is_first_start = True

    # At start

    def recover(self, passed: list[tuple[str, Handle]], now: float) -> None:
        self._take_epoch(dict(passed).get(_EPOCH))
        stored = {inode(h.fd): (name, h) for name, h in passed if _STORED_NAME.fullmatch(name)}
        try:
            self._store.last_numbers.update(self._numbers.read())
        except OtherFormatError as error:
            raise ShmTensorError(f"cannot read the version numbers: {error}; upgrade") from None
        found, all_understood = self._read_records()
        for saved in sorted(found, key=lambda saved: saved.record.number):
            record = saved.record
            try:
                self._reopen(saved, stored)
                self._store.restore(record, now, current=saved.current)
            except (FileNotFoundError, ValueError) as error:  # any other may pass, and stops us
                if _is_durable(record) or saved.epoch == self._epoch:
                    log.error("%r version %d is lost: %s", record.terms.name, record.number, error)
                records.remove(self._folder_of(record), record)
        with contextlib.suppress(OSError):  # with the folder full, clients must still get to delete
            self._numbers.rewrite(self._store.last_numbers)

        in_use = set(self._names.values())
        if orphans := {name for name, _ in stored.values()} - in_use:
            log.warning("%d stored segments have no record, and are freed", len(orphans))
        for name in orphans:
            self._manager.discard(name)
        every_name = (f"s{number:x}" for number in reversed(range(self._manager.capacity)))
        self._unused_names = [name for name in every_name if name not in in_use]
        if all_understood:
            self._files.sweep_orphans()
        if self._store.current:
            log.info("recovered %d entries", len(self._store.current))

    def _take_epoch(self, mark: Handle | None) -> None:
        self.is_first_start = mark is None
        if mark is None:
            mark = Handle(libc.memfd_create("epoch"))
            os.write(mark.fd, protocol.new_id().encode())
            self._manager.store(_EPOCH, mark.fd)
        self._epoch = os.pread(mark.fd, 64, 0).decode()

    def _read_records(self) -> tuple[list[Saved], bool]:
        found, all_understood = [], True
        for folder in [self._state, *([self._files.folder()] if self._files.has_folder() else [])]:
            for name in records.file_names(folder):
                try:
                    saved = records.read(folder, name)
                    if _is_durable(saved.record) == (folder is self._state):
                        raise ValueError("its strategy is not that of its folder")
                    found.append(saved)
                except (OtherFormatError, OSError) as error:
                    log.error("the record %s is passed over, and no file is swept: %s", name, error)
                    all_understood = False
                except ValueError as error:
                    log.error("the record %s is damaged, and its entry is lost: %s", name, error)
                    records.remove_file(folder, name)
        return found, all_understood

    def _reopen(self, saved: Saved, stored: dict[tuple[int, int], tuple[str, Handle]]) -> None:
        """All of a version's segments, or none."""
        record = saved.record
        if _is_durable(record):
            opened = [self._files.open_named(segment) for segment in record.segments]
        elif saved.epoch != self._epoch or not all(each in stored for each in saved.inodes):
            raise ValueError("its memory is not in the fd store")
        else:
            opened = [stored[each][1] for each in saved.inodes]
            for segment, handle in zip(record.segments, opened, strict=True):
                if (size := os.fstat(handle.fd).st_size) < segment.size:
                    raise ValueError(f"a segment holds {size} bytes of {segment.size}")
            for segment, each in zip(record.segments, saved.inodes, strict=True):
                self._names[segment.id] = stored[each][0]
        for segment, handle in zip(record.segments, opened, strict=True):
            self._files.restore(segment, handle, record, named=_is_durable(record))

    # While serving

    def require_room(self, draft: Record, count: int) -> None:
        """A manager drops what it has no room for, without a word."""
        in_use = len(self._files) - self._files.num_durable + 1  # with the epoch
        if not _is_durable(draft) and in_use + count > self._manager.capacity:
            raise OutOfSpaceError(
                f"the daemon's fd store is full, at {self._manager.capacity} segments, so this "
                "would not survive a crash; delete entries, or raise FileDescriptorStoreMax= and "
                "FDSTORE= (under systemd) or 'ulimit -n'"
            )

    def keep(self, record: Record) -> None:
        """Before the commit, which must not happen if this raises."""
        try:
            if record.key:
                self._numbers.append(record.key, record.number, self._store.last_numbers)
            if not _is_kept(record):
                return
            saved = Saved(record, current=record.key is not None)
            if not _is_durable(record):
                fds = [self._store_fd(segment) for segment in record.segments]
                saved = replace(saved, epoch=self._epoch, inodes=tuple(map(inode, fds)))
            records.write(self._folder_of(record), saved)
        except OSError as error:
            where = "tmpfs" if _is_durable(record) else "runtime folder"
            raise OutOfSpaceError(f"the daemon cannot write to its {where}: {error}") from None

    def _store_fd(self, segment: Segment) -> int:
        fd = self._files.fd(segment)
        if segment.id not in self._names:
            self._manager.store(self._unused_names[-1], fd)
            self._names[segment.id] = self._unused_names.pop()
        return fd

    def forget(self) -> None:
        """Follow the store's retired and dropped versions. Call it before freeing segments."""
        for changed, follow in (
            (self._store.retired, records.retire),
            (self._store.dropped, records.remove),
        ):
            while changed:
                if _is_kept(record := changed.pop()):
                    follow(self._folder_of(record), record)

    def discard(self, segment: Segment) -> None:
        if name := self._names.pop(segment.id, None):
            self._manager.discard(name)
            self._unused_names.append(name)

    def close(self, *, store_survives: bool, forget_numbers: bool) -> None:
        if not store_survives:
            for name in records.file_names(self._state):
                records.remove_file(self._state, name)
        if forget_numbers:
            self._numbers.remove()
            self.claims.remove()

    def _folder_of(self, record: Record) -> Handle:
        return self._files.folder() if _is_durable(record) else self._state
