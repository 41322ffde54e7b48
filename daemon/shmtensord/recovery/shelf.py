"""The *shelf* is all that the data folder holds besides segments. It outlives a power cut.

Syncs are slow, so one thread does all the writing, a job at a time and in the order given. A power
cut may drop any change that was not synced, so each step is synced before one that relies on it:

    to publish   the segments, then the record under a temporary name, then its real name
    to tidy up   the version numbers, then the changes to old records, then the segments' removal

The record's real name is the point of no return. Of two records of one name the higher number is
the current one, so a cut before the tidying up loses nothing, and the next start finishes it.
"""

import contextlib
import errno
import json
import logging
import os
import stat
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from shmtensor._os.handles import Handle
from shmtensor._wire.address import inside
from shmtensor._wire.entry import State
from shmtensor.errors import OutOfSpaceError, ShmTensorError
from shmtensord.backends.disk import DiskBackend
from shmtensord.backends.file_system import file_name
from shmtensord.recovery import numbers, records
from shmtensord.recovery.batch_files import Batches
from shmtensord.recovery.numbers import NumberFile
from shmtensord.recovery.records import Saved
from shmtensord.state.model import Record, Segment

log = logging.getLogger("shmtensord")

_FAULTS = "lost.json"
_MOST_FAULTS = 100

StateChange = tuple[Record, State | None]  # None for a version that is gone


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # a sandbox may hide it
        return ""


class Shelf:
    """The loop notes changes here, and `flush` hands them to the thread."""

    def __init__(self, backend: DiskBackend, number_file: NumberFile) -> None:
        self._backend = backend
        self._number_file = number_file
        self.boot_id = _boot_id()
        self.is_open = False
        self.last_job: Future[None] | None = None
        self.faults: dict[str, str] = {}  # what was lost and why, by its name or else its file's
        self._faults_changed = False
        self._numbers_changed = False
        self._changes: list[StateChange] = []
        self._uncommitted: dict[str, Record] = {}  # handed to `save`, and not yet `confirm`ed
        self._thread = ThreadPoolExecutor(1, "shelf")
        # Once the daemon is serving, only the thread uses these.
        self.batches = Batches(durable=True)
        self._stored_numbers: tuple[Handle, bytes] | None = None
        self._rooted: Handle | None = None  # the folder, once the way to it is synced

    @property
    def is_busy(self) -> bool:
        return self.last_job is not None and not self.last_job.done()

    # At start

    def open(self, *, required: bool) -> Handle | None:
        """Lock the data folder and read its numbers. Unless `required`, it need not exist yet.

        A daemon whose default folder cannot be used still serves memory.
        """
        backend = self._backend
        if not (required or os.path.lexists(backend.path)):
            return None
        try:
            folder = backend.folder()
        except ShmTensorError as error:
            if required:
                raise
            log.error("strategy='disk' cannot be used: %s", error)
            backend.refusal = f"{error}, and run 'shmtensor-ctl restart'"
            return None
        self.is_open = True
        os.fsync(folder.fd)  # the last serving process may have died just before its own sync
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            listed = Path(inside(folder, _FAULTS)).read_bytes()
            self.faults = msgspec.json.decode(listed, type=dict[str, str])
        if not self._number_file.merge(folder):
            path = backend.path / numbers.NAME
            self.report(numbers.NAME, f"the file {path} is damaged, so numbers may be used again")
        self.note_numbers()
        return folder

    def require_open(self) -> None:
        """Make the folder at its first use."""
        backend = self._backend
        folder = backend.folder()
        if not self.is_open and any(records.file_names(folder)):
            raise ShmTensorError(
                f"entries have come into {backend.path} since this daemon started; "
                "run 'shmtensor-ctl restart'"
            )
        self.is_open = True

    def sweep(self, wanted: Container[str], explained: Container[str]) -> None:
        """Free the segments that no version has. A sealed one may tell of a missing record."""
        for segment_id, found in self._backend.orphans(wanted):
            segment = Segment(segment_id, found.st_size, "disk")
            if not found.st_mode & stat.S_IWUSR and segment_id not in explained:
                path = self._backend.path / file_name(segment)
                why = "its record was removed, or a publish or a delete was cut short"
                self.report(path.name, f"the file {path} has no record, and is removed: {why}")
            self._backend.free(segment)

    # In the loop

    def report(self, what: str, message: str) -> None:
        """Log a loss, and remember it for `doctor` until that name is published on disk again."""
        log.error("%s", message)
        self.faults[what] = message
        self.faults = dict(list(self.faults.items())[-_MOST_FAULTS:])
        self._faults_changed = True

    def save(self, batch: Sequence[Record], own: Sequence[Segment]) -> Future[None]:
        """Begin to write down finished versions, whose new segments are `own`.

        Once that is done, `confirm` them. If they are aborted instead, `flush` takes them back.
        """
        self._uncommitted |= {record.id: record for record in batch}
        state: State = "current" if batch[0].key else "retired"
        saved = [Saved(record, state, self.boot_id) for record in batch]
        folder = self._backend.folder()
        table = self._number_file.contents()
        return self._submit(lambda: self._publish(folder, saved, own, table))

    def confirm(self, batch: Sequence[Record]) -> None:
        for record in batch:
            del self._uncommitted[record.id]
            if self.faults.pop(record.terms.name or "", None):
                self._faults_changed = True

    def note_state(self, record: Record, state: State | None) -> None:
        self._changes.append((record, state))
        # The numbers also tell that a name has ended, so that no follower brings it back.
        self._numbers_changed = True

    def note_numbers(self) -> None:
        self._numbers_changed = True

    def flush(self, living: Container[str]) -> None:
        """Begin to write all that was noted. `living` has the ids of the versions that exist."""
        backend = self._backend
        aborted = [record for record in self._uncommitted.values() if record.id not in living]
        if aborted:
            # A batch goes in one step, or a cut could leave a part of it.
            self._submit(lambda: self.batches.remove_all(aborted))
        for record in aborted:
            self.note_state(self._uncommitted.pop(record.id), None)
        if not (self._changes or backend.unwanted or self._numbers_changed or self._faults_changed):
            return
        changes = self._changes
        unwanted = backend.unwanted
        table = self._number_file.contents() if self._numbers_changed else None
        faults = json.dumps(self.faults).encode() if self._faults_changed else None
        self._changes = []
        backend.unwanted = []
        self._numbers_changed = False
        self._faults_changed = False
        try:
            folder = backend.folder()
        except ShmTensorError as error:  # it was removed with all of its files, and cannot be made
            log.error("%s", error)
            return
        self._submit(lambda: self._tidy_up(folder, table, faults, changes, unwanted))

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        def job() -> None:
            try:
                work()
            except OSError as error:
                cause = f"the daemon cannot write to {self._backend.path}: {error.strerror}"
                log.error("%s", cause)
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise OutOfSpaceError(f"{cause}; free some with 'shmtensor-ctl rm'") from None
                raise ShmTensorError(f"{cause}; a reboot may undo this call") from None

        self.last_job = self._thread.submit(job)
        return self.last_job

    # In the thread

    def _publish(
        self, folder: Handle, batch: Sequence[Saved], own: Sequence[Segment], table: bytes
    ) -> None:
        if self._rooted is not folder:
            for parent in self._backend.path.resolve().parents:
                with contextlib.suppress(OSError):  # one that we cannot open is not of our making
                    records.sync(str(parent))
            self._rooted = folder
        for segment in own:
            records.sync(inside(folder, file_name(segment)))
        # The fingerprints that the name had in memory must be there as soon as this version is.
        self._write_numbers(folder, table)
        os.fsync(folder.fd)
        if len(batch) == 1:
            records.write(folder, batch[0], durable=True)
        else:
            self.batches.write(folder, batch)
        os.fsync(folder.fd)

    def _tidy_up(
        self,
        folder: Handle,
        table: bytes | None,
        faults: bytes | None,
        changes: Sequence[StateChange],
        unwanted: Sequence[Segment],
    ) -> None:
        # On a full disk these writes fail, and it is the rest of the job that makes room.
        has_noted = self._write_notes(folder, table, faults)
        for record, state in changes:
            if record.id in self.batches:
                self.batches.set_states([(record, state)])
            else:
                records.set_state(folder, record, state)
        if changes:
            self.batches.sync()
            os.fsync(folder.fd)
        for segment in unwanted:
            self._backend.remove(folder, segment)
        if unwanted:
            os.fsync(folder.fd)
        if not has_noted and not self._write_notes(folder, table, faults):
            log.error("the version numbers cannot be written to %s", self._backend.path)

    def _write_notes(self, folder: Handle, table: bytes | None, faults: bytes | None) -> bool:
        try:
            if table:
                self._write_numbers(folder, table)
            if faults:
                records.write_whole(folder, _FAULTS, faults, durable=True)
            if table or faults:
                os.fsync(folder.fd)
        except OSError:
            return False
        return True

    def _write_numbers(self, folder: Handle, table: bytes) -> None:
        if self._stored_numbers != (folder, table):
            records.write_whole(folder, numbers.NAME, table, durable=True)
            self._stored_numbers = (folder, table)
