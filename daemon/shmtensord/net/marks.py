"""Leases that last as long as their memory is mapped. `shmtensor._wire.permits` explains marks."""

import fcntl
import itertools
import os
import time
from collections.abc import Iterator, Sequence

from shmtensor._os import locks, openings
from shmtensor._os.handles import Handle
from shmtensor._tree.devices import HOST
from shmtensor._wire import permits
from shmtensor._wire.entry import FORKED_CHILD
from shmtensor._wire.limits import new_id
from shmtensor.errors import ShmTensorError
from shmtensord.backends.registry import Backends
from shmtensord.state.model import ActiveLease, Peer, Record, Segment, Version, changed
from shmtensord.state.store import Store

_UNKNOWN = Peer(FORKED_CHILD, 0, None, "", FORKED_CHILD, "")


def has_marks(record: Record) -> bool:
    """Queues, streams and caches lock their files in ways of their own."""
    return record.terms.kind == "tree" and not record.terms.part_of


class Marks:
    """Adds a lease for each mark that has none, and ends it when the mark has gone.

    The kernel does not say when a lock ends, so such a lease is *polled*.
    """

    def __init__(self, store: Store, backends: Backends) -> None:
        self._store = store
        self._backends = backends
        self._released: dict[Version, list[ActiveLease]] = {}  # whose marks are yet to be tested
        self._polled: dict[ActiveLease, None] = {}  # the longest unchecked come first

    def reopen(self, fds: Sequence[int], mark: int) -> list[int]:
        """A new opening of each file, with this mark, for the caller to close. All, or none."""
        opened: list[int] = []
        try:
            for fd in fds:
                access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
                opened.append(os.open(f"/proc/self/fd/{fd}", access))
                locks.try_lock(opened[-1], mark, shared=True)
        except OSError:
            while opened:
                os.close(opened.pop())
        return opened

    def note(self, lease: ActiveLease, mark: int) -> None:
        """The holder of this lease has openings with this mark."""
        lease.mark = mark
        if mark and permits.is_repeat(lease.id):
            self._polled[lease] = None

    def before_release(self, lease: ActiveLease) -> None:
        """Nothing ends a current version without a `revoke`, so its test can wait for a tick."""
        self._polled.pop(lease, None)
        self._released.setdefault(lease.version, []).append(lease)
        if lease.version.state != "current":
            self.find_heirs(lease.version)

    def find_heirs(self, version: Version) -> None:
        """Add a lease in place of each released one whose mark is still there."""
        for lease in self._released.pop(version, ()):
            if self._is_marked(version.record.segments, lease.mark, 1):
                # A lock does not say whose it is. A child inherits its parent's command line.
                peer = lease.peer
                heirs = changed(peer, id=f"heirs of {peer.id}", pid=None, label=FORKED_CHILD)
                self._add(heirs, new_id(), version, lease.mark)

    def finds_mapped(self, version: Version) -> bool:
        """For marks that no lease stands for: those of `get_many`, or from before a restart."""
        found = has_marks(version.record) and self._is_own_memory_marked(version)
        if found:
            self._add(_UNKNOWN, new_id(), version)
        return found

    def find_repeats(self, peer: Peer, version: Version, first: int) -> None:
        """Add a lease for each mark of the permit whose run begins at `first`."""
        for file in self._files(version.record.segments):
            found = openings.locked_bytes(file.fd, first + 1, first + permits.RUN)
            for mark in itertools.islice(found, 2 * permits.MOST_REPEATS):
                lease_id = permits.repeat_id(mark)
                if lease_id not in self._store.leases:
                    self._add(peer, lease_id, version, mark)

    def poll(self, version: Version | None = None, most: int | None = None) -> None:
        """Find heirs, and end leases whose marks have gone: a version's, or the first `most`."""
        for each in [version] if version else list(self._released):
            self.find_heirs(each)
        if not self._polled:
            return
        leases = version.leases.values() if version else itertools.islice(self._polled, most)
        for lease in [each for each in leases if each in self._polled]:
            del self._polled[lease]
            if lease.mark:
                is_held = self._is_marked(lease.version.record.segments, lease.mark, 1)
            else:
                is_held = self._is_own_memory_marked(lease.version)
            if is_held:
                self._polled[lease] = None
            else:
                lease.mark = 0
                self._store.release(lease.peer, lease.id, time.monotonic())

    def _add(self, peer: Peer, lease_id: str, version: Version, mark: int = 0) -> None:
        lease = ActiveLease(lease_id, peer, version, time.monotonic(), mark=mark)
        self._store.add_found_lease(lease)
        self._polled[lease] = None

    def _is_own_memory_marked(self, version: Version) -> bool:
        """Whether there is any mark on a segment that no other version keeps counted."""
        references = self._store.accounts.total.references
        own = [each for each in version.record.segments if references[each.id] == 1]
        return bool(own) and self._is_marked(own, permits.FIRST_MARK, 0)

    def _is_marked(self, segments: Sequence[Segment], start: int, length: int) -> bool:
        try:
            for file in self._files(segments):
                if locks.is_locked(file.fd, start, length):
                    return True
        except OSError:  # on a file system that has no locks
            pass
        return False

    def _files(self, segments: Sequence[Segment]) -> Iterator[Handle]:
        for segment in segments:
            if segment.device != HOST:  # all of a driver's fds share one inode, and so their locks
                continue
            try:
                file = self._backends.of(segment).handle(segment)
            except (OSError, KeyError, ShmTensorError):  # it is lost, or was never made
                continue
            if file:
                yield file
