"""What the daemon reports: entries, their holders, and totals. Times are Unix seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["tree", "queue", "stream", "cache"]
Origin = Literal["built", "deployed"]
State = Literal["pending", "current", "kept", "retired", "unnamed"]

FORKED_CHILD = "forked child"  # the label of a holder that has inherited its memory


@dataclass(frozen=True)
class Holder:
    """A process that has held `num_leases` leases on a version, the oldest from `since`."""

    pid: int | None
    command: str
    label: str | None
    hostname: str
    since: float
    num_leases: int = 1


@dataclass(frozen=True)
class SubscriberStatus:
    """A subscriber of a stream. Its `lag` is how many items have been put since its last one."""

    pid: int  # as its own PID namespace has it
    latest: bool
    lag: int


@dataclass(frozen=True)
class Entry:
    """One version of a name. A pending version has the number 0.

    Its `state` is one of these:

    - "pending": its publisher is still filling it, and no reader can get it.
    - "current": it is what a reader of the name gets.
    - "kept": it was replaced, and stays because of the put option `keep`.
    - "retired": it was replaced or deleted, and stays only until its holders let go.
    - "unnamed": it has no name, and stays only as long as it is held.

    Its `origin` is "built" if it is a copy of something that can be made again, as from
    `get_or_create`. It is "deployed" if it is someone's decision, as from `put`.
    """

    name: str | None
    version: int
    state: State
    nbytes: int
    num_tensors: int
    num_leases: int
    holders: list[Holder]
    strategy: str
    device: str
    owner: str
    creator: Holder
    metadata: dict[str, Any]
    created: float
    last_used: float
    writable: bool
    fingerprint: str | None
    idle_ttl: float | None
    evictable: bool
    readers: str | None
    segments: list[str]
    bytes_by_device: dict[str, int]
    record_bytes: int = 0  # what its plain values, keys and metadata count against the quota
    keep: int = 0  # how many previous versions the name keeps while this one is current
    kind: Kind = "tree"
    origin: Origin = "deployed"
    # Only `info` and `list` give these: a queue's number of items, a cache's counts, and a stream's
    # subscribers. A stream's depth is the largest lag among those that take every item.
    depth: int | None = None
    hits: int | None = None
    misses: int | None = None
    subscribers: list[SubscriberStatus] | None = None


@dataclass(frozen=True)
class FollowerStatus:
    """A follower of a name, and the `version` that it gives to new requests."""

    pid: int | None
    command: str
    label: str | None
    hostname: str
    version: int
    binds_module: bool  # whether it is from `follow_module`
    error: str | None  # why it cannot move to the current version


@dataclass(frozen=True)
class Stats:
    """The daemon's totals. `used_bytes` counts each segment once, whatever its state.

    What is on disk counts in `disk_bytes` alone.
    """

    pid: int
    version: str  # of the daemon's shmtensor
    used_bytes: int
    retired_bytes: int
    pending_bytes: int
    max_bytes: int
    num_entries: int
    num_leases: int
    num_connections: int
    ready: bool
    bytes_by_device: dict[str, int]
    stranded_bytes: int = 0  # left by deleted entries in segments that their neighbours still use
    disk_bytes: int = 0
    max_disk_bytes: int | None = None  # None if only the disk's size limits them
    data_dir: str = ""
    disk_faults: list[str] = field(default_factory=list)  # each names a damaged or missing file


def saved_bytes(kind: Kind, nbytes: int, pids: Sequence[int | None]) -> int:
    """How much more memory a version would take if each process that holds it had its own copy.

    `pids` has an item for each connection that holds the version. A process counts once however
    many connections it has. One in another PID namespace has no pid, so there each connection
    counts as a process.

    A queue saves nothing: each item goes to one consumer, so no one would keep a copy of it all.
    Nor is a stream counted, since its holders include producers, and most of its slots may be free.
    """
    if kind in ("queue", "stream"):
        return 0
    num_processes = len(set(pids) - {None}) + pids.count(None)
    return nbytes * max(num_processes - 1, 0)


# Users save reports beside their weights, and such a file must not depend on where this module is.
for _report in (Holder, Entry, FollowerStatus, SubscriberStatus, Stats):
    _report.__module__ = "shmtensor"
