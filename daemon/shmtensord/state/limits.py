"""The limits on what versions take, and what a publisher is told at each."""

from dataclasses import dataclass
from math import inf

from shmtensor._tree.devices import HOST
from shmtensor._units import KIB, MIB, format_size
from shmtensord.state.model import Record
from shmtensord.state.usage import DISK, FDS, STORED, VERSIONS

# There are far fewer fds, and places in the fd store, than `max_entries`. So once half of them are
# taken, the rest are saved for large segments: a small one is *parked* in a file that stays closed.
# That costs a copy in the daemon's loop, and an `open` for each reader, so the first few never are.
_NEVER_PARKED = 512
_LARGEST_PARKED = 256 * KIB
_LARGEST_PARKED_OF_A_BATCH = 16 * MIB

_FEWER_SEGMENTS = (
    "delete entries, publish with evictable=True, or put() many tensors as one entry, which "
    "takes one segment where share() takes one per storage"
)


@dataclass(frozen=True)
class Limits:
    """The settings' limits, and the number of fds that the service manager will hold for us."""

    max_bytes: int
    max_entries: float = inf
    max_leases: float = inf
    fd_store_capacity: float = inf
    max_disk_bytes: int | None = None

    def by_resource(self, max_fds: float) -> dict[str, float]:
        return {
            VERSIONS: self.max_entries,
            HOST: self.max_bytes,
            DISK: inf if self.max_disk_bytes is None else self.max_disk_bytes,
            FDS: max_fds,
            STORED: self.fd_store_capacity - 1,  # one place holds that store's epoch
        }

    def should_park(self, record: Record, open_segments: int) -> bool:
        """Only a version's sole segment is parked, so that no `get` has to open many files."""
        if open_segments <= max(self.fd_store_capacity / 2, _NEVER_PARKED) or record.terms.writable:
            return False
        if record.is_on_disk or len(record.segments) != 1 or record.segments[0].device != HOST:
            return False
        (segment,) = record.segments
        if segment.window and segment.window[1] <= _LARGEST_PARKED:
            return segment.size <= _LARGEST_PARKED_OF_A_BATCH
        return segment.size <= _LARGEST_PARKED

    def refusal(self, resource: str, used: int, more: int) -> str:
        """The message for a publisher that needs `more` of a resource than is left."""
        if resource == VERSIONS:
            return (
                f"the daemon has {used} entries and other versions, and this would pass its limit "
                f"of {self.max_entries}; delete some, or raise max_entries"
            )
        if resource == DISK:
            return (
                f"{format_size(more)} more is needed on disk, with {format_size(used)} of "
                f"{format_size(self.max_disk_bytes or 0)} in use; "
                "free some with 'shmtensor-ctl rm' or raise --max-disk-bytes"
            )
        if resource == FDS:
            return (
                f"the daemon is out of file descriptors, with {used} segments open and {more} "
                f"more needed; start it with a higher 'ulimit -Hn', {_FEWER_SEGMENTS}"
            )
        if resource == STORED:
            return (
                f"the daemon's fd store is full, at {self.fd_store_capacity} segments, so this "
                "would not survive a crash; put() host tensors with strategy='file_system', which "
                f"needs no place there, {_FEWER_SEGMENTS}"
            )
        return (
            f"{format_size(more)} more is needed, with {format_size(used)} of "
            f"{format_size(self.max_bytes)} in use; "
            "free some with 'shmtensor-ctl rm' or raise --max-bytes"
        )
