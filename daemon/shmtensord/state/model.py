"""The things that the store keeps."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct, structs

from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import shifted
from shmtensor._wire.commands import Count, Seconds
from shmtensor._wire.entry import Kind, Origin, State
from shmtensor._wire.limits import GpuStrategy, HostStrategy, MemoryKind
from shmtensor._wire.metadata import EMPTY
from shmtensor.errors import InvalidRequestError

changed = structs.replace  # a copy of a frozen struct, with other values in some fields


class Key(NamedTuple):
    """Each user has names of their own."""

    owner: int
    name: str


class Peer(Struct, frozen=True):
    """One connected client. The kernel vouches for its ids. It chose `label` and `hostname`."""

    id: str
    uid: int
    pid: int | None
    command: str
    label: str | None
    hostname: str
    groups: tuple[int, ...] = ()
    admin: bool = False


class Segment(Struct, frozen=True):
    """One block of shared memory. Several versions may lie in it."""

    id: str
    size: int
    strategy: MemoryKind
    device: str = HOST
    cgroup: str = ""  # stands for its publisher's, to which the kernel charges its pages
    parked: bool = False  # it is a file that the daemon opens for each reader, and so takes no fd
    window: tuple[int, int] | None = None  # in a batch's segment, this version's offset and size


class Terms(Struct, frozen=True):
    """What a publisher asks for when it begins a version."""

    name: str | None
    strategy: HostStrategy = "file_descriptor"
    writable: bool = False
    metadata: bytes = EMPTY
    fingerprint: str | None = None
    if_version: int | None = None
    idle_ttl: Seconds | None = None
    evictable: bool = False
    device: str | None = None
    owner: int | None = None  # a uid; only an admin may name another than its own
    readers: int | None = None  # a gid, or -1 for everyone
    keep: Count | None = None
    kind: Kind = "tree"
    part_of: str | None = None  # the id of the queue or stream whose items it holds
    origin: Origin | None = None  # None in the oldest records; see `origins.origin_of`
    is_derived: bool = False  # whether the fingerprint is the library's work, and not the user's
    stamps: bytes = b""  # of the files that it was built from, for later callers to check
    gpu_strategy: GpuStrategy | None = None  # if its publisher chose one


class Record(Struct, frozen=True):
    """Everything about a version except who holds it. This is what is stored for a restart."""

    id: str
    terms: Terms
    creator: Peer
    created: Seconds  # by the wall clock, and so only for reports
    number: int = 0
    segments: tuple[Segment, ...] = ()
    manifest: bytes = b""
    nbytes: int = 0
    num_tensors: int = 0
    published: Seconds | None = None  # by the monotonic clock; the oldest records lack it
    is_relative: bool = False  # whether the manifest counts from the start of its segment's window

    @property
    def owner(self) -> int:
        return self.creator.uid if self.terms.owner is None else self.terms.owner

    @property
    def key(self) -> Key | None:
        # Each commit reads this dozens of times, so it calls neither `owner` nor `Key`.
        terms = self.terms
        if terms.name is None:
            return None
        owner = self.creator.uid if terms.owner is None else terms.owner
        return tuple.__new__(Key, (owner, terms.name))

    @property
    def is_on_disk(self) -> bool:
        return self.terms.strategy == "disk"

    @property
    def gpu_strategy(self) -> GpuStrategy | None:
        """The kind of its segments on GPUs, if it has any."""
        kinds = {segment.strategy for segment in self.segments}
        if "cuda_ipc" in kinds:
            return "cuda_ipc"
        return "cuda_vmm" if "cuda_vmm" in kinds else None

    @property
    def window(self) -> tuple[int, int] | None:
        return self.segments[0].window if self.is_relative else None

    @property
    def absolute_manifest(self) -> bytes:
        """As a reader of whole segments needs it."""
        window = self.window
        return shifted(self.manifest, window[0]) if window else self.manifest


@dataclass(eq=False)
class Version:
    """A record, with what changes as it is used. Times are by the monotonic clock."""

    record: Record
    state: State
    last_used: float
    leases: dict[str, "ActiveLease"] = field(default_factory=dict)
    in_grace: bool = False  # it was restored, and counts as held until its holders can be back
    is_equipped: bool = False  # only for a pending queue, stream or cache
    began_at: int = 0  # for a draft, the number that its name's next version had when it began


@dataclass(eq=False, slots=True)
class ActiveLease:
    """The daemon's record of one lease."""

    id: str
    peer: Peer
    version: Version
    since: float
    transfer: bool = False  # another process may claim it
    mark: int = 0  # the byte that its holder's openings have locked, if they have


def require_kind(record: Record, wanted: Kind) -> None:
    """An entry is never read as one of another kind, nor replaced by one."""
    kind = record.terms.kind
    if kind != wanted:
        opener = {
            "tree": "get()",
            "queue": "shmtensor.Queue",
            "stream": "shmtensor.Stream",
            "cache": "SharedCache",
        }[kind]
        raise InvalidRequestError(
            f"{record.terms.name!r} is a {kind}, not a {wanted}; open it with {opener}, "
            "or else use another name or delete it first"
        )
