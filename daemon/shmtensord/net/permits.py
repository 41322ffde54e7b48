"""The daemon's side of repeated gets. `shmtensor._wire.permits` says how the two sides agree.

A permit is no lease: its version is idle, and may be evicted, until a get is found to hold it.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shmtensor._os import libc, locks
from shmtensor._os.handles import Handle
from shmtensor._tree.devices import HOST
from shmtensor._wire import permits
from shmtensor._wire.permits import Board
from shmtensor._wire.replies import Permit
from shmtensord.backends.registry import Backends
from shmtensord.net.marks import Marks
from shmtensord.state.lookout import Lookout
from shmtensord.state.model import ActiveLease, Peer, Segment, Version
from shmtensord.state.store import Store

_UNUSED_SECONDS = 1.0  # after which a permit ends, even if its client is stopped
_POLLED_EACH_TICK = 256


@dataclass(eq=False, slots=True)
class ActivePermit:
    """The daemon's record of one permit. `used` and `searched` are times that its client wrote."""

    peer: Peer
    version: Version
    board: Board
    slot: int
    mark: int
    checked: float  # when we last read its time of use
    expires: float
    used: float = 0
    searched: float = 0  # what `used` was when we last looked for its marks


class Permits(Lookout):
    """Every permit. With its `marks`, this is the store's lookout."""

    def __init__(self, store: Store, backends: Backends) -> None:
        self._store = store
        self._backends = backends
        self.marks = Marks(store, backends)
        self._boards: dict[str, tuple[Board, list[int]]] = {}  # by peer, with their free slots
        self._all: dict[ActivePermit, None] = {}
        self._by_version: dict[Version, dict[ActivePermit, None]] = {}
        self._by_peer: dict[str, dict[ActivePermit, None]] = {}
        self._own_fds = f"/proc/{os.getpid()}/fd/"
        store.lookout = self

    def issue(
        self, lease: ActiveLease, mark: int, *, needs_board: bool
    ) -> tuple[Permit | None, Handle | None]:
        """A permit for the lease's version, if it can have one, and the fd of any new board."""
        peer = lease.peer
        version = lease.version
        if not self._is_repeatable(peer, version):
            return None, None
        new = self._new_board(peer) if needs_board else None
        board, free = self._boards.get(peer.id, (None, []))
        if not (board and free):
            return None, None
        now = time.monotonic()
        permit = ActivePermit(peer, version, board, free.pop(), mark, now, now + _UNUSED_SECONDS)
        self._all[permit] = None
        self._by_version.setdefault(version, {})[permit] = None
        self._by_peer[peer.id][permit] = None
        board.uses[permit.slot] = 0
        board.words[permit.slot] = mark
        paths = [self._path_of(segment) for segment in version.record.segments]
        return Permit(permit.slot, mark, version.record.number, paths), new

    def _is_repeatable(self, peer: Peer, version: Version) -> bool:
        record = version.record
        store = self._store
        if version.state != "current" or record.terms.writable:
            return False
        if len(record.segments) > permits.MOST_SEGMENTS:
            return False
        if len(store.leases) + permits.MOST_REPEATS > store.limits.max_leases:
            return False
        for segment in record.segments:
            # Anyone who has a memfd can open it again, but a named file is private to our user.
            is_named = segment.parked or segment.strategy != "file_descriptor"
            if segment.device != HOST or (is_named and peer.uid not in (0, os.geteuid())):
                return False
        return True

    def _path_of(self, segment: Segment) -> str | None:
        """Our own fd of the segment. One that we keep closed has a name, which its fd tells."""
        handle = self._backends.files.handles.get(segment.id)
        return f"{self._own_fds}{handle.fd}" if handle else None

    def _new_board(self, peer: Peer) -> Handle | None:
        self.disconnect(peer)
        with contextlib.suppress(OSError):
            file = Handle(libc.memfd_create("permits"))
            os.posix_fallocate(file.fd, 0, permits.BOARD_BYTES)
            fcntl.fcntl(file.fd, libc.F_ADD_SEALS, libc.FIXED_SIZE_SEALS)
            self._boards[peer.id] = (Board(file.fd), list(range(permits.SLOTS)))
            self._by_peer[peer.id] = {}
            return file
        return None

    def disconnect(self, peer: Peer) -> None:
        self._end(list(self._by_peer.get(peer.id, ())))
        self._by_peer.pop(peer.id, None)
        self._boards.pop(peer.id, None)

    def tick(self, now: float) -> None:
        self._note_uses(self._all)
        self._end([permit for permit in self._all if permit.expires < now])
        self.marks.poll(most=_POLLED_EACH_TICK)

    def close(self) -> None:
        """The next daemon may start before our clients see us hang up."""
        self._end(list(self._all))
        self._store.lookout = Lookout()

    def before_release(self, lease: ActiveLease) -> None:
        self.marks.before_release(lease)

    def finds_mapped(self, version: Version) -> bool:
        return self.marks.finds_mapped(version)

    def revoke(self, version: Version) -> None:
        self.marks.find_heirs(version)
        if version in self._by_version:
            self._end(list(self._by_version[version]))

    def look(self, version: Version | None = None) -> None:
        chosen = self._by_version.get(version, {}) if version else self._all
        self._note_uses(chosen)
        for permit in chosen:
            if permit.searched != permit.used:  # a client writes the time after it sets a mark
                permit.searched = permit.used
                self.marks.find_repeats(permit.peer, permit.version, permit.mark)
        self.marks.poll(version)

    def _end(self, ending: Sequence[ActivePermit]) -> None:
        for permit in ending:
            permit.board.words[permit.slot] = 0
            locks.fence()
            self.marks.find_repeats(permit.peer, permit.version, permit.mark)
            self._boards[permit.peer.id][1].append(permit.slot)
            del self._all[permit]
            del self._by_peer[permit.peer.id][permit]
            del self._by_version[permit.version][permit]
            if not self._by_version[permit.version]:
                del self._by_version[permit.version]
        self._note_uses(ending)

    def _note_uses(self, chosen: Iterable[ActivePermit]) -> None:
        uses = []
        for permit in chosen:
            used = permit.board.uses[permit.slot]
            now = time.monotonic()
            if used != permit.used:
                # A client in another time namespace has another clock, and any client may lie.
                when = used if permit.checked - _UNUSED_SECONDS <= used <= now else now
                uses.append((permit.version, when))
                permit.used = used
                permit.expires = when + _UNUSED_SECONDS
            permit.checked = now
        if uses:
            self._store.note_uses(uses)
