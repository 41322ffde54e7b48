"""What was measured."""

from dataclasses import dataclass, field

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

    def best_peer(self) -> tuple[str, float] | None:
        """Its name, and its figure divided by ours."""
        peers = self.figures()
        if not (ours := peers.pop(OURS, 0)) or not peers:
            return None
        name = min(peers, key=peers.__getitem__)
        return name, peers[name] / ours

    def format(self, figure: float) -> str:
        if self.workers:
            return f"{figure / MIB:,.0f} MiB" if figure >= 100 * MIB else format_size(int(figure))
        if figure >= 0.9995:
            return f"{figure:.3g} s"
        return f"{figure * 1000:.3g} ms"


def in_short(reason: str) -> str:
    return reason.partition(":")[0]
