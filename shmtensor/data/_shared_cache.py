"""A bounded cache of trees, which every process on the machine may fill and read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.open_cache import MISSING, CacheKey, CacheTerms, OpenCache, WhenFull
from shmtensor._items.codecs import Codec, Coder
from shmtensor._units import format_size
from shmtensor._wire.limits import check_name
from shmtensor.client import Client, connect


@dataclass(frozen=True)
class CacheStats:
    """Of all the processes that have used the cache."""

    hits: int
    misses: int
    nbytes: int
    max_bytes: int


class SharedCache:
    """Keys are ints, strs or bytes. A hit is a copy, and does not go through the daemon.

    When it is full, it keeps what it has, or with `when_full="evict"` drops the oldest values.
    Another `fingerprint` or `when_full` names another cache. Once no process has it open, it gives
    way to entries that need its room unless `evictable` is false, and is deleted after `idle_ttl`
    seconds. `codec`, such as the `pickle` module, is used for the objects that a tree cannot hold.
    """

    __iter__ = None  # or Python would iterate by asking for the keys 0, 1, 2 and so on

    def __init__(
        self,
        name: str,
        *,
        max_bytes: int | str,
        fingerprint: object = None,
        when_full: WhenFull = "keep",
        codec: Codec | None = None,
        idle_ttl: float | None = None,
        evictable: bool = True,
        client: Client | None = None,
    ) -> None:
        terms = CacheTerms.of(
            check_name(name), max_bytes, when_full, fingerprint, idle_ttl, evictable
        )
        coder = Coder.of(codec)
        self._cache = OpenCache(terms, coder, terms.open((client or connect()).connection))

    @classmethod
    def _over(cls, cache: OpenCache) -> Self:
        """The face of a cache that is open already."""
        shared = cls.__new__(cls)
        shared._cache = cache
        return shared

    @property
    def name(self) -> str | None:
        return self._cache.terms.name

    def __repr__(self) -> str:
        return f"<SharedCache {self.name!r} of at most {format_size(self._cache.terms.max_bytes)}>"

    def __getitem__(self, key: CacheKey) -> Any:
        value = self._cache.get(key, MISSING)
        if value is MISSING:
            raise KeyError(key)
        return value

    def get(self, key: CacheKey, default: Any = None) -> Any:
        return self._cache.get(key, default)

    def __setitem__(self, key: CacheKey, value: object) -> None:
        """If there is no room for the value, the key is left with none, never with an older one."""
        self._cache.set(key, value)

    def __delitem__(self, key: CacheKey) -> None:
        """The value's room is not used again, unless the cache evicts."""
        is_there = key in self
        self._cache.remove(key)  # even if it is not, since a value may be being built for it
        if not is_there:
            raise KeyError(key)

    def clear(self) -> None:
        """Drop every value, for every process that has the cache open, and free their memory."""
        self._cache.clear()

    def get_or_create(self, key: CacheKey, build: Callable[[], object]) -> Any:
        """On a miss, this stores `build()` if there is room, and the key has not changed meanwhile.

        If another caller is building the key, this waits a moment for that one's value.
        """
        return self._cache.get_or_create(key, build)

    def __contains__(self, key: CacheKey) -> bool:
        return self._cache.has(key)

    def __len__(self) -> int:
        """This reads the whole index."""
        return self._cache.file().count()

    def stats(self) -> CacheStats:
        file = self._cache.file()
        hits, misses = cache_layout.hits_and_misses(file.header)
        return CacheStats(hits, misses, file.nbytes, cache_layout.max_bytes(file.header))
