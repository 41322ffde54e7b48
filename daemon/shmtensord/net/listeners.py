"""A runtime folder, its lock and its listening sockets: made here, or passed by the manager."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path
from typing import Literal

from shmtensor._os.handles import Handle
from shmtensor._wire import address
from shmtensor.errors import ShmTensorError
from shmtensord.recovery.stored_names import is_segment

NOTIFY_SOCKET = "notify.sock"
_SOCKETS = {address.REQUEST_SOCKET: socket.SOCK_STREAM, address.SIDE_SOCKET: socket.SOCK_SEQPACKET}

# Who may connect besides our own user: a group by its id, everyone, or no one.
Users = int | Literal["everyone"] | None


class FolderTakenError(ShmTensorError):
    """Another daemon has the lock on the runtime folder."""


def is_supervised(passed: list[tuple[str, Handle]]) -> bool:
    """Whether these fds are from our own supervisor, which ends when we do, and not systemd."""
    return any(name == "lock" for name, _ in passed)


class Listeners:
    """The two sockets, and the lock that keeps a second daemon from taking them.

    The sockets' file modes decide who may connect. Whatever is among the `passed` fds is used as
    it is, and the rest is made here. Our supervisor passes everything, and systemd the sockets.
    """

    def __init__(self, path: Path, users: Users, passed: list[tuple[str, Handle]]) -> None:
        named = dict(passed)
        self.supervised = is_supervised(passed)
        self.folder = named.get("folder") or address.open_folder(path, create=True)
        self._lock = named.get("lock") or self._take_lock(path)
        # A GPU segment's fd is whatever its publisher sent, which may be a socket.
        given = [
            socket.socket(fileno=os.dup(handle.fd))
            for name, handle in passed
            if not is_segment(name) and stat.S_ISSOCK(os.fstat(handle.fd).st_mode)
        ]
        by_kind = {sock.type: sock for sock in given}
        if given and set(by_kind) != set(_SOCKETS.values()):
            raise ShmTensorError(
                f"socket activation needs ListenStream= for {address.REQUEST_SOCKET} "
                f"and ListenSequentialPacket= for {address.SIDE_SOCKET}"
            )
        # Whether the sockets are from a socket unit of systemd, directly or through a supervisor.
        self._activated = bool(given) and ("activated" in named or not self.supervised)
        if not given:
            if users is not None:
                os.fchmod(self.folder.fd, 0o755)
            for name, kind in _SOCKETS.items():
                by_kind[kind] = self.bind(name, kind, users)
                by_kind[kind].listen(socket.SOMAXCONN)
        self.requests = by_kind[socket.SOCK_STREAM]
        self.side = by_kind[socket.SOCK_SEQPACKET]
        self.requests.setblocking(False)
        self.side.setblocking(False)

    def _take_lock(self, path: Path) -> Handle:
        lock = Handle(os.open(address.LOCK, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=self.folder.fd))
        try:
            fcntl.flock(lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderTakenError(f"another daemon already serves {path}") from None
        return lock

    def bind(self, name: str, kind: socket.SocketKind, users: Users) -> socket.socket:
        """Make a socket in the folder, which only we and these `users` can open."""
        self._unlink(name)  # a daemon that was killed leaves its sockets behind
        sock = socket.socket(socket.AF_UNIX, kind)
        sock.bind(address.inside(self.folder, name))
        if isinstance(users, int):
            os.chown(name, -1, users, dir_fd=self.folder.fd)
        mode = 0o600 if users is None else 0o666 if users == "everyone" else 0o660
        os.chmod(name, mode, dir_fd=self.folder.fd)
        sock.setblocking(False)
        return sock

    def fds(self) -> dict[str, int]:
        """By the names under which a supervisor passes them on."""
        side = "activated" if self._activated else "side"
        sockets = {"requests": self.requests.fileno(), side: self.side.fileno()}
        return {"folder": self.folder.fd, "lock": self._lock.fd, **sockets}

    def may_admit_others(self) -> bool:
        """False if only our own user and root can open the side socket, which clients need."""
        try:
            found = os.stat(address.SIDE_SOCKET, dir_fd=self.folder.fd)
        except FileNotFoundError:  # a socket unit has put it elsewhere
            return True
        others_write = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return bool(others_write) or found.st_uid not in (0, os.geteuid())

    def are_reachable(self) -> bool:
        """False once the folder is removed, as logind does to a user's at logout."""
        return all(os.path.exists(address.inside(self.folder, name)) for name in _SOCKETS)

    def _unlink(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.folder.fd)

    def close(self) -> None:
        """Leave the folder to the next daemon. Activated sockets are systemd's, and stay."""
        if self._lock.fd >= 0:
            for name in [NOTIFY_SOCKET, *([] if self._activated else _SOCKETS)]:
                self._unlink(name)
            fcntl.flock(self._lock.fd, fcntl.LOCK_UN)  # for the supervisor's copy too
            self._lock.close()
