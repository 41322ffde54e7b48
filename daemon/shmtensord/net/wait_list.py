"""Requests that cannot be granted yet. No I/O, and the clock is passed in."""

import math
from dataclasses import dataclass

from shmtensord.net.request import Incoming, Steps
from shmtensord.state.model import Key, Peer


@dataclass(eq=False)
class Job:
    """A request that has yet to be answered."""

    request: Incoming
    op: str
    frame: bytes
    until: float  # when its `wait` runs out
    key: Key | None = None  # the name whose change wakes it
    wake_at: float = math.inf
    steps: Steps | None = None  # the rest of its work, once it has begun
    seconds: float = 0  # that its earlier steps took


class WaitList:
    def __init__(self) -> None:
        self._by_peer: dict[str, dict[str, Job]] = {}
        self._by_key: dict[Key | None, dict[Job, None]] = {}  # first come, first served
        self.next_wake = math.inf  # may be too early, but never too late

    def add(self, job: Job, key: Key | None, wake_at: float) -> None:
        self.cancel(job.request.peer, job.request.id)
        job.key, job.wake_at = key, wake_at
        self._by_peer.setdefault(job.request.peer.id, {})[job.request.id] = job
        self._by_key.setdefault(key, {})[job] = None
        self.next_wake = min(self.next_wake, wake_at)

    def cancel(self, peer: Peer, request_id: str) -> None:
        if job := self._by_peer.get(peer.id, {}).pop(request_id, None):
            del self._by_key[job.key][job]
            if not self._by_key[job.key]:
                del self._by_key[job.key]

    def disconnect(self, peer: Peer) -> None:
        self._take(list(self._by_peer.get(peer.id, {}).values()))
        self._by_peer.pop(peer.id, None)

    def take_for(self, key: Key) -> list[Job]:
        return self._take(list(self._by_key.get(key, ())))

    def take_due(self, now: float) -> list[Job]:
        if now < self.next_wake:
            return []
        everyone = [job for jobs in self._by_key.values() for job in jobs]
        self.next_wake = min((j.wake_at for j in everyone if j.wake_at > now), default=math.inf)
        return self._take([job for job in everyone if job.wake_at <= now])

    def _take(self, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            self.cancel(job.request.peer, job.request.id)
        return jobs
