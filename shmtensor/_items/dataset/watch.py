"""Noticing that a dataset has changed since it was wrapped, as it does in `set_epoch`.

What changes *between* our reads is the user's doing, and may change the samples. What changes
*during* one is the dataset's own housekeeping: a handle that it opens on first use, or a count of
its reads. Housekeeping is no part of the dataset's identity.
"""

import contextlib
import functools
import itertools
import operator
import os
import secrets
import time
import weakref
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from shmtensor import _identity
from shmtensor._items.dataset import state
from shmtensor._items.dataset.state import ABSENT, Filling, Inventory, Path, Spot, Whereabouts
from shmtensor.errors import OutOfSpaceError

# A dataset that takes longer than this to look through is only glanced at before most reads.
_QUICK = 1e-4  # seconds
_PATIENCE = 20  # so that the thorough looks take at most a twentieth of the time
_BURST = 2.0  # seconds of sweeps in a row, after which they take at most half of the time
_GLANCED_PLACES = 256
_GLANCED_FILLINGS = 16
_PLACE_COST = 6e-8  # seconds
_UNKNOWN = object()  # a first value that stayed behind in another process
_PLAIN = (bool, int, float, str, bytes, tuple)

Part = Spot | Filling


@dataclass
class Housekeeping:
    """A part of a dataset that its own reads have changed."""

    first: Any  # the value before any did
    last_id: int = 0  # of the value that the latest read left
    count: int = 0  # of the reads that changed it


# By the id of the object that owns the part. It outlives a `ChangeWatch`, since each fold of a
# cross-validation wraps the same dataset anew.
_housekeeping: dict[int, dict[Path, Housekeeping]] = {}


class ChangeWatch:
    """Call `poll` before each read of the dataset or of its cache, and `note_read` after one."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.round = 0  # how often the user has changed something
        self.is_due = True  # whether the next poll must be thorough
        self.salt: str | None = ""  # stands for the user's changes. None until `settle`.
        self._changed: dict[Path, Any] = {}  # the first value of each part that differs now
        self._nonce = ""
        self._start()

    def _start(self) -> None:
        self._unowned: dict[Path, Housekeeping] = {}
        self._written: set[Path] = set()  # arrays and lists in which reads write to any row
        self._doubts_rows = False  # whether the latest change to rows may have been a read's
        self._looked_at = 0.0
        self._was_thorough = True
        # A sweep is a poll that checks every row. Each epoch and each process begins with one.
        self._swept_by: int | None = None  # the pid, or None if a sweep is due
        self._rests_until = 0.0
        self._unswept = 0  # samples that were read since the last sweep
        self._take_inventory()

    def __getstate__(self) -> dict[str, Any]:
        self._note_changes(self._differences(is_thorough=True))
        kept = {name: vars(self)[name] for name in ("dataset", "round", "salt", "_nonce")}
        return kept | {"_changed": list(self._changed)}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept, is_due=True, _changed=dict.fromkeys(kept["_changed"], _UNKNOWN))
        self._start()

    def _take_inventory(self) -> None:
        self.inventory = Inventory(self.dataset)
        self._arrange()

    def _arrange(self) -> None:
        """Lay the parts out so that C code can compare them, without those that always change."""
        places = [place for place in self.inventory.places if not self._is_restless(place)]
        fillings = [each for each in self.inventory.fillings if not self._is_restless(each)]
        getters = [place.table.get for place in places]
        keys = [place.key for place in places]
        self._parts = (places, getters, keys, [place.seen for place in places], fillings)
        self.cost = (len(places) + len(self.inventory.tables)) * _PLACE_COST
        self.cost += sum(filling.cost for filling in fillings)
        if self.cost >= _QUICK:  # then most polls only glance, and would miss an edit to a column
            for filling in fillings:
                filling.sum_rows_if_a_column(len(self.dataset))
        self._summed = [
            (each, each.sums)
            for each in fillings
            if each.sums and each.where.path not in self._written
        ]
        self._epoch = len(self.dataset) if isinstance(self.dataset, Sized) and self._summed else 0
        self._of_sample: dict[int, list[Part]] = {}  # those within a list's item of that index
        parts: list[Part] = [*places, *fillings] if self.cost >= _QUICK else []
        for part in parts:
            for step in part.where.path:
                if type(step) is int:
                    self._of_sample.setdefault(step, []).append(part)

    def _edited_rows(self, indices: Sequence[Any] | None) -> list[Part]:
        """The large arrays and lists with a changed row: at these indices, or else anywhere."""
        return [filling for filling, sums in self._summed if sums.differ(indices)]

    def _has_edited(self, indices: Sequence[Any]) -> bool:
        """Whether a list's item at one of these indices has changed, as when a label is fixed."""
        numbers = [index for index in indices if type(index) is int]
        fillings = self._parts[-1][:_GLANCED_FILLINGS]
        if any(filling.has_other_items(numbers) for filling in fillings):
            return True
        return any(
            part.now() is not part.seen if isinstance(part, Spot) else part.has_changed(True)
            for number in numbers
            for part in self._of_sample.get(number, ())
        )

    def _records(self, where: Whereabouts) -> dict[Path, Housekeeping]:
        if where.owner is None:
            return self._unowned
        if id(where.owner) not in _housekeeping:
            _housekeeping[id(where.owner)] = {}
            weakref.finalize(where.owner, _housekeeping.pop, id(where.owner), None)
        return _housekeeping[id(where.owner)]

    def _record(self, where: Whereabouts) -> Housekeeping | None:
        records = self._unowned if where.owner is None else _housekeeping.get(id(where.owner))
        return records.get(where.owned_path) if records else None

    def _is_restless(self, part: Part) -> bool:
        """Whether reads keep changing it, as they do a counter."""
        record = self._record(part.where)
        return record is not None and record.count > 1

    def _differences(self, is_thorough: bool) -> list[Part]:
        places, getters, keys, seen, fillings = self._parts
        tables = self.inventory.tables
        if not is_thorough:
            getters = getters[:_GLANCED_PLACES]
            tables = tables[:_GLANCED_FILLINGS]
            fillings = fillings[:_GLANCED_FILLINGS]
        now = map(operator.call, getters, keys, itertools.repeat(ABSENT))
        found: list[Part] = list(itertools.compress(places, map(operator.is_not, now, seen)))
        for where, table, known in tables:
            if len(table) != len(known) or found:
                for key in table.keys() - known:
                    known.add(key)
                    place = Spot(where.then(key), table, key, ABSENT)
                    self.inventory.places.append(place)
                    found.append(place)
        found += [filling for filling in fillings if filling.has_changed(is_thorough)]
        return found

    def hurry(self) -> None:
        """An epoch may be about to begin. Look thoroughly, unless we have only just done so."""
        now = time.monotonic()
        self.is_due |= now - self._looked_at > self.cost
        if now > self._rests_until:
            self._swept_by = None

    def _sweep(self) -> None:
        started = time.monotonic()
        self._note_changes(self._differences(is_thorough=True))
        self._swept_by = os.getpid()
        self._was_thorough = True
        self.is_due = False
        self._looked_at = time.monotonic()
        spent = self._looked_at - started
        self._rests_until = max(self._rests_until, started - 2 * _BURST) + 2 * spent

    def poll(self, indices: Sequence[Any] = ()) -> None:
        """Take note of what the user has changed. The samples of `indices` are wanted next."""
        if 0 < self._epoch <= self._unswept:  # not every loop asks for the dataset's length
            self.hurry()
        if self._swept_by != os.getpid():
            self._sweep()
            self._unswept = len(indices)
            return
        self._unswept += len(indices)
        is_thorough = self.is_due or self.cost < _QUICK
        is_thorough = is_thorough or time.monotonic() - self._looked_at > self.cost * _PATIENCE
        is_thorough = is_thorough or self._has_edited(indices)
        found = self._differences(is_thorough) + self._edited_rows(indices)
        if found and not is_thorough:
            is_thorough = True
            found += self._differences(is_thorough)
        self._was_thorough = is_thorough
        if found:
            self._note_changes(found)
        if is_thorough:
            self.is_due = False
            self._looked_at = time.monotonic()

    def _note_changes(self, found: list[Part]) -> None:
        # The new inventory would take an edit that no read has met yet for how things always were.
        edited = self._edited_rows(None)
        self._doubts_rows |= bool(edited)
        found = found + edited
        if not found:
            return
        for part in found:
            path = part.where.path
            if isinstance(part, Spot) and _are_alike(part.now(), part.seen):
                continue
            if isinstance(part, Spot) and _is_first_use_of_property(part):
                self.round += 1  # so hits are compared again, in case it was assigned to
                continue
            record = self._record(part.where)
            if record and isinstance(part, Spot):
                if part.now() is record.first:  # a handle was closed, and will be opened again
                    continue
                del self._records(part.where)[part.where.owned_path]
            first = self._changed.setdefault(path, part.seen)
            if isinstance(part, Spot) and _are_alike(part.now(), first):
                del self._changed[path]
            self.salt = None
        if self.salt is None:
            self.round += 1
            self._nonce = secrets.token_hex(8)
        self._take_inventory()

    @contextlib.contextmanager
    def reading(self, indices: Sequence[Any]) -> Iterator[None]:
        """What a read writes to its own rows, as when it remembers a sample, is housekeeping."""
        unedited = [sums for _, sums in self._summed if not sums.differ(indices)]
        try:
            yield
        finally:
            for sums in unedited:
                sums.accept(indices)
            if self._doubts_rows:
                self._doubts_rows = False
                self._written.update(part.where.path for part in self._edited_rows(None))
                self._arrange()

    def note_read(self) -> bool:
        """Take note of what a read has changed. Returns whether it made a handle or the like."""
        found = self._differences(self._was_thorough)
        has_made = False
        for part in found:
            records = self._records(part.where)
            record = records.setdefault(part.where.owned_path, Housekeeping(part.seen))
            if isinstance(part, Filling):
                record.count += 1
                part.look()
                continue
            is_first_use = part.seen is None or part.seen is ABSENT
            has_made |= is_first_use
            record.count += 1
            part.seen = part.now()
            record.last_id = id(part.seen)
            if state.is_generator(part.seen):
                self.inventory.generators.append(part.seen)
        if found:
            self._arrange()
        return has_made

    def settle(self) -> str:
        """Work out `salt`. Call it after a read or two, which show what is only housekeeping."""
        places, _, _, _, fillings = self._parts
        changes = []
        parts: list[Part] = [*places, *fillings]
        for part in parts:
            if part.where.path in self._changed:
                changes.append(self._describe(part))
        changes = sorted(filter(None, changes))
        try:
            self.salt = _identity.of(changes)[:24] if changes else ""
        except OutOfSpaceError:  # no cached sample then passes for one of this state
            self.salt = secrets.token_hex(12)
        return self.salt

    def _describe(self, part: Part) -> str:
        """A text that is the same wherever this change is made, or none if it changes nothing."""
        path = part.where.path
        value = state.plain_contents(part.thing) if isinstance(part, Filling) else part.now()
        try:
            return f"{path} {'absent' if value is ABSENT else _identity.of(value)}"
        except OutOfSpaceError:
            return self._nonce
        except _identity.Underivable:
            first = self._changed[path]
            is_handle = (first is None or first is ABSENT) and not callable(value)
            return "" if is_handle else self._nonce  # a `worker_init_fn` may open a handle

    def identity(self, minds_servers: bool) -> str:
        """As it would be had no read changed anything. It may raise `Underivable`."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._take_inventory)  # deriving may itself fill in lazy attributes
            for place, first in self._first_values():
                stack.callback(place.put, place.now())
                place.put(first)
            return _identity.of(self.dataset, will_run=minds_servers)

    def _first_values(self) -> Iterator[tuple[Spot, Any]]:
        for filling in self.inventory.fillings:
            record = self._record(filling.where)
            if record and filling.place and type(record.first) is type(filling.thing):
                yield filling.place, record.first
        for place in self.inventory.places:
            record = self._record(place.where)
            if record and (record.count > 1 or record.last_id == id(place.seen)):
                yield place, record.first


def _is_first_use_of_property(place: Spot) -> bool:
    member = getattr(type(place.where.owner), str(place.key), None)
    return place.seen is ABSENT and isinstance(member, functools.cached_property)


def _are_alike(one: object, other: object) -> bool:
    if one is other:
        return True
    return type(one) is type(other) and type(one) in _PLAIN and state.are_equal(one, other)
