"""Room for a segment's pages. Only the publisher sees its limits, and only the daemon evicts."""

import time
from collections.abc import Callable

from shmtensor._os.headroom import Shortage
from shmtensor._session.holds import Hold
from shmtensor._units import MIB
from shmtensor._wire.commands import MakeRoom
from shmtensor.errors import OutOfSpaceError

# An eviction frees nothing if some process still maps the memory. So we give up after a few, and
# do not empty the whole cache in vain.
_MOST_EVICTIONS = 3
_FREEING_SECONDS = 1.0  # the daemon and its fd store close the segments in their own time
_EXTRA = 4 * MIB  # the kernel counts free memory in batches, so freeing a little might not show


def require_room(shortage: Callable[[], Shortage | None], draft: Hold | None) -> None:
    """Return once there is no shortage. Evictable entries give way, if that can make up for it."""
    short = shortage()
    evictions = 0
    while short:
        if not draft or evictions == _MOST_EVICTIONS or not _evict(draft, short):
            raise OutOfSpaceError(short.message)
        evictions += 1
        deadline = time.monotonic() + _FREEING_SECONDS
        short = shortage()
        while short and time.monotonic() < deadline:
            time.sleep(0.002)
            short = shortage()


def _evict(draft: Hold, short: Shortage) -> bool:
    """Ask the daemon to free what is missing, and a little more if it can. True if it did."""
    is_exact = short.where in ("tmpfs", "disk")
    sizes = [short.nbytes] if is_exact else [short.nbytes + _EXTRA, short.nbytes]
    return any(
        draft.connection.call(MakeRoom(draft.id, short.where, size)).reply.made for size in sizes
    )
