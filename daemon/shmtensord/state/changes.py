"""What has happened in the store, and has yet to be acted on."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from shmtensord.state.model import Key, Record, Segment, Version


@dataclass(slots=True)
class Changes:
    """The store adds to these. Its owner does the I/O for each item, and removes it."""

    deleted: list[Key] = field(default_factory=list)  # names that were deleted, evicted or expired
    dropped: list[Record] = field(default_factory=list)  # of committed versions that are gone
    demoted: list[Version] = field(default_factory=list)  # their stored state is out of date
    ended_leases: list[str] = field(default_factory=list)
    freed: list[Segment] = field(default_factory=list)  # no version refers to them any more
    # What requests may be waiting for: the key of a name that has a new version or has lost its
    # builder, or the topic of a lock that is free.
    topics: set[Hashable] = field(default_factory=set)
