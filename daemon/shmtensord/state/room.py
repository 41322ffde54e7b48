"""Whether something new fits within the limits, and what is evicted so that it does."""

from collections.abc import Mapping, Sequence
from math import inf

from shmtensor.errors import OutOfSpaceError
from shmtensord.state.model import Record
from shmtensord.state.usage import FDS, VERSIONS, Part, parts_of
from shmtensord.state.versions import MAX_CACHES, VersionTable


class Room:
    """Eviction takes the least recently used entries first, and either frees enough or nothing.

    It can tell beforehand, since the accounts have what is *pinned*: all that would be left if
    every evictable entry were gone.
    """

    def __init__(self, table: VersionTable) -> None:
        self._table = table
        self._accounts = table.accounts

    def reserve(
        self,
        draft: Record,
        old: Sequence[Part],
        new: Sequence[Part],
        free_fds: float = inf,
        batch: Sequence[Record] = (),
    ) -> None:
        """Count a draft's `new` parts in place of its `old` ones, evicting what is in the way.

        `batch` has the records of the new parts, if the draft turns into several versions.
        """
        if old == new:
            return
        total = self._accounts.total
        before = total.amounts.copy()
        limits = self._table.limits.by_resource(total[FDS] + free_fds)
        # The parts are counted first, so that no eviction frees a segment that the draft shares.
        self._accounts.exchange(old, new)
        # A resource may be over its limit already, as after a restart with a smaller quota. That
        # stops only a draft that takes more of it.
        over = {
            resource: total[resource] - limit
            for resource, limit in limits.items()
            if total.amounts.get(resource, 0) > limit and total[resource] > before.get(resource, 0)
        }
        if VERSIONS in over:  # a full daemon still lets an entry be replaced
            records = batch or [draft]
            displaced = sum(map(self._displaces_one, records))
            excess = min(over.pop(VERSIONS), len(records)) - displaced
            if excess > 0:
                over[VERSIONS] = excess
        short = self._evict(over, draft) if over else None
        if short:
            used = before.get(short, 0)
            refusal = self._table.limits.refusal(short, used, total[short] - used)
            self._accounts.exchange(new, old)
            raise OutOfSpaceError(refusal)

    def evict(self, resource: str, amount: int, draft: Record | None = None) -> bool:
        """Free this much of a resource, for `draft` if there is one. Returns whether it could."""
        return not self._evict({resource: amount}, draft)

    def _evict(self, shortfalls: Mapping[str, float], draft: Record | None) -> str | None:
        """As `evict`, for several resources at once. Returns one that stays short, if any does."""
        table = self._table
        total = self._accounts.total
        pinned = self._accounts.pinned
        goals = {resource: total[resource] - amount for resource, amount in shortfalls.items()}
        table.lookout.look()
        # A draft with an `if_version` would fail its commit if the entry that it replaces went.
        needed = None
        if draft and draft.key and draft.terms.if_version is not None:
            needed = table.current.get(draft.key)
        spared = parts_of(needed.record) if needed and needed in table.evictable else []

        pinned.add(spared)
        out_of_reach = [resource for resource, goal in goals.items() if pinned[resource] > goal]
        pinned.remove(spared)
        if out_of_reach:
            return out_of_reach[0]
        for resource, goal in goals.items():
            while total[resource] > goal:
                oldest = table.evictable.oldest(resource, but=needed)
                if not oldest:  # one has turned out to be held
                    return resource
                if table.is_still_idle(oldest):
                    table.give_up(oldest)
        return None

    def _displaces_one(self, draft: Record) -> bool:
        """Whether the draft's commit will retire a version, so that their number stays the same."""
        table = self._table
        if not (draft.key and draft.key in table.current):
            return False
        if draft.terms.kind == "cache":
            return len(table.caches(draft.key)) >= MAX_CACHES
        return len(table.history.kept(draft.key)) >= (table.final_terms(draft).keep or 0)
