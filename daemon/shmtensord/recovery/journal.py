"""Writes down what a new serving process needs, and rebuilds the store from that at a start.

A version's record is written before it is committed, and removed before its segments are. So after
a crash at any point, each record is of a whole version, and whatever no record names is an orphan.

| A version of | Its segments | Its record | Outlives |
|---|---|---|---|
| `put` under `disk` | files in the data folder | beside them, by the `Shelf` | a reboot |
| `put` under `file_system` | named files | beside them | a full stop |
| any other host memory | the manager's fd store | the runtime folder | a crash or a restart |
| `cuda_vmm` | the manager's fd store | the runtime folder | a crash or a restart |
| `cuda_ipc` | the keeper | none | nothing |

A version with several kinds of memory has the record of the one that it would lose first.
A parked segment takes no place in the fd store. Its file lasts as long as its place would have.
"""

import contextlib
import errno
import fcntl
import logging
import os
from collections.abc import Iterable, Sequence

from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_sizing import Sizer
from shmtensor._os.handles import Handle
from shmtensor._wire.entry import State
from shmtensor.errors import OutOfSpaceError, ShmTensorError
from shmtensord.backends.base import Lifetime
from shmtensord.backends.registry import Backends
from shmtensord.recovery import records
from shmtensord.recovery.batch_files import Batches
from shmtensord.recovery.claims import Claims
from shmtensord.recovery.fd_store import FdStore
from shmtensord.recovery.numbers import NumberFile
from shmtensord.recovery.records import OtherFormatError, Saved
from shmtensord.recovery.shelf import Shelf
from shmtensord.recovery.slots import Slots
from shmtensord.state import usage
from shmtensord.state.model import Record, Segment, Version, changed
from shmtensord.state.store import Store

log = logging.getLogger("shmtensord")


class FolderFullError(Exception):
    """A version cannot be written down until `shortfall` more bytes of a resource are free."""

    def __init__(self, resource: str, shortfall: int, message: str) -> None:
        super().__init__(message)
        self.resource = resource
        self.shortfall = shortfall


def _stored_segments(record: Record) -> list[Segment]:
    return [segment for segment in record.segments if usage.is_stored(segment, record.terms)]


class Journal:
    """Keeps the files in step with the store. `folder` is the runtime folder."""

    def __init__(self, folder: Handle, store: Store, backends: Backends, fd_store: FdStore) -> None:
        self._store = store
        self._backends = backends
        self.fd_store = fd_store
        self._files = backends.files
        self._named_files = backends.named_files
        with contextlib.suppress(FileExistsError):
            os.mkdir("state", 0o700, dir_fd=folder.fd)
        self.state_folder = Handle(os.open("state", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder.fd))
        # systemd-tmpfiles removes old files from /tmp, but leaves a locked folder alone.
        fcntl.flock(self.state_folder.fd, fcntl.LOCK_SH)
        self.numbers = NumberFile(self.state_folder, store.numbers)
        self.claims = Claims(self.state_folder)
        self._batches = Batches()
        self._slots = Slots(self.state_folder)
        self.shelf = Shelf(backends.disk, self.numbers)

    # At start

    def recover(self, now: float, *, require_data_folder: bool = False) -> None:
        """Fill the store from the records, and free whatever memory no record names."""
        if not self.fd_store.is_new:
            self._store.grace.expect_clients()
        try:
            self.numbers.load()
            data_folder = self.shelf.open(required=require_data_folder)
        except OtherFormatError as error:
            raise ShmTensorError(f"cannot read the version numbers: {error}; upgrade") from None
        found, all_understood = self._read_records(data_folder)
        for saved in sorted(found, key=lambda saved: saved.record.number):
            record = saved.record
            # Only these two errors mean that the memory is gone. Any other, such as a lack of
            # fds, may be temporary, so it stops the daemon and the record stays.
            try:
                if record.key:  # a crash may have come between the record and its number
                    self.numbers.catch_up(record.key, record.number)
                self._reopen(saved)
                if record.terms.kind == "cache":
                    record = self._as_cache(record)
                if record.is_on_disk and saved.epoch != self.shelf.boot_id:
                    record = changed(record, published=0)  # each boot has a new monotonic clock
                self._store.grace.restore(record, now, current=saved.state != "retired")
            except (FileNotFoundError, ValueError) as error:
                if record.is_on_disk:
                    self.report_loss(record, str(error))
                elif self._is_in_files(record) or saved.epoch == self.fd_store.epoch:
                    log.error("%r version %d is lost: %s", record.terms.name, record.number, error)
                self.remove([record])
        for record in (saved.record for saved in found if saved.state == "kept"):
            # If the version that replaced it is lost, it must not pass for the newest.
            newest = record.key and self._store.current.get(record.key)
            if record.key and newest and newest.record.id == record.id:
                if record.terms.kind == "cache":  # which is as good as those that were beside it
                    self.demote(newest)
                elif self._store.has_disk_version(record.key):
                    self._store.withdraw(newest, "kept")
                    log.warning(
                        "%r has lost its newest version, and keeps earlier ones", record.key.name
                    )
                else:
                    self._store.delete(record.key)
        # We must start even if the folder is full, so that clients can delete entries.
        with contextlib.suppress(OSError):
            self.numbers.require_current()
        self.fd_store.discard_the_rest()
        if all_understood:
            for files in (self._named_files, self._backends.parked_memfds):
                files.sweep_orphans(self._store.accounts.total.references)
            if data_folder:
                named = {segment.id for saved in found for segment in saved.record.segments}
                self.shelf.sweep(self._store.accounts.total.references, named)
        if self._store.current:
            log.info("recovered %d entries", len(self._store.current))

    def _read_records(self, data_folder: Handle | None) -> tuple[list[Saved], bool]:
        """The sound records, and whether there is none that we had to leave unread."""
        found = []
        all_understood = True
        folders = {Lifetime.FD_STORE: self.state_folder}
        if self._named_files.has_folder():
            folders[Lifetime.FILE] = self._named_files.folder()
            self._batches.finish_pairs(self.state_folder, self._named_files.folder())
        if data_folder:
            folders[Lifetime.DISK] = data_folder
        for lifetime, folder in folders.items():
            batches = self.shelf.batches if lifetime is Lifetime.DISK else self._batches
            records.merge_doubles(folder)
            for name in records.file_names(folder):
                try:
                    if name.endswith(Batches.SUFFIX):
                        read = batches.read(folder, name)
                    else:
                        read = [records.read(folder, name)]
                    if any(self._backends.lifetime(each.record) is not lifetime for each in read):
                        raise ValueError("its strategy is not that of its folder")
                    found += read
                except (OtherFormatError, OSError) as error:
                    log.error("the record %s is passed over, and no file is swept: %s", name, error)
                    all_understood = False
                except ValueError as error:
                    fate = f"is damaged, and its entry is lost: {error}"
                    if lifetime is Lifetime.DISK:
                        self.shelf.report(
                            name, f"the record {self._backends.disk.path / name} {fate}"
                        )
                    else:
                        log.error("the record %s %s", name, fate)
                    records.remove_file(folder, name)
        ids = {saved.record.id for saved in found}
        for offset in self._slots.find_filled():
            try:
                saved = self._slots.read(offset)
                if self._backends.lifetime(saved.record) is not Lifetime.FD_STORE:
                    raise ValueError("its strategy is not that of its folder")
                if saved.record.id in ids:
                    raise ValueError("its id is that of another record")
                ids.add(saved.record.id)
                self._slots.note(saved.record, offset)
                found.append(saved)
            except OtherFormatError as error:
                log.error("the slot at %d is passed over, and no file is swept: %s", offset, error)
                all_understood = False
            except ValueError as error:
                log.error("the slot at %d is damaged, and its entry is lost: %s", offset, error)
                self._slots.clear(offset)
        return found, all_understood

    def _reopen(self, saved: Saved) -> None:
        """Give a version's segments back to their back ends, or raise if its memory is gone."""
        record = saved.record
        if record.is_on_disk:
            self._backends.disk.restore(record.segments)
            return
        if self._is_in_files(record):
            self._named_files.restore(record.segments)
            return
        if saved.epoch != self.fd_store.epoch:
            raise ValueError("its memory is not in the fd store")
        stored = _stored_segments(record)
        for segment in record.segments:
            if not usage.is_stored(segment, record.terms):
                self._backends.folder_of(segment).restore([segment])
        handles = self.fd_store.take_back(stored, saved.inodes)
        for segment, handle in zip(stored, handles, strict=True):
            self._files.add(segment, handle, record.owner if record.terms.writable else None)

    def _as_cache(self, record: Record) -> Record:
        """A cache of an earlier release could not ask to be evictable, which is now the default."""
        (segment,) = record.segments
        with Sizer(self._files.handles[segment.id].fd) as sizer:
            had_the_choice = sizer.header[cache_layout.SERIAL] > 0
            sizer.repair()
        if had_the_choice:
            return record
        return changed(record, terms=changed(record.terms, evictable=True))

    # While serving

    def report_loss(self, record: Record, why: str) -> None:
        """For a version on disk whose file is damaged."""
        name = record.terms.name
        self.shelf.report(name or record.id, f"{name!r} version {record.number} is lost: {why}")

    def save(self, batch: Sequence[Record]) -> None:
        """Call this before the commit, which must not happen if this raises. It may be repeated.

        After a crash, either all of these versions come back or none does. Versions on disk go
        to the shelf instead.
        """
        where = usage.TMPFS if self._is_in_files(batch[0]) else usage.RUNTIME_FOLDER
        try:
            self._write(batch, "current" if batch[0].key else "retired")
            where = usage.RUNTIME_FOLDER
            for record in batch:  # last, so that a version that is refused uses up no number
                key = record.key
                if key:
                    self.numbers.raise_to(key, record.number)
        except OSError as error:
            self._batches.remove_all(batch)
            self.remove(batch[:1])
            raise self._refusal(error, where, batch) from None

    def rewrite(self, version: Version) -> None:
        """Write a committed version's record again. If this raises, the old record stays."""
        record = version.record
        try:
            self._write([record], "retired" if version.state == "unnamed" else version.state)
        except OSError as error:
            raise self._refusal(error, usage.folder_of(record.terms), [record]) from None

    def _refusal(self, error: OSError, where: str, batch: Sequence[Record]) -> Exception:
        message = f"the daemon cannot write to its {where}: {error.strerror}"
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return OutOfSpaceError(message)
        folder = self._named_files.folder() if where == usage.TMPFS else self.state_folder
        found = os.fstatvfs(folder.fd)
        needed = sum(usage.own_part(record)[1].get(where, 0) for record in batch)
        shortfall = max(needed - found.f_bavail * found.f_frsize, 1)
        cure = "free some with 'shmtensor-ctl rm', or enlarge that file system"
        return FolderFullError(where, shortfall, f"{message}; {cure}")

    def _write(self, batch: Sequence[Record], state: State) -> None:
        """Park or store the segments, and then write the records that name them."""
        segments = {segment.id: segment for record in batch for segment in record.segments}
        for segment in segments.values():
            if segment.parked:
                self._backends.folder_of(segment).park(segment)
        by_folder: dict[Handle, list[Saved]] = {}
        for record in batch:
            folder = self._folder_of(record)
            if folder:
                epoch = self.fd_store.epoch if folder is self.state_folder else None
                inodes = [
                    self.fd_store.add(segment, self._files.handles[segment.id].fd)
                    for segment in _stored_segments(record)
                ]
                by_folder.setdefault(folder, []).append(Saved(record, state, epoch, tuple(inodes)))
        if len(by_folder) > 1:  # the batch has `file_system` members beside some on a GPU
            runtime = self.state_folder
            shm = self._named_files.folder()
            self._batches.write_pair(runtime, by_folder[runtime], shm, by_folder[shm])
            return
        for folder, saved in by_folder.items():
            # A cache's record is replaced as it grows, which in a slot could fail halfway.
            may_take_slot = saved[0].epoch and saved[0].record.terms.kind != "cache"
            if len(batch) > 1:
                self._batches.write(folder, saved)
            elif not (may_take_slot and self._slots.write(saved[0])):
                records.write(folder, saved[0])

    def demote(self, version: Version) -> None:
        """Write down that a version has another state now, unless it has gone altogether."""
        if version.record.id in self._store.versions:
            self._set_states([version.record], version.state)

    def remove(self, gone: Iterable[Record]) -> None:
        """Call this before the versions' segments are freed."""
        self._set_states(gone, None)

    def _set_states(self, which: Iterable[Record], state: State | None) -> None:
        in_batches = []
        for record in which:
            if record.id in self._slots:
                self._slots.set_state(record, state)
            elif record.id in self._batches:
                in_batches.append((record, state))
            elif record.is_on_disk:
                self.shelf.note_state(record, state)
            else:
                folder = self._folder_of(record)
                if folder:
                    records.set_state(folder, record, state)
        if in_batches:
            self._batches.set_states(in_batches)

    def close(self, *, store_survives: bool, forget_numbers: bool) -> None:
        """At a full stop the fd store is emptied, so the records of what is in it must go too."""
        self.shelf.close()
        if not store_survives:
            for name in records.file_names(self.state_folder):
                records.remove_file(self.state_folder, name)
            self._slots.remove()
            self._backends.parked_memfds.sweep_orphans(())
            self._free_files_of_lost_versions()
        if forget_numbers:
            self.numbers.remove()
            self.claims.remove()

    def _free_files_of_lost_versions(self) -> None:
        """A version on a GPU may have its host tensors in named files, which are of no use now."""
        every = [version.record for version in self._store.versions.values()]
        lasting = {each.id for r in every if self._is_in_files(r) for each in r.segments}
        for record in every:
            for segment in record.segments:
                if segment.strategy == "file_system" and segment.id not in lasting:
                    self._named_files.free(segment)

    def _is_in_files(self, record: Record) -> bool:
        return self._backends.lifetime(record) is Lifetime.FILE

    def _folder_of(self, record: Record) -> Handle | None:
        """Where a version's record belongs. None if it has none, as it cannot outlive us."""
        lifetime = self._backends.lifetime(record)
        if lifetime is Lifetime.FILE:
            return self._named_files.folder()
        return self.state_folder if lifetime is Lifetime.FD_STORE else None
