"""What is said on the side socket: a greeting each way, and then the label on each batch of fds."""

from msgspec import Struct

from shmtensor._wire.commands import Text

PROTOCOL = 1

# A client lists this feature to say that new fields in an `Entry`, `Holder` or `Stats` are safe.
IGNORES_UNKNOWN_FIELDS = "ignores_unknown_fields"
# A daemon lists this one if entries of different names may lie in one segment.
SHARED_SEGMENTS = "shared_segments"
# A daemon lists this one if it knows the put option `keep`.
KEEP = "keep"
# A daemon lists this one if its default strategy is `file_descriptor`.
MEMFDS_BY_DEFAULT = "memfds_by_default"

# The label of `shmtensor-ctl`, for which a full daemon still has a few connections.
OPERATOR_LABEL = "shmtensor-ctl"

# A daemon's features also include the `op` of each command that it has. The first release sent no
# list, and had these. Never add to them.
FIRST_FEATURES = frozenset(
    {"begin", "get_or_begin", "revise", "allocate", "resize", "adopt", "commit"}
    | {"get", "export", "transfer", "claim", "resume"}
    | {"info", "list", "stats", "delete", "shutdown"}
)


class Hello(Struct):
    """The client's greeting."""

    protocol: int
    label: Text | None = None
    hostname: Text | None = None
    features: frozenset[Text] = frozenset()


class Welcome(Struct):
    """The daemon's answer. A refusal is an ordinary `Reply` with an error instead."""

    protocol: int
    token: str  # each request carries it, which ties the request to this side socket
    clock: float  # the daemon's monotonic time
    features: frozenset[str] = FIRST_FEATURES


class Tagged(Struct):
    """Any message with a request's id. A packet of fds has just this, to say whose they are."""

    id: Text
