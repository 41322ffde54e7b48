"""The time after a restart in which the holders of versions may still come back.

A new serving process knows of no leases until their holders connect again. So each version that it
restores counts as held for a *grace*: it is not freed, evicted or expired until that is over.
"""

from shmtensord.state.model import Record, Version, changed
from shmtensord.state.usage import parts_of
from shmtensord.state.versions import VersionTable

# A current version gets no more than this, since its grace may delay a delete or an eviction that
# someone is waiting for. That is still more than the second that a holder may let pass between two
# attempts to connect.
LONGEST_IF_CURRENT = 2.0


class Grace:
    """Takes versions back into a table, and lets go of them when their grace is over."""

    def __init__(self, table: VersionTable, seconds: float) -> None:
        self._table = table
        self._long = seconds
        self._short = min(seconds, LONGEST_IF_CURRENT)
        self._versions: dict[float, list[Version]] = {}  # by the length of their grace
        self._restored_at = 0.0
        # Whether a request that finds no room now may find some when the grace is over.
        self.shields_evictables = False

    @property
    def awaits_clients(self) -> bool:
        """Whether clients of the previous serving process may have yet to connect again."""
        return self._short in self._versions

    def expect_clients(self) -> None:
        """There was a serving process before this one, whether or not it left any version."""
        self._versions.setdefault(self._short, [])

    def restore(self, record: Record, now: float, *, current: bool = True) -> None:
        """Take back a version of an earlier store, older ones first.

        A kept version comes back as `current` too, and is kept again when the next replaces it.
        """
        table = self._table
        key = record.key
        if (record.published or 0) > now:  # it is from before a reboot
            record = changed(record, published=0)
        table.accounts.exchange([], parts_of(record))
        version = table.add_version(record, now)
        version.in_grace = True
        self._restored_at = now
        length = self._short if key and current else self._long
        self._versions.setdefault(length, []).append(version)
        if key:
            table.numbers.raise_to(key, record.number)
        if key and current:
            table.make_current(key, version)
            self.shields_evictables |= record.terms.evictable
        else:
            table.set_state(version, "retired" if key else "unnamed")

    def end_if_due(self, served: float, now: float) -> None:
        """Stop waiting for the holders of restored versions, if they have had time enough.

        `served` is for how many seconds the daemon has been able to answer them.
        """
        for length in [length for length in self._versions if length <= served]:
            self.shields_evictables = False
            self._let_go(self._versions.pop(length), serving_since=now - served)

    def _let_go(self, versions: list[Version], serving_since: float) -> None:
        # Entries that have been used since the restart join the end of the eviction queues, in
        # that order. Of the rest we know only when each was published.
        used = [version for version in versions if version.last_used > self._restored_at]
        unused = [version for version in versions if version.last_used <= self._restored_at]
        used.sort(key=lambda version: version.last_used)
        unused.sort(
            key=lambda version: (version.record.published or 0, version.record.created),
            reverse=True,
        )
        for version in unused:
            version.in_grace = False
            version.last_used = max(version.last_used, serving_since)
            self._table.settle(version, as_oldest=True)
        for version in used:
            version.in_grace = False
            self._table.settle(version)
