"""One thread that gives idle memory back. It runs only while there may be some to give."""

import time
import weakref
from typing import Protocol

from shmtensor._os import unpatched
from shmtensor._session import forks
from shmtensor._session.chores import Chore

IDLE = 2.0  # seconds after which an arena that has not been needed is given up
ROUND = 0.5  # seconds


class Untidy(Protocol):
    """Something that has memory which it may stop needing."""

    def tidy(self, unused_since: float) -> bool:
        """Give up what has not been used since then. Returns whether to call it again.

        It may be called at any moment, and from any thread.
        """


_watched: set[weakref.ref[Untidy]] = set()


def watch(owner: Untidy) -> None:
    """Call `owner.tidy` in every round, until that returns False or the owner dies."""
    _watched.add(weakref.ref(owner))
    _chore.start()


def tidy_now() -> None:
    """Give up all that is not in use at this moment."""
    for reference in _watched.copy():
        owner = reference()
        if owner:
            owner.tidy(time.monotonic())


def _round() -> None:
    unpatched.sleep(ROUND)
    with forks.lock:  # a child would never drop what this thread refers to
        _tidy_all()


def _tidy_all() -> None:
    for reference in _watched.copy():
        owner = reference()
        if owner and owner.tidy(time.monotonic() - IDLE):
            continue
        _watched.discard(reference)
        # It may have called `watch` just before it was discarded.
        if owner and owner.tidy(time.monotonic() - IDLE):
            _watched.add(reference)


_chore = Chore(_watched, _round)
