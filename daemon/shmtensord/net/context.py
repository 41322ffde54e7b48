"""All that the handlers work with."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shmtensor._wire.entry import Stats
from shmtensor._wire.limits import Strategy
from shmtensor._wire.replies import Segments
from shmtensord.backends.registry import Backends
from shmtensord.net.peers import Peers
from shmtensord.net.request import Incoming
from shmtensord.net.router import Router
from shmtensord.net.wait_list import WaitList
from shmtensord.recovery.journal import Journal
from shmtensord.state import origins, reports
from shmtensord.state.followers import Followers
from shmtensord.state.model import Record, Segment, Version
from shmtensord.state.store import Store


@dataclass
class Context:
    """The parts of the daemon, and the few steps that join the store to the I/O around it."""

    store: Store
    backends: Backends
    journal: Journal
    peers: Peers
    router: Router
    default_strategy: Strategy
    stop: Callable[[], None]
    restart: Callable[[], None]
    followers: Followers = field(default_factory=Followers)
    waiting: WaitList = field(default_factory=WaitList)
    ready: bool = False  # true once the checkpoints in the configuration are loaded

    def __post_init__(self) -> None:
        for version in self.store.versions.values():  # a crash may have come before their marks
            self.remember_fingerprint(version.record)

    def remember_fingerprint(self, record: Record) -> None:
        """Note for good that the record's name has had its fingerprint."""
        numbers = self.store.numbers
        mark = origins.mark_of(record)
        if mark and mark not in numbers:
            number = numbers.last(mark) + 1
            self.journal._numbers.catch_up(mark, number)
            numbers.raise_to(mark, number)  # even if the file cannot be written just now

    def stats(self) -> Stats:
        return reports.stats(self.store, os.getpid(), len(self.peers.by_id), self.ready)

    def hand_over(self, request: Incoming, segments: Sequence[Segment], reply: Segments) -> None:
        """Send the client the fds of those segments that have one, and describe all in `reply`."""
        # The handles must outlive the sending, since that of a parked segment closes as it dies.
        handles = [self.backends.of(segment).handle(segment) for segment in segments]
        fds = [handle.fd for handle in handles if handle]
        request.side.send_handles(request.id, fds)
        reply.handles = len(fds)
        reply.sizes = tuple([segment.size for segment in segments])
        reply.devices = tuple([segment.device for segment in segments])

    def add_segments(self, draft: Version, segments: Sequence[Segment]) -> None:
        """As the store's `add_segments`. The new ones may need the fds of those that it evicts."""
        self.store.add_segments(draft, segments, self.peers.fds_for_segments())
        self.apply_changes()

    def evict(self, resource: str, amount: int, draft: Record | None = None) -> bool:
        """As the store's `room.evict`, for a caller that needs the room at once."""
        done = self.store.room.evict(resource, amount, draft)
        self.apply_changes()
        return done

    def apply_changes(self) -> None:
        """Do the I/O for all that has happened in the store. Nothing else reads its `changes`.

        Records go before segments, so that no crash leaves a record of a segment that is gone.
        A handler may call this: waiting requests are only marked here, and the loop resumes them.
        """
        changes = self.store.changes
        while changes.dropped:
            self.journal.remove(changes.dropped.pop())
        while changes.demoted:
            self.journal.demote(changes.demoted.pop())
        while changes.ended_leases:
            self.backends.release(changes.ended_leases.pop())
        while changes.freed:
            segment = changes.freed.pop()
            self.journal.fd_store.discard(segment)
            self.backends.of(segment).free(segment)
        while changes.topics:
            self.waiting.changed.add(changes.topics.pop())
