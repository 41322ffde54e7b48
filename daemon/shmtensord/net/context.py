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
from shmtensord.recovery.journal import Journal
from shmtensord.state import reports
from shmtensord.state.followers import Followers
from shmtensord.state.model import Record, Segment
from shmtensord.state.store import Store


@dataclass
class Context:
    store: Store
    backends: Backends
    journal: Journal
    peers: Peers
    router: Router
    default_strategy: Strategy
    stop: Callable[[], None]
    restart: Callable[[], None]
    followers: Followers = field(default_factory=Followers)
    ready: bool = False  # true once the checkpoints in the configuration are loaded

    def stats(self) -> Stats:
        return reports.stats(self.store, os.getpid(), len(self.peers.by_id), self.ready)

    def hand_over(self, request: Incoming, segments: Sequence[Segment], reply: Segments) -> None:
        """Send the client the fds of those segments that have one, and describe all in `reply`."""
        handles = [handle for each in segments if (handle := self.backends.of(each).handle(each))]
        request.side.send_handles(request.id, [handle.fd for handle in handles])
        reply.handles = len(handles)
        reply.sizes = tuple([segment.size for segment in segments])
        reply.devices = tuple([segment.device for segment in segments])

    def evict(self, resource: str, amount: int, draft: Record | None = None) -> bool:
        """As the store's `evict`, for a caller that needs the room at once."""
        done = self.store.evict(resource, amount, draft)
        self.free_what_ended()
        return done

    def free_what_ended(self) -> None:
        """The store does no I/O, and only lists what has ended. This acts on those lists."""
        store = self.store
        if store.demoted or store.dropped:
            self.journal.update_records()
        while store.ended:
            self.backends.release(store.ended.pop())
        while store.freed:
            segment = store.freed.pop()
            self.journal.fd_store.discard(segment)
            self.backends.of(segment).free(segment)
