"""A dataset whose samples are read once for the whole machine."""

import numbers
from collections.abc import Callable
from typing import Any, cast

from shmtensor._items.cache.open_cache import CacheKey, CacheTerms
from shmtensor._items.cache.samples import Samples
from shmtensor._items.codecs import Codec, Coder
from shmtensor.client import Client, connect
from shmtensor.data._shared_cache import SharedCache
from shmtensor.errors import InvalidRequestError


class CachedDataset:
    """A map-style dataset that keeps the samples of `dataset` in the `SharedCache` called `name`.

    `dataset` must give the same sample for an index every time. Random augmentation belongs in
    `transform`, which gets a copy of the whole sample on every read. If the daemon or the memory
    is gone, this warns once and reads `dataset`.
    """

    def __init__(
        self,
        dataset: Any,
        name: str,
        *,
        max_bytes: int | str,
        fingerprint: object = None,
        transform: Callable[[Any], Any] | None = None,
        codec: Codec | None = None,
        client: Client | None = None,
    ) -> None:
        is_stream = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
        if is_stream or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise InvalidRequestError(
                f"a {type(dataset).__name__} has no samples by index; use a map-style dataset, or "
                "call SharedCache.get_or_create() with keys of your own"
            )
        self.dataset = dataset
        self.transform = transform
        terms = CacheTerms.of(name, max_bytes, "keep", fingerprint)
        self._samples = Samples(
            terms, Coder.of(codec), len(dataset), lambda: (client or connect()).connection
        )
        self.cache: SharedCache | None = None
        if self._samples.cache is not None:
            self.cache = SharedCache._over(self._samples.cache)

    def __len__(self) -> int:
        return len(self.dataset)

    def __add__(self, other: Any) -> Any:
        from torch.utils.data import ConcatDataset

        return ConcatDataset([cast(Any, self), other])

    def __getattr__(self, name: str) -> Any:
        """The dataset's own attributes, such as `classes`."""
        if name.startswith("_") or name == "dataset":
            raise AttributeError(f"'CachedDataset' object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __getitem__(self, index: CacheKey) -> Any:
        if isinstance(index, numbers.Integral) and -len(self) <= index < 0:
            index += len(self)
        sample = self._samples.read(self.dataset, index)
        return sample if self.transform is None else self.transform(sample)
