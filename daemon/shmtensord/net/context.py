"""What every operation works with, and the ways in which it may put off its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shmtensor._wire.protocol import Message
from shmtensor.errors import ShmTensorError
from shmtensord.backends.cuda_ipc import Keepers
from shmtensord.backends.files import SegmentFiles
from shmtensord.net.peers import Connections
from shmtensord.net.request import Request
from shmtensord.net.side_socket import Connection
from shmtensord.recovery.recovery import Recovery
from shmtensord.service.config import Config
from shmtensord.state.model import Key, Peer, Segment
from shmtensord.state.store import Store


@dataclass
class NotYet(Exception):
    """Run the request again when `key` changes; answer `error` once it may wait no longer."""

    key: Key
    error: ShmTensorError


class Busy(Exception):
    """Run the request again in a moment."""


class Forwarded(Exception):
    """A keeper has the request, and its answer will be the reply."""


class Host(Protocol):
    """What operations need of the server."""

    config: Config
    store: Store
    files: SegmentFiles
    keepers: Keepers
    recovery: Recovery
    connections: Connections
    ready: bool

    def notify(self, peer: Peer, message: Message) -> None: ...
    def free_what_ended(self) -> None: ...
    def stop(self, status: int = 0) -> None: ...


def connection_of(host: Host, request: Request) -> Connection:
    return host.connections.by_peer[request.peer.id]


def hand_over(host: Host, request: Request, segments: Sequence[Segment]) -> Message:
    fds, sizes, devices = [], [], []
    for segment in segments:
        sizes.append(segment.size)
        devices.append(segment.device)
        if segment.device == "cpu":
            fds.append(host.files.fd(segment))
    connection_of(host, request).send_handles(request.id, fds)
    return {"handles": len(fds), "sizes": sizes, "devices": devices}
