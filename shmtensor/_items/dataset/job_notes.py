"""A little memory that one `CachedDataset` shares with the copies of it in its workers.

A loader starts new workers for each epoch. The notes keep them from repeating the job's checks.
"""

import hashlib
import mmap
import os
from multiprocessing import context, reduction
from typing import Any

from shmtensor._os import libc, limits
from shmtensor._os.handles import Handle

_WORDS = 4096
_COUNT_BITS = 8


class JobNotes:
    """Nothing here is locked. A count that is lost only makes a worker check once more."""

    def __init__(self, detour: int = 0, passed: Any = None) -> None:
        self._file: Handle | None = None
        try:
            file = Handle(passed.detach() if passed else libc.memfd_create("shmtensor-notes"))
            os.set_inheritable(file.fd, False)
            os.ftruncate(file.fd, _WORDS * 8)
            self._words = memoryview(mmap.mmap(file.fd, _WORDS * 8)).cast("Q")
            self._file = file
        except OSError as error:
            if not limits.refusal(error):
                raise
            self._words = memoryview(bytearray(_WORDS * 8)).cast("Q")  # each worker then checks
        if not passed:
            self.detour = detour

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that is not for a child process may be for another job, so it starts afresh."""
        if context.get_spawning_popen() is None or self._file is None:
            return JobNotes, (self.detour,)
        return JobNotes, (0, reduction.DupFd(self._file.fd))

    @property
    def detour(self) -> int:
        """It names the cache that the job has gone to since another disagreed. 0 if none has."""
        return self._words[0]

    @detour.setter
    def detour(self, number: int) -> None:
        self._words[0] = number

    def count(self, topic: object) -> int:
        word, tag = _find(topic)
        found = self._words[word]
        return found - tag if found >> _COUNT_BITS == tag >> _COUNT_BITS else 0

    def add(self, topic: object, more: int) -> None:
        word, tag = _find(topic)
        self._words[word] = tag + min(self.count(topic) + more, (1 << _COUNT_BITS) - 1)


def number_of(topic: object) -> int:
    """64 bits that stand for plain data, in any process."""
    return int.from_bytes(hashlib.blake2b(ascii(topic).encode(), digest_size=8).digest())


def _find(topic: object) -> tuple[int, int]:
    """A topic's word, and the high bits by which that word is known to be the topic's."""
    number = number_of(topic)
    return 1 + number % (_WORDS - 1), number >> _COUNT_BITS << _COUNT_BITS
