"""What is said on the side socket: a greeting each way, and then the label on each batch of fds."""

from msgspec import Struct

from shmtensor._wire.commands import Text
from shmtensor._wire.limits import Strategy

PROTOCOL = 2

# The label of `shmtensor-ctl`, for which a full daemon still has a few connections.
OPERATOR_LABEL = "shmtensor-ctl"


class Hello(Struct):
    """The client's greeting."""

    protocol: int
    label: Text | None = None
    hostname: Text | None = None


class Welcome(Struct):
    """The daemon's answer. A refusal is an ordinary `Reply` with an error instead."""

    protocol: int
    token: str  # each request carries it, which ties the request to this side socket
    clock: float  # the daemon's monotonic time
    version: str  # of the daemon's shmtensor
    default_strategy: Strategy


class Tagged(Struct):
    """Any message with a request's id. A packet of fds has just this, to say whose they are."""

    id: Text
