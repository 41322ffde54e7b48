"""The locks that clients hold. Each user has locks of their own, apart from the names of entries.

Nothing of this is stored. After a restart, holders take their locks again as they do their leases.
"""

from collections.abc import Hashable

from shmtensor.errors import InvalidRequestError, OutOfSpaceError
from shmtensord.state.changes import Changes
from shmtensord.state.model import Key, Peer


def topic_of(key: Key) -> Hashable:
    """What a request for this lock waits for. The bare key stands for the entry of that name."""
    return ("lock", key)


class Locks:
    """A lock has one holder. It ends when that peer releases its id, or hangs up."""

    def __init__(self, changes: Changes, max_locks: float) -> None:
        self._changes = changes
        self._max_locks = max_locks
        self._holders: dict[Key, Peer] = {}
        self._keys: dict[str, dict[str, Key]] = {}  # by the peer's id, and then the lock's

    def holder(self, key: Key) -> Peer | None:
        return self._holders.get(key)

    def acquire(self, peer: Peer, lock_id: str, key: Key) -> None:
        """Take a lock that has no holder."""
        if lock_id in self._keys.get(peer.id, ()):
            raise InvalidRequestError(f"the id {lock_id!r} is in use")
        if len(self._holders) >= self._max_locks:
            raise OutOfSpaceError(f"the daemon has {len(self._holders)} locks; raise max_leases")
        self._holders[key] = peer
        self._keys.setdefault(peer.id, {})[lock_id] = key

    def release(self, peer: Peer, lock_id: str) -> None:
        """Does nothing if the peer has no such lock."""
        keys = self._keys.get(peer.id)
        if keys and lock_id in keys:
            key = keys.pop(lock_id)
            del self._holders[key]
            self._changes.topics.add(topic_of(key))

    def disconnect(self, peer: Peer) -> None:
        for lock_id in list(self._keys.get(peer.id, ())):
            self.release(peer, lock_id)
        self._keys.pop(peer.id, None)
