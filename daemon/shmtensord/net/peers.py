"""Every open side socket, and the daemon's budget of fds."""

import logging
import resource
import select
import socket
import time
from collections.abc import Callable

from shmtensor._os import handles
from shmtensor._wire import protocol
from shmtensor.errors import OutOfSpaceError, ShmTensorError
from shmtensord.net.request import Fields
from shmtensord.net.side_socket import Connection
from shmtensord.service.config import Config
from shmtensord.state.model import Peer

log = logging.getLogger("shmtensord")

_BATCH = 64
_GREETING_SECONDS = 60
# libzmq aborts the process if it cannot accept for want of an fd, so the limit is never reached.
_OWN_FDS = 40
_FDS_FOR_REFUSALS = 16
_FDS_PER_CONNECTION = 3


class Connections:
    def __init__(
        self,
        config: Config,
        listener: socket.socket,
        epoll: select.epoll,
        other_fds: Callable[[], int],
        on_drop: Callable[[Peer], None],
    ) -> None:
        self._config, self._listener, self._epoll = config, listener, epoll
        self._other_fds, self._on_drop = other_fds, on_drop
        self._by_fd: dict[int, Connection] = {}
        self.by_token: dict[str, Connection] = {}
        self.by_peer: dict[str, Connection] = {}
        self._strangers: set[Connection] = set()  # which have yet to greet
        self._senders: set[Connection] = set()  # which have ever sent fds
        self.last_seen = time.monotonic()
        # Edge-triggered, so that running out of fds does not make the loop spin.
        epoll.register(listener, select.EPOLLIN | select.EPOLLET)

    def __bool__(self) -> bool:
        return bool(self._by_fd)

    def on_ready(self, fd: int) -> bool:
        """False if the fd is not one of ours."""
        connection = self._by_fd.get(fd)
        if connection is None and fd != self._listener.fileno():
            return False
        if connection and fd == connection.socket.fileno():
            self.read(connection)
        elif connection and connection.has_died():
            self._drop(connection)
        if not (connection and connection.peer):  # a refusal may have made room for the next
            self._accept()
        return True

    def tick(self, now: float) -> None:
        for connection in [c for c in self._strangers if now - c.opened > _GREETING_SECONDS]:
            self._drop(connection)
        self._accept()

    def _accept(self) -> None:
        while self._free_fds() + _FDS_FOR_REFUSALS >= _FDS_PER_CONNECTION:
            try:
                connection = Connection(self._listener.accept()[0])
            except OSError:
                return
            self._strangers.add(connection)
            for fd in connection.fds:
                self._by_fd[fd] = connection
                self._epoll.register(fd, select.EPOLLIN)

    def read(self, connection: Connection) -> None:
        try:
            for _ in range(_BATCH):
                if (packet := handles.receive(connection.socket, self._free_fds())) is None:
                    return
                if not packet.data:
                    self._drop(connection)
                    return
                message = protocol.decode(packet.data)
                if connection.peer:
                    connection.keep(Fields(message).need("id", str), packet.handles)
                    self._senders.add(connection)
                else:
                    self._admit(connection)
                    peer = connection.greet(message, self._config.admin_group)
                    self.by_token[connection.token] = self.by_peer[peer.id] = connection
        except Exception as error:
            connection.refuse(for_client(error))
            self._drop(connection)

    def _admit(self, connection: Connection) -> None:
        if len(self.by_peer) >= self._config.max_connections:
            raise OutOfSpaceError(
                f"the daemon has {len(self.by_peer)} connections, its limit; raise max_connections"
            )
        self.require_fds(-_FDS_PER_CONNECTION * (len(self._strangers) - 1))
        self._strangers.remove(connection)

    def _drop(self, connection: Connection) -> None:
        for fd in connection.fds:
            del self._by_fd[fd]
            self._epoll.unregister(fd)
        connection.close()
        self._strangers.discard(connection)
        self._senders.discard(connection)
        self.last_seen = time.monotonic()
        if peer := connection.peer:
            del self.by_token[connection.token], self.by_peer[peer.id]
            self._on_drop(peer)

    def _free_fds(self) -> int:
        kept = sum(len(fds) for each in self._senders for fds in each.inbox.values())
        own = _FDS_PER_CONNECTION * (len(self.by_peer) + len(self._strangers)) + kept
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return limit - own - self._other_fds() - _OWN_FDS - _FDS_FOR_REFUSALS

    def require_fds(self, count: int) -> None:
        if count > self._free_fds():
            raise handles.out_of_fds("the daemon")

    def close(self) -> None:
        for connection in set(self._by_fd.values()):
            connection.close()


def for_client(error: Exception) -> ShmTensorError:
    """One bad message must not stop the daemon, even if it finds a bug of ours."""
    if isinstance(error, ShmTensorError):
        return error
    log.error("a message could not be handled", exc_info=error)
    return ShmTensorError(f"the daemon failed with {type(error).__name__}; see its log")
