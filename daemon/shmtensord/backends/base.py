"""What the daemon needs from each kind of memory.

A segment's life is: `allocate`, then the publisher fills it, then `check` and `seal` at its commit,
then any number of readers get its `handle` or an `export`, and at last `free`.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable

from shmtensor._os.handles import Handle
from shmtensor._wire.replies import Reply
from shmtensor.errors import InvalidRequestError
from shmtensord.state.model import Segment

# Called with the reply for the client. If the device is full, also with the bytes that it lacks.
OnExport = Callable[[Reply, int], None]


class Lifetime(enum.IntEnum):
    """What a committed segment lasts as long as, shortest first."""

    SERVING_PROCESS = 0  # it is lost in a crash or a restart
    FD_STORE = 1  # it survives those, but not a full stop
    FILE = 2  # it survives a full stop too
    DISK = 3  # it survives a reboot too


class Backend(ABC):
    """The owner of all the segments of one kind of memory."""

    @abstractmethod
    def lifetime(self, *, writable: bool) -> Lifetime:
        """How long a committed segment of this kind lasts."""

    @abstractmethod
    def allocate(self, segment: Segment) -> None:
        """Provide a new, empty segment for its publisher to fill."""

    @abstractmethod
    def check(self, segment: Segment, *, writable: bool) -> None:
        """Raise if the segment is not fit to be committed. This changes nothing."""

    @abstractmethod
    def seal(self, segment: Segment, owner: int, *, writable: bool) -> None:
        """The segment is about to be committed."""

    @abstractmethod
    def free(self, segment: Segment) -> None:
        """Give up a segment, whether or not it was committed."""

    def close(self) -> None:  # noqa: B027
        """The serving process is ending. What can outlive it must be left as it is."""

    # A back end hands its memory over in one of two ways, and overrides the methods for that way.

    def handle(self, segment: Segment) -> Handle | None:
        """The fd that goes to a client along with its lease, if this memory has one."""
        return None

    def is_resizable(self, segment: Segment) -> bool:
        return False

    def resize(self, segment: Segment) -> None:
        """Make the memory as large as `segment.size` now says. Only if `is_resizable`."""
        raise NotImplementedError

    def export(self, segment: Segment, lease_id: str, on_export: OnExport) -> None:
        """Make a handle for one lease, for memory that has no fd. The answer may come later."""
        raise InvalidRequestError(
            f"only a cuda_ipc segment is exported, and this {segment.strategy} one came as an fd"
        )
