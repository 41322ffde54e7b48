"""What is said on the side socket: a greeting each way, and then the label on each batch of fds.

A client and a daemon work together only if they have the same `PROTOCOL`. So that two releases
which cannot work together can still say so, three things are the same in every protocol:

- The client speaks first, with a msgpack map that has its number under "protocol".
- The serving process itself answers, with a map that has its own number there.
- An answer that refuses the client has an "error" and a "message", which the client raises.
"""

from pathlib import Path

from msgspec import Struct

from shmtensor._wire import codec
from shmtensor._wire.commands import Text
from shmtensor._wire.limits import HostStrategy
from shmtensor._wire.replies import Reply
from shmtensor.errors import InvalidRequestError

# Raise this with any change that the other side of an earlier release would misread.
PROTOCOL = 2

# The label of `shmtensor-ctl`, for which a full daemon still has a few connections.
OPERATOR_LABEL = "shmtensor-ctl"


class Greeting(Struct):
    """The part of a client's greeting that a daemon of any protocol can read."""

    protocol: int


class Hello(Greeting):
    """The client's greeting."""

    label: Text | None = None
    hostname: Text | None = None
    marks_events: bool = False  # whether each event is to come behind an empty frame


class Welcome(Struct):
    """The daemon's answer to a client that it admits."""

    protocol: int
    token: str  # each request carries it, which ties the request to this side socket
    clock: float  # the daemon's monotonic time
    version: str  # of the daemon's shmtensor
    default_strategy: HostStrategy


class Rejection(Reply):
    """The daemon's answer to a client that it turns away."""

    protocol: int = 1  # that protocol's refusals are the only ones without a number


class Tagged(Struct):
    """Any message with a request's id. A packet of fds has just this, to say whose they are."""

    id: Text


class OtherProtocolError(InvalidRequestError):
    """The daemon speaks another protocol than this process.

    It is no `DaemonUnavailableError`, since callers wait those out, and waiting does not cure this.
    """

    daemon_protocol: int


def describe_mismatch(client: int, daemon: int) -> str:
    """The cure is always to bring the older side up to date."""
    if client < daemon:
        cure = (
            "restart this program with the daemon's release of shmtensor "
            "(the tensors that it holds stay valid until then)"
        )
    else:
        cure = (
            "install this release of shmtensor for the daemon, and run 'shmtensor-ctl restart' "
            "(entries in host memory stay)"
        )
    return f"the client speaks protocol {client} and the daemon speaks protocol {daemon}; {cure}"


def read_welcome(answer: bytes, address: Path) -> Welcome:
    """Raises the daemon's refusal, if that is what it answered."""
    # A welcome can be read as a refusal too, which then has no error.
    refusal = codec.decode(answer, Rejection)
    if refusal.protocol != PROTOCOL:
        # In our own words, since an earlier release does not know today's cure.
        mismatch = describe_mismatch(PROTOCOL, refusal.protocol)
        error = OtherProtocolError(f"cannot use the daemon at {address}: {mismatch}")
        error.daemon_protocol = refusal.protocol
        raise error
    refusal.raise_if_error()
    return codec.decode(answer, Welcome)
