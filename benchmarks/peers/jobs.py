"""The work that every contestant does, and how much of it."""

from dataclasses import dataclass

from shmtensor._units import KIB, MIB, format_size

GROUPS = ("workers", "bytes", "tensors", "entries", "model")


@dataclass(frozen=True)
class Job:
    title: str
    entries: int
    tensors: int  # in each entry
    tensor_bytes: int
    is_model: bool = False

    @property
    def nbytes(self) -> int:
        return self.entries * self.tensors * self.tensor_bytes


@dataclass(frozen=True)
class Scale:
    """The usual size of each job. Each also runs at ten times that."""

    nbytes: int
    large_tensors: int
    small_tensors: int
    entries: int
    workers: tuple[int, ...]
    model_workers: int
    min_rounds: int
    max_rounds: int
    # A contestant that is past `min_rounds`, or far behind, stops once its turns at a job have
    # taken this long.
    seconds_per_job: float
    # Past this, it stops even short of `min_rounds`, and the table says so.
    most_seconds_per_job: float = 12.0
    # A step that takes longer than this fails as too slow.
    patience: float = 45.0

    def sizes(self, group: str) -> tuple[Job, Job]:
        return self._job(group, 1), self._job(group, 10)

    def _job(self, group: str, factor: int) -> Job:
        if group == "entries":
            count = self.entries * factor
            # Ray treats objects under 100 KB differently from the tensors that it is meant for.
            return Job(f"{count:,} entries of 128 KiB", count, 1, 128 * KIB)
        if group == "tensors":
            count = self.small_tensors * factor
            return Job(f"{count:,} tensors of 1 KiB", 1, count, KIB)
        nbytes = self.nbytes * factor
        count = self.large_tensors
        return Job(f"{format_size(nbytes)} in {count} tensors", 1, count, nbytes // count)


SCALES = {
    "full": Scale(512 * MIB, 256, 10_000, 400, (1, 2, 4, 8), 2, 5, 15, 2.5),
    "quick": Scale(32 * MIB, 256, 300, 20, (1, 2), 1, 3, 5, 0.5),
    "tiny": Scale(MIB, 4, 10, 2, (1,), 1, 1, 1, 0.0),
}
