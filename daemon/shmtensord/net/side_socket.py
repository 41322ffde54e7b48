"""One client's side socket: who it is, whether it lives, and the fds that pass to and from it."""

import contextlib
import fcntl
import hashlib
import os
import select
import shlex
import socket
import struct
import termios
import time
from array import array
from collections.abc import Sequence

import psutil

from shmtensor import __version__
from shmtensor._os import handles, libc
from shmtensor._os.handles import Handle
from shmtensor._wire import codec, greeting
from shmtensor._wire.greeting import Hello, Rejection, Tagged, Welcome
from shmtensor._wire.limits import MAX_SEGMENTS, HostStrategy, new_id
from shmtensor.errors import OutOfSpaceError, ShmTensorError
from shmtensord.state import access
from shmtensord.state.model import Peer

# An fd that was sent and not yet read counts against the sender's limit, which is ours. Without
# this cap, one client that stopped reading could leave us unable to send fds to anyone.
_MAX_UNREAD = 64
_MAX_COMMAND = 500
_SO_PEERGROUPS = 59


class SideSocket:
    """The daemon's end. It has a `peer` only once the client has greeted and been admitted."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        # The pid is 0 if the client is in a PID namespace that we cannot see into.
        self._pid, self._uid, self._gid = struct.unpack("iII", credentials)
        self.token = os.urandom(16).hex()
        self.peer: Peer | None = None
        self.cgroup = ""
        self.identity = b""  # of its ZeroMQ socket
        self.marks_events = False  # as in its `Hello`
        self.inbox: dict[str, list[Handle]] = {}  # fds that it has sent, by their request's id
        self.opened = time.monotonic()
        self._unread = 0  # at most this many of the fds that we sent are still unread
        # A forked child may keep the socket open, so end-of-file alone can miss a death.
        self.pidfd: Handle | None = None
        with contextlib.suppress(OSError):  # not on old kernels
            self.pidfd = Handle(libc.pidfd_open(self._pid))

    @property
    def fds(self) -> list[int]:
        """Those that the loop must watch."""
        return [self.socket.fileno()] + ([self.pidfd.fd] if self.pidfd else [])

    def has_died(self) -> bool:
        """Ask the pidfd itself.

        The loop's poll is not proof, since its fd may have been closed since then, and the number
        given to this connection.
        """
        poller = select.poll()
        if self.pidfd:
            poller.register(self.pidfd.fd, select.POLLIN)
        return bool(poller.poll(0))

    def greet(self, hello: Hello, admin_group: int | None, default_strategy: HostStrategy) -> Peer:
        """Note who the client is, and send it the welcome."""
        self.cgroup = _cgroup(self._pid, hello.hostname or "")
        self.marks_events = hello.marks_events
        self.peer = Peer(
            groups=self._groups(),
            admin=self.is_admin(admin_group),
            id=new_id(),
            uid=self._uid,
            pid=self._pid or None,
            command=_command(self._pid),
            label=hello.label,
            hostname=hello.hostname or "",
        )
        self._say(
            Welcome(greeting.PROTOCOL, self.token, time.monotonic(), __version__, default_strategy)
        )
        return self.peer

    def describe(self) -> str:
        """The client's process, for the log."""
        if not self._pid:
            return f"a process of uid {self._uid} in another PID namespace"
        return f"pid {self._pid} of uid {self._uid}"

    def is_admin(self, admin_group: int | None) -> bool:
        return access.is_admin(self._uid, self._groups(), admin_group)

    def _groups(self) -> tuple[int, ...]:
        try:
            others = self.socket.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
        except OSError:  # more than the 256 that Python lets us ask for
            others = b""
        return (self._gid, *array("I", others))

    def refuse(self, error: ShmTensorError) -> None:
        refusal = Rejection.of_error(error)
        refusal.protocol = greeting.PROTOCOL
        self._say(refusal)

    def _say(self, message: Welcome | Rejection) -> None:
        with contextlib.suppress(OSError):  # it has hung up, which the loop will see
            self.socket.send(codec.encode(message), socket.MSG_NOSIGNAL)

    def add_to_inbox(self, request_id: str, received: list[Handle]) -> None:
        """Set fds aside for the request that follows them. Those past the limit are closed."""
        if received and sum(map(len, self.inbox.values())) < MAX_SEGMENTS:
            self.inbox.setdefault(request_id, []).extend(received)

    def is_congested(self) -> bool:
        """Whether the client must read the fds that it was sent before it gets any more."""
        if self._unread >= _MAX_UNREAD:
            queued = fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4))
            if not any(queued):
                self._unread = 0
        return self._unread >= _MAX_UNREAD

    def send_handles(self, request_id: str, fds: Sequence[int]) -> None:
        if not fds:
            return
        self._unread += len(fds)
        try:
            handles.send(self.socket, codec.encode(Tagged(request_id)), fds)
        except OSError as error:
            raise OutOfSpaceError(
                f"the daemon cannot pass {len(fds)} fds ({error.strerror}); "
                "try again, or raise its 'ulimit -n'"
            ) from None

    def close(self) -> None:
        self.socket.close()
        self.inbox.clear()
        if self.pidfd:
            self.pidfd.close()


def _cgroup(pid: int, hostname: str) -> str:
    """A short text that the clients of one cgroup have in common.

    We cannot see the cgroup of a client in another container, so its hostname stands in for that.
    """
    try:
        with open(f"/proc/{pid}/cgroup", "rb") as file:
            found = file.read()
    except OSError:
        found = hostname.encode()
    return hashlib.sha256(found).hexdigest()[:12]


def _command(pid: int) -> str:
    """A process's command line, for listings. It is empty if we cannot see it."""
    try:
        text = shlex.join(psutil.Process(pid).cmdline()) if pid else ""
    except (psutil.Error, OSError):
        return ""
    return text[:_MAX_COMMAND].encode(errors="replace").decode()
