"""The library's one fork hook. Modules register here what they must do around a fork.

A server that forks from C, as uWSGI does, runs no hook of Python's. So whatever is about to use a
connection first calls `notice`, which finds such a fork by the changed pid.
"""

import contextlib
import os
from collections.abc import Callable

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor._os.unpatched import RLock
from shmtensor._os.weak_registry import WeakRegistry

Hook = Callable[[], None]

lock = RLock()  # while a thread holds this, no other thread can fork from Python

_before: list[Hook] = [libc.end_openmp_threads]
_in_child: list[Hook] = []
_pid = os.getpid()  # of the process that the library's state belongs to
_resetting: dict[int, RLock] = {}  # by pid, since a lock that was inherited may be held for ever


def before(hook: Hook) -> Hook:
    """A decorator: call this function in the parent, just before each fork from Python."""
    _before.append(hook)
    return hook


def in_child(hook: Hook) -> Hook:
    """A decorator: call this function in each forked child, after those registered earlier."""
    _in_child.append(hook)
    return hook


_not_inherited: WeakRegistry[Handle] = WeakRegistry()


def close_in_child(handle: Handle) -> None:
    """For the fd of a GPU's memory, which a child could not use and the daemon could not count."""
    _not_inherited.add(handle)


@in_child
def _close_inherited() -> None:
    for handle in _not_inherited:
        handle.close()


def notice() -> None:
    """If this process was forked with no hook, do now what the hook would have done."""
    pid = os.getpid()
    if pid != _pid:
        with _resetting.setdefault(pid, RLock()):  # several of the child's threads may get here
            if pid != _pid:
                _reset_child()


def _reset_child() -> None:
    global lock, _pid
    lock = RLock()
    try:
        _run(*_in_child)
    finally:
        _pid = os.getpid()


def _run(*hooks: Callable[[], object]) -> None:
    """Call them in order. One that raises does not stop the rest."""
    with contextlib.ExitStack() as stack:
        for hook in reversed(hooks):
            stack.callback(hook)


os.register_at_fork(
    before=lambda: _run(notice, lambda: lock.acquire(), *_before),
    after_in_parent=lambda: lock.release(),
    after_in_child=_reset_child,
)
