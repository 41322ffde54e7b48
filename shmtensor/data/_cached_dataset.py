"""A dataset whose samples are read once for the whole machine."""

import math
import numbers
import secrets
import time
import warnings
from collections.abc import Callable
from typing import Any, cast

from shmtensor._items import items
from shmtensor._items.cache import cache_layout
from shmtensor._items.codecs import Codec, Coder
from shmtensor.client import Client, connect
from shmtensor.data._shared_cache import CacheKey, CacheTerms, SharedCache
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
)

_FAILURES = (DaemonUnavailableError, NotFoundError, OutOfSpaceError)
_REST = 30  # seconds after a failure in which we ask nothing of the daemon
_MISSING = object()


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
        self.dataset, self.transform = dataset, transform
        self.cache: SharedCache | None = None
        self._id, self._failed_at = secrets.randbits(63), -math.inf
        terms, coder = CacheTerms.of(name, max_bytes, "keep", fingerprint), Coder.of(codec)
        self._name, self._coder = name, coder
        try:
            grant = terms.open((client or connect()).connection, {"samples": len(dataset)})
        except _FAILURES as error:
            self._fail(error)
            return
        if (samples := grant.entry().metadata.get("samples", len(dataset))) != len(dataset):
            raise InvalidRequestError(
                f"the cache {name!r} is of a dataset with {samples} samples, and this one has "
                f"{len(dataset)}; give it another name, or a new fingerprint"
            )
        self.cache = SharedCache.__new__(SharedCache)
        self.cache._attach(terms, coder, grant)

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
        sample = self._read(index)
        return sample if self.transform is None else self.transform(sample)

    def _read(self, index: CacheKey) -> Any:
        if (cache := self.cache) is None:
            return self._copy(self.dataset[index])
        if time.monotonic() - self._failed_at < _REST:
            sample = cache.get(index, _MISSING) if cache._opened else _MISSING
            return self._copy(self.dataset[index]) if sample is _MISSING else sample
        built: list[Any] = []

        def build() -> Any:
            built.append(_MISSING)
            built[0] = self.dataset[index]
            return built[0]

        try:
            return cache.get_or_create(index, build)
        except _FAILURES as error:
            if built and built[0] is _MISSING:  # it is the dataset's own error
                raise
            self._fail(error)
        return self._copy(built[0] if built else self.dataset[index])

    def _copy(self, sample: object) -> Any:
        """As a hit would give it, since `transform` may change it in place."""
        item = items.Item(sample, self._coder, "cannot cache value")
        return items.read(item.copy(), self._coder)

    def _fail(self, error: Exception) -> None:
        has_warned, self._failed_at = self._failed_at > -math.inf, time.monotonic()
        if self.cache is not None and self.cache._opened:  # one worker warns for them all
            header = self.cache._opened.header
            has_warned |= header[cache_layout.WARNED] == self._id
            header[cache_layout.WARNED] = self._id
        if not has_warned:
            message = (
                f"shmtensor cannot fill the cache {self._name!r}, so the dataset is read: {error}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
