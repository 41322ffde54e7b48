"""The variables of running functions, which neither the collector nor a reference count names."""

import inspect
import sys
from types import FrameType

_OURS_AND_THE_FRAMES = 3  # references to a frame's `f_locals`, with the argument of `getrefcount`


def ids_in(frame: FrameType) -> list[int]:
    """The id of each variable's value."""
    variables = frame.f_locals
    ids = list(map(id, variables.values()))
    # Before Python 3.13, a function's frame keeps this copy of its variables, and so their values.
    is_a_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
    if is_a_copy and sys.getrefcount(variables) <= _OURS_AND_THE_FRAMES:
        variables.clear()
    return ids
