"""What a process's producers and subscribers have in common: the stream's segments and limits."""

import contextlib
import mmap
import os

from shmtensor._items.queue.queue_layout import MAX_BYTES, MAXSIZE
from shmtensor._items.queue.shared import Shared
from shmtensor._items.stream.stream_layout import NOTE, NoteLog
from shmtensor._os import holes
from shmtensor._session.holds import Grant


class SharedStream(Shared):
    """As a queue's, but `notes` is the log, and the slowest subscriber decides if there is room."""

    kind = "stream"

    def __init__(self, grant: Grant) -> None:
        *as_a_queues, self.news = grant.handles
        super().__init__(grant._replace(handles=as_a_queues))
        os.set_blocking(self.news.fd, False)
        self.log = NoteLog(self.header, self.file.fd, self.notes.fd)
        self._trimmed = 0
        self._last_sum = (0, 0, 0)  # the arguments and the result of `_bytes_between`

    def backlog(self) -> int:
        end = self.log.end()
        return end - self.log.first_needed(end, with_latest=False)

    def has_room(self, nbytes: int = 1) -> bool:
        end = self.log.end()
        limit = self.words[MAX_BYTES]
        slowest = self.log.first_needed(end, with_latest=False)
        if end - slowest >= self.words[MAXSIZE]:
            return False
        if not limit or slowest == end:
            return True
        return self._bytes_between(slowest, end) + nbytes <= limit

    def _bytes_between(self, start: int, stop: int) -> int:
        """It reads only the notes that have come and gone since the last call, if it can."""
        old_start, old_stop, total = self._last_sum
        gone = self.log.sizes(old_start, start) if old_start <= start <= old_stop <= stop else [0]
        if all(gone):  # a note that was given back to the kernel has lost its size
            total += sum(self.log.sizes(old_stop, stop)) - sum(gone)
        else:
            total = sum(self.log.sizes(start, stop))
        self._last_sum = (start, stop, total)
        return total

    def wake_subscribers(self) -> None:
        """Each waiter sees for itself that the pipe has gone from empty to readable."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.news.fd, 4096)
        os.write(self.news.fd, b"\0")

    def trim_log(self) -> None:
        """Give back the pages of the log that no subscriber will read."""
        end = self.log.end()
        if end * NOTE.size >= self._trimmed + mmap.PAGESIZE:
            size = self.log.first_needed(end) * NOTE.size
            size -= size % mmap.PAGESIZE
            if size > self._trimmed:
                holes.punch(self.notes.fd, 0, size)
                self._trimmed = size
