"""Clean-up, and the start of a thread, that Ctrl-C cannot cut short.

Python handles signals only between bytecodes, so these run none. An interrupt that lands in a
`__del__` written in Python is dropped, along with the rest of the method. One that lands in
`threading.Thread.start` can come out as a RuntimeError, or leave the new thread stuck on a lock.
"""

import _thread
import operator
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

Step = Callable[[], object]

start_thread = _thread.start_new_thread  # it does not keep the process alive


class Finalized:
    """Runs its steps once: at `finalize()`, or else when it dies."""

    finalize: Step = tuple
    __del__ = property(operator.attrgetter("finalize"))

    def finalize_with(self, steps: Iterable[Step]) -> None:
        """Each step must be a C function, or a `partial` of one."""
        self.finalize = partial(deque, map(operator.call, steps), 0)
