"""The figures that `top` shows: the daemon's state, and the pages that holders have dirtied.

A holder that writes to a shared tensor gets a private copy of each page that it touches. The daemon
cannot see those copies, so they are read from /proc.
"""

import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from shmtensor import Client, Entry, Holder, Stats
from shmtensor._wire.entry import saved_bytes
from shmtensor._wire.weight_reports import ProcessWeights
from shmtensor_ctl import weights

# A segment's id in the path of a mapping: of a memfd, or of the file_system strategy's file.
_SEGMENT = re.compile(r"memfd:shmtensor-(\w+)|/(\w+)\.segment\b")


@dataclass(frozen=True)
class Usage:
    """What one frame of `top` shows, gathered at one moment."""

    stats: Stats
    entries: list[Entry]
    copied: dict[int, dict[str, int]]  # bytes copied on write, by pid and segment
    processes: list[ProcessWeights] = field(default_factory=list)  # those below `run`

    @classmethod
    def of(cls, client: Client) -> "Usage":
        stats = client.stats()
        entries = client.list(all=True)
        pids = {holder.pid for entry in entries for holder in entry.holders if holder.pid}
        copied = {pid: copied_by(pid) for pid in pids}
        return cls(stats, entries, copied, weights.of_processes(client))

    def dirtied(self, entry: Entry, holder: Holder) -> int | None:
        """The bytes of the entry that the holder has copied by writing to them.

        None if no mapping of the entry can be seen, as when the holder is another user's process or
        runs in another PID namespace.
        """
        copied = self.copied[holder.pid] if holder.pid else {}
        sizes = [copied[segment] for segment in set(entry.segments) if segment in copied]
        return sum(sizes) if sizes else None

    @property
    def total_dirtied(self) -> int:
        return sum(sum(copied.values()) for copied in self.copied.values())

    @property
    def total_saved(self) -> int:
        return sum(map(saved, self.entries))

    def as_json(self) -> dict[str, Any]:
        """The daemon's totals and entries, with the saved and dirtied bytes added to each."""
        entries = [
            asdict(entry)
            | {
                "saved_bytes": saved(entry),
                "holders": [
                    asdict(holder) | {"dirtied_bytes": self.dirtied(entry, holder)}
                    for holder in entry.holders
                ],
            }
            for entry in self.entries
        ]
        totals = {"saved_bytes": self.total_saved, "dirtied_bytes": self.total_dirtied}
        processes = [asdict(process) for process in self.processes]
        return asdict(self.stats) | totals | {"entries": entries, "processes": processes}


def copied_by(pid: int) -> dict[str, int]:
    """The bytes of each segment that a process has copied by writing to them, by segment id."""
    try:
        mappings = psutil.Process(pid).memory_maps()
    except (psutil.Error, OSError):  # another user's process, or one that has just exited
        return {}
    copied: Counter[str] = Counter()
    for mapping in mappings:
        match = _SEGMENT.search(mapping.path)
        if match:
            copied[match[1] or match[2]] += mapping.anonymous
    return copied


def saved(entry: Entry) -> int:
    """How much more memory it would take if each holding process had its own copy."""
    return saved_bytes(entry.kind, entry.nbytes, [holder.pid for holder in entry.holders])
