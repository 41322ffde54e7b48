"""A bounded cache of trees, which every process on the machine may fill and read."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shmtensor._entries.containers import open_container
from shmtensor._entries.terms import Metadata, fingerprint_text
from shmtensor._items import items
from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_file import CacheFile
from shmtensor._items.codecs import Codec, Coder
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._units import byte_count, format_size
from shmtensor._wire.limits import check_name
from shmtensor.client import Client, connect
from shmtensor.errors import InvalidRequestError, NotFoundError, OutOfSpaceError

CacheKey = int | str | bytes
WhenFull = Literal["keep", "evict"]


@dataclass(frozen=True)
class CacheStats:
    """Of all the processes that have used the cache."""

    hits: int
    misses: int
    nbytes: int
    max_bytes: int


class CacheTerms(NamedTuple):
    """Two processes share a cache only if they agree on all of these."""

    name: str
    max_bytes: int
    when_full: WhenFull
    fingerprint: str | None

    @classmethod
    def of(
        cls, name: str, max_bytes: int | str, when_full: WhenFull, fingerprint: object
    ) -> "CacheTerms":
        if when_full not in ("keep", "evict"):
            raise InvalidRequestError(f"when_full is 'keep' or 'evict', not {when_full!r:.80}")
        if (limit := byte_count(max_bytes, "max_bytes")) < cache_layout.MIN_BYTES:
            raise InvalidRequestError(
                f"a cache's max_bytes is at least {cache_layout.MIN_BYTES // 1024}KiB, not {limit}"
            )
        return cls(check_name(name), limit, when_full, fingerprint_text(fingerprint))

    def open(self, connection: Connection, metadata: Metadata | None = None) -> Grant:
        evicts = self.when_full == "evict"
        return open_container(
            connection, self.name, "cache", self.max_bytes, evicts, self[1:], metadata
        )


class SharedCache:
    """Keys are ints, strs or bytes. A hit is a copy, and does not go through the daemon.

    When it is full, it keeps what it has, or with `when_full="evict"` drops the oldest values.
    Opening it with another `fingerprint`, `max_bytes` or `when_full` starts an empty one. `codec`,
    such as the `pickle` module, is used for the objects that a tree cannot hold.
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
        client: Client | None = None,
    ) -> None:
        terms, coder = CacheTerms.of(name, max_bytes, when_full, fingerprint), Coder.of(codec)
        self._attach(terms, coder, terms.open((client or connect()).connection))

    def _attach(self, terms: CacheTerms, coder: Coder | None, grant: Grant) -> None:
        self._terms, self._coder = terms, coder
        self._opened: CacheFile | None = CacheFile(grant)
        self._ticket = grant.hold.ticket()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    @property
    def _file(self) -> CacheFile:
        if self._opened is None:  # it was unpickled
            try:  # the name may be another job's by now, so we first go by the id
                grant = self._ticket.claim()
            except NotFoundError:
                grant = self._terms.open(self._ticket.connection)
            self._opened = CacheFile(grant)
        return self._opened

    @property
    def name(self) -> str:
        return self._terms.name

    def __repr__(self) -> str:
        return f"<SharedCache {self.name!r} of at most {format_size(self._terms.max_bytes)}>"

    def __getitem__(self, key: CacheKey) -> Any:
        if (buffer := (self._opened or self._file).read(_encode(key))) is None:
            raise KeyError(key)
        return items.read(buffer, self._coder)

    def get(self, key: CacheKey, default: Any = None) -> Any:
        buffer = self._file.read(_encode(key))
        return default if buffer is None else items.read(buffer, self._coder)

    def __setitem__(self, key: CacheKey, value: object) -> None:
        """If there is no room for the value, the key is left with none, never with an older one."""
        item, encoded, is_stored = self._item(value), _encode(key), False
        try:
            is_stored = self._file.write(encoded, item)
        finally:
            if not is_stored:
                self._file.remove(encoded)
        if not (is_stored or self._file.could_hold(encoded, item)):
            raise OutOfSpaceError(
                f"a value of {format_size(item.size)} can never fit {self!r}; raise max_bytes"
            )

    def __delitem__(self, key: CacheKey) -> None:
        """The value's room is not used again, unless the cache evicts."""
        if key not in self:
            raise KeyError(key)
        self._file.remove(_encode(key))

    def get_or_create(self, key: CacheKey, build: Callable[[], object]) -> Any:
        """On a miss, this stores `build()` if there is room. It never waits for another builder."""
        if (buffer := self._file.read(encoded := _encode(key))) is None:
            self._file.write(encoded, item := self._item(build()))
            buffer = item.copy()  # so that a miss gives just what a hit would
        return items.read(buffer, self._coder)

    def _item(self, value: object) -> items.Item:
        return items.Item(value, self._coder, "cannot cache value")

    def __contains__(self, key: CacheKey) -> bool:
        return self._file.has(_encode(key))

    def __len__(self) -> int:
        return self._file.count()

    def stats(self) -> CacheStats:
        file = self._file
        return CacheStats(
            *cache_layout.hits_and_misses(file.header), file.nbytes, self._terms.max_bytes
        )


def _encode(key: CacheKey) -> bytes:
    """No key's bytes begin with another's."""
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
