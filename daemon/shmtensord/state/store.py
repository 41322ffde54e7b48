"""Every change of the daemon's state. No I/O, and the clock, a monotonic one, is passed in.

    begin --> pending --commit--> current --delete, replace--> retired
                      \\-commit--> unnamed \\--replace--> kept --/

The rules:

1. A name has at most one current version, and its numbers only rise.
2. A name keeps as many of its previous versions as the current one's `keep` says. Any other
   version that is not current lives exactly as long as it has a lease, or a restart's grace. A
   queue with no lease, or a *part* of one that lives, is *loose* until a `review` drops it.
3. A segment lives exactly as long as a version refers to it, and counts once against each limit.
4. A lease belongs to one peer, and ends with it. A pending version's only lease is its
   publisher's, with the version's own id.
5. A method that raises has changed nothing.
6. What is evictable gives way to any limit, but only if that makes enough room.
7. A method's work does not grow with the number of versions that it leaves alone. The exception
   is `lose`, for the death of a keeper.
8. The wall clock decides nothing. `to_unix` gives its time, for reports.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf

from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import Summary
from shmtensor._wire.entry import State
from shmtensor._wire.limits import MAX_SEGMENTS
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
    VersionConflictError,
)
from shmtensord.state import access
from shmtensord.state.grace import DEFAULT_GRACE, LONGEST_IF_CURRENT
from shmtensord.state.history import History
from shmtensord.state.idle import Deadlines, Evictables
from shmtensord.state.limits import Limits
from shmtensord.state.model import (
    ActiveLease,
    Key,
    Peer,
    Record,
    Segment,
    Terms,
    Version,
    changed,
    require_kind,
)
from shmtensord.state.numbers import LastNumbers
from shmtensord.state.usage import FDS, VERSIONS, Accounts, Part, own_part, parts_of, segment_parts

# After a restart the store knows of no leases, until their holders reconnect. So each restored
# version counts as held for a *grace*.
_MOST_EXPIRED = 256  # at a time, so that requests are served in between


class RoomAfterGraceError(OutOfSpaceError):
    """There may be room in a moment, when the evictable entries that were restored can go."""


class Store:
    def __init__(
        self,
        limits: Limits,
        to_unix: Callable[[float], float] = float,
        grace: float = DEFAULT_GRACE,
    ) -> None:
        self._grace = grace
        self._grace_if_current = min(grace, LONGEST_IF_CURRENT)
        self.limits, self.to_unix = limits, to_unix
        self.accounts, self.numbers = Accounts(), LastNumbers()
        self.versions: dict[str, Version] = {}
        self.current: dict[Key, Version] = {}
        self.leases: dict[str, ActiveLease] = {}
        self.builders: dict[Key, Version] = {}  # the draft whose turn it is to build each name
        self._by_name: dict[str | None, dict[Version, None]] = {}  # of any owner, in any state
        self.history = History()
        self.parts: dict[str, dict[Version, None]] = {}  # by the id of their queue
        self.loose: dict[Version, None] = {}  # the longest unreviewed come first
        self._leases_of: dict[str, set[str]] = {}
        self._evictable, self._deadlines = Evictables(self.accounts.pinned), Deadlines()
        self._graces: dict[float, list[Version]] = {}  # by their length
        self._evictable_in_grace, self._restored_at = False, 0.0
        # What has happened lately. The store's owner does the I/O for each item, and removes it.
        self.ended: list[str] = []  # leases
        self.demoted: list[Version] = []  # to kept, or to retired
        self.dropped: list[Record] = []
        self.freed: list[Segment] = []
        self.changed: set[Key] = set()  # names that have a new version, or have lost their builder

    # Finding

    def find(self, key: Key, number: int | None = None, min_number: int | None = None) -> Version:
        version = self.current.get(key)
        if number is not None and not (version and version.record.number == number):
            version = self.history.by_number.get((key, number))
            if version is None:
                gone = 0 < number < self.next_number(key)
                why = "was retired, and no one holds it" if gone else "does not exist"
                raise NotFoundError(f"version {number} of {key.name!r} {why}")
        if version is None:
            raise NotFoundError(f"there is no entry named {key.name!r}")
        if min_number is not None and version.record.number < min_number:
            raise NotFoundError(
                f"{key.name!r} is at version {version.record.number}, not yet {min_number}"
            )
        return version

    def named(self, name: str) -> Iterable[Version]:
        """Of any owner, and in any state."""
        return self._by_name.get(name, ())

    def next_number(self, key: Key) -> int:
        current = self.current.get(key)
        return self.numbers.last(key, current.record.number if current else None) + 1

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
        record = Record(version_id, terms, peer, self.to_unix(now))
        self._check_new_lease(version_id)
        if terms.part_of is not None:
            queue = self.versions.get(terms.part_of)
            if not (queue and queue.state != "pending" and queue.record.owner == record.owner):
                raise NotFoundError(
                    "the queue is gone, as after a stop of the daemon; open it again"
                )
            require_kind(queue.record, "queue")
        self._check_may_replace(record)
        self._reserve(record, [], [own_part(record)])
        version = self._add_version(record, now)
        self._add_lease(ActiveLease(version_id, peer, version, now))
        if as_builder and record.key:
            self.builders[record.key] = version
        return version

    def add_segments(
        self, draft: Version, segments: Sequence[Segment], free_fds: float = inf
    ) -> None:
        """New segments reserve their quota. Those that the store has already are shared."""
        record = draft.record
        if len(record.segments) + len(segments) > MAX_SEGMENTS:
            raise InvalidRequestError(
                f"a version has at most {MAX_SEGMENTS} segments, and share() takes one "
                "per storage; use put(), which takes one for the whole tree"
            )
        self._reserve(record, [], segment_parts(segments, record.terms), free_fds)
        draft.record = changed(record, segments=(*record.segments, *segments))

    def reusable(self, draft: Version, base: Version, indexes: Sequence[int]) -> list[Segment]:
        """The segments of `base` with these indexes, if the draft may lie in them too.

        A reader gets a segment's fd, and with it every byte in the segment. If the draft has other
        readers than `base`, its publisher, who can read those bytes, must mean them to be seen.
        """
        new, old = draft.record.terms, base.record.terms
        on_host = all(segment.device == HOST for segment in base.record.segments)
        if new.writable or old.writable or (on_host and new.strategy != old.strategy):
            raise InvalidRequestError("only snapshots with the same strategy can share a segment")
        if not on_host:
            access.require_no_readers(new)
            if draft.record.owner != base.record.owner:
                raise InvalidRequestError("memory on a GPU is for one user; omit owner=")
        if not all(0 <= index < len(base.record.segments) for index in indexes):
            raise InvalidRequestError(f"the version has {len(base.record.segments)} segments")
        if len(draft.record.segments) + len(indexes) > MAX_SEGMENTS:
            raise InvalidRequestError(f"a version has at most {MAX_SEGMENTS} segments")
        return [base.record.segments[index] for index in indexes]

    def resize_last_segment(self, draft: Version, size: int) -> Segment:
        """For a publisher that learns its size as it goes."""
        record = draft.record
        if not record.segments or self.accounts.total.references[record.segments[-1].id] > 1:
            raise InvalidRequestError("only a version's own last segment can be resized")
        *others, old = record.segments
        new = changed(old, size=size)
        terms = record.terms
        self._reserve(record, segment_parts([old], terms), segment_parts([new], terms))
        draft.record = changed(record, segments=(*others, new))
        return new

    def finish(
        self,
        draft: Version,
        manifest: bytes,
        summary: Summary,
        now: float,
        reused: Sequence[Segment] = (),
    ) -> Record:
        """Give a draft its last record, and room for that. It must then be committed or aborted.

        Between the two steps, the store's owner writes the record down.
        """
        old = draft.record
        self._check_may_replace(old)
        own, given_up, taken = old.segments, [own_part(old)], [*reused]
        if not reused and self.limits.should_park(old, self.accounts.total[FDS]):
            given_up += segment_parts(own, old.terms)
            taken += (own := (changed(own[0], parked=True),))
        record = changed(
            old,
            terms=self._with_keep(old),
            number=self.next_number(old.key) if old.key else 1,
            created=self.to_unix(now),
            published=now,
            segments=(*own, *reused),
            manifest=manifest,
            **summary._asdict(),
        )
        self._reserve(old, given_up, [own_part(record), *segment_parts(taken, old.terms)])
        draft.record, draft.last_used = record, now
        return record

    def commit(self, draft: Version) -> None:
        """The publisher's lease goes on, as an ordinary one."""
        self._stop_building(draft)
        if key := draft.record.key:
            self.numbers.raise_to(key, draft.record.number)
            self._make_current(key, draft)
        else:
            self._set_state(draft, "unnamed")
        self._settle(draft)

    def finish_many(self, draft: Version, records: Sequence[Record]) -> list[Version]:
        """As `finish`, for new versions that lie in the draft's segments. The draft ends.

        Each must then be committed, or all aborted. None has a lease.
        """
        old, now, finished = draft.record, records[0].published or 0, []
        open_segments, parked = self.accounts.total[FDS], {}
        for record in records:
            self._check_new_id(record.id)
            self._check_may_replace(record)
            for segment in record.segments[:1]:
                if segment.id not in parked:
                    parked[segment.id] = self.limits.should_park(record, open_segments)
                if parked[segment.id]:
                    record = changed(record, segments=(changed(segment, parked=True),))
            if (terms := self._with_keep(record)) is not record.terms:
                record = changed(record, terms=terms)
            finished.append(record)
        taken = [part for record in finished for part in parts_of(record)]
        self._reserve(old, parts_of(old), taken, batch=finished)
        draft.record = changed(old, segments=())
        self.accounts.exchange([], parts_of(draft.record))
        self.release(old.creator, old.id, now)
        return [self._add_version(record, now) for record in finished]

    def grow(self, cache: Version, size: int) -> None:
        """A cache's one segment counts for more as it fills."""
        record, (old,) = cache.record, cache.record.segments
        new = changed(old, size=max(size, old.size))
        self._reserve(
            record, segment_parts([old], record.terms), segment_parts([new], record.terms)
        )
        self.accounts.change_state(record, cache.state, None)
        cache.record = changed(record, segments=(new,))
        self.accounts.change_state(cache.record, None, cache.state)

    def review(self, version: Version, *, is_needed: bool) -> None:
        if is_needed:
            self.loose[version] = self.loose.pop(version)
        else:
            self._drop(version)

    def abort(self, unleased: Version) -> None:
        self._settle(unleased)

    def restore(self, record: Record, now: float, *, current: bool = True) -> None:
        """Take back a version of an earlier store, older ones first. Its holders come later.

        A kept version comes back as `current` too, and is kept again when the next replaces it.
        """
        key = record.key
        if (record.published or 0) > now:  # it is from before a reboot
            record = changed(record, published=0)
        self.accounts.exchange([], parts_of(record))
        version = self._add_version(record, now)
        version.in_grace, self._restored_at = True, now
        grace = self._grace_if_current if key and current else self._grace
        self._graces.setdefault(grace, []).append(version)
        if key:
            self.numbers.raise_to(key, record.number)
        if key and current:
            self._make_current(key, version)
            self._evictable_in_grace |= record.terms.evictable
        else:
            self._set_state(version, "retired" if key else "unnamed")

    def end_grace(self, served: float, now: float) -> None:
        """Stop waiting for the holders of restored versions, if they have had time enough.

        `served` is for how many seconds the daemon has been able to answer them.
        """
        for grace in [grace for grace in self._graces if grace <= served]:
            self._evictable_in_grace = False
            versions = self._graces.pop(grace)
            # Entries that have been used since the restart join the end of the eviction queues, in
            # that order. Of the rest we know only when each was published.
            used = [version for version in versions if version.last_used > self._restored_at]
            unused = [version for version in versions if version.last_used <= self._restored_at]
            used.sort(key=lambda version: version.last_used)
            unused.sort(key=lambda version: version.record.published or 0, reverse=True)
            for version in unused:
                version.in_grace, version.last_used = False, max(version.last_used, now - served)
                self._settle(version, as_oldest=True)
            for version in used:
                version.in_grace = False
                self._settle(version)

    @property
    def awaits_holders(self) -> bool:
        """Whether clients of the entries that were restored may have yet to connect again."""
        return self._grace_if_current in self._graces

    def delete(self, key: Key) -> Version:
        version = self.find(key)
        del self.current[key]
        self._demote(version, "retired")
        self._keep_only(key, 0)
        self.history.note_deleted(key)
        return version

    def expire(self, now: float) -> list[Version]:
        """Delete entries that have had no lease for their `idle_ttl`. Call it until none is."""
        due = self._deadlines.due(now, _MOST_EXPIRED)
        return [self.delete(key) for version in due if (key := version.record.key)]

    def evict(self, resource: str, amount: int, draft: Record | None = None) -> bool:
        """Free this much, least recently used first; or, if that cannot be done, nothing."""
        return not self._evict({resource: amount}, draft)

    def _evict(self, shortfalls: Mapping[str, float], draft: Record | None) -> str | None:
        """As `evict`, for several resources at once. Returns one that stays short, if any does."""
        total, pinned, needed = self.accounts.total, self.accounts.pinned, None
        if draft and draft.key and draft.terms.if_version is not None:
            needed = self.current.get(draft.key)
        spared = parts_of(needed.record) if needed and needed in self._evictable else []
        goals = {resource: total[resource] - amount for resource, amount in shortfalls.items()}
        pinned.add(spared)
        short = next((resource for resource in goals if pinned[resource] > goals[resource]), None)
        pinned.remove(spared)
        for resource, goal in () if short else goals.items():
            while total[resource] > goal:
                self._remove(self._evictable.oldest(resource, but=needed))
        return short

    def lose(self, device: str, now: float) -> list[ActiveLease]:
        """A device's memory is gone, and so is every version that used it. Returns their leases."""
        lost = [
            v for v in self.versions.values() if device in (s.device for s in v.record.segments)
        ]
        leases = [lease for version in lost for lease in version.leases.values()]
        for lease in leases:
            self.release(lease.peer, lease.id, now)
        for version in lost:
            self._remove(version)
        return leases

    # Leasing

    def acquire(
        self, peer: Peer, lease_id: str, version: Version, now: float, *, transfer: bool = False
    ) -> None:
        self._check_new_lease(lease_id, version)
        self._wake(version)
        self._add_lease(ActiveLease(lease_id, peer, version, now, transfer))
        version.last_used = now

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

    def _check_may_replace(self, record: Record) -> None:
        wanted, key = record.terms.if_version, record.key
        if key in self.current:
            require_kind(self.current[key].record, record.terms.kind)
        found = self.current[key].record.number if key in self.current else 0
        if wanted is not None and wanted != found:
            state = f"it is at version {found}" if found else "it does not exist"
            raise VersionConflictError(
                f"cannot publish {record.terms.name!r} with if_version={wanted}: {state}"
            )

    def _reserve(
        self,
        draft: Record,
        old: Sequence[Part],
        new: Sequence[Part],
        free_fds: float = inf,
        batch: Sequence[Record] = (),
    ) -> None:
        """Count a draft's `new` parts in place of its `old` ones, evicting what is in the way."""
        total = self.accounts.total
        before, limits = total.amounts.copy(), self.limits.by_resource(total[FDS] + free_fds)
        # The parts are counted first, so that no eviction frees a segment that the draft shares.
        self.accounts.exchange(old, new)
        over = {
            resource: total[resource] - limit
            for resource, limit in limits.items()
            if total.amounts.get(resource, 0) > limit and total[resource] > before.get(resource, 0)
        }
        if VERSIONS in over:  # a full daemon still lets an entry be replaced
            added = sum(not self._displaces_one(record) for record in batch or [draft])
            if excess := min(over.pop(VERSIONS), added):
                over[VERSIONS] = excess
        if over and (short := self._evict(over, draft)):
            used = before.get(short, 0)
            refusal = self.limits.refusal(short, used, total[short] - used)
            self.accounts.exchange(new, old)
            raise (RoomAfterGraceError if self._evictable_in_grace else OutOfSpaceError)(refusal)

    def _with_keep(self, draft: Record) -> Terms:
        """A draft that does not say how many versions to keep goes by the one that it replaces."""
        old = self.current.get(draft.key) if draft.key and draft.terms.keep is None else None
        inherited = old and old.record.terms.keep
        return changed(draft.terms, keep=inherited) if inherited else draft.terms

    def _displaces_one(self, draft: Record) -> bool:
        if not (draft.key and draft.key in self.current):
            return False
        return len(self.history.kept(draft.key)) >= (self._with_keep(draft).keep or 0)

    def _add_version(self, record: Record, now: float) -> Version:
        version = self.versions[record.id] = Version(record, "pending", now)
        self._by_name.setdefault(record.terms.name, {})[version] = None
        self.accounts.change_state(record, None, "pending")
        if queue := record.terms.part_of:
            self.parts.setdefault(queue, {})[version] = None
        return version

    def _add_lease(self, lease: ActiveLease) -> None:
        self.leases[lease.id] = lease.version.leases[lease.id] = lease
        self._leases_of.setdefault(lease.peer.id, set()).add(lease.id)

    def _set_state(self, version: Version, state: State) -> None:
        self.accounts.change_state(version.record, version.state, state)
        version.state = state
        if state in ("kept", "retired") and (key := version.record.key):
            self.history.file(key, version)

    def _make_current(self, key: Key, version: Version) -> None:
        keep = version.record.terms.keep or 0
        if old := self.current.get(key):
            self.history.note_replaced(key, old)
            self._demote(old, "kept" if keep else "retired")
            self._keep_only(key, keep)
        self._set_state(version, "current")
        self.current[key] = version
        self.changed.add(key)

    def _demote(self, version: Version, state: State) -> None:
        self._wake(version)
        self._set_state(version, state)
        self.demoted.append(version)
        self._settle(version)

    def _keep_only(self, key: Key, count: int) -> None:
        while len(kept := self.history.kept(key)) > count:
            self._demote(next(iter(kept)), "retired")

    def _remove(self, version: Version) -> None:
        """Let it last only as long as it is held."""
        if version.state == "kept":
            self._demote(version, "retired")
        elif version.state == "current" and version.record.key:
            self.delete(version.record.key)

    def _stop_building(self, version: Version) -> None:
        if (key := version.record.key) and self.builders.get(key) is version:
            del self.builders[key]
            self.changed.add(key)

    def _wake(self, version: Version) -> None:
        """It is no longer an idle entry, if it was one."""
        self._evictable.discard(version)
        self._deadlines.discard(version)
        self.loose.pop(version, None)

    def _settle(self, version: Version, *, as_oldest: bool = False) -> None:
        """The one place where entries become idle, and where a version's end is decided."""
        record = version.record
        if version.leases or version.in_grace:
            return
        if version.state in ("current", "kept"):
            if record.terms.idle_ttl is not None and version.state == "current":
                self._deadlines.add(version, version.last_used + record.terms.idle_ttl)
            if record.terms.evictable:
                self._evictable.add(version, as_oldest=as_oldest)
        elif version.state != "pending" and (
            record.terms.kind == "queue" or record.terms.part_of in self.versions
        ):
            self.loose[version] = None
        else:
            self._drop(version)

    def _drop(self, version: Version) -> None:
        record = version.record
        del self.versions[record.id], self._by_name[record.terms.name][version]
        if not self._by_name[record.terms.name]:
            del self._by_name[record.terms.name]
        if version.state == "retired" and record.key:
            self.history.forget(record.key, version)
        if version.state != "pending":
            self.dropped.append(record)
        self._stop_building(version)
        self.accounts.change_state(record, version.state, None)
        self.accounts.exchange(parts_of(record), [])
        references = self.accounts.total.references
        self.freed += {s.id: s for s in record.segments if s.id not in references}.values()
        self.loose.pop(version, None)
        if queue := record.terms.part_of:
            del self.parts[queue][version]
            if not self.parts[queue]:
                del self.parts[queue]
        for part in [*self.parts.get(record.id, ())]:
            self._settle(part)
