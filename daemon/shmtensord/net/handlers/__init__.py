"""What each request does. The server calls `run`, and owns the sockets."""

from collections.abc import Callable

from shmtensor._wire.protocol import Message
from shmtensor.errors import InvalidRequestError
from shmtensord.net.context import Host
from shmtensord.net.handlers import manage as managing
from shmtensord.net.handlers import publish as publishing
from shmtensord.net.handlers import read as reading
from shmtensord.net.request import Request

BY_NAME: dict[str, Callable[[Host, Request], Message]] = {
    "begin": publishing.begin,
    "get_or_begin": publishing.get_or_begin,
    "revise": publishing.revise,
    "allocate": publishing.allocate,
    "resize": publishing.resize,
    "adopt": publishing.adopt,
    "commit": publishing.commit,
    "get": reading.get,
    "export": reading.export,
    "transfer": reading.transfer,
    "claim": reading.claim,
    "resume": reading.resume,
    "info": managing.info,
    "list": managing.list_entries,
    "stats": managing.stats,
    "delete": managing.delete,
    "shutdown": managing.shutdown,
}


def run(host: Host, request: Request) -> Message:
    if request.op not in BY_NAME:
        raise InvalidRequestError(f"unknown operation {request.op!r:.80}")
    return BY_NAME[request.op](host, request)
