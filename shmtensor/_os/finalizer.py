"""Clean-up that Ctrl-C cannot cut short.

Python raises KeyboardInterrupt only between two bytecodes. If that happens inside a `__del__` that
is written in Python, the interrupt is swallowed and the rest of the method never runs, so an fd or
a lease would leak. `Finalized` avoids this by running no bytecode at all: its clean-up is a chain
of functions that are written in C.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

Step = Callable[[], object]


class Finalized:
    """Runs its clean-up steps once: when `finalize()` is called, or else when the object dies."""

    finalize: Step = tuple  # a C function that does nothing, until there are steps
    # Python looks up `__del__`, gets `self.finalize` from this property, and calls that.
    __del__ = property(operator.attrgetter("finalize"))

    def finalize_with(self, steps: Iterable[Step]) -> None:
        """Each step must be a C function, or a `partial` of one."""
        # A deque of length 0 runs an iterator to its end. The iterator calls each step, and is
        # empty afterwards, which is why a second `finalize()` does nothing.
        self.finalize = partial(deque, map(operator.call, steps), 0)
