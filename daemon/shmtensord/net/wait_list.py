"""Requests that cannot be granted yet. No I/O, and the clock is passed in."""

import math
from dataclasses import dataclass

from shmtensord.net.request import Request
from shmtensord.state.model import Key, Peer


@dataclass(eq=False)
class Waiter:
    request: Request
    until: float  # when its `wait` runs out
    key: Key | None = None  # the name whose change wakes it
    wake_at: float = math.inf


class Waiting:
    def __init__(self) -> None:
        self._by_peer: dict[str, dict[str, Waiter]] = {}
        self._by_key: dict[Key | None, dict[Waiter, None]] = {}  # first come, first served
        self.next_wake = math.inf  # may be too early, but never too late

    def add(self, waiter: Waiter, key: Key | None, wake_at: float) -> None:
        self.cancel(waiter.request.peer, waiter.request.id)
        waiter.key, waiter.wake_at = key, wake_at
        self._by_peer.setdefault(waiter.request.peer.id, {})[waiter.request.id] = waiter
        self._by_key.setdefault(key, {})[waiter] = None
        self.next_wake = min(self.next_wake, wake_at)

    def cancel(self, peer: Peer, request_id: str) -> None:
        if waiter := self._by_peer.get(peer.id, {}).pop(request_id, None):
            del self._by_key[waiter.key][waiter]
            if not self._by_key[waiter.key]:
                del self._by_key[waiter.key]

    def disconnect(self, peer: Peer) -> None:
        self._take(list(self._by_peer.get(peer.id, {}).values()))
        self._by_peer.pop(peer.id, None)

    def take_for(self, key: Key) -> list[Waiter]:
        return self._take(list(self._by_key.get(key, ())))

    def take_due(self, now: float) -> list[Waiter]:
        if now < self.next_wake:
            return []
        everyone = [waiter for waiters in self._by_key.values() for waiter in waiters]
        self.next_wake = min((w.wake_at for w in everyone if w.wake_at > now), default=math.inf)
        return self._take([waiter for waiter in everyone if waiter.wake_at <= now])

    def _take(self, waiters: list[Waiter]) -> list[Waiter]:
        for waiter in waiters:
            self.cancel(waiter.request.peer, waiter.request.id)
        return waiters
