"""The library's one fork hook. Modules register here what they must do around a fork."""

import contextlib
import os
import threading
from collections.abc import Callable

Hook = Callable[[], None]

lock = threading.RLock()  # while a thread holds this, no other thread can fork

_before: list[Hook] = []
_in_child: list[Hook] = []


def before(hook: Hook) -> Hook:
    """A decorator: call this function in the parent, just before each fork."""
    _before.append(hook)
    return hook


def in_child(hook: Hook) -> Hook:
    """A decorator: call this function in each forked child, after those registered earlier."""
    _in_child.append(hook)
    return hook


def _run(*hooks: Callable[[], object]) -> None:
    """Call them in order. One that raises does not stop the rest."""
    with contextlib.ExitStack() as stack:
        for hook in reversed(hooks):
            stack.callback(hook)


def _reset_child() -> None:
    global lock
    lock = threading.RLock()
    _run(*_in_child)


os.register_at_fork(
    before=lambda: _run(lock.acquire, *_before),
    after_in_parent=lambda: lock.release(),
    after_in_child=_reset_child,
)
