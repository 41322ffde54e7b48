"""The daemon measures and orders everything by the monotonic clock. Reports give Unix seconds."""

import time

_STEP = 0.01  # a smaller change in the clocks' difference is taken for an error in measuring it

_difference = 0.0


def to_unix(moment: float) -> float:
    """A monotonic time in Unix seconds. The answer changes only when the wall clock is set."""
    global _difference
    if abs(time.time() - time.monotonic() - _difference) > _STEP:
        # A pause between the two readings makes the result too small, so the largest is the best.
        measured = max(time.time() - time.monotonic() for _ in range(5))
        if abs(measured - _difference) > _STEP:
            _difference = measured
    return max(moment + _difference, 0)
