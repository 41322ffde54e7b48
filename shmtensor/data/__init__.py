"""Datasets and caches that all workers share, and a DataLoader that does not copy its batches."""

from typing import TYPE_CHECKING

from shmtensor.data._cached_dataset import CachedDataset
from shmtensor.data._shared_cache import CacheStats, SharedCache
from shmtensor.data._shared_list import SharedList

if TYPE_CHECKING:
    from shmtensor.data._collator import SlotCollator
    from shmtensor.data._loader import DataLoader
else:

    def __getattr__(name: str) -> object:
        if name in ("DataLoader", "SlotCollator"):  # they import torch, which the rest do not need
            from shmtensor.data import _loader

            return getattr(_loader, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["CacheStats", "CachedDataset", "DataLoader", "SharedCache", "SharedList", "SlotCollator"]
