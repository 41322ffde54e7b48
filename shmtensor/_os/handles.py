"""File descriptors of segments, and their passage over a Unix socket."""

import contextlib
import os
import resource
import select
import socket
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, Self

from shmtensor._os.finalizer import Finalized
from shmtensor._os.unpatched import poll
from shmtensor.errors import OutOfSpaceError

_MAX_FDS = 253  # the kernel's limit for one message
_MAX_PACKET_BYTES = 4096
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)


class Handle(Finalized):
    """Owns an fd, so that an error or an interrupt at any point still closes it."""

    def __init__(self, fd: int) -> None:
        self.finalize_with([partial(os.close, fd)])
        self.fd = fd

    def close(self) -> None:
        self.fd = -1
        self.finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Packet(NamedTuple):
    """One message from a socket, with the fds that came along."""

    data: bytes  # empty at end-of-file
    handles: list[Handle]  # fewer than were sent, if this process is out of fds


def send(sock: socket.socket, data: bytes, fds: Sequence[int], patience: float = 0) -> None:
    """Send the fds in as many packets as they need. Each packet carries `data`.

    It waits up to `patience` seconds for room for each. A timeout on the socket would do that too,
    but would also make another thread's `receive` wait.
    """
    for start in range(0, len(fds), _MAX_FDS):
        if patience:
            room = poll()
            room.register(sock, select.POLLOUT)
            room.poll(1000 * min(patience, 86400))
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds[start : start + _MAX_FDS]))
        sock.sendmsg([data], [rights], socket.MSG_NOSIGNAL)


def receive(sock: socket.socket, max_fds: int = _MAX_FDS) -> Packet | None:
    """The next packet of a non-blocking socket, or None if none waits.

    An interrupt may lose the packet, but leaves none of its fds open.
    """
    messages: list[Any] = []
    received: list[Handle] = []
    space = socket.CMSG_LEN(4 * max(0, min(max_fds, _MAX_FDS)))
    try:
        # One call into C both receives and stores. socket.recv_fds would drop MSG_CMSG_CLOEXEC.
        messages.extend(starmap(sock.recvmsg, [(_MAX_PACKET_BYTES, space, _RECEIVE_FLAGS)]))
        data, ancillary, _, _ = messages[0]
        for _, _, fds in ancillary:
            for fd in array("i", fds):
                # Listed before it owns the fd, so that no owner is hidden from the clean-up.
                received.append(Handle.__new__(Handle))
                Handle.__init__(received[-1], fd)
    except BlockingIOError:
        return None
    except ConnectionResetError:
        # Linux reports this once, ahead of packets that arrived earlier and can still be read.
        return receive(sock, max_fds)
    except ConnectionError:
        return Packet(b"", [])
    except BaseException:
        for handle in received:
            handle.finalize_with([])
        for _, ancillary, _, _ in messages:
            for _, _, fds in ancillary:
                for fd in array("i", fds):
                    os.close(fd)
        raise
    return Packet(data, received)


def require_free(count: int) -> None:
    """Raise unless this process could open this many more fds."""
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(count):
                opened.callback(Handle(os.eventfd(0, os.EFD_CLOEXEC)).close)
        except OSError:
            raise out_of_fds("this process") from None


def out_of_fds(who: str) -> OutOfSpaceError:
    """The error to raise when `who`, such as "this process", can open no more files."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return OutOfSpaceError(
        f"{who} is out of file descriptors (its limit is {limit}); raise 'ulimit -n', or publish "
        "with put(), which takes one fd for a whole tree where share() takes one per storage"
    )
