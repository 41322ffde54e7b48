"""The daemon's one loop: it moves messages between the sockets and the operations."""

import logging
import os
import resource
import select
import signal
import time
from collections.abc import Sequence

import zmq

from shmtensor import protocol
from shmtensor.errors import (
    AccessDeniedError,
    DaemonUnavailableError,
    InvalidRequestError,
    ShmTensorError,
)
from shmtensor.memory import handles
from shmtensor.protocol import Message
from shmtensor.transport import address
from shmtensord.config import Config
from shmtensord.connection import Connection
from shmtensord.listeners import Listeners
from shmtensord.model import Peer
from shmtensord.operations import Busy, NotYet, Operations
from shmtensord.request import Fields, Request
from shmtensord.segments import SegmentFiles
from shmtensord.store import Store
from shmtensord.waiting import Waiter, Waiting

log = logging.getLogger("shmtensord")

_TICK = 0.25
_BUSY_PAUSE = 0.005
_BATCH = 64  # requests served before the other sockets get a turn
_GREETING_SECONDS = 60
# libzmq aborts the process if it cannot accept for want of an fd, so the limit is never reached.
_OWN_FDS = 32
_FDS_FOR_REFUSALS = 16
_FDS_PER_CONNECTION = 3
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)


class Server:
    def __init__(self, config: Config, listeners: Listeners) -> None:
        self._config, self._listeners = config, listeners
        self._store = Store(config.max_bytes)
        self._files = SegmentFiles(config.shm_folder)
        self._operations = Operations(self._store, self._files, config.strategy, self)
        self._waiting = Waiting()
        self._by_fd: dict[int, Connection] = {}
        self._by_token: dict[str, Connection] = {}
        self._by_peer: dict[str, Connection] = {}
        self._strangers: set[Connection] = set()  # which have yet to greet
        self._senders: set[Connection] = set()  # which have ever sent fds
        self._running = True
        self._idle_since = time.monotonic()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: self.stop())

        self._context = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.maxmsgsize = protocol.MAX_MESSAGE_BYTES
        self._router.sndhwm = 0  # at its limit, a ROUTER drops replies silently
        self._router.set(zmq.USE_FD, os.dup(listeners.requests.fileno()))
        self._router.bind(f"ipc://{address.inside(listeners.folder, address.REQUEST_SOCKET)}")
        self._epoll = select.epoll()
        self._epoll.register(self._router.fileno(), select.EPOLLIN)
        # Edge-triggered, so that running out of fds does not make the loop spin.
        self._epoll.register(listeners.side, select.EPOLLIN | select.EPOLLET)

    def run(self) -> None:
        """Serve until SIGTERM, SIGINT, a shutdown request, or the idle timeout."""
        next_tick = time.monotonic()
        try:
            while self._running:
                # ZeroMQ's fd is edge-triggered: sleep only when the socket says it has nothing.
                pause = min(next_tick, self._waiting.next_wake) - time.monotonic()
                for fd, _ in self._epoll.poll(0 if self._has_request() else max(pause, 0)):
                    self._on_ready(fd)
                for _ in range(_BATCH):
                    if not self._has_request():
                        break
                    self._receive_request()
                now = time.monotonic()
                for waiter in self._waiting.take_due(now):
                    self._attempt(waiter)
                if now >= next_tick:
                    next_tick = now + _TICK
                    self._tick(now)
                self._apply_changes()
        finally:
            self._context.destroy(linger=200)
            self._files.close()
            self._listeners.close()
            for connection in set(self._by_fd.values()):
                connection.close()

    def _tick(self, now: float) -> None:
        for connection in [c for c in self._strangers if now - c.opened > _GREETING_SECONDS]:
            self._drop(connection)
        self._accept()
        if not self._by_fd and not self._listeners.are_reachable():
            log.warning("the runtime folder was removed, so no client can reach these entries")
            self.stop()
        for version in self._store.expire(time.time()):
            log.info("%r was idle for its idle_ttl, and is deleted", version.record.terms.name)
        if self._by_fd or self._store.versions:
            self._idle_since = now
        elif now - self._idle_since >= self._config.exit_when_idle:
            log.info("empty and idle")
            self.stop()

    def _apply_changes(self) -> None:
        self._free_segments()
        while self._store.changed:
            for waiter in self._waiting.take_for(self._store.changed.pop()):
                self._attempt(waiter)

    def _free_segments(self) -> None:
        while self._store.freed:
            self._files.free(self._store.freed.pop())

    # Side sockets

    def _on_ready(self, fd: int) -> None:
        if fd == self._listeners.side.fileno():
            self._accept()
        elif connection := self._by_fd.get(fd):
            if fd == connection.socket.fileno():
                self._read_side(connection)
            elif connection.has_died():
                self._drop(connection)
            if connection.peer is None:
                self._accept()  # its refusal may have made room for the next

    def _accept(self) -> None:
        while self._free_fds() + _FDS_FOR_REFUSALS >= _FDS_PER_CONNECTION:
            try:
                connection = Connection(self._listeners.side.accept()[0])
            except OSError:
                return
            self._idle_since = time.monotonic()
            self._strangers.add(connection)
            for fd in connection.fds:
                self._by_fd[fd] = connection
                self._epoll.register(fd, select.EPOLLIN)

    def _read_side(self, connection: Connection) -> None:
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
                    self._strangers.remove(connection)
                    self.require_fds(_FDS_PER_CONNECTION, waiting=len(self._strangers))
                    peer = connection.greet(message)
                    self._by_token[connection.token] = self._by_peer[peer.id] = connection
        except Exception as error:
            connection.refuse(_for_client(error))
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        for fd in connection.fds:
            del self._by_fd[fd]
            self._epoll.unregister(fd)
        connection.close()
        self._strangers.discard(connection)
        self._senders.discard(connection)
        if peer := connection.peer:
            del self._by_token[connection.token], self._by_peer[peer.id]
            self._waiting.disconnect(peer)
            self._store.disconnect(peer, time.time())

    # Requests

    def _has_request(self) -> bool:
        return bool(self._router.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _receive_request(self) -> None:
        identity, *frames = self._router.recv_multipart()
        request_id = None
        try:
            if len(frames) != 1:
                raise InvalidRequestError(f"a request is one frame, not {len(frames)}")
            message = protocol.decode(frames[0])
            request_id = Fields(message).optional("id", str)
            if request := self._admit(identity, message):
                self._attempt(Waiter(request, time.monotonic() + request.wait))
        except Exception as error:
            self._send(identity, protocol.encode_error(_for_client(error)) | {"id": request_id})
        self._apply_changes()

    def _admit(self, identity: bytes, message: Message) -> Request | None:
        """Do what every message does, and return the request in it, if it has one."""
        fields = Fields(message)
        token = fields.need("token", str)
        if message.get("op") == "adopt" and token in self._by_token:
            self._read_side(self._by_token[token])  # its fds were sent first
        connection = self._by_token.get(token)
        if not (connection and (peer := connection.peer)):
            raise AccessDeniedError("the request's token is not that of an open connection")
        connection.identity = identity
        if releases := fields.list_of("release", str):
            for lease_id in releases:
                self._waiting.cancel(peer, lease_id)
                connection.inbox.pop(lease_id, None)
                self._store.release(peer, lease_id, time.time())
            self._apply_changes()
        if message.get("op") == "release":
            return None
        request = Request(message, peer, connection.inbox.pop(fields.need("id", str), []))
        expires = fields.optional("expires", float)
        if expires is not None and time.monotonic() > expires + request.wait:
            raise DaemonUnavailableError("the request timed out before the daemon could begin it")
        return request

    def _attempt(self, waiter: Waiter) -> None:
        request = waiter.request
        try:
            reply = self._operations.run(request)
        except Busy:
            self._waiting.add(waiter, None, time.monotonic() + _BUSY_PAUSE)
            return
        except NotYet as not_yet:
            if time.monotonic() < waiter.until:
                self._waiting.add(waiter, not_yet.key, waiter.until)
                return
            reply = protocol.encode_error(not_yet.error)
        except Exception as error:
            reply = protocol.encode_error(_for_client(error))
        self._free_segments()  # before the reply, so that a file is gone when `delete` returns
        self.notify(request.peer, reply | {"id": request.id})

    def _send(self, identity: bytes, message: Message) -> None:
        frame = protocol.encode(message)
        self._router.send(identity, _MORE)
        self._router.send(frame)

    # What the operations need

    @property
    def num_connections(self) -> int:
        return len(self._by_peer)

    def _free_fds(self) -> int:
        kept = sum(len(fds) for each in self._senders for fds in each.inbox.values())
        connections = len(self._by_peer) + len(self._strangers)
        in_use = len(self._files) + _FDS_PER_CONNECTION * connections + kept
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return limit - in_use - _OWN_FDS - _FDS_FOR_REFUSALS

    def require_fds(self, count: int, waiting: int = 0) -> None:
        if count > self._free_fds() + _FDS_PER_CONNECTION * waiting:
            raise handles.out_of_fds("the daemon")

    def is_congested(self, peer: Peer) -> bool:
        return self._by_peer[peer.id].is_congested()

    def send_handles(self, peer: Peer, request_id: str, fds: Sequence[int]) -> None:
        self._by_peer[peer.id].send_handles(request_id, fds)

    def notify(self, peer: Peer, message: Message) -> None:
        self._send(self._by_peer[peer.id].identity, message)

    def stop(self) -> None:
        self._running = False


def _for_client(error: Exception) -> ShmTensorError:
    """One bad message must not cost everyone their entries, even if it finds a bug of ours."""
    if isinstance(error, ShmTensorError):
        return error
    log.error("a message could not be handled", exc_info=error)
    return ShmTensorError(f"the daemon failed with {type(error).__name__}; see its log")
