"""What every operation works with, and the ways in which it may put off its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shmtensor.errors import (
    ShmTensorError,
)
from shmtensor.protocol import Message
from shmtensord.config import Config
from shmtensord.connection import Connection
from shmtensord.connections import Connections
from shmtensord.keepers import Keepers
from shmtensord.model import Key, Peer, Segment
from shmtensord.recovery import Recovery
from shmtensord.request import Request
from shmtensord.segments import SegmentFiles
from shmtensord.store import Store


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
