"""Every change of the daemon's state. No I/O, and the clock is passed in.

    begin --> pending --commit--> current --delete, replace--> retired
                      \\-commit--> unnamed

The rules:

1. A name has at most one current version, and its numbers only rise.
2. A version that is not current lives exactly as long as it has a lease, or a restart's grace.
3. A segment lives exactly as long as a version refers to it, and counts once against the quota.
4. A lease belongs to one peer, and ends with it. A pending version's only lease is its
   publisher's, with the version's own id.
5. A method that raises has changed nothing.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf

from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import Summary
from shmtensor._wire.limits import MAX_SEGMENTS
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
    VersionConflictError,
)
from shmtensor.sizes import format_size
from shmtensord.state import access
from shmtensord.state.model import ActiveLease, Key, Peer, Record, Segment, Terms, Version

# After a restart the store knows of no leases, until their holders reconnect. So each restored
# version counts as held for a *grace* of this many seconds. A current version gets less, since
# its grace may delay a delete or an eviction that someone is waiting for.
_GRACE, _GRACE_IF_CURRENT = 5, 1


class Store:
    def __init__(self, max_bytes: int, max_entries: float = inf, max_leases: float = inf) -> None:
        self.max_bytes, self._max_entries, self._max_leases = max_bytes, max_entries, max_leases
        self.used: Counter[str] = Counter()  # bytes by device; the quota is for the host
        self.versions: dict[str, Version] = {}
        self.current: dict[Key, Version] = {}
        self.leases: dict[str, ActiveLease] = {}
        self.builders: dict[Key, Version] = {}  # the draft whose turn it is to build each name
        self.last_numbers: dict[Key, int] = {}
        self._references: Counter[str] = Counter()
        self._leases_of: dict[str, set[str]] = {}
        self._expiring: dict[Key, float] = {}
        self._in_grace: dict[Version, float] = {}
        # What has happened lately. The store's owner does the I/O for each item, and removes it.
        self.ended: list[str] = []  # leases
        self.retired: list[Record] = []
        self.dropped: list[Record] = []
        self.freed: list[Segment] = []
        self.changed: set[Key] = set()  # names that have a new version, or have lost their builder

    # Finding

    def find(self, key: Key, number: int | None = None, min_number: int | None = None) -> Version:
        version = self.current.get(key)
        if number is not None and not (version and version.record.number == number):
            for held in self.versions.values():
                if (held.state, held.record.key, held.record.number) == ("retired", key, number):
                    version = held
                    break
            else:
                gone = 0 < number <= self.last_numbers.get(key, 0)
                why = "was retired, and no one holds it" if gone else "does not exist"
                raise NotFoundError(f"version {number} of {key.name!r} {why}")
        if version is None:
            raise NotFoundError(f"there is no entry named {key.name!r}")
        if min_number is not None and version.record.number < min_number:
            raise NotFoundError(
                f"{key.name!r} is at version {version.record.number}, not yet {min_number}"
            )
        return version

    def next_number(self, key: Key) -> int:
        return self.last_numbers.get(key, 0) + 1

    def find_by_id(self, peer: Peer, version_id: str) -> Version:
        version = self.versions.get(version_id)
        if not version or version.state == "pending" or not access.may_read(peer, version.record):
            raise NotFoundError(
                "that version is gone: it was deleted or replaced, and its last holder has let go"
            )
        return version

    def draft(self, peer: Peer, version_id: str) -> Version:
        lease = self.leases.get(version_id)
        if not lease or lease.peer is not peer or lease.version.state != "pending":
            raise DaemonUnavailableError(
                "the unfinished version was lost, as in a restart of the daemon; publish it again"
            )
        return lease.version

    # Publishing

    def begin(
        self, peer: Peer, version_id: str, terms: Terms, now: float, *, as_builder: bool = False
    ) -> Version:
        record = Record(version_id, terms, peer, now)
        self._check_new_lease(version_id)
        self._check_if_version(record)
        if len(self.versions) >= self._max_entries and record.key not in self.current:
            raise OutOfSpaceError(
                f"the daemon has {len(self.versions)} entries and other versions, its limit; "
                "delete some, or raise max_entries"
            )
        version = self.versions[version_id] = Version(record, "pending", now)
        self._add_lease(ActiveLease(version_id, peer, version, now))
        if as_builder and record.key:
            self.builders[record.key] = version
        return version

    def add_segments(self, draft: Version, segments: Sequence[Segment]) -> None:
        """New segments reserve their quota. Those that the store has already are shared."""
        total = draft.record.segments + tuple(segments)
        if len(total) > MAX_SEGMENTS:
            raise InvalidRequestError(
                f"a version has at most {MAX_SEGMENTS} segments, and share() takes one "
                "per storage; use put(), which takes one for the whole tree"
            )
        self._make_room(self._new_bytes(segments)[HOST], draft, segments)
        self._refer(segments)
        draft.record = replace(draft.record, segments=total)

    def reusable(self, draft: Version, base: Version, indexes: Sequence[int]) -> list[Segment]:
        """The segments of `base` with these indexes, if the draft may lie in them too.

        A reader gets a segment's fd, and with it every byte in the segment. So two versions share
        one only if the same users may read both, and no one may write to either.
        """
        new, old = (
            (r.owner, r.terms.readers, r.terms.strategy, r.terms.writable)
            for r in (draft.record, base.record)
        )
        if new != old or base.record.terms.writable:
            raise InvalidRequestError(
                "only snapshots with the same owner, readers and strategy can share a segment"
            )
        if not all(0 <= index < len(base.record.segments) for index in indexes):
            raise InvalidRequestError(f"the version has {len(base.record.segments)} segments")
        if len(draft.record.segments) + len(indexes) > MAX_SEGMENTS:
            raise InvalidRequestError(f"a version has at most {MAX_SEGMENTS} segments")
        return [base.record.segments[index] for index in indexes]

    def resize_last_segment(self, draft: Version, size: int) -> Segment:
        """For a publisher that learns its size as it goes."""
        if not draft.record.segments or self._references[draft.record.segments[-1].id] > 1:
            raise InvalidRequestError("only a version's own last segment can be resized")
        *others, old = draft.record.segments
        self._make_room(size - old.size, draft)
        self.used[old.device] += size - old.size
        draft.record = replace(draft.record, segments=(*others, replace(old, size=size)))
        return draft.record.segments[-1]

    def final_record(
        self,
        draft: Version,
        manifest: bytes,
        summary: Summary,
        now: float,
        reused: Sequence[Segment] = (),
    ) -> Record:
        """The record that `commit` takes, for the store's owner to write down first."""
        self._check_if_version(draft.record)
        number = self.next_number(draft.record.key) if draft.record.key else 1
        done = {"number": number, "created": now, "manifest": manifest, **summary._asdict()}
        return replace(draft.record, segments=(*draft.record.segments, *reused), **done)

    def commit(self, record: Record) -> None:
        """The publisher's lease goes on, as an ordinary one."""
        version = self.versions[record.id]
        self._refer(record.segments[len(version.record.segments) :])  # those that it reuses
        version.record, version.state, version.last_used = record, "unnamed", record.created
        self._stop_building(version)
        if record.key:
            self.last_numbers[record.key] = record.number
            self._make_current(record.key, version)

    def restore(self, record: Record, now: float, *, current: bool = True) -> None:
        """Take back a version of an earlier store, older ones first. Its holders come later."""
        self._refer(record.segments)
        key = record.key
        version = self.versions[record.id] = Version(record, "retired" if key else "unnamed", now)
        if key:
            self.last_numbers[key] = max(record.number, self.last_numbers.get(key, 0))
        self._in_grace[version] = now + (_GRACE_IF_CURRENT if key and current else _GRACE)
        if key and current:
            self._make_current(key, version)

    def end_grace(self, now: float) -> None:
        """Stop waiting for the holders of restored versions."""
        for version in [version for version, until in self._in_grace.items() if until <= now]:
            del self._in_grace[version]
            self._settle(version)

    def delete(self, key: Key) -> Version:
        version = self.find(key)
        del self.current[key]
        self._expiring.pop(key, None)
        version.state = "retired"
        self.retired.append(version.record)
        self._settle(version)
        return version

    def expire(self, now: float) -> list[Version]:
        """Delete the entries that have had no lease for their `idle_ttl`."""
        return [self.delete(key) for key, when in list(self._expiring.items()) if when <= now]

    def evict(self, device: str, nbytes: int, draft: Version, keep: Sequence[Segment] = ()) -> bool:
        """Free `nbytes` for a draft, least recently used first; or, if it cannot, nothing."""
        references = self._references + Counter(segment.id for segment in keep)
        victims = []
        for key, version in sorted(self.current.items(), key=lambda item: item[1].last_used):
            needed = key == draft.record.key and draft.record.terms.if_version is not None
            segments = [each for each in version.record.segments if each.device == device]
            if (
                segments
                and version.record.terms.evictable
                and not self._is_held(version)
                and not needed
            ):
                victims.append(key)
                for segment in segments:
                    references[segment.id] -= 1
                    nbytes -= 0 if references[segment.id] else segment.size
                if nbytes <= 0:
                    for victim in victims:
                        self.delete(victim)
                    return True
        return False

    def lose(self, device: str, now: float) -> list[ActiveLease]:
        """A device's memory is gone, and so is every version that used it. Returns their leases."""
        lost = [
            v for v in self.versions.values() if device in (s.device for s in v.record.segments)
        ]
        leases = [lease for version in lost for lease in version.leases.values()]
        for lease in leases:
            self.release(lease.peer, lease.id, now)
        for version in lost:
            if version.state == "current" and version.record.key:
                self.delete(version.record.key)
        return leases

    # Leasing

    def acquire(
        self, peer: Peer, lease_id: str, version: Version, now: float, *, transfer: bool = False
    ) -> None:
        self._check_new_lease(lease_id, version)
        self._add_lease(ActiveLease(lease_id, peer, version, now, transfer))
        version.last_used = now
        if self._expiring and version.state == "current" and version.record.key:
            self._expiring.pop(version.record.key, None)

    def release(self, peer: Peer, lease_id: str, now: float) -> None:
        """Does nothing if the peer has no such lease, so a release can safely be repeated."""
        lease = self.leases.get(lease_id)
        if lease and lease.peer is peer:
            del self.leases[lease_id], lease.version.leases[lease_id]
            self._leases_of[peer.id].remove(lease_id)
            lease.version.last_used = now
            self.ended.append(lease_id)
            self._settle(lease.version)

    def disconnect(self, peer: Peer, now: float) -> None:
        for lease_id in list(self._leases_of.get(peer.id, ())):
            self.release(peer, lease_id, now)
        self._leases_of.pop(peer.id, None)

    # The steps that the verbs share

    def _check_new_lease(self, new_id: str, version: Version | None = None) -> None:
        """The id must be new, with one exception: a publisher's lease has the id of its version."""
        if new_id in self.leases or self.versions.get(new_id, version) is not version:
            raise InvalidRequestError(f"the id {new_id!r} is in use")
        if len(self.leases) >= self._max_leases:
            raise OutOfSpaceError(
                f"the daemon has {len(self.leases)} leases, its limit; keep the tensors of one "
                "get() instead of calling it again, or raise max_leases"
            )

    def _check_if_version(self, record: Record) -> None:
        wanted, key = record.terms.if_version, record.key
        found = self.current[key].record.number if key in self.current else 0
        if wanted is not None and wanted != found:
            state = f"it is at version {found}" if found else "it does not exist"
            raise VersionConflictError(
                f"cannot publish {record.terms.name!r} with if_version={wanted}: {state}"
            )

    def _is_held(self, version: Version) -> bool:
        return bool(version.leases) or version in self._in_grace

    def _add_lease(self, lease: ActiveLease) -> None:
        self.leases[lease.id] = lease.version.leases[lease.id] = lease
        self._leases_of.setdefault(lease.peer.id, set()).add(lease.id)

    def _new_bytes(self, segments: Iterable[Segment]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for segment in set(segments):
            totals[segment.device] += 0 if self._references[segment.id] else segment.size
        return totals

    def _refer(self, segments: Sequence[Segment]) -> None:
        self.used.update(self._new_bytes(segments))
        self._references.update(segment.id for segment in segments)

    def _make_current(self, key: Key, version: Version) -> None:
        if key in self.current:
            self.delete(key)
        version.state = "current"
        self.current[key] = version
        self.changed.add(key)

    def _stop_building(self, version: Version) -> None:
        if (key := version.record.key) and self.builders.get(key) is version:
            del self.builders[key]
            self.changed.add(key)

    def _settle(self, version: Version) -> None:
        """The one place where versions and segments die."""
        record = version.record
        if self._is_held(version):
            return
        if version.state == "current":
            if record.terms.idle_ttl is not None and record.key:
                self._expiring[record.key] = version.last_used + record.terms.idle_ttl
            return
        del self.versions[record.id]
        if version.state != "pending":
            self.dropped.append(record)
        self._stop_building(version)
        for segment in record.segments:
            self._references[segment.id] -= 1
            if not self._references[segment.id]:
                del self._references[segment.id]
                self.used[segment.device] -= segment.size
                self.freed.append(segment)

    def _make_room(self, nbytes: int, draft: Version, keep: Sequence[Segment] = ()) -> None:
        shortfall = self.used[HOST] + nbytes - self.max_bytes
        if nbytes > 0 and shortfall > 0 and not self.evict(HOST, shortfall, draft, keep):
            raise OutOfSpaceError(
                f"{format_size(nbytes)} more is needed, with {format_size(self.used['cpu'])} of "
                f"{format_size(self.max_bytes)} in use; "
                "free some with 'shmtensor-ctl rm' or raise --max-bytes"
            )
