"""Every request that a client can make. `Command[R]` is answered with a reply of type R.

The client builds these objects, and the daemon decodes the same classes, so the annotations are
also the daemon's checks. A request's map holds the fields of an `Envelope` and of one command.
"""

import functools
import sys
from typing import Annotated, Any, ClassVar, Generic, TypeVar, get_args

from msgspec import Meta, Struct

from shmtensor._wire import replies
from shmtensor._wire.entry import Kind, Origin
from shmtensor._wire.limits import (
    MAX_BATCH,
    MAX_GPU_SEGMENT_BYTES,
    MAX_PACKED_NEEDS_BYTES,
    check_name,
)
from shmtensor._wire.replies import Reply

R_co = TypeVar("R_co", bound=Reply, covariant=True)

Text = Annotated[str, Meta(max_length=4096)]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Account = Text | Count | None  # a user or a group, by name or by number


class Envelope(Struct):
    """The fields that any request may have."""

    token: Text
    op: Text
    id: Text | None = None  # it also names the lease or the version that the request begins
    wait: Seconds | None = 0  # how long the daemon may keep it until it can be granted
    expires: Seconds | None = None  # the daemon must not begin it after this time plus `wait`
    release: list[str] | None = None  # leases to end, and waiting requests to cancel, first
    first_sent: float | None = None  # for a repeat after a crash: a time before the first attempt


RELEASE = "release"  # the op of an envelope that has no command in it, and gets no reply


class Command(Struct, Generic[R_co]):
    """The base of all commands. `op` is the name by which the daemon finds the handler."""

    op: ClassVar[str]
    # Whether the client may send it again when a crash cut it off. That is safe if it changes
    # nothing that outlives the crash, or if the daemon can tell a repeat by the version's id.
    repeatable: ClassVar[bool] = False


@functools.cache
def reply_type(command: type[Command[Any]]) -> Any:
    """The R in the `Command[R]` that a command derives from."""
    (base,) = command.__orig_bases__  # type: ignore[attr-defined]
    return get_args(base)[0]


# Reading


class ByName(Command[R_co]):
    """The base of the commands that are about an entry that exists, or is expected to."""

    name: str
    owner: Account = None  # by default, the caller

    def __post_init__(self) -> None:
        check_name(self.name)


class Selection(ByName[R_co]):
    """The base of the commands that pick one version of a name: by default, the current one."""

    version: Count | None = None
    min_version: Count | None = None


class Get(Selection[replies.VersionReply]):
    """Take a lease on a version."""

    op = "get"
    repeatable = True
    describe: bool = False
    follows: bool = False  # the reply is to have what a follower needs after a full stop
    epoch: Text | None = None  # with `follows`; as in `Info`
    wants_permit: bool = False  # to get the version again with no request; see `permits`
    needs_board: bool = False  # a new board ends the connection's earlier permits


class GetMany(Command[replies.VersionIds]):
    """Take a lease on a version of each name, all at one moment. `leases` are their ids."""

    op = "get_many"
    repeatable = True
    names: Annotated[list[str], Meta(max_length=MAX_BATCH)]
    leases: list[Text]
    owner: Account = None
    version: Count | None = None
    min_version: Count | None = None


class Open(Command[replies.Opened]):
    """Get the manifests and the fds of leased versions: of as many as fit in one reply."""

    op = "open"
    repeatable = True
    version_ids: Annotated[list[Text], Meta(max_length=MAX_BATCH)]


class Export(Command[replies.DeviceHandle]):
    """Get a handle to a leased `cuda_ipc` segment. The first one allocates the segment."""

    op = "export"
    lease: Text
    segment: Count


class Transfer(Command[Reply]):
    """Take a lease that another process may claim."""

    op = "transfer"
    repeatable = True
    version_id: Text


class Claim(Command[replies.VersionReply]):
    """Take a lease on a version by its id, and end the `transfer` lease that kept it alive."""

    op = "claim"
    repeatable = True
    version_id: Text
    transfer: Text | None = None
    segment: Count | None = None  # get this segment alone, and no manifest
    describe: bool = False


class Resume(Command[Reply]):
    """Take again the leases and the locks that were held before the daemon restarted."""

    op = "resume"
    leases: list[tuple[Text, Text, bool]]  # each one's id, its version's, and if it is a transfer


class Lock(Command[Reply]):
    """Take the caller's user's lock of this name, when it is free and after those who asked before.

    It ends as a lease does: when the request's id is released, or its holder hangs up.
    """

    op = "lock"
    repeatable = True
    name: str

    def __post_init__(self) -> None:
        check_name(self.name)


LOCK_PREFIX = "lock:"  # in `Resume`, this and a lock's name stand in place of a version's id


class Follow(ByName[Reply], kw_only=True):
    """Say how a follower stands. The daemon remembers that until `follower` is released."""

    op = "follow"
    repeatable = True
    follower: Text
    serial: Count  # of two reports that overtake each other, the higher one counts
    version: Count  # the one that it serves
    newest: Count  # the last one that it has tried to take
    error: Text | None = None
    binds_module: bool = False
    # What its module needs of a version, for publishers to check.
    needs: Annotated[bytes, Meta(max_length=MAX_PACKED_NEEDS_BYTES)] | None = None


class ListFollowers(ByName[replies.FollowerListing]):
    """Ask how each follower of a name stands."""

    op = "followers"
    repeatable = True
    with_needs: bool = False  # for a publisher, and so the name need not exist


class ListStragglers(Command[replies.Stragglers]):
    """Ask which followers lag or are stuck, of all the names that the caller may see."""

    op = "stragglers"
    repeatable = True


class Republish(ByName[replies.Verdict], kw_only=True):
    """As `Begin`, on the terms of a follower's deploy, if a full stop has lost the name that."""

    op = "republish"
    repeatable = True
    deploy: replies.Deploy
    newest: Annotated[int, Meta(ge=0, lt=1 << 60)]  # the highest number that the follower has seen


# Publishing


class Publication(Command[R_co]):
    """The base of the commands that begin a version. These fields are the version's terms."""

    name: str | None = None  # None for a version that lives only as long as it is held
    metadata: bytes | None = None
    strategy: Text | None = None
    device: Text | None = None
    if_version: Count | None = None
    idle_ttl: Seconds | None = None
    evictable: bool | None = False
    readers: Account = None
    owner: Account = None
    fingerprint: Text | None = None
    is_derived: bool = False  # whether the fingerprint is the library's work, and not the user's
    origin: Origin = "deployed"
    writable: bool = False
    keep: Count | None = None  # by default, as many as the version that it replaces
    kind: Kind = "tree"
    part_of: Text | None = None  # the id of the queue or stream whose items it will hold

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name)


class Begin(Publication[Reply]):
    """Begin a pending version. The request's id names it, and also the publisher's lease on it."""

    op = "begin"
    repeatable = True


class Put(Publication[replies.Description]):
    """Begin and commit in one step. The version lies in a sealed memfd, sent just before."""

    op = "put"
    repeatable = True
    manifest: bytes = b""
    count: Annotated[int, Meta(ge=0, le=1)] = 0  # of fds; a tree with no tensors needs none


class GetOrBegin(Publication[replies.VersionReply]):
    """As `Get` if a version fits the terms. Else as `Begin`, for one caller at a time.

    The reply has a manifest only in the first case. A tree that is not current is only an offer:
    the caller checks it, and asks again with its id in `stale` or as `approved`.
    """

    op = "get_or_begin"
    repeatable = True
    min_version: Count | None = None
    describe: bool = False
    stale: list[Text] = []  # the ids of built versions that the caller has found out of date
    approved: Text | None = None  # the id of an offered version, which is to be current again
    aliases: list[Text] = []  # other spellings of the fingerprint, such as with another dtype


class Revise(ByName[replies.Revision]):
    """As `Begin`, for one caller at a time, on the terms of the name's current version."""

    op = "revise"
    repeatable = True
    metadata: bytes | None = None
    if_version: Count | None = None


class Equip(Command[Reply]):
    """Give a pending queue, stream or cache its segments. The other fields are a cache's."""

    op = "equip"
    version_id: Text
    max_bytes: Count = 0
    evicts: bool = False


class Grow(Command[Reply]):
    """Let a cache's index have this many levels, or its log this many bytes, if it has room."""

    op = "grow"
    repeatable = True
    version_id: Text
    levels: Count = 0
    log_size: Count = 0


class Allocate(Command[replies.Segments]):
    """Add new segments to a pending version. The reply always has their `kinds`."""

    op = "allocate"
    version_id: Text
    sizes: list[int]
    device: Text | None = None


class Provide(Command[Reply]):
    """Give a new `cuda_vmm` segment of a pending version its memory: one fd, sent just before."""

    op = "provide"
    draft: Text  # the pending version's id
    segment: Count
    nbytes: Annotated[int, Meta(ge=0, le=MAX_GPU_SEGMENT_BYTES)]  # as the GPU rounded it up


class MakeRoom(Command[replies.RoomMade]):
    """Evict entries for a pending version, at a limit that only its publisher can see."""

    op = "make_room"
    version_id: Text
    where: Text  # a `headroom.Place`, or the name of a GPU
    size: Count


class Resize(Command[Reply]):
    """Change the size of a pending version's last segment."""

    op = "resize"
    version_id: Text
    size: Count


class Adopt(Command[Reply]):
    """Add the shared memory behind `count` fds, sent just before, to a pending version."""

    op = "adopt"
    version_id: Text
    count: Count


class Commit(Command[replies.Description]):
    """Publish a pending version. It may reuse some `segments` of another version, its `base`."""

    op = "commit"
    repeatable = True
    version_id: Text
    manifest: bytes
    stay_leased: bool = False  # the publisher's lease goes on, as an ordinary one
    base: Text | None = None
    segments: list[int] | None = None
    stamps: bytes = b""  # of the files that it was built from; the daemon only stores them


class BatchMember(Struct, array_like=True):
    """One version of a batch. With a `window`, it has only that part of its one segment."""

    name: str
    manifest: Count  # an index into the batch's manifests
    segments: list[Count]  # indexes into the pending version's
    window: tuple[Count, Count] | None = None  # an offset and a size; the manifest counts from it


class CommitMany(Command[replies.Published]):
    """Publish several versions, or none, on the terms and in the segments of a pending one."""

    op = "commit_many"
    repeatable = True
    version_id: Text
    manifests: list[bytes]
    members: Annotated[list[BatchMember], Meta(min_length=1, max_length=MAX_BATCH)]


# Managing


class Info(Selection[replies.Description]):
    """Describe a version. With `after`, it must be another than the one with that id."""

    op = "info"
    repeatable = True
    after: Text | None = None
    epoch: Text | None = None  # a `VersionConflictError` if the daemon has had a full stop since


class ListEntries(Command[replies.Listing]):
    """Describe the entries whose names match a glob. With `all`, versions in any state."""

    op = "list"
    repeatable = True
    pattern: Text
    all: bool = False


class GetStats(Command[replies.Totals]):
    """Ask for the daemon's totals."""

    op = "stats"
    repeatable = True


class Delete(ByName[replies.Description]):
    """Delete an entry. With `if_idle`, only if no one has held it for so many seconds."""

    op = "delete"
    if_idle: Seconds | None = None


class CountEntries(Command[replies.EntryCount]):
    """Ask how many entries a full stop would end."""

    op = "count_entries"
    repeatable = True


class Shutdown(Command[Reply]):
    """Stop the daemon. With `restart`, a new serving process takes over its entries."""

    op = "shutdown"
    restart: bool = False
