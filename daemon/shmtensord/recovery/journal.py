"""Writes down what a new serving process needs, and rebuilds the store from that at a start.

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

from shmtensor._os.handles import Handle
from shmtensor.errors import OutOfSpaceError, ShmTensorError
from shmtensord.backends.base import Lifetime
from shmtensord.backends.registry import Backends
from shmtensord.recovery import records
from shmtensord.recovery.claims import Claims
from shmtensord.recovery.fd_store import FdStore
from shmtensord.recovery.numbers import NumberLog
from shmtensord.recovery.records import OtherFormatError, Saved
from shmtensord.state.model import Record
from shmtensord.state.store import Store

log = logging.getLogger("shmtensord")


class Journal:
    def __init__(self, folder: Handle, store: Store, backends: Backends, fd_store: FdStore) -> None:
        self._store, self._backends, self.fd_store = store, backends, fd_store
        self._files, self._named_files = backends.files, backends.named_files
        with contextlib.suppress(FileExistsError):
            os.mkdir("state", 0o700, dir_fd=folder.fd)
        self._state = Handle(os.open("state", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder.fd))
        # systemd-tmpfiles removes old files from /tmp, but leaves a locked folder alone.
        fcntl.flock(self._state.fd, fcntl.LOCK_SH)
        self._numbers = NumberLog(self._state)
        self.claims = Claims(self._state)

    # At start

    def recover(self, now: float) -> None:
        try:
            self._store.last_numbers.update(self._numbers.read())
        except OtherFormatError as error:
            raise ShmTensorError(f"cannot read the version numbers: {error}; upgrade") from None
        found, all_understood = self._read_records()
        for saved in sorted(found, key=lambda saved: saved.record.number):
            record = saved.record
            # Only these two errors mean that the memory is gone. Any other, such as a lack of
            # fds, may be temporary, so it stops the daemon and the record stays.
            try:
                self._reopen(saved)
                self._store.restore(record, now, current=saved.current)
            except (FileNotFoundError, ValueError) as error:
                if self._is_in_files(record) or saved.epoch == self.fd_store.epoch:
                    log.error("%r version %d is lost: %s", record.terms.name, record.number, error)
                self._remove(record)
        # We must start even if the folder is full, so that clients can delete entries.
        with contextlib.suppress(OSError):
            self._numbers.rewrite(self._store.last_numbers)
        self.fd_store.discard_the_rest()
        if all_understood:
            self._named_files.sweep_orphans()
        if self._store.current:
            log.info("recovered %d entries", len(self._store.current))

    def _read_records(self) -> tuple[list[Saved], bool]:
        """The sound records, and whether there is none that we had to leave unread."""
        found, all_understood, folders = [], True, {Lifetime.FD_STORE: self._state}
        if self._named_files.has_folder():
            folders[Lifetime.FILE] = self._named_files.folder()
        for lifetime, folder in folders.items():
            for name in records.file_names(folder):
                try:
                    saved = records.read(folder, name)
                    if self._backends.lifetime(saved.record) is not lifetime:
                        raise ValueError("its strategy is not that of its folder")
                    found.append(saved)
                except (OtherFormatError, OSError) as error:
                    log.error("the record %s is passed over, and no file is swept: %s", name, error)
                    all_understood = False
                except ValueError as error:
                    log.error("the record %s is damaged, and its entry is lost: %s", name, error)
                    records.remove_file(folder, name)
        return found, all_understood

    def _reopen(self, saved: Saved) -> None:
        record = saved.record
        if self._is_in_files(record):
            self._named_files.restore(record.segments)
            return
        if saved.epoch != self.fd_store.epoch:
            raise ValueError("its memory is not in the fd store")
        handles = self.fd_store.take_back(record.segments, saved.inodes)
        for segment, handle in zip(record.segments, handles, strict=True):
            self._files.add(segment, handle, record.owner if record.terms.writable else None)

    # While serving

    def require_room(self, draft: Record, count: int) -> None:
        """Refuse segments that the fd store could not take, since it would drop them silently."""
        capacity = self.fd_store.capacity
        in_use = len(self._files.handles) - self._named_files.num_committed + 1  # with the epoch
        if self._backends.lifetime(draft) is Lifetime.FD_STORE and in_use + count > capacity:
            raise OutOfSpaceError(
                f"the daemon's fd store is full, at {capacity} segments, so this "
                "would not survive a crash; delete entries, or raise FileDescriptorStoreMax= and "
                "FDSTORE= (under systemd) or 'ulimit -n'"
            )

    def keep(self, record: Record) -> None:
        """Call this before the commit, which must not happen if this raises."""
        lifetime = self._backends.lifetime(record)
        try:
            if record.key:
                self._numbers.append(record.key, record.number, self._store.last_numbers)
            if lifetime is Lifetime.FILE:
                records.write(self._named_files.folder(), Saved(record, record.key is not None))
            elif lifetime is Lifetime.FD_STORE:
                open_files, epoch = self._files.handles, self.fd_store.epoch
                inodes = tuple(self.fd_store.add(s, open_files[s.id].fd) for s in record.segments)
                records.write(self._state, Saved(record, record.key is not None, epoch, inodes))
        except OSError as error:
            where = "tmpfs" if lifetime is Lifetime.FILE else "runtime folder"
            raise OutOfSpaceError(f"the daemon cannot write to its {where}: {error}") from None

    def update_records(self) -> None:
        """Rename or remove the records of the versions that the store has retired or dropped.

        Call this before freeing their segments, so that no record names a segment that is gone.
        """
        retired, dropped = self._store.retired, self._store.dropped
        while dropped:
            self._remove(dropped.pop())
        while retired:
            record = retired.pop()
            if record.id in self._store.versions and (folder := self._folder_of(record)):
                records.retire(folder, record)

    def close(self, *, store_survives: bool, forget_numbers: bool) -> None:
        if not store_survives:
            for name in records.file_names(self._state):
                records.remove_file(self._state, name)
        if forget_numbers:
            self._numbers.remove()
            self.claims.remove()

    def _remove(self, record: Record) -> None:
        if folder := self._folder_of(record):
            records.remove(folder, record)

    def _is_in_files(self, record: Record) -> bool:
        return self._backends.lifetime(record) is Lifetime.FILE

    def _folder_of(self, record: Record) -> Handle | None:
        """Where a version's record belongs. None if it has none, as it cannot outlive us."""
        lifetime = self._backends.lifetime(record)
        if lifetime is Lifetime.FILE:
            return self._named_files.folder()
        return self._state if lifetime is Lifetime.FD_STORE else None
