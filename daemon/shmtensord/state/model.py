"""The things that the store keeps."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shmtensor._segments import Strategy
from shmtensor.entry import State


class Key(NamedTuple):
    """Each user has names of their own."""

    owner: int
    name: str


@dataclass(frozen=True)
class Peer:
    """One connection. Its ids are the kernel's word; `label` and `hostname` its own."""

    id: str
    uid: int
    pid: int | None
    command: str
    label: str | None
    hostname: str
    groups: tuple[int, ...] = ()
    admin: bool = False


@dataclass(frozen=True)
class Segment:
    id: str
    size: int
    strategy: Strategy | Literal["cuda_ipc"]
    device: str = "cpu"


@dataclass(frozen=True)
class Terms:
    """What a publisher asks for when it begins a version."""

    name: str | None
    strategy: Strategy = "file_descriptor"
    writable: bool = False
    metadata: bytes = b"\x80"
    fingerprint: str | None = None
    if_version: int | None = None
    idle_ttl: float | None = None
    evictable: bool = False
    device: str | None = None
    owner: int | None = None  # if not its creator, who is then an admin
    readers: int | None = None  # a gid, or -1 for everyone


@dataclass(frozen=True)
class Record:
    """All that there is to know of a version but who holds it. `Store.restore` takes it back."""

    id: str
    terms: Terms
    creator: Peer
    created: float
    number: int = 0
    segments: tuple[Segment, ...] = ()
    manifest: bytes = b""
    nbytes: int = 0
    num_tensors: int = 0

    @property
    def owner(self) -> int:
        return self.creator.uid if self.terms.owner is None else self.terms.owner

    @property
    def key(self) -> Key | None:
        return None if self.terms.name is None else Key(self.owner, self.terms.name)


@dataclass(eq=False)
class Version:
    record: Record
    state: State
    last_used: float
    leases: dict[str, "Lease"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Lease:
    id: str
    peer: Peer
    version: Version
    since: float
    transfer: bool = False  # another process may claim it
