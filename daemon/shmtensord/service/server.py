"""The daemon's one loop: it moves messages between the sockets and the operations."""

import logging
import math
import os
import select
import signal
import time
from typing import TYPE_CHECKING

import zmq

from shmtensor._os.handles import Handle
from shmtensor._wire import address, protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import AccessDeniedError, DaemonUnavailableError, InvalidRequestError
from shmtensord.backends.cuda_ipc import Keepers
from shmtensord.backends.files import SegmentFiles
from shmtensord.net import handlers as operations
from shmtensord.net.context import Busy, Forwarded, NotYet
from shmtensord.net.listeners import Listeners
from shmtensord.net.peers import Connections, for_client
from shmtensord.net.request import Fields, Request
from shmtensord.net.wait_list import Waiter, Waiting
from shmtensord.recovery.recovery import Recovery
from shmtensord.service import preload
from shmtensord.service.config import Config
from shmtensord.service.manager import EXIT_CONFIGURATION, EXIT_RESTART, Manager
from shmtensord.service.supervisor import stop_signals
from shmtensord.state.model import Peer
from shmtensord.state.store import Store

if TYPE_CHECKING:
    from shmtensord.service.metrics import Metrics

log = logging.getLogger("shmtensord")

_TICK = 0.25
_BUSY_PAUSE = 0.005
_BATCH = 64  # requests served before the other sockets get a turn
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)
_RCVMORE = int(zmq.RCVMORE)


class Server:
    def __init__(
        self,
        config: Config,
        manager: Manager,
        listeners: Listeners,
        passed: list[tuple[str, Handle]],
    ) -> None:
        self.config, self._manager, self._listeners = config, manager, listeners
        self._status: int | None = None
        self.ready = self._idled_out = False
        for number in stop_signals():
            signal.signal(number, lambda *_: self.stop())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())

        self._epoll, self._waiting = select.epoll(), Waiting()
        self.store = Store(config.max_bytes, config.max_entries, config.max_leases)
        self.files = SegmentFiles(config.shm_folder)
        self.keepers = Keepers(self._epoll, self._on_keeper_death)
        self.recovery = Recovery(listeners.folder, self.store, self.files, manager)
        self.recovery.recover(passed, time.time())
        self.connections = Connections(
            config,
            listeners.side,
            self._epoll,
            lambda: len(self.files) + len(self.keepers),
            self._on_drop,
        )
        self._metrics: Metrics | None = None
        self._next_metrics = 0.0
        if config.metrics:
            from shmtensord.service import metrics

            self._metrics = metrics.Metrics(*config.metrics)

        self._context = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.maxmsgsize = protocol.MAX_MESSAGE_BYTES
        self._router.sndhwm = 0  # at its limit, a ROUTER drops replies silently
        self._router.set(zmq.USE_FD, os.dup(listeners.requests.fileno()))
        self._router.bind(f"ipc://{address.inside(listeners.folder, address.REQUEST_SOCKET)}")
        self._epoll.register(self._router.fileno(), select.EPOLLIN)
        self._preload = preload.start(config)

    def run(self) -> int:
        """Serve until a signal, a shutdown request or the idle timeout. Returns the exit status."""
        next_tick, router_fd = time.monotonic(), self._router.fileno()
        while self._status is None:
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + _TICK
                self._tick(now)
            for waiter in self._waiting.take_due(now):
                self._attempt(waiter)
            self._apply_changes()
            # ZeroMQ's fd is edge-triggered: sleep only when the socket says it has nothing.
            pause = min(next_tick, self._waiting.next_wake) - time.monotonic()
            for fd, _ in self._epoll.poll(0 if self._has_request() else max(pause, 0)):
                if fd != router_fd and not self.connections.on_ready(fd):
                    self.keepers.on_ready(fd)
            for _ in range(_BATCH):
                if not self._has_request():
                    break
                self._receive_request()
        self._close()
        return self._status

    def stop(self, status: int = 0) -> None:
        self._status = status

    def _close(self) -> None:
        """Committed versions stay as they are, for the next serving process."""
        if self._preload:
            self._preload.kill()
            self._preload.wait()
        self._context.destroy(linger=200)
        if self._metrics:
            self._metrics.close()
        full_stop = self._listeners.supervised and self._status != EXIT_RESTART
        if full_stop:  # no one will come back for what has no name, so its files must go now
            for peer in {lease.peer for lease in self.store.leases.values()}:
                self.store.disconnect(peer, time.time())
            self.store.end_grace(math.inf)
        self.free_what_ended()
        self.keepers.close()
        self.files.close()
        self.recovery.close(store_survives=not full_stop, forget_numbers=self._idled_out)
        if full_stop:
            self._listeners.close()
        self.connections.close()  # last, so that a client who sees it knows the folder is free

    def _tick(self, now: float) -> None:
        self._manager.ping()
        self.connections.tick(now)
        self.keepers.tick()
        if not self.ready:
            self._check_preload()
        self.store.end_grace(time.time())
        for version in self.store.expire(time.time()):
            log.info("%r was idle for its idle_ttl, and is deleted", version.record.terms.name)
        if self._metrics and now >= self._next_metrics:
            self._next_metrics = now + 1
            self._metrics.update(self.store, len(self.connections.by_peer))
        if self.connections:
            return
        if not self._listeners.are_reachable():
            log.warning("the runtime folder was removed, so no client can reach this daemon")
            self.stop()
        elif self.store.versions:
            self.connections.last_seen = now
        elif now - self.connections.last_seen >= self.config.exit_when_idle:
            log.info("empty and idle")
            self._idled_out = True
            self.stop()

    def _check_preload(self) -> None:
        if (status := self._preload.poll() if self._preload else 0) is None:
            return
        if status:
            log.error("preloading failed, with status %d", status)
        if status and self.recovery.is_first_start:
            self.stop(EXIT_CONFIGURATION)
        else:  # after a crash, the entries that clients hold matter more
            self.ready = True
            self._manager.tell("READY=1")

    # The store's changes

    def _apply_changes(self) -> None:
        self.free_what_ended()
        while self.store.changed:
            for waiter in self._waiting.take_for(self.store.changed.pop()):
                self._attempt(waiter)

    def free_what_ended(self) -> None:
        if self.store.retired or self.store.dropped:
            self.recovery.forget()
        while self.store.ended:
            self.keepers.release(self.store.ended.pop())
        while self.store.freed:
            segment = self.store.freed.pop()
            self.recovery.discard(segment)
            (self.files if segment.device == "cpu" else self.keepers).free(segment)

    def _on_drop(self, peer: Peer) -> None:
        self._waiting.disconnect(peer)
        self.store.disconnect(peer, time.time())

    def _on_keeper_death(self, device: str) -> None:
        for lease in self.store.lose(device, time.time()):
            self.notify(lease.peer, {"event": "lost", "lease": lease.id})
        self.free_what_ended()

    # Requests

    def _has_request(self) -> bool:
        return bool(self._router.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _receive_request(self) -> None:
        identity, frame = self._router.recv(), self._router.recv()
        request_id = None
        try:
            if self._router.get(_RCVMORE):
                count = 1 + len(self._router.recv_multipart())
                raise InvalidRequestError(f"a request is one frame, not {count}")
            message = protocol.decode(frame)
            request_id = Fields(message).optional("id", str)
            if request := self._admit(identity, message):
                self._attempt(Waiter(request, time.monotonic() + request.wait))
        except Exception as error:
            self._send(identity, protocol.encode_error(for_client(error)) | {"id": request_id})
        self._apply_changes()

    def _admit(self, identity: bytes, message: Message) -> Request | None:
        """Do what every message does, and return the request in it, if it has one."""
        fields, by_token = Fields(message), self.connections.by_token
        token = fields.need("token", str)
        if message.get("op") == "adopt" and token in by_token:
            self.connections.read(by_token[token])  # its fds were sent first
        connection = by_token.get(token)
        if not (connection and (peer := connection.peer)):
            raise AccessDeniedError("the request's token is not that of an open connection")
        connection.identity = identity
        if releases := fields.list_of("release", str):
            for lease_id in releases:
                self._waiting.cancel(peer, lease_id)
                connection.inbox.pop(lease_id, None)
                self.store.release(peer, lease_id, time.time())
            self._apply_changes()
        if message.get("op") == "release":
            return None
        request = Request(message, peer, connection.inbox)
        expires = fields.optional("expires", float)
        if expires is not None and time.monotonic() > expires + request.wait:
            raise DaemonUnavailableError("the request timed out before the daemon could begin it")
        return request

    def _attempt(self, waiter: Waiter) -> None:
        request, began = waiter.request, time.monotonic()
        try:
            reply = operations.run(self, request)
        except Forwarded:
            return
        except Busy:
            self._waiting.add(waiter, None, began + _BUSY_PAUSE)
            return
        except NotYet as not_yet:
            if began < waiter.until:
                self._waiting.add(waiter, not_yet.key, waiter.until)
                return
            reply = protocol.encode_error(not_yet.error)
        except Exception as error:
            reply = protocol.encode_error(for_client(error))
        self.free_what_ended()  # before the reply, so that no crash can undo a `delete`
        self.notify(request.peer, reply | {"id": request.id})
        if self._metrics:
            op = request.op if request.op in operations.BY_NAME else "unknown"
            self._metrics.count(op, reply.get("error"), time.monotonic() - began)

    def notify(self, peer: Peer, message: Message) -> None:
        if connection := self.connections.by_peer.get(peer.id):
            self._send(connection.identity, message)

    def _send(self, identity: bytes, message: Message) -> None:
        frame = protocol.encode(message)
        self._router.send(identity, _MORE)
        self._router.send(frame)
