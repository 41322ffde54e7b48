"""What the daemon and a keeper say to each other. The keeper answers each order, in turn."""

from typing import Literal

from msgspec import Struct

from shmtensor._wire.replies import DeviceHandle


class KeeperOrder(Struct):
    """`export` a segment for a lease, `release` all that a lease got, or `free` a segment."""

    op: Literal["export", "release", "free"]
    segment: str = ""
    size: int = 0
    lease: str = ""


class KeeperAnswer(DeviceHandle):
    shortfall: int | None = None  # if the GPU is full, how many bytes it lacks
