"""A cache in front of a dataset. Training goes on, only slower, if the daemon or memory is gone."""

import math
import secrets
import time
import warnings
from collections.abc import Callable
from typing import Any

from shmtensor._items import items
from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.open_cache import MISSING, REFUSAL, CacheKey, CacheTerms, OpenCache
from shmtensor._items.codecs import Coder
from shmtensor._session.connection import Connection
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
)

_FAILURES = (DaemonUnavailableError, NotFoundError, OutOfSpaceError)
_REST = 30  # seconds after a failure in which we ask nothing of the daemon


class Samples:
    """The cached samples of one dataset. `cache` is None if that could not be opened."""

    def __init__(
        self, terms: CacheTerms, coder: Coder | None, count: int, connect: Callable[[], Connection]
    ) -> None:
        """`count` is the dataset's length. We call `connect` ourselves, since it may fail too."""
        self.cache: OpenCache | None = None
        self._name = terms.name
        self._coder = coder
        self._id = secrets.randbits(63)  # the same in each worker's copy
        self._failed_at = -math.inf
        try:
            grant = terms.open(connect(), {"samples": count})
        except _FAILURES as error:
            self._fail(error)
            return
        found = grant.entry().metadata.get("samples", count)
        if found != count:
            raise InvalidRequestError(
                f"the cache {terms.name!r} is of a dataset with {found} samples, and this one has "
                f"{count}; give it another name, or a new fingerprint"
            )
        self.cache = OpenCache(terms, coder, grant)

    def read(self, dataset: Any, index: CacheKey) -> Any:
        """A copy of `dataset[index]`, which is asked for at most once."""
        cache = self.cache
        if cache is None:
            return self._copy(dataset[index])
        if time.monotonic() - self._failed_at < _REST:
            sample = cache.get(index, MISSING) if cache.opened else MISSING
            return self._copy(dataset[index]) if sample is MISSING else sample

        sample = MISSING
        is_in_dataset = False

        def build() -> Any:
            nonlocal sample, is_in_dataset
            is_in_dataset = True
            sample = dataset[index]
            is_in_dataset = False
            return sample

        try:
            return cache.get_or_create(index, build)
        except _FAILURES as error:
            if is_in_dataset:  # it is the dataset's own error
                raise
            self._fail(error)
        return self._copy(dataset[index] if sample is MISSING else sample)

    def _copy(self, sample: object) -> Any:
        """As a hit would give it, since a transform may change it in place."""
        item = items.Item(sample, self._coder, REFUSAL)
        return items.read(item.copy(), self._coder)

    def _fail(self, error: Exception) -> None:
        """Begin a rest, and warn unless that has been done."""
        has_warned = self._failed_at > -math.inf
        self._failed_at = time.monotonic()
        if self.cache is not None and self.cache.opened:  # one worker warns for them all
            header = self.cache.opened.header
            has_warned |= header[cache_layout.WARNED] == self._id
            header[cache_layout.WARNED] = self._id
        if not has_warned:
            message = (
                f"shmtensor cannot fill the cache {self._name!r}, so the dataset is read: {error}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
