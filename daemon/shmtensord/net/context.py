"""All that the handlers work with."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from shmtensor._os.handles import Handle
from shmtensor._tree.devices import HOST
from shmtensor._wire.entry import Stats
from shmtensor._wire.limits import HostStrategy
from shmtensor._wire.replies import Segments
from shmtensor.errors import NotFoundError, OutOfSpaceError, ShmTensorError
from shmtensord.backends.registry import Backends
from shmtensord.net.peers import Peers
from shmtensord.net.permits import Permits
from shmtensord.net.request import Incoming
from shmtensord.net.router import Router
from shmtensord.net.wait_list import WaitList
from shmtensord.recovery.journal import FolderFullError, Journal
from shmtensord.state import origins, reports
from shmtensord.state.followers import Followers
from shmtensord.state.model import Key, Record, Segment, Version
from shmtensord.state.store import Store
from shmtensord.state.weight_reports import WeightReports

_SIZE = attrgetter("size")
_DEVICE = attrgetter("device")
_FEW_FDS = 16  # the daemon keeps more than this free at all times
_CHECKED_FOR_STATS = 1024  # files on disk, so that `doctor` knows of damage before any reader


@dataclass
class Context:
    """The parts of the daemon, and the few steps that join the store to the I/O around it."""

    store: Store
    backends: Backends
    journal: Journal
    peers: Peers
    router: Router
    permits: Permits
    default_strategy: HostStrategy
    stop: Callable[[], None]
    restart: Callable[[], None]
    on_deleted: Callable[["Context", Key], None]
    followers: Followers = field(default_factory=Followers)
    weight_reports: WeightReports = field(default_factory=WeightReports)
    waiting: WaitList = field(default_factory=WaitList)
    # The keys, and for the unnamed the ids, of versions that are being synced before their commit.
    syncing: set[Hashable] = field(default_factory=set)
    started: float = field(default_factory=time.monotonic)  # when clients could first connect
    ready: bool = False  # true once the checkpoints in the configuration are loaded

    def __post_init__(self) -> None:
        self.has_predecessor = self.store.numbers.num_rows > 1  # whose clients may be away still
        self.store.changes.deleted.clear()  # what recovery drops is no one's decision
        for version in self.store.versions.values():  # a crash may have come before their marks
            self.remember_fingerprint(version.record)

    def remember_fingerprint(self, record: Record) -> None:
        """Note for good that the record's name has had its fingerprint."""
        mark = origins.mark_of(record)
        if mark and self.add_mark(mark):
            self.remember_numbers(record)

    def add_mark(self, row: Key) -> bool:
        """Give the table of numbers this row. False if it has it already."""
        if row in self.store.numbers:
            return False
        self.raise_number(row, self.store.numbers.last(row) + 1)
        return True

    def raise_number(self, key: Key, number: int) -> None:
        self.journal.numbers.catch_up(key, number)
        self.store.numbers.raise_to(key, number)  # even if the file cannot be written just now

    def remember_numbers(self, record: Record) -> None:
        """If the record's name has a version on disk, its numbers must outlive a reboot too."""
        shelf = self.journal.shelf
        if shelf.is_open and record.key and self.store.has_disk_version(record.key):
            shelf.note_numbers()

    def stats(self) -> Stats:
        self.check_files(_CHECKED_FOR_STATS)
        self.permits.look()
        totals = reports.stats(self.store, os.getpid(), len(self.peers.by_id), self.ready)
        faults = list(self.journal.shelf.faults.values())
        return replace(totals, data_dir=str(self.backends.disk.path), disk_faults=faults)

    def is_intact(self, version: Version) -> bool:
        """False if one of its files on disk is damaged. The version has then been withdrawn."""
        return not (version.record.is_on_disk and self._drop_damaged(version.record.segments))

    def check_files(self, most: int) -> None:
        """Look for damage to the files on disk that have gone longest without a check."""
        sealed = self.backends.disk.sealed
        segments = [sealed.pop(each) for each in list(itertools.islice(sealed, most))]
        sealed |= {segment.id: segment for segment in segments}
        with contextlib.suppress(OSError, ShmTensorError):  # an error that may pass is no damage
            self._drop_damaged(segments)

    def _drop_damaged(self, segments: Sequence[Segment]) -> bool:
        """Withdraw each version that lies in a damaged one of these. True if there is any."""
        disk = self.backends.disk
        found = {each.id: disk.damage(each) for each in segments if each.strategy == "disk"}
        damaged = {segment_id: why for segment_id, why in found.items() if why}
        if not damaged:
            return False
        for version in list(self.store.versions.values()):
            reasons = [damaged[each.id] for each in version.record.segments if each.id in damaged]
            if reasons and version.state in ("current", "kept"):
                self.journal.report_loss(version.record, reasons[0])
                self.store.withdraw(version, "retired")
        for segment_id in damaged:
            disk.sealed.pop(segment_id, None)
        self.apply_changes()
        return True

    def hand_over(
        self,
        request: Incoming,
        segments: Sequence[Segment],
        reply: Segments,
        *,
        mark: int = 0,
        board: Handle | None = None,
    ) -> None:
        """Send the client the fds of those segments that have one, and describe all in `reply`.

        With a `mark`, each on the host is a new opening that has it. A `board` goes last.
        """
        # The handles must outlive the sending, since that of a parked segment closes as it dies.
        try:
            handles = [self.backends.of(segment).handle(segment) for segment in segments]
        except NotFoundError:
            self._drop_damaged(segments)
            raise
        fds = [handle.fd for handle in handles if handle]
        devices = tuple(map(_DEVICE, segments))
        host_fds = fds
        if devices.count(HOST) < len(devices):
            reply.kinds = tuple(segment.strategy for segment in segments)
            pairs = zip(handles, devices, strict=True)
            host_fds = [handle.fd for handle, device in pairs if handle and device == HOST]
        # A read is not refused for lack of marks, as when we are out of fds.
        can_mark = mark and (len(fds) <= _FEW_FDS or len(fds) <= self.peers.fds_for_segments())
        marked = self.permits.marks.reopen(host_fds, mark) if can_mark else []
        reopened = dict(zip(host_fds, marked, strict=False))
        sent = [reopened.get(fd, fd) for fd in fds] + ([board.fd] if board else [])
        try:
            request.side.send_handles(request.id, sent)
        finally:
            for fd in marked:
                os.close(fd)
        reply.handles = len(sent)
        reply.sizes = tuple(map(_SIZE, segments))
        reply.devices = devices

    def add_segments(self, draft: Version, segments: Sequence[Segment]) -> None:
        """As the store's `add_segments`. The new ones may need the fds of those that it evicts."""
        self.store.add_segments(draft, segments, self.peers.fds_for_segments())
        self.apply_changes()

    def evict(self, resource: str, amount: int, draft: Record | None = None) -> bool:
        """As the store's `room.evict`, for a caller that needs the room at once."""
        done = self.store.room.evict(resource, amount, draft)
        self.apply_changes()
        return done

    def write_evicting(self, write: Callable[[], object], record: Record) -> None:
        """Call `write` until its folder has room for the record, evicting what is in the way."""
        while True:
            try:
                write()
                return
            except FolderFullError as full:
                if not self.evict(full.resource, full.shortfall, record):
                    raise OutOfSpaceError(str(full)) from None

    def apply_changes(self) -> None:
        """Do the I/O for all that has happened in the store. Nothing else reads its `changes`.

        Records go before segments, so that no crash leaves a record of a segment that is gone.
        A handler may call this: waiting requests are only marked here, and the loop resumes them.
        """
        changes = self.store.changes
        while changes.deleted:
            self.on_deleted(self, changes.deleted.pop())
        if changes.dropped:
            self.journal.remove(reversed(changes.dropped))
            changes.dropped.clear()
        while changes.demoted:
            self.journal.demote(changes.demoted.pop())
        while changes.ended_leases:
            self.backends.gpus.release(changes.ended_leases.pop())
        while changes.freed:
            segment = changes.freed.pop()
            self.journal.fd_store.discard(segment)
            self.backends.of(segment).free(segment)
        if self.journal.shelf.is_open:
            self.journal.shelf.flush(self.store.versions)
        while changes.topics:
            self.waiting.changed.add(changes.topics.pop())
