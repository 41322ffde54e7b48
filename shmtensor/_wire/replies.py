"""Everything that the daemon sends on the request socket."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from shmtensor import errors
from shmtensor._wire import metadata
from shmtensor._wire.entry import Entry, FollowerStatus, Stats
from shmtensor._wire.limits import MemoryKind

MAX_FINGERPRINTS = 256  # the latest of a name's, which its followers remember for it

_Text = Annotated[str, Meta(max_length=4096)]
_Time = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Fingerprints = Annotated[list[_Text], Meta(max_length=MAX_FINGERPRINTS)]


@dataclass(frozen=True)
class PackedEntry(Entry):
    """An `Entry` as it travels. The daemon passes the metadata on without unpacking it."""

    metadata: bytes  # type: ignore[assignment]

    if not TYPE_CHECKING:

        def __init__(self, **fields):
            vars(self).update(fields)  # a frozen dataclass's own `__init__` is ten times slower

    def unpacked(self, **changes: Any) -> Entry:
        """The entry as a user gets it, with `changes` to its fields."""
        entry = object.__new__(Entry)
        vars(entry).update(vars(self), metadata=metadata.unpack(self.metadata), **changes)
        return entry


class Reply(Struct, kw_only=True):
    """The fields that any reply may have. A command with no result is answered with just these."""

    id: str | None = None  # of the request
    error: str | None = None  # the name of a class in `shmtensor.errors`
    message: str | None = None
    handles: int | None = None  # how many fds were sent ahead of it, on the side socket

    @classmethod
    def of_error(cls, error: errors.ShmTensorError) -> Self:
        return cls(error=type(error).__name__, message=str(error))

    def raise_if_error(self) -> None:
        if self.error:
            raise errors.BY_NAME.get(self.error, errors.ShmTensorError)(self.message)


class Segments(Reply):
    """The size and the device of each segment.

    Each comes with an fd, in order, but for those of `cuda_ipc` and new ones of `cuda_vmm`.
    """

    sizes: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    kinds: tuple[MemoryKind, ...] = ()  # may be empty if all are on the host


class Deploy(Struct):
    """What a follower keeps of a deployed version, to give it back after a full stop."""

    time: _Time  # of its first publication, by the daemon's monotonic clock
    life: int  # it rises each time that the name is deleted
    fingerprints: _Fingerprints  # the explicit ones that the name has had
    # The rest are the version's terms.
    strategy: _Text
    writable: bool
    metadata: bytes
    fingerprint: _Text | None
    is_derived: bool
    idle_ttl: _Time | None
    evictable: bool
    readers: Annotated[int, Meta(ge=-1)] | None  # a gid, or -1 for everyone
    keep: Annotated[int, Meta(ge=0)] | None


class Verdict(Reply):
    """What becomes of a follower's deploy after a full stop. If "begun", it has a draft to fill."""

    epoch: str
    outcome: Literal["begun", "superseded", "ended"]


class Permit(Struct, array_like=True):
    """Leave to get a version again, for as long as the board has `mark` in this `slot`."""

    slot: int
    mark: int
    version: int
    paths: list[str | None]  # to the daemon's fd of each segment, if it keeps one


class VersionReply(Segments):
    """A new lease. It has no manifest if only one segment was asked for.

    A `GetOrBegin` that has begun a version is answered with none of these fields.
    """

    version_id: str = ""
    manifest: bytes = b""
    writable: bool = False
    entry: PackedEntry | None = None  # if the command asked to `describe` it
    stamps: bytes = b""  # for `GetOrBegin`, those of the version's `Commit`
    epoch: str | None = None  # for a follower; it changes at each full stop of the daemon
    deploy: Deploy | None = None  # for a follower, if the version is deployed, in host memory
    permit: Permit | None = None  # if it is on a new board, that board's fd is the last handle


class VersionIds(Reply):
    version_ids: list[str]


class Opening(Struct, array_like=True):
    """A version that lies in one segment of host memory, or in none."""

    manifest: int  # an index into the reply's manifests
    segment: int | None  # an index into the reply's segments
    window: tuple[int, int] | None  # as in a `BatchMember`


class Opened(Segments):
    """The first of the versions asked for. Any that is nil must be had with `claim`."""

    versions: list[Opening | None] = []
    manifests: list[bytes] = []


class RoomMade(Reply):
    made: bool  # if not, nothing was evicted


class Revision(Reply):
    base: str  # the id of the version that is being revised


class DeviceHandle(Reply):
    handle: dict[str, Any] | None = None  # only the device's back end knows what is in it


class Description(Reply):
    """One version."""

    entry: PackedEntry
    version_id: str
    # For `info`, by the daemon's monotonic clock: the time of the commit, and that of this reply.
    published: float | None = None
    clock: float | None = None


class Listing(Reply):
    entries: list[PackedEntry]


class Published(Reply):
    """The versions of a batch. Each is one of `entries`, but for its name and its number."""

    entries: list[PackedEntry]
    indexes: list[int]
    numbers: list[int]


class FollowerListing(Reply):
    version: int  # the current one
    followers: list[FollowerStatus]
    needs: list[bytes | None] = []  # each one's, if they were asked for


class Straggler(Struct):
    """A follower that does not serve its name's current `version`, which is `seconds` old."""

    name: str
    version: int
    seconds: float
    status: FollowerStatus


class Stragglers(Reply):
    count: int  # of all the followers that were looked at
    stragglers: list[Straggler]


class EntryCount(Reply):
    ending: int  # at a full stop
    lasting: int


class Totals(Reply):
    stats: Stats


class Event(Struct):
    """News of a lease, sent unasked.

    `claimed`: another process has taken over this transfer lease.
    `lost`: the lease's memory on a GPU is gone.
    `deleted`: the name that is followed under this id has ended, at this `time`.
    """

    event: Literal["claimed", "lost", "deleted"]
    lease: str
    time: float | None = None
