"""What the run tells an actor to do, and what it hears back."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.harness import MIB, STRATEGIES

SEATS = ["publisher"] * 2 + ["reader"] * 2 + ["updater"] * 3 + ["loader"] * 2
SEATS += ["streamer"] * 3 + ["broadcaster"] * 2 + ["builder"] * 2
SEATS += ["guest"] * (os.geteuid() == 0)  # only root can become another user
GUEST, QUOTA, ITEMS_OF_AN_ORDER = 61001, 512 * MIB, 3
UPDATED_KEYS = [f"seat{seat}" for seat, role in enumerate(SEATS) if role == "updater"]

# A name is a family and a strategy, such as "kept/file_system".
LASTING, DELETED = ["kept", "updated", "shared", "model", "batched"], ["churned", "built"]


def strategies_of(kind, family):
    """Writable memory cannot be on disk, and what is there does not crowd the quota."""
    return STRATEGIES if family == "shared" or kind == "crowd" else [*STRATEGIES, "disk"]


NAMES = [
    f"{family}/{strategy}"
    for family in LASTING + DELETED
    for strategy in strategies_of("put", family)
]
FAMILIES = {
    "put": ["kept", "churned", "model"],
    "put_many": ["batched"],
    "get_many": ["batched"],
    "follow_module": ["model"],
    "clone_and_roll_back": ["kept", "model"],
    "visit": ["kept"],
    "create": ["kept", "churned"],
    "share": ["shared"],
    "get_or_create": ["built"],
    "update": ["updated"],
    "delete": DELETED,
    "follow": LASTING,
    "watch": LASTING,
    "get_again": ["kept", "model", "batched"],
    "build": ["served"],  # whose names end in a number, so that new ones keep coming
    "deploy": ["served"],
}
PUBLISHING = ["put", "put_many", "create", "share", "get_or_create", "update", "build", "deploy"]

# The weight of each kind of order. A "child" is what a fork in mid-operation leaves.
ROLES = {
    "publisher": {"put": 8, "create": 5, "share": 4, "get_or_create": 5, "delete": 4}
    | {"put_many": 3, "clone_and_roll_back": 2, "swap_in_mid_request": 1, "crowd": 3}
    | {"send": 2, "recheck": 2, "audit": 1},
    "reader": {"get": 5, "lease": 5, "follow": 4, "watch": 2, "get_or_create": 3}
    | {"alease": 3, "follow_module": 3, "get_many": 3, "get_again": 6, "get_between_changes": 3}
    | {"send": 3, "receive": 6, "recheck": 4, "audit": 1},
    "updater": {"update": 16, "lease": 3, "follow": 3, "receive": 2, "recheck": 2, "audit": 1},
    "loader": {"load": 5, "get": 1, "recheck": 2, "audit": 1},
    "streamer": {"enqueue": 10, "dequeue": 10, "use_cache": 6, "recheck": 2, "audit": 0.2},
    "broadcaster": {"broadcast": 8, "listen": 10, "grow_cache": 3, "delete_cache": 1}
    | {"recheck": 2, "audit": 0.3},
    "builder": {"build": 6, "deploy": 2, "deploy_in_mid_build": 2, "intern": 6}
    | {"recheck": 2, "audit": 0.5},
    "guest": {"visit": 8, "recheck": 2, "audit": 0.5},
    "child": {"recheck": 3, "lease": 2, "follow": 2, "put": 1},
}


class Fault(NamedTuple):
    action: str  # "kill", "stop", "fork", "signal" or "fill"
    victim: str  # a role, "worker" or "daemon"


class Sighting(NamedTuple):
    """What one call showed of a version. None is what it did not show."""

    version: int | None = None
    stamp: int | None = None  # of the order that published it
    parts: dict[str, int] | None = None  # the stamp of each tensor


@dataclass
class Parcel:
    """Tensors on their way through torch.multiprocessing."""

    data: bytes
    name: str
    sighting: Sighting
    sender: int
    sent: float
    copied: bool


@dataclass
class Order:
    stamp: int  # unique and rising
    kind: str
    name: str
    seat: int | None = None
    floor: int = 0  # the name was known to have reached this version
    began: float = 0
    fault: Fault | None = None
    step: int = 0  # of the library's, at which the fault strikes
    worker_killed: bool = False
    nested: "Order | None" = None  # which a signal handler carries out in the middle of this one
    in_handler: bool = False
    parcel: Parcel | None = None  # to receive
    unclaimed: list[tuple[str, int]] = field(default_factory=list)  # for an audit: sent versions
    dead: list[int] = field(default_factory=list)  # for an audit: pids

    @property
    def family(self):
        return self.name.partition("/")[0]

    @property
    def strategy(self):
        return self.name.split("/")[1]

    @property
    def fingerprint(self):
        return self.stamp % 3 == 0

    def __str__(self):
        return f"order {self.stamp} ({self.kind} {self.name})"


@dataclass
class Outcome:
    sightings: list[Sighting] = field(default_factory=list)
    if_version: int | None = None
    built: bool = False
    sent: list[tuple[int, int]] = field(default_factory=list)  # items of the queue or the stream
    received: list[tuple[int, int]] = field(default_factory=list)
    subscription: int | None = None
    drained: bool = False  # the subscriber found no further item
    misses: int = 0  # of values that a cache had room for
    nested: "Outcome | None" = None
    parcel: Parcel | None = None
    error: str | None = None  # its class
    message: str = ""
    traceback: str = ""
    crashed: bool = False  # another process serves than before the order
    steps: int = 0
