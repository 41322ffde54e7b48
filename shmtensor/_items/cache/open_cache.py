"""A cache as one process has it: turning keys and values into bytes, and building what it lacks."""

import operator
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shmtensor._items import items
from shmtensor._items.cache import cache_layout, cache_log
from shmtensor._items.cache.cache_file import CacheFile, Miss
from shmtensor._items.cache.cache_terms import CacheTerms, WhenFull
from shmtensor._items.cache.cache_turns import Patience, Turns
from shmtensor._items.codecs import Coder
from shmtensor._session.holds import Grant
from shmtensor._units import format_size
from shmtensor.errors import InvalidRequestError, NotFoundError, OutOfSpaceError

__all__ = ["MISSING", "REFUSAL", "CacheKey", "CacheTerms", "OpenCache", "WhenFull"]

CacheKey = int | str | bytes

MISSING = object()  # a default that no stored value can be
REFUSAL = "cannot cache value"  # how the error begins for a value that cannot be shared

_TRIES = 2  # waits that bring no value, after which we build


class OpenCache:
    """It pickles without its file, which the copy opens on first use."""

    def __init__(self, terms: CacheTerms, coder: Coder | None, grant: Grant) -> None:
        self.terms = terms
        self.opened: CacheFile | None = CacheFile(grant)
        self._coder = coder
        self._ticket = grant.hold.ticket()
        self._patience = Patience()
        self._is_full = False  # whether our last fill found no room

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
        buffer = file.read(b"i%x:" % key if type(key) is int else encode_key(key))
        return default if buffer is None else items.read(buffer, self._coder)

    def set(self, key: CacheKey, value: object) -> None:
        """If there is no room for the value, the key's older value is removed."""
        item = items.Item(value, self._coder, REFUSAL)
        encoded = encode_key(key)
        file = self.opened or self.file()
        is_stored = False
        try:
            is_stored = file.set(encoded, item)
        finally:
            if not is_stored:
                file.remove(encoded)
        if is_stored:
            return
        size = cache_log.size_of(encoded, item)
        value_of = f"a value of {format_size(item.size)}"
        if not file.log.could_hold(size):
            raise OutOfSpaceError(
                f"{value_of} can never fit the cache {self.terms.name!r} of at most "
                f"{format_size(cache_layout.max_bytes(file.header))}; raise max_bytes"
            )
        if file.log.evicts and size > file.header[cache_layout.LOG_SIZE]:
            raise OutOfSpaceError(
                f"the cache {self.terms.name!r} cannot grow to hold {value_of}: "
                f"{file.growth.refusal}"
            )

    def get_or_create(self, key: CacheKey, build: Callable[[], object]) -> Any:
        """As `get_or_create_many` for one key, whose hit this serves in half the time."""
        file = self.opened or self.file()
        encoded = encode_key(key)
        buffer, _ = file.look(encoded)
        if buffer is not None:
            file.tally(1, 0)
            return items.read(buffer, self._coder)
        return self.get_or_create_many([key], lambda _: [build()])[0]

    def get_or_create_many(
        self,
        keys: Sequence[CacheKey],
        build: Callable[[list[Any]], Iterable[object]],
        is_valid: Callable[[Any], bool] | None = None,
    ) -> list[Any]:
        """The keys' values. `build` is given a list of the missing keys, and returns theirs.

        A hit that `is_valid` rejects counts as a miss, and is replaced.
        """
        file = self.opened or self.file()
        batch = _Batch(file, self._coder, keys, is_valid)
        try:
            if not batch.missing:
                return batch.values
            with Turns(file.handle.fd) as turns:
                if not self._is_full:  # or another builder could not store its values for us
                    self._take_turns(batch, turns)
                self._build(batch, build)
            return batch.values
        finally:
            file.tally(batch.hits, len(keys) - batch.hits)

    def _take_turns(self, batch: "_Batch", turns: Turns) -> None:
        """Wait for others who are building the missing keys, for as long as that brings values."""
        tries = _TRIES
        while batch.missing:
            count = len(batch.missing)
            theirs = turns.take([miss.digest for miss in batch.missing])
            if theirs and tries:
                turns.end()  # no one waits while it has a turn, so no two wait for each other
                self._patience.wait(turns, theirs)
            if theirs or batch.has_changed(batch.missing[0]):
                batch.look_again()
            if len(batch.missing) < count:
                turns.end()
            elif theirs and tries:
                tries -= 1
            else:
                return

    def _build(self, batch: "_Batch", build: Callable[[list[Any]], Iterable[object]]) -> None:
        misses = batch.missing
        if not misses:
            return
        since = batch.file.log.end()
        began = time.monotonic()
        values = list(build(batch.missing_keys()))
        self._patience.last_build = time.monotonic() - began
        if len(values) != len(misses):
            raise InvalidRequestError(
                f"{len(values)} values were built for {len(misses)} keys; return one for each"
            )
        built = [items.Item(value, self._coder, REFUSAL) for value in values]
        self._is_full = True  # which stays if the next line raises
        self._is_full = not batch.file.fill(misses, built, since)
        batch.give(built)

    def clear(self) -> None:
        """Drop every value, for every process."""
        self.file().clear()

    def has(self, key: CacheKey) -> bool:
        file = self.opened or self.file()
        return file.has(encode_key(key))

    def remove(self, key: CacheKey) -> None:
        self.file().remove(encode_key(key))


class _Batch:
    """The keys of one call, and the values that have been found for them so far."""

    def __init__(
        self,
        file: CacheFile,
        coder: Coder | None,
        keys: Sequence[CacheKey],
        is_valid: Callable[[Any], bool] | None,
    ) -> None:
        self.file = file
        self._coder = coder
        self._keys = keys
        self._is_valid = is_valid
        self.values: list[Any] = [MISSING] * len(keys)
        self.hits = 0
        self._places: dict[bytes, list[int]] = {}  # in `values`; a key may be there twice
        for at, key in enumerate(keys):
            self._places.setdefault(encode_key(key), []).append(at)
        misses = [self._look(key) for key in self._places]
        self.missing = [miss for miss in misses if miss]

    def _look(self, key: bytes) -> Miss | None:
        buffer, miss = self.file.look(key)
        if buffer is None:
            return miss
        first, *others = self._places[key]
        value = items.read(buffer.copy() if others else buffer, self._coder)
        if self._is_valid and not self._is_valid(value):
            return miss
        self.values[first] = value
        for at in others:
            self.values[at] = items.read(buffer.copy(), self._coder)
        self.hits += 1 + len(others)
        return None

    def has_changed(self, miss: Miss) -> bool:
        return self.file.index.position(miss.digest) != miss.position

    def look_again(self) -> None:
        """Take the values that others have stored since we last looked."""
        still = [self._look(miss.key) if self.has_changed(miss) else miss for miss in self.missing]
        self.missing = [miss for miss in still if miss]

    def missing_keys(self) -> list[CacheKey]:
        return [self._keys[self._places[miss.key][0]] for miss in self.missing]

    def give(self, built: list[items.Item]) -> None:
        """Take the values of the missing keys."""
        for miss, item in zip(self.missing, built, strict=True):
            for at in self._places[miss.key]:
                self.values[at] = item.value()


def encode_key(key: CacheKey) -> bytes:
    """No key's bytes begin with another's, so a stored key needs no length beside it."""
    if type(key) is int:
        return b"i%x:" % key
    if isinstance(key, str):
        text = key.encode(errors="surrogatepass")
        return b"s%d:%b" % (len(text), text)
    if isinstance(key, bytes):
        return b"b%d:%b" % (len(key), key)
    try:
        return encode_key(int(operator.index(key)))
    except TypeError:
        raise InvalidRequestError(
            f"a cache's key is an int, a str or bytes, not {key!r:.80}; make a str of it"
        ) from None
