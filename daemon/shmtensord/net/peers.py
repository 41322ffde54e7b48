"""Every open side socket, and the daemon's budget of fds."""

import logging
import resource
import select
import socket
import time
from collections.abc import Callable

from shmtensor._os import handles
from shmtensor._wire import codec, greeting
from shmtensor._wire.greeting import OPERATOR_LABEL, Greeting, Hello, Tagged
from shmtensor._wire.limits import HostStrategy
from shmtensor.errors import InvalidRequestError, OutOfSpaceError, ShmTensorError
from shmtensord.net.side_socket import SideSocket
from shmtensord.state.model import Peer

log = logging.getLogger("shmtensord")

_BATCH = 64  # packets read from one socket before the others get a turn
_GREETING_SECONDS = 60  # after which a client that has not greeted is dropped
_MOST_LOGGED = 1000  # clients of another protocol
# libzmq aborts the whole process if it has no fd with which to accept a connection. So we count
# our fds, and refuse clients and segments before the limit is reached.
_OWN_FDS = 40
_FDS_FOR_REFUSALS = 16  # to accept a client just long enough to tell it why it is refused
_FDS_PER_CONNECTION = 3  # its side socket, its pidfd and its ZeroMQ socket
_MOST_FDS_FOR_READERS = 64 * _FDS_PER_CONNECTION  # which segments leave free
# `shmtensor-ctl` is the cure for a full daemon, so it may have this many connections past either
# limit. Their fds come out of those for refusals, and leave enough of them for one at a time.
_SPARE_CONNECTIONS = 2
_SPARE_CONNECTIONS_OF_ADMINS = 4


class Peers:
    """Accepts clients, admits or refuses each at its greeting, and notices when it goes.

    `other_fds` counts the fds that segments take. `evict_fds` tries to free so many of those, and
    returns whether it could. `on_hang_up` is called for each admitted client that has gone.
    """

    def __init__(
        self,
        listener: socket.socket,
        epoll: select.epoll,
        *,
        max_connections: int,
        admin_group: int | None,
        default_strategy: HostStrategy,
        other_fds: Callable[[], int],
        evict_fds: Callable[[int], bool],
        on_hang_up: Callable[[Peer], None],
    ) -> None:
        self._listener = listener
        self._epoll = epoll
        self._default_strategy = default_strategy
        self._max_connections = max_connections
        self._admin_group = admin_group
        self._other_fds = other_fds
        self._evict_fds = evict_fds
        self._on_hang_up = on_hang_up
        self._by_fd: dict[int, SideSocket] = {}
        self.by_token: dict[str, SideSocket] = {}
        self.by_id: dict[str, SideSocket] = {}
        self._strangers: set[SideSocket] = set()  # which have yet to greet
        self._senders: set[SideSocket] = set()  # which have ever sent fds
        self._logged: set[str] = set()  # the clients of another protocol that the log has named
        self._fd_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.last_seen = time.monotonic()
        # Edge-triggered, so that running out of fds does not make the loop spin.
        epoll.register(listener, select.EPOLLIN | select.EPOLLET)

    def __bool__(self) -> bool:
        return bool(self._by_fd)

    def on_ready(self, fd: int) -> bool:
        """Attend to an fd that the loop has found ready. False if it is not one of ours."""
        side = self._by_fd.get(fd)
        if side is None and fd != self._listener.fileno():
            return False
        if side and fd == side.socket.fileno():
            self._read_packet(side)  # if there are more, the fd stays ready
        elif side and side.has_died():
            self._drop(side)
        # The listener is ready, or else a client was just refused, which makes room for the next.
        if not (side and side.peer):
            self._accept()
        return True

    def tick(self, now: float) -> None:
        """Drop the clients that never greeted, and accept those that had to wait for fds."""
        self._fd_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # `prlimit` may change it
        for side in [c for c in self._strangers if now - c.opened > _GREETING_SECONDS]:
            self._drop(side)
        self._accept()

    def _accept(self) -> None:
        while self._free_fds() + _FDS_FOR_REFUSALS >= _FDS_PER_CONNECTION:
            try:
                side = SideSocket(self._listener.accept()[0])
            except OSError:
                return
            self._strangers.add(side)
            for fd in side.fds:
                self._by_fd[fd] = side
                self._epoll.register(fd, select.EPOLLIN)

    def read(self, side: SideSocket, until: str | None = None) -> None:
        """Take what a client has sent, or only `until` the request with this id has some fds."""
        for _ in range(_BATCH):
            if until in side.inbox or not self._read_packet(side):
                return

    def _read_packet(self, side: SideSocket) -> bool:
        """A client's greeting, or after that, fds. An error drops it. True if more may follow."""
        try:
            packet = handles.receive(side.socket, self._free_fds())
            if packet is None:
                return False
            if not packet.data:
                self._drop(side)
                return False
            if side.peer:
                side.add_to_inbox(codec.decode(packet.data, Tagged).id, packet.handles)
                self._senders.add(side)
            else:
                self._greet(side, packet.data)
        except Exception as error:
            side.refuse(for_client(error))
            self._drop(side)
            return False
        return True

    def _greet(self, side: SideSocket, message: bytes) -> None:
        # The number comes first, since in another protocol the other fields may mean anything.
        self._require_our_protocol(side, codec.decode(message, Greeting).protocol)
        hello = codec.decode(message, Hello)
        self._admit(side, hello)
        peer = side.greet(hello, self._admin_group, self._default_strategy)
        self.by_token[side.token] = side
        self.by_id[peer.id] = side

    def _require_our_protocol(self, side: SideSocket, protocol: int) -> None:
        if protocol == greeting.PROTOCOL:
            return
        # A client with leases dials again for as long as it lives, so name each only once.
        who = side.describe()
        if who not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add(who)
            log.warning("%s is refused: it speaks protocol %d", who, protocol)
        # Clients of protocol 1 raise this kind at once. They would wait out an unavailable daemon.
        raise InvalidRequestError(greeting.describe_mismatch(protocol, greeting.PROTOCOL))

    def _admit(self, side: SideSocket, hello: Hello) -> None:
        """Raise unless there is room for one more connection."""
        spare = 0
        if hello.label == OPERATOR_LABEL:
            is_admin = side.is_admin(self._admin_group)
            spare = _SPARE_CONNECTIONS_OF_ADMINS if is_admin else _SPARE_CONNECTIONS
        if len(self.by_id) >= self._max_connections + spare:
            raise OutOfSpaceError(
                f"the daemon has {len(self.by_id)} connections, its limit; raise max_connections"
            )
        # Its own fds are counted already. Those of the others who wait to greet must not count
        # against it, or a burst of clients would all be refused because of each other.
        shortfall = -self._free_fds() - _FDS_PER_CONNECTION * (len(self._strangers) - 1 + spare)
        if shortfall > 0 and not self._evict_fds(shortfall):
            raise OutOfSpaceError(
                f"the daemon is out of file descriptors, with {len(self.by_id)} connections and "
                f"{self._other_fds()} segments open; close some clients, delete entries with "
                "'shmtensor-ctl rm', or start it with a higher 'ulimit -Hn'"
            )
        self._strangers.remove(side)

    def _drop(self, side: SideSocket) -> None:
        for fd in side.fds:
            del self._by_fd[fd]
            self._epoll.unregister(fd)
        side.close()
        self._strangers.discard(side)
        self._senders.discard(side)
        self.last_seen = time.monotonic()
        if side.peer:
            del self.by_token[side.token]
            del self.by_id[side.peer.id]
            self._on_hang_up(side.peer)

    def _free_fds(self) -> int:
        """How many more fds the budget allows. It is negative while we use the reserve."""
        used = _FDS_PER_CONNECTION * (len(self.by_id) + len(self._strangers)) + self._other_fds()
        for side in self._senders:
            if side.inbox:
                used += sum(map(len, side.inbox.values()))
        return self._fd_limit - used - _OWN_FDS - _FDS_FOR_REFUSALS

    def fds_for_segments(self) -> int:
        """How many more may be opened. Some fds stay free, so that readers can still connect."""
        return self._free_fds() - min(self._fd_limit // 16, _MOST_FDS_FOR_READERS)

    def close(self) -> None:
        for side in set(self._by_fd.values()):
            side.close()


def for_client(error: Exception) -> ShmTensorError:
    """One bad message must not stop the daemon, even if it finds a bug of ours."""
    if isinstance(error, ShmTensorError):
        return error
    log.error("a message could not be handled", exc_info=error)
    return ShmTensorError(f"the daemon failed with {type(error).__name__}; see its log")
