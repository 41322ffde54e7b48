"""Run steps while every other thread of this process stands still.

torch lets go of the GIL during an operation, and works on raw addresses. To exchange memory under
one would make it read what has been freed, or write where no one will look. So a *pause* keeps the
GIL, which lets no new operation start, and waits until the kernel shows every other thread asleep,
which means that those under way have ended. Then it runs its steps.

Python hands the GIL over between any two bytecodes, so a pause must run none. A *step* is therefore
a C function that keeps the GIL, or a `partial` of one. The functions here build the conditions and
the loops from iterators, which are C as well, and which do nothing until the pause draws on them.
A step that is built that way runs only once.
"""

import contextlib
import ctypes
import gc
import operator
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, filterfalse, pairwise, repeat, starmap, takewhile
from types import CodeType, FrameType
from typing import Any

from shmtensor._os import libc
from shmtensor._os.finalizer import Step
from shmtensor._os.handles import Handle
from shmtensor._os.unpatched import get_ident

PATIENCE = 5.0  # seconds to wait for operations under way

_NAP = 200  # microseconds between two looks at the threads
_STATUS_BYTES = 8192
_SETTLING_PAUSES = 3
# Threads that want the GIL wake at every switch interval. With many, one would always be awake.
_LONG_SWITCH_INTERVAL = 0.1
_AWAKE = re.compile(rb"\nState:\t[^SZ]")
_SLEEPS = re.compile(rb"\nvoluntary_ctxt_switches:\t(\d+)")
# Code that may sleep, on a file or a peer, while it has the address of a tensor's memory.
_KEEPS_ADDRESSES = re.compile(
    r"/torch/(serialization|storage|jit/_serialization|distributed/distributed_c10d)\.py$"
    r"|/safetensors/|/shmtensor/(_tree/plan|_segments/host|_entries/(publish|update|many))\.py$"
)
# A thread whose innermost frame is one of these waits for work, and is in no operation.
_WAITING = re.compile(
    r"/(threading\.py:(wait|join|_wait_for_tstate_lock)|selectors\.py:select|socket\.py:accept"
    r"|futures/thread\.py:_worker|zmq/.*|shmtensor/_session/.*)$"
)


class BusyError(Exception):
    """Other threads did not come to rest. No step has run."""


def run(steps: Iterable[Step]) -> bool:
    """Run the steps in a pause. Returns whether another thread may have been computing."""
    work = in_turn(steps)
    libc.end_openmp_threads()  # which spin for a while after each operation
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        innermost = _attempt(work, deadline)
        if innermost is not None:
            return any(map(_may_compute, innermost))
        time.sleep(0.001)
    raise BusyError


def wait_for_sleepers() -> None:
    """Give the operations under way time to end, even those that sleep in a pause.

    An operation can sleep halfway, since torch takes the GIL for a moment to count a reference to a
    tensor. It goes on as soon as the pause is over, with any address that it had fetched by then.
    """
    for _ in range(_SETTLING_PAUSES):
        time.sleep(0.002)
        if not run([]):
            break


def computing_threads() -> int:
    """How many other threads may be in an operation now."""
    frames = sys._current_frames()
    del frames[get_ident()]
    return sum(_may_compute(frame.f_code) for frame in frames.values())


def in_turn(steps: Iterable[Step]) -> Step:
    """A step that runs all of these."""
    return partial(deque, map(operator.call, list(steps)), 0)


def all_of(conditions: Iterable[Step]) -> Step:
    """A step that runs these until one returns something false, and says whether none did."""
    return partial(all, map(operator.call, list(conditions)))


def when(conditions: Iterable[Step], steps: Iterable[Step]) -> Step:
    """A step that runs `steps` if all the conditions hold."""
    return all_of([*conditions, in_turn(steps)])


def feeding(function: Callable[[Any], object], step: Step) -> Step:
    """A step that returns `function(step())`."""
    return map(function, _results(step)).__next__


def returns(step: Step, value: object) -> Step:
    """A step that says whether `step()` is this value."""
    return feeding(partial(operator.eq, value), step)


def _results(step: Step) -> Iterator[Any]:
    return map(operator.call, repeat(step))


def _may_compute(code: CodeType) -> bool:
    return not _WAITING.search(f"{code.co_filename}:{code.co_name}")


def _attempt(work: Step, deadline: float) -> list[CodeType] | None:
    """The code that each other thread was in during the pause. None if there was no pause."""
    frames: dict[int, FrameType] = {}
    done: list[bool] = []
    with contextlib.ExitStack() as stack:
        stack.callback(frames.clear)
        try:
            statuses = [stack.enter_context(each) for each in _open_statuses()]
        except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
            return None
        note_frames: list[Step] = [
            feeding(frames.update, sys._current_frames),
            partial(frames.pop, get_ident()),
        ]
        # The frames come first, since looking at them runs audit hooks, which may be Python.
        conditions = [_keep_no_address(frames), _all_asleep(statuses, deadline)]
        if len(statuses) > 1 and not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise BusyError
        steps: list[Step] = [
            gc.disable,  # a collection would run finalizers
            *note_frames,
            partial(sys.setswitchinterval, _LONG_SWITCH_INTERVAL),
            when(conditions, [work, partial(done.append, True)]),
        ]
        # Python rounds the interval down to a microsecond, and so it would shrink with each pause.
        restore: list[Step] = [partial(sys.setswitchinterval, sys.getswitchinterval() + 1e-7)]
        restore += [gc.enable] if gc.isenabled() else []
        for step in restore:
            stack.callback(step)  # in case a step raises
        in_turn([*steps, *restore])()
        return [frame.f_code for frame in frames.values()] if done else None


def _open_statuses() -> Iterator[Handle]:
    """Each thread's status file, with this thread's first."""
    own = os.path.basename(os.readlink("/proc/thread-self"))
    for thread in sorted(os.listdir("/proc/self/task"), key=own.__ne__):
        path = f"/proc/self/task/{thread}/status"
        # Each call that lets go of the GIL would have to wait for it again.
        fd = libc.holding_gil.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)
        yield Handle(fd if fd >= 0 else os.open(path, os.O_RDONLY))


def _keep_no_address(frames: dict[int, FrameType]) -> Step:
    """A condition: none of these frames, and none of their callers, is in `_KEEPS_ADDRESSES`."""
    innermost = chain.from_iterable([frames.values()])
    walks: Any = map(chain, zip(innermost), repeat(repeat("f_back")))
    stacks = map(takewhile, repeat(bool), map(accumulate, walks, repeat(getattr)))
    files = map(operator.attrgetter("f_code.co_filename"), chain.from_iterable(stacks))
    return returns(partial(any, map(_KEEPS_ADDRESSES.search, files)), False)


def _all_asleep(statuses: list[Handle], deadline: float) -> Step:
    """A condition that waits until all other threads are asleep at one moment.

    The files are read one after another, so a single look could miss a thread that wakes another
    and then sleeps. Two looks prove it, if they show no one awake and the same counts of sleeps.
    It fails at the deadline, or as soon as a thread starts or ends.
    """
    count = len(statuses)
    buffer = ctypes.create_string_buffer(count * _STATUS_BYTES)
    address = ctypes.addressof(buffer)
    calls = libc.holding_gil
    look: list[Step] = [partial(calls.usleep, _NAP), partial(calls.memset, address, 0, len(buffer))]
    for index, status in enumerate(statuses):
        place = address + index * _STATUS_BYTES
        look.append(partial(calls.pread, status.fd, place, _STATUS_BYTES, 0))
    look.append(partial(bytes, buffer))

    in_time = takewhile(deadline.__gt__, _results(time.monotonic))
    rounds = map(operator.itemgetter(1), zip(in_time, repeat(look)))
    results = map(list, map(map, repeat(operator.call), rounds))
    texts = map(operator.itemgetter(-1), results)
    same_threads = re.compile(rb"(?s)(?>.*?\nThreads:\t%d\n){%d}" % (count, count))
    complete = takewhile(same_threads.match, texts)
    others = map(operator.itemgetter(slice(_STATUS_BYTES, None)), complete)
    sleeps = map(_SLEEPS.findall, filterfalse(_AWAKE.search, others))
    return partial(any, starmap(operator.eq, pairwise(sleeps)))
