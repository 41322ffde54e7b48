"""The serving process's side of systemd's protocol, which our own supervisor speaks too.

The manager passes fds at each start (`LISTEN_FDS`), and takes notices and more fds to keep for the
next start (`NOTIFY_SOCKET`).
"""

import contextlib
import os
import signal
import socket
import time
from array import array
from collections.abc import Sequence

from shmtensor._os.handles import Handle
from shmtensor.errors import OutOfSpaceError

FIRST_FD = 3  # the number of the first fd that is passed
EXIT_RESTART = 75  # asks the manager for a new serving process
EXIT_CONFIGURATION = 78  # after which the units do not restart
MAX_STORED = 20_000  # their names come back in one environment variable, of at most 128 KiB
# systemd compares each fd that it is given with all those that it has, and does so again at every
# reload, while it answers no one. The time for that grows with the square of their number.
MAX_STORED_IN_SYSTEMD = 1024
_PATIENCE = 10.0  # seconds to wait for the manager to take a notice


def has_fd_store() -> bool:
    """Whether a manager has started us, and offers a store with at least one place."""
    return "NOTIFY_SOCKET" in os.environ and os.environ.get("FDSTORE", "0").strip("0").isdecimal()


def take_passed_fds() -> list[tuple[str, Handle]]:
    """The fds that the manager has passed, with their names. A second call finds none."""
    pid = os.environ.pop("LISTEN_PID", "")
    count = os.environ.pop("LISTEN_FDS", "")
    names = os.environ.pop("LISTEN_FDNAMES", "")
    if pid != str(os.getpid()):  # they were meant for a process that started us
        return []
    named = dict(enumerate(names.split(":"), FIRST_FD))
    fds = range(FIRST_FD, FIRST_FD + int(count))
    for fd in fds:
        os.set_inheritable(fd, False)
    return [(named.get(fd, ""), Handle(fd)) for fd in fds]


class Manager:
    """Our line to the manager. If there is none, notices go nowhere.

    It takes the manager's socket out of the environment, so that no child speaks in our name.
    """

    def __init__(self, *, is_systemd: bool = True) -> None:
        # One place in the store is for the last good settings.
        offered = int(os.environ["FDSTORE"]) - 1 if has_fd_store() else 0
        self.capacity = min(offered, MAX_STORED_IN_SYSTEMD if is_systemd else MAX_STORED)
        self._watchdog_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        self._is_systemd = is_systemd
        self._last_ping = 0.0
        self._socket: socket.socket | None = None
        path = os.environ.pop("NOTIFY_SOCKET", "")
        if path:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._socket.setblocking(False)
            self._socket.connect("\0" + path[1:] if path.startswith("@") else path)

    def tell(self, notice: str) -> None:
        with contextlib.suppress(OSError):
            if self._socket:
                self._send(notice)

    def ping(self) -> None:
        """Tell systemd's watchdog that we are alive, if that is due."""
        due = self._last_ping + self._watchdog_seconds / 4
        if self._watchdog_seconds and time.monotonic() > due:
            self._last_ping = time.monotonic()
            self.tell("WATCHDOG=1")

    def store(self, name: str, fd: int) -> None:
        """Have the manager hold a copy of this fd, and pass it to each later serving process."""
        try:
            self._send(f"FDSTORE=1\nFDPOLL=0\nFDNAME={name}", [fd])
        except OSError as error:
            raise OutOfSpaceError(
                f"the daemon's fd store did not take a segment: {error}"
            ) from None

    def discard(self, name: str) -> None:
        self.tell(f"FDSTOREREMOVE=1\nFDNAME={name}")

    def hurry(self) -> None:
        """Have our supervisor read its notices now, by a signal that does nothing but wake it."""
        if not self._is_systemd:
            with contextlib.suppress(OSError):
                os.kill(os.getppid(), signal.SIGCHLD)

    def _send(self, notice: str, fds: Sequence[int] = ()) -> None:
        assert self._socket
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        try:
            self._socket.sendmsg([notice.encode()], rights)
        except BlockingIOError:  # the manager's queue is full, which takes as few as ten notices
            self.hurry()
            self._socket.settimeout(_PATIENCE)
            try:
                self._socket.sendmsg([notice.encode()], rights)
            finally:
                self._socket.setblocking(False)
