"""One look at the daemon, with what only /proc knows: the pages that holders have dirtied."""

from dataclasses import asdict, dataclass
from typing import Any

from shmtensor import Client, Entry, Holder, Stats
from shmtensor_ctl import smaps


@dataclass(frozen=True)
class Usage:
    stats: Stats
    entries: list[Entry]
    copied: dict[int, dict[str, int]]  # bytes copied on write, by pid and segment

    @classmethod
    def of(cls, client: Client) -> "Usage":
        stats, entries = client.stats(), client.list(all=True)
        pids = {holder.pid for entry in entries for holder in entry.holders if holder.pid}
        return cls(stats, entries, {pid: smaps.by_segment(pid, "Anonymous") for pid in pids})

    def dirtied(self, entry: Entry, holder: Holder) -> int | None:
        """None where no mapping is seen: it may be hidden, or the pid another namespace's."""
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
        return asdict(self.stats) | totals | {"entries": entries}


def saved(entry: Entry) -> int:
    """What a private copy for each holding process would add to the one that they share."""
    processes = {holder.pid or holder for holder in entry.holders}
    return entry.nbytes * max(len(processes) - 1, 0)
