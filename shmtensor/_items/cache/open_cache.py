"""A cache as one process has it: opening it, and turning keys and values into bytes."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

from shmtensor._entries.containers import open_container
from shmtensor._entries.terms import Metadata, fingerprint_text
from shmtensor._items import items
from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_file import CacheFile
from shmtensor._items.codecs import Coder
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._units import byte_count, format_size
from shmtensor._wire.limits import check_name
from shmtensor.errors import InvalidRequestError, NotFoundError, OutOfSpaceError

CacheKey = int | str | bytes
WhenFull = Literal["keep", "evict"]

MISSING = object()  # a default that no stored value can be
REFUSAL = "cannot cache value"  # how the error begins for a value that cannot be shared


class CacheTerms(NamedTuple):
    """Two processes share a cache only if they agree on all of these."""

    name: str | None  # None for one that only its job can reach, and that ends with the job
    max_bytes: int
    when_full: WhenFull
    fingerprint: str | None
    idle_ttl: float | None
    evictable: bool

    @classmethod
    def of(
        cls,
        name: str | None,
        max_bytes: int | str,
        when_full: WhenFull,
        fingerprint: object,
        idle_ttl: float | None = None,
        evictable: bool = True,
    ) -> Self:
        """Check the user's options."""
        if when_full not in ("keep", "evict"):
            raise InvalidRequestError(f"when_full is 'keep' or 'evict', not {when_full!r:.80}")
        limit = byte_count(max_bytes, "max_bytes")
        if limit < cache_layout.MIN_BYTES:
            raise InvalidRequestError(
                f"a cache's max_bytes is at least {cache_layout.MIN_BYTES // 1024}KiB, not {limit}"
            )
        if name is not None:
            check_name(name)
        return cls(name, limit, when_full, fingerprint_text(fingerprint), idle_ttl, evictable)

    def open(self, connection: Connection, metadata: Metadata | None = None) -> Grant:
        """Lease the cache. An empty one takes the name if that has none with these terms."""
        evicts = self.when_full == "evict"
        fingerprint = (self.max_bytes, self.when_full, self.fingerprint)
        return open_container(
            connection, self.name, "cache", self.max_bytes, evicts, fingerprint, metadata
        )


class OpenCache:
    """It pickles without its file, which the copy opens on first use."""

    def __init__(self, terms: CacheTerms, coder: Coder | None, grant: Grant) -> None:
        self.terms = terms
        self.opened: CacheFile | None = CacheFile(grant)
        self._coder = coder
        self._ticket = grant.hold.ticket()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"opened": None}

    def file(self) -> CacheFile:
        """`opened`, for which an unpickled cache must first ask the daemon."""
        if self.opened is None:
            try:  # the name may be another job's by now, so we first go by the id
                grant = self._ticket.claim()
            except NotFoundError:
                grant = self.terms.open(self._ticket.connection)
            self.opened = CacheFile(grant)
        return self.opened

    def get(self, key: CacheKey, default: Any) -> Any:
        file = self.opened or self.file()
        buffer = file.read(_encode(key))
        return default if buffer is None else items.read(buffer, self._coder)

    def set(self, key: CacheKey, value: object) -> None:
        """If the value is not stored, for any reason, the key's older value is removed."""
        item = items.Item(value, self._coder, REFUSAL)
        encoded = _encode(key)
        file = self.opened or self.file()
        is_stored = False
        try:
            is_stored = file.write(encoded, item)
        finally:
            if not is_stored:
                file.remove(encoded)
        if not (is_stored or file.could_hold(encoded, item)):
            raise OutOfSpaceError(
                f"a value of {format_size(item.size)} can never fit the cache {self.terms.name!r} "
                f"of at most {format_size(self.terms.max_bytes)}; raise max_bytes"
            )

    def get_or_create(self, key: CacheKey, build: Callable[[], object]) -> Any:
        file = self.opened or self.file()
        encoded = _encode(key)
        buffer = file.read(encoded)
        if buffer is None:
            item = items.Item(build(), self._coder, REFUSAL)
            file.write(encoded, item)
            buffer = item.copy()  # so that a miss gives just what a hit would
        return items.read(buffer, self._coder)

    def get_or_create_many(
        self,
        keys: Sequence[CacheKey],
        build: Callable[[list[Any]], Iterable[object]],
        is_valid: Callable[[Any], bool] | None = None,
    ) -> list[Any]:
        """The keys' values. `build` is given a list of the missing keys, and returns theirs.

        It may be called more than once, but never twice for one key. A hit that `is_valid`
        rejects counts as a miss, and is replaced.
        """
        file = self.opened or self.file()
        values = [self.get(key, MISSING) for key in keys]
        missing: dict[CacheKey, list[int]] = {}
        for at, value in enumerate(values):
            if value is MISSING or (is_valid and not is_valid(value)):
                missing.setdefault(keys[at], []).append(at)
        if missing:
            for key, value in zip(missing, build(list(missing)), strict=True):
                item = items.Item(value, self._coder, REFUSAL)
                file.write(_encode(key), item)
                for at in missing[key]:
                    values[at] = items.read(item.copy(), self._coder)
        return values

    def clear(self) -> None:
        """Drop every value, for every process."""
        self.file().clear()

    def has(self, key: CacheKey) -> bool:
        file = self.opened or self.file()
        return file.has(_encode(key))

    def remove(self, key: CacheKey) -> None:
        self.file().remove(_encode(key))


def _encode(key: CacheKey) -> bytes:
    """No key's bytes begin with another's, so a stored key needs no length beside it."""
    if type(key) is int:
        return b"i%x:" % key
    if isinstance(key, str):
        text = key.encode(errors="surrogatepass")
        return b"s%d:%b" % (len(text), text)
    if isinstance(key, bytes):
        return b"b%d:%b" % (len(key), key)
    try:
        return _encode(int(operator.index(key)))
    except TypeError:
        raise InvalidRequestError(
            f"a cache's key is an int, a str or bytes, not {key!r:.80}; make a str of it"
        ) from None
