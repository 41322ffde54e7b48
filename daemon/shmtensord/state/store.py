"""The store, and the steps by which a version is published: begin, add segments, finish, commit."""

from collections.abc import Callable, Sequence
from math import inf

from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import Summary
from shmtensor._wire.limits import DEFAULT_GRACE, MAX_SEGMENTS
from shmtensor.errors import InvalidRequestError, NotFoundError, VersionConflictError
from shmtensord.state import access
from shmtensord.state.grace import Grace
from shmtensord.state.limits import Limits
from shmtensord.state.locks import Locks
from shmtensord.state.model import (
    ActiveLease,
    Peer,
    Record,
    Segment,
    Terms,
    Version,
    changed,
    require_kind,
)
from shmtensord.state.origins import origin_of
from shmtensord.state.room import Room
from shmtensord.state.usage import FDS, own_part, parts_of, segment_parts
from shmtensord.state.versions import VersionTable


class Store(VersionTable):
    """The table of versions, with the ways to add to it.

    Each step reserves room for what it adds, so `commit` cannot fail. `to_unix` turns a monotonic
    time into the wall clock's, and `grace` is in seconds.
    """

    def __init__(
        self,
        limits: Limits,
        to_unix: Callable[[float], float] = float,
        grace: float = DEFAULT_GRACE,
    ) -> None:
        super().__init__(limits)
        self.to_unix = to_unix
        self.room = Room(self)
        self.grace = Grace(self, grace)
        self.locks = Locks(self.changes, limits.max_leases)

    def begin(
        self,
        peer: Peer,
        version_id: str,
        terms: Terms,
        now: float,
        *,
        as_builder: bool = False,
        segments: tuple[Segment, ...] = (),
        free_fds: float = inf,
    ) -> Version:
        """Add a draft, leased to its publisher. With `as_builder`, other builders wait for it.

        It may have `segments` from the start, which count as in `add_segments`.
        """
        record = Record(version_id, terms, peer, self.to_unix(now), segments=segments)
        self._check_new_lease(version_id)
        if terms.part_of is not None:
            queue = self.versions.get(terms.part_of)
            if not (queue and queue.state != "pending" and queue.record.owner == record.owner):
                raise NotFoundError(
                    "the stream or the queue is gone, as after a stop of the daemon; open it again"
                )
            if queue.record.terms.kind != "stream":
                require_kind(queue.record, "queue")
        self.check_may_replace(record)
        self.room.reserve(record, [], parts_of(record), free_fds)
        version = self.add_version(record, now)
        self._add_lease(ActiveLease(version_id, peer, version, now))
        if terms.origin == "built" and record.key:
            version.began_at = self.next_number(record.key)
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
        self.room.reserve(record, [], segment_parts(segments, record.terms), free_fds)
        draft.record = changed(record, segments=(*record.segments, *segments))

    def reusable(self, draft: Version, base: Version, indexes: Sequence[int]) -> list[Segment]:
        """The segments of `base` with these indexes, if the draft may lie in them too.

        A reader gets a segment's fd, and with it every byte in the segment. If the draft has other
        readers than `base`, its publisher, who can read those bytes, must mean them to be seen.
        """
        new = draft.record.terms
        old = base.record.terms
        on_host = all(segment.device == HOST for segment in base.record.segments)
        if new.writable or old.writable or (on_host and new.strategy != old.strategy):
            raise InvalidRequestError("only snapshots with the same strategy can share a segment")
        if not on_host:
            access.require_no_readers(new)
            if draft.record.owner != base.record.owner:
                raise InvalidRequestError("memory on a GPU is for one user; omit owner=")
            kind = base.record.gpu_strategy
            if new.strategy == "disk" or new.gpu_strategy not in (None, kind):
                raise InvalidRequestError(
                    f"that version is in {kind} memory, and cannot become "
                    f"{new.gpu_strategy or new.strategy} without a copy; "
                    "make one with put(name, get(source), strategy=..., device=...)"
                )
        if not all(0 <= index < len(base.record.segments) for index in indexes):
            raise InvalidRequestError(f"the version has {len(base.record.segments)} segments")
        if len(draft.record.segments) + len(indexes) > MAX_SEGMENTS:
            raise InvalidRequestError(f"a version has at most {MAX_SEGMENTS} segments")
        return [base.record.segments[index] for index in indexes]

    def resize_segment(self, draft: Version, index: int, size: int) -> Segment:
        """For a publisher that learns its size as it goes."""
        record = draft.record
        segments = list(record.segments)
        if not segments or self.accounts.total.references[segments[index].id] > 1:
            raise InvalidRequestError("only a version's own segment can be resized")
        old = segments[index]
        new = changed(old, size=size)
        segments[index] = new
        terms = record.terms
        self.room.reserve(record, segment_parts([old], terms), segment_parts([new], terms))
        draft.record = changed(record, segments=tuple(segments))
        return new

    def finish(
        self,
        draft: Version,
        manifest: bytes,
        summary: Summary,
        now: float,
        reused: Sequence[Segment] = (),
        stamps: bytes = b"",
    ) -> Record:
        """Give a draft its last record, and room for that. It must then be committed or aborted.

        Between the two steps, the store's owner writes the record down.
        """
        old = draft.record
        self.check_may_replace(old)
        if self.is_overtaken(draft):
            raise VersionConflictError(f"{old.terms.name!r} was deployed during this build")
        terms = self.final_terms(old)
        own = old.segments
        given_up = [own_part(old)]
        taken = list(reused)
        if not reused and self.limits.should_park(old, self.accounts.total[FDS]):
            given_up += segment_parts(own, old.terms)
            own = (changed(own[0], parked=True),)
            taken += own
        record = changed(
            old,
            terms=changed(terms, stamps=stamps) if stamps else terms,
            number=self.next_number(old.key) if old.key else 1,
            created=self.to_unix(now),
            published=now,
            segments=(*own, *reused),
            manifest=manifest,
            nbytes=summary.nbytes,
            num_tensors=summary.num_tensors,
        )
        self.room.reserve(old, given_up, [own_part(record), *segment_parts(taken, old.terms)])
        draft.record = record
        draft.last_used = now
        return record

    def is_overtaken(self, draft: Version) -> bool:
        """Whether this is a build, and its name has been deployed to since it began."""
        key = draft.record.key
        current = self.current.get(key) if key and draft.began_at else None
        if current is None or current.record.number < draft.began_at:
            return False
        return origin_of(current.record.terms) == "deployed"

    def commit(self, draft: Version) -> None:
        """Publish a finished version. Its publisher's lease goes on, as an ordinary one."""
        self._stop_building(draft)
        key = draft.record.key
        if key:
            self.numbers.raise_to(key, draft.record.number)
            self.make_current(key, draft)
        else:
            self.set_state(draft, "unnamed")
        self.settle(draft)

    def finish_many(self, draft: Version, records: Sequence[Record]) -> list[Version]:
        """As `finish`, for new versions that lie in the draft's segments. The draft ends.

        Each must then be committed, or all aborted. None has a lease.
        """
        old = draft.record
        now = records[0].published or 0
        open_segments = self.accounts.total[FDS]
        parked: dict[str, bool] = {}  # decided once for each segment, since members share them
        finished = []
        for record in records:
            self._check_new_id(record.id)
            self.check_may_replace(record)
            for segment in record.segments[:1]:
                if segment.id not in parked:
                    parked[segment.id] = self.limits.should_park(record, open_segments)
                if parked[segment.id]:
                    record = changed(record, segments=(changed(segment, parked=True),))
            terms = self.final_terms(record)
            if terms is not record.terms:
                record = changed(record, terms=terms)
            finished.append(record)
        taken = [part for record in finished for part in parts_of(record)]
        self.room.reserve(old, parts_of(old), taken, batch=finished)
        # The draft's parts have gone to the batch. It needs one of its own to give up as it ends.
        draft.record = changed(old, segments=())
        self.accounts.exchange([], parts_of(draft.record))
        self.release(old.creator, old.id, now)
        return [self.add_version(record, now) for record in finished]

    def resize_cache(self, cache: Version, size: int) -> None:
        """A cache's one segment counts for as much as the cache may use."""
        record = cache.record
        (old,) = record.segments
        new = changed(old, size=size)
        self.room.reserve(
            record, segment_parts([old], record.terms), segment_parts([new], record.terms)
        )
        self.accounts.change_state(record, cache.state, None)
        cache.record = changed(record, segments=(new,))
        self.accounts.change_state(cache.record, None, cache.state)

    def abort(self, finished: Version, now: float) -> None:
        """Drop a version that was finished, in place of its commit."""
        lease = finished.leases.get(finished.record.id)
        if lease:
            self.release(lease.peer, lease.id, now)
        else:  # it is one of a batch
            self.settle(finished)

    def check_may_replace(self, record: Record) -> None:
        """Raise if the name's current version is of another kind, or is not `if_version`."""
        wanted = record.terms.if_version
        key = record.key
        if key in self.current:
            require_kind(self.current[key].record, record.terms.kind)
        elif key and self.history.kept(key):
            require_kind(self.newest(key).record, record.terms.kind)
        found = self.current[key].record.number if key in self.current else 0
        if wanted is not None and wanted != found:
            state = f"it is at version {found}" if found else "it does not exist"
            raise VersionConflictError(
                f"cannot publish {record.terms.name!r} with if_version={wanted}: {state}"
            )
