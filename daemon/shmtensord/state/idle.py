"""The entries that no one holds, in the order in which they are to go.

No method here costs more when there are more entries.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterator
from itertools import islice

from shmtensord.state.model import Version
from shmtensord.state.usage import Footprint, Part, parts_of


class Evictables:
    """The entries that may be evicted now, least recently used first."""

    def __init__(self, pinned: Footprint) -> None:
        self._pinned = pinned  # which counts a version only while it is not here
        self._members: dict[Version, list[Part]] = {}
        # Each resource has its own queue, so that a search for fds, say, does not have to pass
        # over the entries that have none. A plain dict is slow to find its first key after many
        # have been removed.
        self._queues: defaultdict[str, OrderedDict[Version, None]] = defaultdict(OrderedDict)

    def __contains__(self, version: object) -> bool:
        return version in self._members

    def add(self, version: Version, *, as_oldest: bool = False) -> None:
        parts = parts_of(version.record)
        self._members[version] = parts
        self._pinned.remove(parts)
        for _, takes in parts:
            for resource in takes:
                self._queues[resource][version] = None
                if as_oldest:
                    self._queues[resource].move_to_end(version, last=False)

    def discard(self, version: Version) -> None:
        parts = self._members.pop(version, None)
        if parts:
            self._pinned.add(parts)
            for resource in {resource for _, takes in parts for resource in takes}:
                queue = self._queues[resource]
                del queue[version]
                if not queue:
                    del self._queues[resource]

    def oldest(self, resource: str, but: Version | None) -> Version | None:
        """The least recently used one that takes some of this resource."""
        return next((each for each in self._queues.get(resource, ()) if each is not but), None)

    def used_since(self, time: float, besides: Container[Version]) -> Iterator[Version]:
        """The most recently used first."""
        for version in reversed(self._members):
            if version not in besides:
                if version.last_used <= time:
                    return
                yield version


class Deadlines:
    """When each entry's `idle_ttl` runs out, filed under that second."""

    def __init__(self) -> None:
        self._by_second: dict[int, dict[Version, float]] = {}
        self._second_of: dict[Version, int] = {}
        self._earliest = 0  # nothing is filed under an earlier second

    def add(self, version: Version, deadline: float) -> None:
        second = max(int(deadline), self._earliest)
        self._second_of[version] = second
        self._by_second.setdefault(second, {})[version] = deadline

    def discard(self, version: Version) -> None:
        second = self._second_of.pop(version, None)
        if second is not None:
            del self._by_second[second][version]
            if not self._by_second[second]:
                del self._by_second[second]

    def due(self, now: float, most: int) -> list[Version]:
        """Some of those whose time has come, if there are any."""
        if now - self._earliest > len(self._by_second) + 1:  # a search is shorter than the walk
            self._earliest = min([int(now), *self._by_second])
        while self._earliest < int(now) and self._earliest not in self._by_second:
            self._earliest += 1
        filed = self._by_second.get(self._earliest, {})
        return list(islice((version for version, when in filed.items() if when <= now), most))
