"""Leases that last as long as their memory is mapped. `shmtensor._wire.permits` explains marks."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from shmtensor._os import locks, openings
from shmtensor._os.handles import Handle
from shmtensor._wire import permits
from shmtensor._wire.limits import new_id
from shmtensor.errors import ShmTensorError
from shmtensord.backends.registry import Backends
from shmtensord.state.model import ActiveLease, Peer, Record, Segment, Version, changed
from shmtensord.state.store import Store

_FEW_FDS = 16  # the daemon keeps more than this free at all times
_FORKED = "forked child"
_UNKNOWN = Peer(_FORKED, 0, None, "", _FORKED, "")


def has_marks(record: Record) -> bool:
    """Queues, streams and caches lock their files in ways of their own."""
    return record.terms.kind == "tree" and not record.terms.part_of


def with_marks(files: list[Handle], lease_id: str, free_fds: Callable[[], int]) -> list[Handle]:
    """A new opening of each file, with the lease's mark.

    A read is not refused for lack of them, as when we are out of fds.
    """
    if len(files) > _FEW_FDS and len(files) > free_fds():
        return files
    mark = permits.mark_of(lease_id)
    try:
        own = [openings.reopen_alike(file.fd) for file in files]
        for file in own:
            locks.try_lock(file.fd, mark, shared=True)
    except OSError:
        return files
    return own


class Marks:
    """Adds a lease for each mark that has none, and ends it when the mark has gone.

    The kernel does not say when a lock ends, so such a lease is *polled*.
    """

    def __init__(self, store: Store, backends: Backends) -> None:
        self._store = store
        self._backends = backends
        self._marks: dict[ActiveLease, int] = {}
        self._polled: dict[ActiveLease, None] = {}  # the longest unchecked come first

    def note(self, lease: ActiveLease) -> None:
        """The holder of this lease has openings with its mark."""
        if has_marks(lease.version.record):
            self._marks[lease] = permits.mark_of(lease.id)
            if permits.is_repeat(lease.id):
                self._polled[lease] = None

    def before_release(self, lease: ActiveLease) -> None:
        self._polled.pop(lease, None)
        mark = self._marks.pop(lease, None)
        if mark and self._is_marked(lease.version.record.segments, mark, 1):
            # A lock does not say whose it is. The command line is the one that a child inherits.
            heirs = changed(lease.peer, id=f"heirs of {lease.peer.id}", pid=None, label=_FORKED)
            self._marks[self._add(heirs, new_id(), lease.version)] = mark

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
                    self._marks[self._add(peer, lease_id, version)] = mark

    def poll(self, version: Version | None = None, most: int | None = None) -> None:
        """End the polled leases whose marks have gone: this version's, or the first `most`."""
        if not self._polled:
            return
        leases = version.leases.values() if version else itertools.islice(self._polled, most)
        for lease in [each for each in leases if each in self._polled]:
            del self._polled[lease]
            if lease in self._marks:
                is_held = self._is_marked(lease.version.record.segments, self._marks[lease], 1)
            else:
                is_held = self._is_own_memory_marked(lease.version)
            if is_held:
                self._polled[lease] = None
            else:
                self._marks.pop(lease, None)
                self._store.release(lease.peer, lease.id, time.monotonic())

    def _add(self, peer: Peer, lease_id: str, version: Version) -> ActiveLease:
        lease = ActiveLease(lease_id, peer, version, time.monotonic())
        self._store.add_found_lease(lease)
        self._polled[lease] = None
        return lease

    def _is_own_memory_marked(self, version: Version) -> bool:
        """Whether there is any mark on a segment that no other version keeps counted."""
        references = self._store.accounts.total.references
        own = [each for each in version.record.segments if references[each.id] == 1]
        return bool(own) and self._is_marked(own, permits.FIRST_MARK, 0)

    def _is_marked(self, segments: Sequence[Segment], start: int, length: int) -> bool:
        with contextlib.suppress(OSError):  # on a file system that has no locks
            return any(locks.is_locked(file.fd, start, length) for file in self._files(segments))
        return False

    def _files(self, segments: Sequence[Segment]) -> Iterator[Handle]:
        for segment in segments:
            try:
                file = self._backends.of(segment).handle(segment)
            except (OSError, KeyError, ShmTensorError):  # it is lost, or was never made
                continue
            if file:
                yield file
