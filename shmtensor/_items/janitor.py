"""One thread that gives idle memory back. It runs only while there may be some to give."""

import time
import weakref
from typing import Protocol

from shmtensor._os import unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session import forks

_ROUND = 0.5  # seconds


class Untidy(Protocol):
    """Something that has memory which it may stop needing."""

    def tidy(self, now: float) -> bool:
        """Called with `forks.lock` held. Returns whether to call it again."""


_watched: weakref.WeakSet[Untidy] = weakref.WeakSet()
_is_running = False


def watch(owner: Untidy) -> None:
    """Call `owner.tidy` in every round, until that returns False or the owner dies."""
    global _is_running
    with forks.lock:
        _watched.add(owner)
        if not _is_running:
            start_thread(_run, ())
            _is_running = True


def _run() -> None:
    while _tidy_all():
        unpatched.sleep(_ROUND)


def _tidy_all() -> bool:
    """One round. Returns whether there must be another."""
    global _is_running
    with forks.lock:
        _watched.difference_update([each for each in _watched if not each.tidy(time.monotonic())])
        _is_running = bool(_watched)
        return _is_running


@forks.in_child
def _forget_the_thread() -> None:
    global _is_running
    _watched.clear()
    _is_running = False
