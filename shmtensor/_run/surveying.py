"""How the weights of some models stand right now.

A background thread asks this again and again. So, unlike interning, it does not search the heap for
other users of each storage, which would stall the program.
"""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor, UntypedStorage
from torch.nn import Module

from shmtensor._frameworks.torch import private, storages
from shmtensor._models.interning import finding, report
from shmtensor._os import memory

_PRIVATE_PART = 0.05  # a model with no more than this in private memory counts as shared


class WeightSurvey:
    """The bytes under some models. `why` is the reason to give for those in ordinary memory."""

    def __init__(self, models: Sequence[Module], why: str = "") -> None:
        self.in_shared_memory = 0
        self.in_files = 0
        self.private: Counter[str] = Counter()  # by the reason
        with private.plain_calls():
            found = finding.find(models)
            self.private.update(found.others)
            if self.private[report.ON_A_DEVICE]:
                self._count_entries_on_gpus(models)
            files = memory.mapped_files()
            for used in found.storages.values():
                self._count(used.storage, files, why)

    def _count(self, storage: UntypedStorage, files: list[memory.MappedFile], why: str) -> None:
        address = storage.data_ptr()
        nbytes = storage.nbytes()
        index = bisect.bisect_right(files, address, key=lambda file: file.start) - 1
        if index < 0 or address >= files[index].stop:  # shared memory is a mapped file too
            self.private[why] += nbytes
            return
        written = memory.private_bytes(address, nbytes)
        self.private[report.WRITTEN] += written
        if storages.locate(storage) or storage.is_shared():
            self.in_shared_memory += nbytes - written
        else:
            self.in_files += nbytes - written

    def _count_entries_on_gpus(self, models: Sequence[Module]) -> None:
        weights = [each for model in models for each in (*model.parameters(), *model.buffers())]
        sizes = {
            private.identity(storage): storage.nbytes()
            for weight in weights
            if weight.is_cuda
            for storage in _storages_of(weight)
            if storages.locate(storage)
        }
        self.in_shared_memory += sum(sizes.values())
        self.private[report.ON_A_DEVICE] -= sum(sizes.values())

    @property
    def shared_bytes(self) -> int:
        return self.in_shared_memory + self.in_files

    @property
    def private_bytes(self) -> int:
        return self.private.total()

    @property
    def is_shared(self) -> bool:
        return self.private_bytes <= _PRIVATE_PART * (self.shared_bytes + self.private_bytes)


def _storages_of(weight: Tensor) -> Iterator[UntypedStorage]:
    if hasattr(weight, "__tensor_flatten__"):
        for name in weight.__tensor_flatten__()[0]:
            yield from _storages_of(getattr(weight, name))
    elif not (weight.is_sparse or weight.is_sparse_csr):
        yield weight.untyped_storage()
