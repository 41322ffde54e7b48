"""Which versions exist, who holds them, and when each ends."""

from collections.abc import Iterable

from shmtensor._wire.entry import State
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
)
from shmtensord.state import access
from shmtensord.state.changes import Changes
from shmtensord.state.history import History
from shmtensord.state.idle import Deadlines, Evictables
from shmtensord.state.limits import Limits
from shmtensord.state.lookout import Lookout
from shmtensord.state.model import ActiveLease, Key, Peer, Record, Terms, Version, changed
from shmtensord.state.numbers import LastNumbers
from shmtensord.state.usage import Accounts, parts_of

_MOST_EXPIRED = 256  # at a time, so that requests are served in between
MAX_CACHES = 32  # side by side under one name


class VersionTable:
    """Every version and every lease, with the indexes that find them.

    Whatever may leave a version unused ends in `settle`, which alone decides what becomes of it.
    A dict whose values are all None serves as a set that remembers its order.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.accounts = Accounts()
        self.numbers = LastNumbers()
        self.history = History()
        self.changes = Changes()
        self.lookout = Lookout()
        self.versions: dict[str, Version] = {}  # by id
        self.current: dict[Key, Version] = {}
        self.builders: dict[Key, Version] = {}  # the draft whose turn it is to build each name
        self.parts: dict[str, dict[Version, None]] = {}  # by the id of their queue
        self.leases: dict[str, ActiveLease] = {}  # by id
        self._by_name: dict[str | None, dict[Version, None]] = {}  # of any owner, in any state
        self._leases_of: dict[str, set[str]] = {}  # the ids of each peer's leases
        # The versions that no one holds, by what may end them.
        self.evictable = Evictables(self.accounts.pinned)
        self._deadlines = Deadlines()
        self.loose: dict[Version, None] = {}  # the longest unreviewed come first

    # Finding

    def find(self, key: Key, number: int | None = None, min_number: int | None = None) -> Version:
        """A name's current version, or the one with this `number`."""
        version = self.current.get(key)
        if number is not None and not (version and version.record.number == number):
            version = self.history.by_number.get((key, number))
            if version is None:
                gone = 0 < number < self.next_number(key)
                why = "was retired, and no one holds it" if gone else "does not exist"
                raise NotFoundError(f"version {number} of {key.name!r} {why}")
        if version is None and self.history.kept(key):
            last = self.newest(key).record.number
            raise NotFoundError(
                f"{key.name!r} has lost its newest version, as in a reboot; to go back to the "
                f"last that it keeps, use clone(name, name, version={last})"
            )
        if version is None:
            raise NotFoundError(f"there is no entry named {key.name!r}")
        if min_number is not None and version.record.number < min_number:
            raise NotFoundError(
                f"{key.name!r} is at version {version.record.number}, not yet {min_number}"
            )
        return version

    def newest(self, key: Key) -> Version:
        """A name's current version, or if that was lost, the last one that it keeps."""
        kept = () if key in self.current else self.history.kept(key)
        return max(kept, key=lambda each: each.record.number) if kept else self.find(key)

    def has_disk_version(self, key: Key) -> bool:
        return any(
            each.record.is_on_disk and each.record.key == key for each in self.named(key.name)
        )

    def find_by_id(self, peer: Peer, version_id: str) -> Version:
        """A committed version. One that the peer may not read counts as gone."""
        version = self.versions.get(version_id)
        if not version or version.state == "pending" or not access.may_read(peer, version.record):
            raise NotFoundError(
                "that version is gone: it was deleted or replaced, and its last holder has let go"
            )
        return version

    def draft(self, peer: Peer, version_id: str) -> Version:
        """A pending version that this peer has begun."""
        lease = self.leases.get(version_id)
        if not lease or lease.peer is not peer or lease.version.state != "pending":
            raise DaemonUnavailableError(
                "the unfinished version was lost, as in a restart of the daemon; publish it again"
            )
        return lease.version

    def named(self, name: str) -> Iterable[Version]:
        """The versions with this name, of any owner and in any state."""
        return self._by_name.get(name, ())

    def caches(self, key: Key) -> list[Version]:
        """The caches that live side by side under a name. The newest is its current version."""
        current = self.current.get(key)
        if current and current.record.terms.kind == "cache":
            return [current, *self.history.kept(key)]
        return []

    def next_number(self, key: Key) -> int:
        current = self.current.get(key)
        return self.numbers.last(key, current.record.number if current else None) + 1

    def final_terms(self, draft: Record) -> Terms:
        """A draft that does not say how many versions to keep goes by the one that it replaces."""
        key = draft.key
        if not key or draft.terms.keep is not None:
            return draft.terms
        old = self.current.get(key)
        if old:
            inherited = old.record.terms.keep
        else:  # if it was lost, the versions that it kept may be the only copies
            kept = self.history.kept(key)
            inherited = max([len(kept), *[each.record.terms.keep or 0 for each in kept]])
        return changed(draft.terms, keep=inherited) if inherited else draft.terms

    # Leasing

    def acquire(
        self, peer: Peer, lease_id: str, version: Version, now: float, *, transfer: bool = False
    ) -> ActiveLease:
        self._check_new_lease(lease_id, version)
        self._wake(version)
        lease = ActiveLease(lease_id, peer, version, now, transfer)
        self._add_lease(lease)
        version.last_used = now
        return lease

    def release(self, peer: Peer, lease_id: str, now: float) -> None:
        """Does nothing if the peer has no such lease, so a release can safely be repeated."""
        lease = self.leases.get(lease_id)
        if lease and lease.peer is peer:
            if lease.mark:
                self.lookout.before_release(lease)
            del self.leases[lease_id]
            del lease.version.leases[lease_id]
            self._leases_of[peer.id].remove(lease_id)
            if not self._leases_of[peer.id]:
                del self._leases_of[peer.id]
            lease.version.last_used = now
            self.changes.ended_leases.append(lease_id)
            self.settle(lease.version)

    def disconnect(self, peer: Peer, now: float) -> None:
        for lease_id in list(self._leases_of.get(peer.id, ())):
            self.release(peer, lease_id, now)

    def add_found_lease(self, lease: ActiveLease) -> None:
        """For the lookout. No limit applies, since the holder has the memory already."""
        self._wake(lease.version)
        self._add_lease(lease)

    def note_uses(self, uses: Iterable[tuple[Version, float]]) -> None:
        """For the lookout: these current versions were got at these times, with no request."""
        idle: dict[Version, None] = {}
        for version, when in uses:
            if when > version.last_used:
                version.last_used = when
                if not (version.leases or version.in_grace):
                    idle[version] = None
        # Those that have been used since must stay behind them in the order of eviction.
        times = [each.last_used for each in idle if each in self.evictable]
        if times:
            idle |= dict.fromkeys(self.evictable.used_since(min(times), besides=idle))
        for version in sorted(idle, key=lambda each: each.last_used):
            self._wake(version)
            self.settle(version)

    def is_still_idle(self, version: Version) -> bool:
        """The last check before an idle version is ended. If it fails, the version is not due."""
        last_used = version.last_used
        self.lookout.revoke(version)
        if version.leases or version.last_used > last_used:
            return False
        return not self.lookout.finds_mapped(version)

    # Ending

    def delete(self, key: Key) -> Version:
        """Retire a name's current version, and those that it keeps."""
        version = self.newest(key)
        self.current.pop(key, None)
        self._demote(version, "retired")
        self._trim_history(key, 0)
        self.history.note_deleted(key)
        self.changes.deleted.append(key)
        return version

    def withdraw(self, version: Version, state: State) -> None:
        """Make a version kept or retired, and leave the name's other versions as they are."""
        key = version.record.key
        if key and version.state in ("current", "kept"):
            if version.state == "current":
                del self.current[key]
            self._demote(version, state)

    def retire(self, version: Version) -> None:
        """Let a version last only as long as it is held. A cache leaves those beside it alone."""
        key = version.record.key
        if version.state == "kept":
            self._demote(version, "retired")
        elif version.state == "current" and key:
            others = self.caches(key)[1:]
            if others:
                self._promote(key, max(others, key=lambda cache: cache.record.number))
                self._demote(version, "retired")
            else:
                self.delete(key)

    def give_up(self, version: Version) -> None:
        """As `retire`, for an eviction or a loss, which must not cost what is kept on disk."""
        key = version.record.key
        kept = self.history.kept(key) if key and version.state == "current" else ()
        if any(each.record.is_on_disk for each in kept):
            self.withdraw(version, "retired")
        else:
            self.retire(version)

    def expire(self, now: float) -> list[Version]:
        """Delete entries that have had no lease for their `idle_ttl`. Call it until none is."""
        expired = []
        for version in self._deadlines.due(now, _MOST_EXPIRED):
            if self.is_still_idle(version):
                self.retire(version)
                expired.append(version)
        return expired

    def review(self, version: Version, *, is_needed: bool) -> None:
        """Drop a loose version, or send it to the back of the line for its next review."""
        if is_needed:
            self.loose[version] = self.loose.pop(version)
        else:
            self._drop(version)

    def lose(self, device: str, now: float) -> list[ActiveLease]:
        """A GPU's keeper has died, and each version in its memory ends. Returns their leases."""
        lost = [
            version
            for version in self.versions.values()
            if (device, "cuda_ipc") in [(s.device, s.strategy) for s in version.record.segments]
        ]
        leases = [lease for version in lost for lease in version.leases.values()]
        for lease in leases:
            self.release(lease.peer, lease.id, now)
        for version in lost:
            self.give_up(version)
        return leases

    # The steps that publishing and restoring are made of

    def add_version(self, record: Record, now: float) -> Version:
        """It starts as pending. The caller has counted its parts in the accounts."""
        version = Version(record, "pending", now)
        self.versions[record.id] = version
        self._by_name.setdefault(record.terms.name, {})[version] = None
        self.accounts.change_state(record, None, "pending")
        if record.terms.part_of:
            self.parts.setdefault(record.terms.part_of, {})[version] = None
        return version

    def set_state(self, version: Version, state: State) -> None:
        self.accounts.change_state(version.record, version.state, state)
        version.state = state
        if state in ("kept", "retired") and version.record.key:
            self.history.file(version.record.key, version)

    def make_current(self, key: Key, version: Version) -> None:
        keep = version.record.terms.keep or 0
        old = self.current.get(key)
        if old and old.record.terms.kind == "cache":
            self._make_way(key, old, version)
        elif old:
            self.history.note_replaced(key, old)
            self._demote(old, "kept" if keep else "retired")
        if not (old and old.record.terms.kind == "cache"):
            self._trim_history(key, keep)
        self.set_state(version, "current")
        self.current[key] = version
        self.changes.topics.add(key)

    def settle(self, version: Version, *, as_oldest: bool = False) -> None:
        """If no one holds a version, it becomes idle or loose, or else it ends.

        `as_oldest` makes it the first to be evicted, where it would be the last.
        """
        record = version.record
        if version.leases or version.in_grace:
            return
        if version.state in ("current", "kept"):
            expires_alone = version.state == "current" or record.terms.kind == "cache"
            if record.terms.idle_ttl is not None and expires_alone:
                self._deadlines.add(version, version.last_used + record.terms.idle_ttl)
            if record.terms.evictable:
                self.evictable.add(version, as_oldest=as_oldest)
        elif version.state != "pending" and (
            record.terms.kind in ("queue", "stream") or record.terms.part_of in self.versions
        ):
            self.loose[version] = None
        elif not self.lookout.finds_mapped(version):
            self._drop(version)

    def _check_new_id(self, new_id: str, version: Version | None = None) -> None:
        """The id must be new, with one exception: a publisher's lease has the id of its version."""
        if new_id in self.leases or self.versions.get(new_id, version) is not version:
            raise InvalidRequestError(f"the id {new_id!r} is in use")

    def _check_new_lease(self, new_id: str, version: Version | None = None) -> None:
        self._check_new_id(new_id, version)
        if len(self.leases) >= self.limits.max_leases:
            raise OutOfSpaceError(
                f"the daemon has {len(self.leases)} leases, its limit; keep the tensors of one "
                "get() instead of calling it again, or raise max_leases"
            )

    def _add_lease(self, lease: ActiveLease) -> None:
        self.leases[lease.id] = lease
        lease.version.leases[lease.id] = lease
        self._leases_of.setdefault(lease.peer.id, set()).add(lease.id)

    def _demote(self, version: Version, state: State) -> None:
        self.lookout.revoke(version)
        self._wake(version)
        self.set_state(version, state)
        self.changes.demoted.append(version)
        self.settle(version)

    def _make_way(self, key: Key, old: Version, new: Version) -> None:
        """Keep a name's caches beside a new one: one for each fingerprint, up to `MAX_CACHES`."""
        # Not through `_demote`, which would move an idle cache to the back of the eviction queue.
        self.set_state(old, "kept")
        self.changes.demoted.append(old)
        for cache in list(self.history.kept(key)):
            if cache.record.terms.fingerprint == new.record.terms.fingerprint:
                self._demote(cache, "retired")
        kept = self.history.kept(key)
        if len(kept) >= MAX_CACHES:
            unwanted = min(kept, key=lambda cache: (bool(cache.leases), cache.last_used))
            self._demote(unwanted, "retired")

    def _promote(self, key: Key, cache: Version) -> None:
        """Make a kept cache the current version again, under the number that it has."""
        self.history.take_back(key, cache)
        self.set_state(cache, "current")
        self.current[key] = cache
        self.changes.demoted.append(cache)

    def _trim_history(self, key: Key, count: int) -> None:
        """Retire a name's oldest kept versions, until only `count` are left."""
        while len(self.history.kept(key)) > count:
            oldest = next(iter(self.history.kept(key)))
            self._demote(oldest, "retired")

    def _stop_building(self, version: Version) -> None:
        """If it was this draft's turn to build its name, the next caller may have a go."""
        key = version.record.key
        if key and self.builders.get(key) is version:
            del self.builders[key]
            self.changes.topics.add(key)

    def _wake(self, version: Version) -> None:
        """Undo `settle`: the version is no longer idle or loose, if it was."""
        self.evictable.discard(version)
        self._deadlines.discard(version)
        self.loose.pop(version, None)

    def _drop(self, version: Version) -> None:
        """Forget a version, and free the segments that no other one shares."""
        record = version.record
        del self.versions[record.id]
        del self._by_name[record.terms.name][version]
        if not self._by_name[record.terms.name]:
            del self._by_name[record.terms.name]
        if version.state == "retired" and record.key:
            self.history.forget(record.key, version)
        if version.state != "pending":
            self.changes.dropped.append(record)
        self._stop_building(version)
        self.loose.pop(version, None)

        self.accounts.change_state(record, version.state, None)
        self.accounts.exchange(parts_of(record), [])
        references = self.accounts.total.references
        # By id, since a version may list a segment twice.
        unused = {each.id: each for each in record.segments if each.id not in references}
        self.changes.freed.extend(unused.values())

        queue_id = record.terms.part_of
        if queue_id:
            del self.parts[queue_id][version]
            if not self.parts[queue_id]:
                del self.parts[queue_id]
        for part in list(self.parts.get(record.id, ())):  # a queue takes its unheld parts along
            self.settle(part)
