"""What a signal's handler may do in the middle of a call: call again, raise, or fork."""

import itertools
import os
import signal
import traceback

import pytest

from tests.harness import PATIENCE
from tests.interrupts import TimeLimit, interrupted


def strides(quick):
    """A quick test tries one line in so many, and a slow one tries them all."""
    return pytest.mark.parametrize("stride", [quick, pytest.param(1, marks=pytest.mark.slow)])


def at_each_line(attempt, stride):
    """`attempt` takes a step, and returns whether its call had that many."""
    for step in itertools.count(0, stride):
        try:
            if not attempt(step):
                assert step > 0
                return
        except BaseException as error:
            error.add_note(f"interrupted at step {step}")
            raise


def with_exception(call, step):
    def handler():
        raise TimeLimit

    try:
        assert not interrupted(call, step, handler), "the exception was swallowed"
    except TimeLimit:
        return True
    return False


def with_fork(call, step, *, meanwhile, in_child, child_is_first=False):
    """Both processes go on with the call, and the child then runs `in_child`.

    The child waits until the parent has finished the call and `meanwhile`, unless it is first.
    """
    parent = os.getpid()
    wait, go = os.pipe()
    children = []

    def reap():
        os.write(go, b"x")
        while children:
            assert os.waitstatus_to_exitcode(os.waitpid(children.pop(), 0)[1]) == 0

    def handler():
        pid = os.fork()
        if pid == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(PATIENCE))
            os.read(wait, 1)
            return
        children.append(pid)
        if child_is_first:
            reap()

    try:
        has_step = interrupted(call, step, handler)
        if os.getpid() != parent:
            in_child()
            os._exit(0)
        meanwhile()
    except BaseException:
        if os.getpid() != parent:
            traceback.print_exc()
            os._exit(1)
        raise
    finally:
        reap()
        os.close(wait)
        os.close(go)
    return has_step
