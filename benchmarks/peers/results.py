"""What was measured."""

from dataclasses import dataclass, field

from benchmarks.measure import as_time, ratios, with_spread
from benchmarks.peers.roster import OURS
from shmtensor._units import MIB, format_size

# A figure, or the reason why there is none.
Cell = float | str

PUBLISH = "publish"
GET = "get"
READ = "get + first read"
FORWARD = "get + first forward pass"
NEW_READ = "get + first read, new worker"
TOTAL = "total memory"
ADDED = "memory added"
TABLES = "page tables added"


@dataclass
class Row:
    """In every row, less is better."""

    group: str
    job: str
    tenfold: bool
    measure: str
    workers: int = 0  # in rows of memory
    cells: dict[str, Cell] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        if not self.workers:
            return self.measure
        return f"{self.measure}, {self.workers} worker{'s' * (self.workers > 1)}"

    def figures(self) -> dict[str, float]:
        return {name: cell for name, cell in self.cells.items() if not isinstance(cell, str)}

    def best_peer(self) -> tuple[str, list[float]] | None:
        """Its name, and its figure divided by ours: for a time, in each turn that both took."""
        peers = self.figures()
        ours = peers.pop(OURS, 0)
        if not ours or not peers:
            return None
        name = min(peers, key=peers.__getitem__)
        if not self.samples:
            return name, [peers[name] / ours]
        return name, ratios(self.samples[name], self.samples[OURS])

    def describe(self, name: str) -> str:
        """A contestant's figure, with its spread if it is a time."""
        if self.samples:
            return with_spread(self.samples[name], self.format)
        return self.format(self.figures()[name])

    def format(self, figure: float) -> str:
        if self.workers:
            return f"{figure / MIB:,.0f} MiB" if figure >= 100 * MIB else format_size(int(figure))
        return as_time(figure)


def in_short(reason: str) -> str:
    return reason.partition(":")[0]
