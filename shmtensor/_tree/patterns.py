"""Searching with regexes that another process chose. `re` has no timeout, and may take for ever."""

import re
import time

_SECONDS = 1.0  # of CPU time, for all searches together
_MAX_LENGTH = 4096
_MAX_STEPS = 10**9  # for one search. It is a loose bound, so that is well under a second.
# A repeated group can backtrack exponentially, and a flag could hide one.
_UNBOUNDED = re.compile(r"\)[*+{]|\(\?[a-zA-OQ-Z]")


class BoundedSearch:
    """As `re.search`, but a pattern that could take too long counts as found."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _SECONDS

    def __call__(self, pattern: str, text: str) -> bool:
        if time.thread_time() > self._deadline or not _is_quick(pattern, len(text)):
            return True
        return re.search(pattern, text) is not None


def _is_quick(pattern: str, length: int) -> bool:
    """A search may try each start, each length of each repeat, and each side of each choice."""
    if len(pattern) > _MAX_LENGTH or _UNBOUNDED.search(pattern):
        return False
    repeats = sum(map(pattern.count, "*+{"))
    choices = sum(map(pattern.count, "|?"))
    ways: int = (length + 1) ** (repeats + 1) * 2**choices
    return ways * len(pattern) <= _MAX_STEPS
