"""Take a runtime folder, and listen in it."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path

from shmtensor.errors import ShmTensorError
from shmtensor.memory.handles import Handle
from shmtensor.transport import address

_NAMES = (address.REQUEST_SOCKET, address.SIDE_SOCKET)


class Listeners:
    """The two listening sockets. Only the holder of the folder's lock may have them."""

    def __init__(self, path: Path) -> None:
        self.folder = address.open_folder(path, create=True)
        self._lock = Handle(os.open("lock", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=self.folder.fd))
        try:
            fcntl.flock(self._lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShmTensorError(f"another daemon already serves {path}") from None
        self._unlink()  # a daemon that was killed leaves its sockets behind
        self.requests = self._listen(address.REQUEST_SOCKET, socket.SOCK_STREAM)
        self.side = self._listen(address.SIDE_SOCKET, socket.SOCK_SEQPACKET)

    def _listen(self, name: str, kind: socket.SocketKind) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX, kind)
        sock.bind(address.inside(self.folder, name))
        os.chmod(name, 0o600, dir_fd=self.folder.fd)
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        return sock

    def are_reachable(self) -> bool:
        """False once the folder is removed, as logind does to a user's at logout."""
        return all(os.path.exists(address.inside(self.folder, name)) for name in _NAMES)

    def _unlink(self) -> None:
        for name in _NAMES:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.folder.fd)

    def close(self) -> None:
        if self._lock.fd >= 0:  # or the sockets may be another daemon's by now
            self._unlink()
        self.requests.close()
        self.side.close()
        self._lock.close()
