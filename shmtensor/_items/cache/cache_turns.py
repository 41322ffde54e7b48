"""Who builds a missing key, when several callers want it at once.

A builder has the key's *turn*: a lock on bytes far past the end of the cache's file, which ends if
its process is killed. The lock's length is the id of the builder's thread. So the others can tell
whom they are waiting for, and do not wait for one that is stopped or takes too long.

The kernel searches all of a file's locks at each request, so a batch takes only a few turns: that
of its first missing key, at which jobs that read in the same order meet, and those of the keys with
the lowest hashes, which batches that overlap are likely to have in common.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from shmtensor._items.cache.cache_locks import in_the_way
from shmtensor._os import locks

_FIRST = 1 << 62
_LOWEST = 3
_STRIDE = 23  # in bits; a thread's id has at most 22

_PATIENCE = 0.75  # seconds to wait for a builder, beyond three times what our own last build took
_BEFORE_LOOKING = 0.02  # seconds after which we ask whether the builder is stopped
_GRUDGE = 10  # seconds for which we then do not wait for that builder again
_LONGEST_NAP = 0.004


class Turns:
    """A context manager. The turns that it has taken end with it."""

    def __init__(self, fd: int) -> None:
        self._file = locks.reopen(fd)  # an opening of its own keeps our threads apart too
        self._thread = threading.get_native_id()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()  # closing is not enough if the build has forked
        self._file.close()

    def take(self, digests: Sequence[bytes]) -> bytes | None:
        """Take the turns for a batch. Returns a key whose turn another has, if there is one."""
        wanted = sorted({digests[0], *sorted(digests)[:_LOWEST]})
        fd = self._file.fd
        for digest in wanted:  # in order, so that of two who begin together, one gets them all
            if not locks.try_lock(fd, _start_of(digest), self._thread):
                return digest
        return None

    def end(self) -> None:
        locks.unlock(self._file.fd, _FIRST, 0)

    def builder_of(self, digest: bytes) -> int | None:
        """The other thread that has a key's turn. A build may ask for its own key again."""
        thread = len(in_the_way(self._file.fd, _start_of(digest)))
        return None if thread in (0, self._thread) else thread


class Patience:
    """How long this process waits for other builders."""

    def __init__(self) -> None:
        self.last_build = 0.0  # in seconds
        # For each builder that we gave up on: when, and how long we had waited.
        self._given_up: dict[int, tuple[float, float]] = {}

    def wait(self, turns: Turns, digest: bytes) -> None:
        """Returns when the key's turn has ended, or its builder is not worth waiting for."""
        began = time.monotonic()
        limit = _PATIENCE + 3 * self.last_build
        given_up = {
            thread: (when, waited)
            for thread, (when, waited) in list(self._given_up.items())
            if began - when < _GRUDGE and waited >= limit
        }
        self._given_up = given_up
        builder = turns.builder_of(digest)
        while builder and builder not in given_up:
            now = time.monotonic()
            waited = now - began
            if waited > limit:
                # Twice, so that it is forgiven only if our own build takes long as well.
                given_up[builder] = (now, 2 * waited)
            elif waited > _BEFORE_LOOKING and _is_stopped(builder):
                given_up[builder] = (now, 2 * limit)
            else:
                time.sleep(min(0.0001 + waited / 8, _LONGEST_NAP))
                builder = turns.builder_of(digest)


def _start_of(digest: bytes) -> int:
    return _FIRST + (int.from_bytes(digest) >> (_STRIDE + 3) << _STRIDE)


def _is_stopped(thread: int) -> bool:
    """One in another PID namespace cannot be told, and is waited for as one that is slow."""
    with contextlib.suppress(OSError):
        _, _, fields = Path(f"/proc/{thread}/stat").read_bytes().rpartition(b") ")
        return fields[:1] in (b"T", b"t")
    return False
