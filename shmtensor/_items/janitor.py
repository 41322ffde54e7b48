"""One thread that gives idle memory back. It runs only while there may be some to give."""

import contextlib
import time
import weakref
from typing import Protocol

from shmtensor._os import unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session import forks

IDLE = 2.0  # seconds after which an arena that has not been needed is given up
ROUND = 0.5  # seconds


class Untidy(Protocol):
    """Something that has memory which it may stop needing."""

    def tidy(self, unused_since: float) -> bool:
        """Give up what has not been used since then. Returns whether to call it again.

        It may be called at any moment, and from any thread.
        """


_watched: set[weakref.ref[Untidy]] = set()
_running = unpatched.Lock()


def watch(owner: Untidy) -> None:
    """Call `owner.tidy` in every round, until that returns False or the owner dies."""
    _watched.add(weakref.ref(owner))
    if not _running.locked():
        with contextlib.suppress(RuntimeError):  # no room for a thread: the next call tries too
            start_thread(_run, ())


def tidy_now() -> None:
    """Give up all that is not in use at this moment."""
    for reference in _watched.copy():
        owner = reference()
        if owner:
            owner.tidy(time.monotonic())


def _run() -> None:
    # `watch` starts no thread while this one has the lock, so look again after each release.
    while _watched and _running.acquire(blocking=False):
        try:
            while _watched:
                unpatched.sleep(ROUND)
                with forks.lock:  # a child would never drop what this thread refers to
                    _tidy_all()
        finally:
            _running.release()


def _tidy_all() -> None:
    for reference in _watched.copy():
        owner = reference()
        if owner and owner.tidy(time.monotonic() - IDLE):
            continue
        _watched.discard(reference)
        # It may have called `watch` just before it was discarded.
        if owner and owner.tidy(time.monotonic() - IDLE):
            _watched.add(reference)


@forks.in_child
def _forget_the_thread() -> None:
    global _running
    _watched.clear()
    _running = unpatched.Lock()
