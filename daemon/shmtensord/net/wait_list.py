"""The requests whose handlers have yielded. No I/O, and the clock is passed in."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from shmtensor._wire.replies import Reply
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Steps
from shmtensord.state.model import Peer


@dataclass(eq=False, slots=True)
class Job:
    """A request that has yet to be answered."""

    request: Incoming
    op: str
    until: float  # when its `wait` runs out
    steps: Steps[Reply] | None = None  # its handler, once that has begun and if it is a generator
    topic: Hashable = None  # what wakes it early
    wake_at: float = math.inf
    seconds: float = 0  # that its handler has run for


class WaitList:
    """A job that is taken from the list is off it. If it must wait again, it is added again."""

    def __init__(self) -> None:
        self._by_peer: dict[str, dict[str, Job]] = {}  # by the peer's id, and then the request's
        self._by_topic: dict[Hashable, dict[Job, None]] = {}  # first come, first served
        self.changed: set[Hashable] = set()  # the topics whose jobs are to be resumed
        self.next_wake = math.inf  # may be too early, but never too late

    def add(self, job: Job, topic: Hashable, wake_at: float) -> None:
        request = job.request
        self.cancel(request.peer, request.id)  # an earlier request with the same id
        job.topic = topic
        job.wake_at = wake_at
        self._by_peer.setdefault(request.peer.id, {})[request.id] = job
        self._by_topic.setdefault(topic, {})[job] = None
        self.next_wake = min(self.next_wake, wake_at)

    def cancel(self, peer: Peer, request_id: str) -> None:
        """Close a request's handler, if it is waiting. The request gets no reply."""
        jobs = self._by_peer.get(peer.id)
        if jobs and request_id in jobs:
            job = jobs[request_id]
            self._take([job])
            assert job.steps
            job.steps.close()

    def disconnect(self, peer: Peer) -> None:
        for request_id in list(self._by_peer.get(peer.id, ())):
            self.cancel(peer, request_id)
        self._by_peer.pop(peer.id, None)

    def take_for(self, topic: Hashable) -> list[Job]:
        return self._take(list(self._by_topic.get(topic, ())))

    def take_due(self, now: float) -> list[Job]:
        if now < self.next_wake:
            return []
        everyone = [job for jobs in self._by_topic.values() for job in jobs]
        later = [job.wake_at for job in everyone if job.wake_at > now]
        self.next_wake = min(later, default=math.inf)
        return self._take([job for job in everyone if job.wake_at <= now])

    def _take(self, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            del self._by_peer[job.request.peer.id][job.request.id]
            del self._by_topic[job.topic][job]
            if not self._by_topic[job.topic]:
                del self._by_topic[job.topic]
        return jobs
