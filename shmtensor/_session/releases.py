"""The queue between the finalizers that end leases and the thread that tells the daemon."""

import itertools
import os
from collections import deque
from collections.abc import Iterator
from functools import partial

from shmtensor._os.finalizer import Finalized, Step


class Releases(Finalized):
    """Takes no lock and makes no request: a finalizer can run anywhere, even inside a call."""

    def __init__(self) -> None:
        self.ids: deque[str] = deque()
        self.bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._ring: list[Step] = [partial(os.eventfd_write, self.bell, 1)]
        self._on_end = self._ring.copy()
        # In a cycle this may be finalized before a lease, which must then not ring a stale fd.
        self.finalize_with([self._ring.clear, self._on_end.clear, partial(os.close, self.bell)])

    def steps(self, lease_id: str) -> Iterator[Step]:
        """What ends a lease. Whoever keeps the steps must keep this object too."""
        return itertools.chain([partial(self.ids.append, lease_id)], self._on_end)

    def mute(self, muted: bool) -> None:
        """Leases then end without ringing. Look at `ids` after unmuting, not before."""
        self._on_end[:] = () if muted else self._ring

    def add(self, lease_id: str) -> None:
        self.ids.append(lease_id)
        self.ring()

    def ring(self) -> None:
        for step in self._ring:
            step()

    def abandon(self) -> None:
        """In a forked child, the leases that were inherited are still the parent's."""
        self.finalize()
