"""What versions take of each limited resource. The totals are kept as things change.

A resource is one of those below, the memory of a device, which goes by that device's name, or
the memory that is charged to a cgroup, which goes by `charged_to`.
"""

import mmap
from collections.abc import Iterable, Sequence

from shmtensor._tree.devices import HOST
from shmtensor._wire.entry import State
from shmtensord.state.model import Record, Segment, Terms

VERSIONS = "versions"
FDS = "fds"  # the daemon holds each segment open, unless it is parked, on disk or a keeper's
STORED = "stored"  # places in the fd store
TMPFS = "tmpfs"  # bytes under `shm_dir`
RUNTIME_FOLDER = "runtime folder"  # bytes there
DISK = "disk"  # bytes in the data folder
DORMANT = "dormant"  # versions that need no daemon: they are on disk, and never expire

# A segment, or a version apart from its segments: an id, and what it takes of each resource.
Part = tuple[str, dict[str, int]]

# The states that `Accounts.committed` and `Accounts.lasting` leave out.
_UNCOMMITTED = (None, "pending")
_PASSING = (None, "pending", "retired")

_ALLOWANCE = 512
_ALLOWANCE_PER_TENSOR = 128
_REST_OF_A_RECORD = 1024  # about what its file holds besides the manifest and the metadata


def charged_to(cgroup: str) -> str:
    return "cgroup " + cgroup


def record_bytes(record: Record) -> int:
    """What a version's manifest, with its plain values, and its metadata count against the quota.

    They are free if they are no larger than it takes to describe ordinary tensors, so that tensors
    can fill a quota exactly. That allowance is tied to the tensors' bytes too, since empty tensors
    would otherwise buy any amount of it.
    """
    size = _size_of(record)
    if record.manifest and not record.nbytes:
        return size
    if size <= _ALLOWANCE:
        return 0
    for_tensors = min(_ALLOWANCE_PER_TENSOR * record.num_tensors, record.nbytes // 16)
    return 0 if size <= _ALLOWANCE + for_tensors else size


def folder_of(terms: Terms) -> str:
    """The resource from which a version's files are taken."""
    return TMPFS if terms.strategy == "file_system" and not terms.writable else RUNTIME_FOLDER


def own_part(record: Record) -> Part:
    """What a version takes apart from its segments."""
    takes = {VERSIONS: 1}
    if not record.is_on_disk:
        takes[folder_of(record.terms)] = _in_pages(_size_of(record) + _REST_OF_A_RECORD)
    elif record.terms.idle_ttl is None:
        takes[DORMANT] = 1
    charged = record_bytes(record)
    if charged:
        takes[DISK if record.is_on_disk else HOST] = charged
    # A publisher chooses its version's id. The prefix keeps that apart from the ids of segments.
    return "version " + record.id, takes


def is_stored(segment: Segment, terms: Terms) -> bool:
    """Whether the segment needs a place in the fd store to outlive a crash."""
    has_no_name = terms.writable or segment.strategy in ("file_descriptor", "cuda_vmm")
    return has_no_name and not segment.parked


def segment_parts(segments: Iterable[Segment], terms: Terms) -> list[Part]:
    """What each segment takes, in a version with these terms."""
    parts = []
    for segment in segments:
        place = DISK if segment.strategy == "disk" else segment.device
        takes = {place: segment.size}
        if place == HOST:
            pages = _in_pages(segment.size)
            takes[charged_to(segment.cgroup)] = pages
            if segment.strategy == "file_system":
                takes[TMPFS] = pages
            elif segment.parked:
                takes[RUNTIME_FOLDER] = pages
        if segment.strategy not in ("disk", "cuda_ipc") and not segment.parked:
            takes[FDS] = 1
        if is_stored(segment, terms):
            takes[STORED] = 1
        parts.append((segment.id, takes))
    return parts


def parts_of(record: Record) -> list[Part]:
    return [own_part(record), *segment_parts(record.segments, record.terms)]


def _size_of(record: Record) -> int:
    terms = record.terms
    return (
        len(record.manifest)
        + len(terms.metadata)
        + len(terms.fingerprint or "")
        + len(terms.stamps)
    )


def _in_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


class Footprint:
    """What some versions take of each resource. A part that several of them have counts once."""

    def __init__(self) -> None:
        self.amounts: dict[str, int] = {}  # with no zeros, since cgroups come and go
        self.references: dict[str, int] = {}  # how many of the versions have each part

    def __getitem__(self, resource: str) -> int:
        return self.amounts.get(resource, 0)

    def add(self, parts: Iterable[Part]) -> None:
        amounts = self.amounts
        references = self.references
        for part, takes in parts:
            count = references.get(part, 0) + 1
            references[part] = count
            if count == 1:
                for resource, amount in takes.items():
                    amounts[resource] = amounts.get(resource, 0) + amount

    def remove(self, parts: Iterable[Part]) -> None:
        amounts = self.amounts
        references = self.references
        for part, takes in parts:
            count = references.pop(part) - 1
            if count:
                references[part] = count
                continue
            for resource, amount in takes.items():
                left = amounts.pop(resource, 0) - amount
                if left:
                    amounts[resource] = left

    def change(self, parts: Iterable[Part], *, is_added: bool) -> None:
        (self.add if is_added else self.remove)(parts)

    def bytes_by_device(self) -> dict[str, int]:
        return {key: n for key, n in self.amounts.items() if key == HOST or key.startswith("cuda:")}


class Accounts:
    """Running totals, so that neither a limit's check nor `stats` has to walk the versions."""

    def __init__(self) -> None:
        self.total = Footprint()
        self.pinned = Footprint()  # what would be left if everything were evicted that may be
        # These two count only the memory of devices.
        self.committed = Footprint()  # all but the pending versions
        self.lasting = Footprint()  # all but the pending and the retired ones
        self.stranded = Footprint()  # the segments of batches, less the windows that are in use
        self.states: dict[State, int] = {}  # how many versions are in each

    def exchange(self, old: Sequence[Part], new: Sequence[Part]) -> None:
        """Count `new` parts in place of `old` ones, for a version that is not evictable now."""
        for footprint in (self.total, self.pinned):
            footprint.remove(old)
            footprint.add(new)

    def change_state(self, record: Record, old: State | None, new: State | None) -> None:
        """None stands for a version that does not exist yet, or any more."""
        if old:
            self.states[old] -= 1
        if new:
            self.states[new] = self.states.get(new, 0) + 1
        if record.is_on_disk or (old in _UNCOMMITTED and new in _UNCOMMITTED):
            return
        parts = [(segment.id, {segment.device: segment.size}) for segment in record.segments]
        charged = record_bytes(record)
        if charged:
            parts.append(("version " + record.id, {HOST: charged}))
        was_committed = old not in _UNCOMMITTED
        if was_committed != (new not in _UNCOMMITTED):
            self.committed.change(parts, is_added=not was_committed)
            for each in record.segments:
                if each.window:
                    offset, size = each.window
                    gap = [(each.id, {HOST: each.size}), (f"{each.id} {offset}", {HOST: -size})]
                    self.stranded.change(gap, is_added=not was_committed)
        was_lasting = old not in _PASSING
        if was_lasting != (new not in _PASSING):
            self.lasting.change(parts, is_added=not was_lasting)
