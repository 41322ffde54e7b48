"""Real threads, locks and sockets, even in a program that gevent or eventlet has patched.

Those libraries replace the standard ones with versions that switch between greenlets, and a server
may do that before or after it imports us. Our background threads must be real either way: a
greenlet would starve while a request computes, and would go on running in a forked child.
"""

import importlib
import os
import sys
import threading
import time
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

__all__ = [
    "Lock",
    "RLock",
    "Socket",
    "epoll",
    "get_ident",
    "in_greenlet",
    "poll",
    "sleep",
    "start_new_thread",
]


def _original(module: str, name: str) -> Any:
    """A name of the standard library, as it was before any patch."""
    gevent = sys.modules.get("gevent.monkey")
    if gevent and gevent.is_module_patched(module):
        return gevent.get_original(module, name)
    eventlet = sys.modules.get("eventlet.patcher")
    if eventlet and eventlet.already_patched:
        return getattr(eventlet.original(module), name)
    return getattr(importlib.import_module(module), name)


if TYPE_CHECKING:
    from _thread import get_ident, start_new_thread
    from select import epoll, poll
    from socket import socket as Socket
    from threading import Lock, RLock
    from time import sleep
else:
    Lock = _original("_thread", "allocate_lock")
    RLock = _original("_thread", "RLock")
    get_ident = _original("_thread", "get_ident")
    start_new_thread = _original("_thread", "start_new_thread")
    epoll = _original("select", "epoll")
    poll = _original("select", "poll")
    sleep = _original("time", "sleep")
    Socket = _original("socket", "socket")

    if sys.version_info[:2] == (3, 14):

        class RLock(RLock):
            """Safe from Ctrl-C, which this Python can raise between `with` and its block.

            It does so only after an `__enter__` that is written in C.
            """

            def __enter__(self):
                taken = []
                try:
                    taken.extend(map(self.acquire, [True]))  # one call into C
                except BaseException:
                    if taken:
                        self.release()
                    raise


def in_greenlet() -> bool:
    """Whether blocking this thread would block other greenlets, which `time.sleep` does not."""
    if isinstance(time.sleep, BuiltinFunctionType) or "greenlet" not in sys.modules:
        return False
    in_main_thread = threading.get_native_id() == os.getpid()
    return in_main_thread or sys.modules["greenlet"].getcurrent().parent is not None
