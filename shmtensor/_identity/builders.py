"""Building an entry once for all callers that would build the same."""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence

from shmtensor import _identity
from shmtensor._entries import publish
from shmtensor._entries.draft import Draft
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._wire.commands import Begin
from shmtensor._wire.limits import new_id
from shmtensor.errors import NotFoundError


class Builder:
    """One call of a `get_or_create`. `shaping` is all besides `build` that decides the result.

    An explicit `fingerprint` stands for the whole identity. A derived one has two parts: a digest,
    which the daemon compares, and the stamps of the files that the build read, which are stored
    with the version for each later caller to check. A caller whose `build` is None has no identity,
    and takes any version.
    """

    def __init__(self, fingerprint: object, build: object, *shaping: object) -> None:
        self.stamps = b""  # for the draft, once `reading` is over
        self._fingerprint = fingerprint
        self._can_build = build is not None
        self._is_derived = fingerprint is None and self._can_build
        self._obstacle: str | None = None
        if self._is_derived:
            try:
                self._fingerprint = "derived:" + _identity.of(build, *shaping)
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
        with _identity.Reads() as reads:
            yield
        # The paths of a million files would not fit in a message otherwise.
        self.stamps = reads.stamps and zlib.compress(reads.stamps, 1)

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
    ) -> Grant:
        """As `publish.get_or_build`. `agrees` is a further test of a built version."""

        def is_fresh(grant: Grant) -> bool:
            stamps = grant.reply.stamps if self._is_derived else b""
            if stamps and not _identity.are_unchanged(zlib.decompress(stamps)):
                return False
            return agrees(grant)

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
        return grant
