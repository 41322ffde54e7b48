"""The ZeroMQ socket on which requests arrive, and replies and events leave."""

import os

import zmq

from shmtensor._wire import address, codec
from shmtensor._wire.limits import MAX_MESSAGE_BYTES
from shmtensor._wire.replies import Event, Reply
from shmtensord.net.listeners import Listeners
from shmtensord.net.peers import Peers
from shmtensord.state.model import Peer

# As plain ints, since pyzmq's enums are slow to compare and combine.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_SNDMORE = int(zmq.SNDMORE)
_RCVMORE = int(zmq.RCVMORE)


class Router:
    """A ROUTER on the listening socket that we were given. It knows a client by an *identity*."""

    def __init__(self, listeners: Listeners, peers: Peers) -> None:
        self._peers = peers
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._socket.sndhwm = 0  # no limit: at its limit, a ROUTER drops replies silently
        self._socket.set(zmq.USE_FD, os.dup(listeners.requests.fileno()))
        self._socket.bind(f"ipc://{address.inside(listeners.folder, address.REQUEST_SOCKET)}")
        self.fd = self._socket.fileno()
        # Past pyzmq's wrapper in Python, which serves only kinds of socket that we do not use.
        self._send = super(zmq.Socket, self._socket).send
        # The fd signals only a change, and any use of the socket may use up that signal. So it is
        # safe to sleep on the fd only if nothing has been done since `has_request` said no.
        self.is_drained = False

    def has_request(self) -> bool:
        self.is_drained = not self._socket.get(_EVENTS) & _POLLIN  # type: ignore[operator]
        return not self.is_drained

    def receive(self) -> tuple[bytes, list[bytes]]:
        """The sender's ZeroMQ identity, and the frames of its message."""
        identity = self._socket.recv()
        frames = [self._socket.recv()]
        if self._socket.get(_RCVMORE):
            frames += self._socket.recv_multipart()
        return identity, frames

    def tell(self, peer: Peer, message: Reply | Event) -> None:
        """Does nothing if the peer has hung up."""
        side = self._peers.by_id.get(peer.id)
        if side:
            self.send(side.identity, message, side.marks_events and isinstance(message, Event))

    def send(self, identity: bytes, message: Reply | Event, marked: bool = False) -> None:
        """Fields that are None are left out. A `marked` message comes behind an empty frame."""
        fields = {
            key: value for key, value in codec.fields_of(message).items() if value is not None
        }
        frame = codec.encode(fields)
        self.is_drained = False
        self._send(identity, _SNDMORE)
        if marked:
            self._send(b"", _SNDMORE)
        self._send(frame)

    def close(self) -> None:
        self._context.destroy(linger=200)
