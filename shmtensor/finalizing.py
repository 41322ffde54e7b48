"""Clean-up that Ctrl-C cannot cut short.

An interrupt that lands in a `__del__` written in Python is dropped, along with the rest of the
method. Python handles signals only between bytecodes, so these finalizers run none.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

Step = Callable[[], object]


class Finalized:
    """Runs its steps once: at `finalize()`, or else when it dies."""

    finalize: Step = tuple
    __del__ = property(operator.attrgetter("finalize"))

    def finalize_with(self, steps: Iterable[Step]) -> None:
        """Each step must be a C function, or a `partial` of one."""
        self.finalize = partial(deque, map(operator.call, steps), 0)
