"""How the weights of some models stand right now.

A background thread asks this again and again. So, unlike interning, it does not search the heap for
other users of each storage, which would stall the program.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import UntypedStorage
from torch.nn import Module

from shmtensor._frameworks.torch import private, storages
from shmtensor._models.interning import finding, report, verdicts
from shmtensor._os import memory
from shmtensor._run.options import OPTIONS

_PRIVATE_PART = 0.05  # a model with no more than this in private memory counts as shared


class _SeenStorage(NamedTuple):
    """Where a storage lies."""

    address: int
    nbytes: int
    is_shared: bool

    @classmethod
    def of(cls, storage: UntypedStorage) -> Self:
        is_shared = bool(storages.locate(storage)) or storage.is_shared()
        return cls(storage.data_ptr(), storage.nbytes(), is_shared)


class WeightSurvey:
    """The bytes under some models. `why` is the reason to give for those in ordinary memory.

    It refers to the models only while it is made. `count` does the slow part, by address.
    """

    def __init__(self, models: Sequence[Module], why: str = "") -> None:
        self.in_shared_memory = 0
        self.in_files = 0
        self.private: Counter[str] = Counter()  # by the reason
        self._why = why
        with private.plain_calls():
            found = finding.find(models)
            self.private.update(found.others)
            for used in found.on_gpus.values():
                self._count_on_gpu(used)
            self._uncounted = [_SeenStorage.of(used.storage) for used in found.storages.values()]

    def count(self) -> Self:
        files = memory.mapped_files()
        while self._uncounted:
            self._count(self._uncounted.pop(), files)
        return self

    def _count(self, seen: _SeenStorage, files: list[memory.MappedFile]) -> None:
        address, nbytes, is_shared = seen
        if verdicts.file_at(address, files) is None:  # shared memory is a mapped file too
            self.private[self._why] += nbytes
            return
        written = memory.private_bytes(address, nbytes)
        self.private[report.WRITTEN] += written
        if is_shared:
            self.in_shared_memory += nbytes - written
        else:
            self.in_files += nbytes - written

    def _count_on_gpu(self, used: finding.Used) -> None:
        nbytes = used.storage.nbytes()
        if storages.locate(used.storage):
            self.in_shared_memory += nbytes
        elif not OPTIONS.gpu:
            self.private[report.ON_A_GPU] += nbytes
        else:
            self.private[self._why if used.may_be_read_only else report.NOT_A_PARAMETER] += nbytes

    @property
    def shared_bytes(self) -> int:
        return self.in_shared_memory + self.in_files

    @property
    def private_bytes(self) -> int:
        return self.private.total()

    @property
    def unwanted_bytes(self) -> int:
        """The private ones, but for the buffers on a GPU, which are meant to be so."""
        return self.private_bytes - self.private[report.NOT_A_PARAMETER]

    @property
    def is_shared(self) -> bool:
        return self.unwanted_bytes <= _PRIVATE_PART * (self.shared_bytes + self.unwanted_bytes)
