"""How the store learns of holders that have made no request: forked children and repeated gets."""

from shmtensord.state.model import ActiveLease, Version


class Lookout:
    """The store calls these before it relies on its leases. Each may add leases, or end some.

    Finding such holders takes I/O, so this base class finds none. The real one is in `net/`.
    """

    def before_release(self, lease: ActiveLease) -> None:
        """If the lease's memory is still mapped, add a lease in its place.

        For a current version, that may wait until `revoke` or `look`.
        """

    def revoke(self, version: Version) -> None:
        """From now on, no one may get the version without asking."""

    def finds_mapped(self, version: Version) -> bool:
        """For a version with no lease: add one if ending it would free memory that is mapped."""
        return False

    def look(self, version: Version | None = None) -> None:
        """Bring the leases and the last use of this version up to date, or those of all."""
