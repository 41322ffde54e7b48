"""A cache of samples. Training goes on, only slower, if the daemon or memory is gone."""

import math
import secrets
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from shmtensor._items import items
from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.open_cache import MISSING, REFUSAL, CacheKey, CacheTerms, OpenCache
from shmtensor._items.codecs import Coder
from shmtensor._session.connection import Connection
from shmtensor.errors import DaemonUnavailableError, NotFoundError, OutOfSpaceError

_FAILURES = (DaemonUnavailableError, NotFoundError, OutOfSpaceError)
_REST = 30  # seconds after a failure in which we ask nothing of the daemon


class Samples:
    """The cached samples of one dataset. `cache` is None if that could not be opened."""

    def __init__(
        self, terms: CacheTerms, coder: Coder | None, count: int, connect: Callable[[], Connection]
    ) -> None:
        """`count` is the dataset's length. We call `connect` ourselves, since it may fail too."""
        self.cache: OpenCache | None = None
        self.detour = 0
        self.name = terms.name
        self.is_unnamed = terms.name is None
        self._terms = terms
        self._coder = coder
        self._count = count
        self._connection: Connection | None = None
        self._id = secrets.randbits(63)  # the same in each worker's copy
        self._failed_at = -math.inf
        try:
            self._connection = connect()
        except _FAILURES as error:
            self._fail(error)
        self._open(terms)

    def _open(self, terms: CacheTerms) -> None:
        self.cache = None
        if self._connection is None:
            return
        metadata = {"samples": self._count}
        try:
            grant = terms.open(self._connection.usable(), metadata)
            if terms.name and grant.entry().metadata.get("samples", self._count) != self._count:
                # Another dataset was given the same fingerprint.
                terms = terms._replace(fingerprint=f"{terms.fingerprint}, {self._count} samples")
                grant = terms.open(self._connection.usable(), metadata)
            self.cache = OpenCache(terms, self._coder, grant)
        except _FAILURES as error:
            self._fail(error)

    def take_detour(self, detour: int, is_private: bool) -> None:
        """Go over to another cache of the same name. No later job finds one that `is_private`."""
        terms = self._terms._replace(fingerprint=f"{self._terms.fingerprint}, {detour:x}")
        self._open(terms._replace(evictable=terms.evictable or is_private))
        self.detour = detour

    def usable(self) -> OpenCache | None:
        """The cache, if this process has it open or can open it."""
        cache = self.cache
        if cache is not None and not cache.opened and not self.is_resting():
            try:
                cache.file()
            except _FAILURES as error:
                self._fail(error)
        return cache if cache is not None and cache.opened else None

    def is_resting(self) -> bool:
        return time.monotonic() - self._failed_at < _REST

    def attempt(self, store: Callable[[], bool]) -> bool:
        """Call what stores samples in the cache by itself. A failure counts as done."""
        try:
            return self.is_resting() or store()
        except _FAILURES as error:
            self._fail(error)
            return True

    def peek(self, key: CacheKey) -> list[Any]:
        """A list of the key's value, or an empty one. That does not count as a miss."""
        cache = self.usable()
        value = self._get(cache, key) if cache and cache.has(key) else MISSING
        return [] if value is MISSING else [value]

    def _get(self, cache: OpenCache, key: CacheKey) -> Any:
        try:
            return cache.get(key, MISSING)
        except OutOfSpaceError as error:  # the cache has grown past what this process can map
            self._fail(error)
            return MISSING

    def clear(self) -> None:
        cache = self.usable()
        if cache is not None:
            cache.clear()

    def get_or_create_many(
        self,
        keys: Sequence[CacheKey],
        build: Callable[[list[CacheKey]], list[Any]],
        is_valid: Callable[[Any], bool],
    ) -> list[Any]:
        """As the cache's own. A value that cannot be stored is still built only once."""
        cache = self.usable()
        built: dict[CacheKey, Any] = {}
        is_in_dataset = False

        def build_and_keep(missing: list[CacheKey]) -> list[Any]:
            nonlocal is_in_dataset
            is_in_dataset = True
            values = build(missing)
            is_in_dataset = False
            built.update(zip(missing, values, strict=True))
            return values

        if cache is not None and not self.is_resting():
            try:
                return cache.get_or_create_many(keys, build_and_keep, is_valid)
            except _FAILURES as error:
                if is_in_dataset:  # it is the dataset's own error
                    raise
                self._fail(error)

        values = [self._get(cache, key) if cache and key not in built else MISSING for key in keys]
        values = [each if each is not MISSING and is_valid(each) else MISSING for each in values]
        pairs = list(zip(keys, values, strict=True))
        missing = [key for key, value in pairs if value is MISSING and key not in built]
        if missing:
            build_and_keep(list(dict.fromkeys(missing)))
        return [self.copy(built[key]) if value is MISSING else value for key, value in pairs]

    def copy(self, sample: object) -> Any:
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
            which = "its cache" if self.is_unnamed else f"the cache {self._terms.name!r}"
            message = f"shmtensor cannot fill {which}, so the dataset is read: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
