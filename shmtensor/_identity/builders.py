"""Building an entry once for all callers that would build the same."""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence

import msgpack
import msgspec

from shmtensor import _identity
from shmtensor._entries import publish
from shmtensor._entries.draft import Draft
from shmtensor._identity import branches, seeds
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._units import MIB
from shmtensor._wire.commands import Begin
from shmtensor._wire.limits import new_id
from shmtensor.errors import InvalidRequestError, NotFoundError

_MAX_STAMPS_BYTES = 200 * MIB  # enough for about two million files
_NEVER_FRESH = b"remote"  # stamps that `_unpack` rejects

# For each name whose build drew numbers: the stamps of the version that this process last got, and
# the generators' streams then. Asking again gives that version, though the generators have moved.
_last_taken: dict[str | None, tuple[bytes, dict[str, object]]] = {}


class Builder:
    """One call of a `get_or_create`. `shaping` is all besides `build` that decides the result.

    An explicit `fingerprint` stands for the whole identity. A derived one has two parts: a digest,
    which the daemon compares, and the stamps of the files that the build read and the numbers that
    it drew, which are stored with the version for each later caller to check. A caller whose
    `build` is None has no identity, and takes any version.
    """

    def __init__(self, fingerprint: object, build: object, *shaping: object) -> None:
        self.stamps = b""  # for the draft, once `reading` is over
        self._fingerprint = fingerprint
        self._can_build = build is not None
        self._is_derived = fingerprint is None and self._can_build
        self._obstacle: str | None = None
        self._start: dict[str, seeds.State] = {}  # the generators before this call's first build
        self._skipped: seeds.Draws = {}
        if self._is_derived:
            try:
                self._fingerprint = "derived:" + _identity.of(build, *shaping, will_run=True)
            except _identity.Underivable as error:
                # The result still takes the name, where `follow` and `get` look for it, but under
                # a fingerprint that no other caller has.
                self._fingerprint = "unknown:" + new_id()
                self._obstacle = str(error)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Call `build`, and use up what it returns, inside this."""
        if not self._is_derived or self._obstacle is not None:
            yield
            return
        before = seeds.states()
        self._start = self._start or before
        with _identity.Reads() as reads:
            yield
        self._skipped = {}
        draws = seeds.draws_since(before)
        packed = msgpack.packb([reads.stamps, draws])
        if len(packed) > _MAX_STAMPS_BYTES:
            self._obstacle = "its build reads too many files"
            self.stamps = _NEVER_FRESH
            return
        # The paths of a million files would not fit in a message otherwise.
        self.stamps = zlib.compress(packed, 1) if reads.stamps or draws else b""
        if reads.server:
            self._obstacle = f"it reads from {reads.server}"
            self.stamps = _NEVER_FRESH

    def skip_draws(self) -> None:
        """Move the generators past a spared build, so that a warm run equals a cold one."""
        try:
            seeds.skip(self._skipped)
        except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
            raise InvalidRequestError(
                f"the entry's record of the random numbers that its build drew cannot be used: "
                f"{error!s:.200}; delete the entry, to have it built again"
            ) from None

    def get_or_build(
        self,
        connection: Connection,
        terms: Begin,
        write: Callable[[Draft], object],
        version: int | None = None,
        min_version: int | None = None,
        wait: float | None = None,
        *,
        aliases: Sequence[object] = (),
        agrees: Callable[[Grant], bool] = lambda _: True,
        equals_own: Callable[[Grant], bool] = lambda _: False,
    ) -> Grant:
        """As `publish.get_or_build`. `agrees` is a further test of a built version.

        For one that was built from other seeds, the test is `equals_own`.
        """

        branches.forget()
        of_other_seeds: set[bytes] = set()

        def is_fresh(grant: Grant) -> bool:
            self._skipped = {}
            if not (self._is_derived and grant.reply.stamps):
                return agrees(grant)
            files, draws = _unpack(grant.reply.stamps)
            if files is None or not _identity.are_unchanged(files):
                return False
            if not draws:
                return agrees(grant)
            start = self._start or seeds.states()
            if seeds.would_repeat(draws, start):
                self._skipped = draws
                return agrees(grant)
            stamps, streams = _last_taken.get(terms.name, (b"", {}))
            if stamps == grant.reply.stamps and seeds.are_continued(streams, start):
                return agrees(grant)
            of_other_seeds.add(grant.reply.stamps)
            return equals_own(grant)

        def refuse(_: Draft) -> None:
            raise NotFoundError(f"{terms.name!r} has no version that fits, and build is None")

        terms.is_derived = self._is_derived
        grant = publish.get_or_build(
            connection,
            terms,
            write if self._can_build else refuse,
            self._fingerprint,
            version,
            min_version,
            wait,
            aliases=aliases,
            is_fresh=is_fresh,
        )
        if self._obstacle is not None and grant.entry().origin == "built":
            message = (
                f"shmtensor cannot tell what {terms.name!r} is built from, so no other caller "
                f"will reuse it: {self._obstacle}. To share it, pass fingerprint="
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self.skip_draws()
        taken = grant.reply.stamps or self.stamps
        if self._is_derived and grant.entry().origin == "built" and taken not in of_other_seeds:
            _note_taken(terms.name, taken)
        return grant


def _unpack(stamps: bytes) -> tuple[bytes | None, seeds.Draws]:
    """The stamps of the files, which are None if these are damaged, and the draws."""
    try:
        unpacker = zlib.decompressobj()
        packed = unpacker.decompress(stamps, _MAX_STAMPS_BYTES + 1)
        if not unpacker.eof:
            return None, {}
        return msgspec.msgpack.decode(packed, type=tuple[bytes, seeds.Draws])
    except (zlib.error, msgspec.DecodeError, ValueError):
        return None, {}


def _note_taken(name: str | None, stamps: bytes) -> None:
    draws = _unpack(stamps)[1] if stamps else {}
    if draws:
        _last_taken[name] = (stamps, seeds.streams_of(draws))
