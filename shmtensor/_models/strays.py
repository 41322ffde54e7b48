"""Calls of a followed torch model that no `current` block encloses.

Hooks would slow every request, and keep a model from being scripted. So a model has ours only for
a moment, and the calls that are under way are found on the other threads' stacks.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

from shmtensor._models.weights import framework_of
from shmtensor._os import unpatched
from shmtensor._session import forks
from shmtensor._stored_pickles import UnsavedHook

_CALLS = ("_call_impl", "forward", "generate")  # the methods that must run on one version
_PATIENCE = 0.5  # seconds for which new calls wait, while running ones may end
_POLL = 0.002

_parked: set[int] = set()  # the threads that are in a hook of ours, and have computed nothing yet
forks.in_child(_parked.clear)


def roots_of(model: object) -> list[Any]:
    """A torch model's outermost modules, through which a request calls it."""
    if framework_of(model) != "torch":
        return []
    from shmtensor._models.torch import modules

    return [root for _, root in modules.roots("", model)]


def parts_of(model: object) -> list[Any]:
    return [part for root in roots_of(model) for part in root.modules()]


class _Hook(UnsavedHook):
    def __init__(self, action: Callable[[object], None]) -> None:
        self._action = action

    def __call__(self, module: object, _: object) -> None:
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            self._action(module)


def before_each_call(parts: list[Any], action: Callable[[object], None]) -> contextlib.ExitStack:
    """Call `action(module)` first, until the result is closed. A ScriptModule takes no hook."""
    hooks = contextlib.ExitStack()
    hook = _Hook(action)
    for part in parts:
        if not isinstance(part, sys.modules["torch"].jit.ScriptModule):
            hooks.callback(part.register_forward_pre_hook(hook, prepend=True).remove)
    return hooks


@contextlib.contextmanager
def parked() -> Iterator[None]:
    """Inside, this thread's call does not keep the model from changing."""
    try:
        _parked.add(unpatched.get_ident())
        yield
    finally:
        _parked.discard(unpatched.get_ident())


@contextlib.contextmanager
def held_back(model: object) -> Iterator[bool]:
    """Inside, other threads' new calls wait. Yields whether those that were running have ended.

    No hook sees a `generate()` begin, so a new one waits at its first call of a module. A direct
    `forward()` may have used weights of its own by then, so it goes on.
    """
    parts = parts_of(model)
    ids = set(map(id, parts))
    changer = unpatched.get_ident()
    listing = unpatched.RLock()
    changing = unpatched.RLock()
    earlier: set[FrameType] = set()  # the calls that may have begun to compute, and so must end
    waiting: set[int] = set()
    is_idle = False

    def wait(_: object) -> None:
        if unpatched.get_ident() == changer:
            return
        with listing:  # until `earlier` is complete
            pass
        call = _outermost_call(sys._getframe(), ids)
        if is_idle or (call and call not in earlier and call.f_code.co_name != "forward"):
            waiting.add(unpatched.get_ident())
            with changing:
                pass

    def running() -> set[FrameType]:
        stacks = sys._current_frames()
        del stacks[changer]  # or this frame would refer to itself
        calls = (_outermost_call(stacks[each], ids) for each in stacks.keys() - waiting - _parked)
        return set(filter(None, calls))

    deadline = time.monotonic() + _PATIENCE
    with changing, contextlib.ExitStack() as undo:
        with listing:
            undo.enter_context(before_each_call(parts, wait))
            earlier |= running()
            is_idle = not earlier
        while not is_idle and time.monotonic() < deadline:
            unpatched.sleep(_POLL)
            is_idle = not running()
        yield is_idle


def _outermost_call(frame: FrameType | None, ids: Collection[int]) -> FrameType | None:
    """The first call of one of these modules on a stack, if it has any."""
    found = None
    while frame:
        if frame.f_code.co_name in _CALLS and id(frame.f_locals.get("self")) in ids:
            found = frame
        frame = frame.f_back
    return found
