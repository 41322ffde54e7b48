"""The `cuda_vmm` strategy: memory on a GPU that its publisher allocates, and exports as an fd.

The memory lasts while anyone has that fd or a mapping of it, so the daemon needs no CUDA. The fd is
an opening of the driver's device. It has no size, no seals and no inode of its own, and a second
opening would not lead to the same memory. So the daemon only keeps it and passes it on.
"""

from shmtensor._os.handles import Handle
from shmtensor.errors import InvalidRequestError
from shmtensord.backends.base import Backend, Lifetime
from shmtensord.backends.open_files import OpenFiles
from shmtensord.state.model import Segment


class ExportedBackend(Backend):
    """Keeps each segment's fd among the daemon's open files."""

    def __init__(self, files: OpenFiles) -> None:
        self._files = files
        self.awaited: set[str] = set()  # the segments whose publishers have yet to `provide` them

    def lifetime(self, *, writable: bool) -> Lifetime:
        return Lifetime.FD_STORE

    def allocate(self, segment: Segment) -> None:
        self.awaited.add(segment.id)

    def provide(self, segment: Segment, handle: Handle) -> None:
        self.awaited.remove(segment.id)
        self._files.add(segment, handle)

    def check(self, segment: Segment, *, writable: bool) -> None:
        if segment.id in self.awaited:
            raise InvalidRequestError("a segment on a GPU has no memory yet; provide its fd first")

    def seal(self, segment: Segment, owner: int, *, writable: bool) -> None:
        """Each reader makes its own mapping read-only."""

    def handle(self, segment: Segment) -> Handle | None:
        return self._files.handles.get(segment.id)

    def free(self, segment: Segment) -> None:
        self.awaited.discard(segment.id)
        self._files.remove(segment)
