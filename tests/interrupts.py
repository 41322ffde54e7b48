"""A signal's handler may run at any step of a call. A trace function can try each step in turn."""

import contextlib
import itertools
import sys
from pathlib import Path

import shmtensor

LIBRARY = str(Path(shmtensor.__file__).parent)


class TimeLimit(Exception):
    """As a handler might raise. It is no BaseException, so an `except Exception` may swallow it."""


def in_library(code):
    return code.co_filename.startswith(LIBRARY)


class Tracer:
    """Calls `handler` before one line, or one opcode, of the code that `counts`."""

    def __init__(self, step, handler, *, opcodes=False, counts=in_library):
        self._step = step
        self._handler = handler
        self._event = "opcode" if opcodes else "line"
        self._counts = counts
        self._steps = itertools.count()
        self.has_fired = False

    def __call__(self, frame, event, _):
        if not self._counts(frame.f_code):
            return None
        frame.f_trace_opcodes = self._event == "opcode"
        if event == self._event and next(self._steps) == self._step:
            self.has_fired = True
            self._handler()
        return self

    @contextlib.contextmanager
    def tracing(self):
        outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = self._event == "opcode"  # Python 3.12 must know by now
        sys.settrace(self)
        try:
            yield
        finally:
            sys.settrace(outer)


def interrupted(call, step, handler, **options):
    """Run `call`, with `handler` called before that step. Returns whether it has such a step."""
    tracer = Tracer(step, handler, **options)
    with tracer.tracing():
        call()
    return tracer.has_fired
