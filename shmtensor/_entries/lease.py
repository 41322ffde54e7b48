"""A version's tensors and its entry, as one object that can be released or pickled."""

from collections.abc import Callable
from typing import Any, Self

from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Viewing
from shmtensor._segments.mapping import MappedSegment, Patch
from shmtensor._session import pickles
from shmtensor._session.holds import Grant, Hold, Ticket
from shmtensor._wire.entry import Entry
from shmtensor.errors import InvalidRequestError


class Lease:
    """Keeps one version alive. So does every tensor taken from it, also after `release()`."""

    entry: Entry  # the version, as it was described when the lease was taken

    def __init__(self, grant: Grant, viewing: Viewing) -> None:
        tensors, attachment = trees.view(grant, viewing)
        # One attribute, so that another thread's `release` takes all three away or none.
        self._contents: tuple[Any, Hold, dict[int, MappedSegment]] | None
        self._contents = (tensors, grant.hold, attachment.mappings)
        self._viewing = viewing
        self.entry = grant.entry()

    @property
    def tensors(self) -> Any:
        """The version's tree, as `Client.get` returns it."""
        tensors, _, _ = self._unreleased()
        return tensors

    def release(self) -> None:
        """Drop this object's hold. The lease ends when the last of its tensors has died too."""
        self._contents = None

    def copy(self) -> "Lease":
        """Another hold on the same tensors, to be released apart from this one."""
        other = object.__new__(Lease)
        other._contents = self._unreleased()
        other._viewing = self._viewing
        other.entry = self.entry
        return other

    def _unreleased(self) -> tuple[Any, Hold, dict[int, MappedSegment]]:
        """The tensors, their hold and their mapped segments. Raises if they cannot be used."""
        contents = self._contents
        if contents is None:
            raise InvalidRequestError(f"the lease on {self.entry.name!r} was released")
        _, hold, _ = contents
        hold.check()
        return contents

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce(pickles.ticket_for)

    def _reduce(self, ticket_for: Callable[[Hold], Ticket]) -> tuple[Any, ...]:
        """Pickle a ticket, and the pages that this process has changed in its own copy."""
        _, hold, mappings = self._unreleased()
        patches = {index: each.private_changes(0, each.size) for index, each in mappings.items()}
        return _unpickle, (ticket_for(hold), self._viewing, patches)

    def __repr__(self) -> str:
        state = "" if self._contents else ", released"
        return f"<Lease on {self.entry.name!r} version {self.entry.version}{state}>"


def _unpickle(ticket: Ticket, viewing: Viewing, patches: dict[int, Patch]) -> Lease:
    lease = Lease(ticket.claim(), viewing)
    _, _, mappings = lease._unreleased()
    for index, mapping in mappings.items():
        mapping.apply(patches[index])
    return lease
