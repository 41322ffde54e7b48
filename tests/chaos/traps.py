"""Halt an operation at its nth step, so that faults land all over the library's code."""

import os
import sys
import traceback

import shmtensor

_LIBRARY = os.path.dirname(shmtensor.__file__) + os.sep


def stack():
    """The library's lines that this thread is in, innermost first."""
    return " < ".join(
        f"{frame.f_code.co_filename.removeprefix(_LIBRARY)}:{line}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_filename.startswith(_LIBRARY)
    )


class Trap:
    """A step is a call or a return in this thread, in the library or from it to C.

    Only those count at which `counts()` is true.
    """

    def __init__(self, step, spring, counts=lambda: True):
        self._counts = counts
        self._step, self._spring, self._pid = step, spring, os.getpid()
        self._steps = 0
        self.all_steps = 0  # with those that do not count
        sys.setprofile(self._count)

    def _count(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(_LIBRARY):
            return
        self.all_steps += 1
        if self._counts():
            self._steps += 1
            if self._steps == self._step and os.getpid() == self._pid:
                self._spring()

    def remove(self):
        sys.setprofile(None)
