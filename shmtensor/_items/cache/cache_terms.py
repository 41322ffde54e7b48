"""A cache's options, and finding the cache that has them."""

import contextlib
import glob
import re
from typing import Literal, NamedTuple, Self

from shmtensor._entries.containers import open_container
from shmtensor._entries.terms import Metadata, fingerprint_text
from shmtensor._items.cache import cache_layout
from shmtensor._items.cache.cache_file import CacheFile
from shmtensor._items.cache.cache_sizing import Sizer
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._units import byte_count
from shmtensor._wire.cache_commands import FitCache
from shmtensor._wire.commands import ListEntries
from shmtensor._wire.limits import check_name
from shmtensor.errors import InvalidRequestError, OutOfSpaceError

WhenFull = Literal["keep", "evict"]

_SIZE_IN_FINGERPRINT = re.compile(r"data:\[(\d+), ")


class CacheTerms(NamedTuple):
    """Two processes share a cache if they agree on its name, `when_full` and `fingerprint`.

    The other terms are those of the process that opened it last.
    """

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
        """Check the user's options. The daemon checks the last two, as it does for a put."""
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
        identity = (self.when_full, self.fingerprint)
        size = self._size_in_fingerprint(connection)
        if size is None:
            return self._open(connection, identity, metadata)
        if size >= self.max_bytes:
            return self._open(connection, (size, *identity), metadata)
        # The file of such a cache has no room for a larger log, so its values move to a new one.
        old = CacheFile(
            self._replace(max_bytes=size)._open(connection, (size, *identity), metadata)
        )
        grant = self._open(connection, identity, metadata)
        with contextlib.suppress(OutOfSpaceError):
            CacheFile(grant).take_values_of(old)
        old.clear()
        return grant

    def _size_in_fingerprint(self, connection: Connection) -> int | None:
        """The `max_bytes` of our cache, if an earlier release made it and so put that first."""
        if self.name is None:
            return None
        listing = connection.call(ListEntries(glob.escape(self.name), all=True)).reply
        texts = {
            entry.fingerprint
            for entry in listing.entries
            if entry.kind == "cache" and entry.state in ("current", "kept")
        }
        identity = (self.when_full, self.fingerprint)
        if fingerprint_text(identity) in texts:
            return None
        matches = [_SIZE_IN_FINGERPRINT.match(text or "") for text in texts]
        sizes = [self.max_bytes, *(int(match[1]) for match in matches if match)]
        return next((size for size in sizes if fingerprint_text((size, *identity)) in texts), None)

    def _open(
        self, connection: Connection, fingerprint: object, metadata: Metadata | None
    ) -> Grant:
        grant = open_container(
            connection,
            self.name,
            "cache",
            max_bytes=self.max_bytes,
            evicts=self.when_full == "evict",
            fingerprint=fingerprint,
            metadata=metadata,
            idle_ttl=self.idle_ttl,
            evictable=self.evictable,
        )
        entry = grant.entry()
        with Sizer(grant.handles[0].fd) as sizer:
            found = (cache_layout.max_bytes(sizer.header), entry.idle_ttl, entry.evictable)
        wanted = (self.max_bytes, self.idle_ttl, bool(self.evictable))
        if found != wanted:
            connection.call(FitCache(grant.hold.version_id, *wanted))
        return grant
