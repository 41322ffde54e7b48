"""The queue between the finalizers that end leases and the thread that tells the daemon."""

import itertools
import os
from collections import deque
from collections.abc import Iterator
from functools import partial

from shmtensor._os.finalizer import Finalized, Step
from shmtensor._os.handles import out_of_fds


class Releases(Finalized):
    """The ids of ended leases, and a bell (an eventfd) that wakes the channel's thread.

    Adding an id takes no lock and makes no request, because the garbage collector can end a lease
    at any moment, even in a thread that is in the middle of a request.
    """

    def __init__(self) -> None:
        self.ids: deque[str] = deque()
        try:
            self.bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        except OSError:
            raise out_of_fds("this process") from None
        self._ring: list[Step] = [partial(os.eventfd_write, self.bell, 1)]
        self._on_end = self._ring.copy()
        # The garbage collector may finalize this object before a lease that refers to it. The
        # lists are emptied first, so that the lease does not write to a closed or reused fd.
        self.finalize_with([self._ring.clear, self._on_end.clear, partial(os.close, self.bell)])

    def steps(self, lease_id: str) -> Iterator[Step]:
        """The steps that end a lease, for its finalizer. The lease must keep this object alive."""
        return itertools.chain([partial(self.ids.append, lease_id)], self._on_end)

    def mute(self, muted: bool) -> None:
        """While muted, a lease that ends only adds its id, and does not ring the bell.

        Check `ids` after unmuting. Checked before, it could miss a lease that ends in between.
        """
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
