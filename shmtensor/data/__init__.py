"""Datasets that all workers share, and a DataLoader that moves batches without copying them."""

from typing import TYPE_CHECKING

from shmtensor.data.shared_list import SharedList

if TYPE_CHECKING:
    from shmtensor.data.loader import DataLoader
else:

    def __getattr__(name: str) -> object:
        if name == "DataLoader":  # it imports torch, which a SharedList does not need
            from shmtensor.data.loader import DataLoader

            return DataLoader
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["DataLoader", "SharedList"]
