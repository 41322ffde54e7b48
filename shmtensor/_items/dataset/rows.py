"""Checksums of the rows of a large array or list, so that a read can check just those it wants."""

import array
import functools
import itertools
import marshal
import zlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from shmtensor._identity import objects
from shmtensor._items.dataset import contents, summaries
from shmtensor._items.dataset.contents import ATOMS
from shmtensor._tree.node_types import imported
from shmtensor._units import KIB, MIB

_RUN = 4 * KIB  # of an array's short rows, which share a checksum
_LONGEST_ROW = 4 * MIB  # a longer one is hardly a sample, and is too slow to check on each read
_MOST_REPEATED = 256  # items that records share, and that we still sum as a part of each


class RowSums:
    """Of an array."""

    def __init__(self, rows: Any, step: int = 0) -> None:
        self._rows = rows
        self._length = len(rows)
        self._step = step or max(1, _RUN // rows[:1].nbytes)
        self._sums = array.array("I", map(self._sum, range(0, self._length, self._step)))

    @staticmethod
    def suits(rows: Any) -> bool:
        """Whether it has rows, and they are cheap enough to go through."""
        if not isinstance(rows, np.ndarray) or contents.is_mapped(rows):
            return False
        return rows.ndim > 0 and 0 < rows[:1].nbytes <= _LONGEST_ROW

    def _sum(self, start: int) -> int:
        return zlib.crc32(self._rows[start : start + self._step].tobytes())

    def differ(self, indices: Iterable[object] | None = None) -> bool:
        """Whether one of these rows has changed, or with no `indices`, any row."""
        if len(self._rows) != self._length:
            return True
        runs = range(len(self._sums)) if indices is None else self._runs(indices)
        return any(self._sum(run * self._step) != self._sums[run] for run in runs)

    def accept(self, indices: Iterable[object]) -> None:
        """Take these rows as they are now."""
        if len(self._rows) == self._length:
            for run in self._runs(indices):
                self._sums[run] = self._sum(run * self._step)

    def _runs(self, indices: Iterable[object]) -> set[int]:
        length = self._length
        numbers = [n for n in indices if type(n) is int and -length <= n < length]
        return {n % length // self._step for n in numbers}


class RecordSums(RowSums):
    """Of a sequence of objects, each with all that it leads to.

    What several records lead to, and a large array, is summed *apart*: once, and only when all rows
    are checked. So a check of one record stays cheap, even if it leads to all the others.
    """

    def __init__(self, records: Any, watched: Container[object]) -> None:
        """`watched` has the ids of the objects that are watched in another way."""
        self._watched = watched
        self._apart: dict[int, Any] = {}
        self._tries_marshal = _suits_marshal(records)
        self._set_apart(records)
        self._apart_sums = self._sum_apart()
        super().__init__(records, step=1)

    @staticmethod
    def suits(items: Any) -> bool:
        """Whether any can be edited in place."""
        kinds = set(map(type, items))
        if all(issubclass(kind, tuple) and not kind.__dictoffset__ for kind in kinds):
            kinds = set(map(type, itertools.chain.from_iterable(items)))
        return not all(kind in ATOMS or issubclass(kind, np.number | np.str_) for kind in kinds)

    def _set_apart(self, records: Any) -> None:
        owners: dict[int, int] = {}  # the first record that leads to each object
        for number, record in enumerate(records):
            waiting = [] if self._marshalled(record) else [record]
            while waiting:
                thing = waiting.pop()
                for part in () if contents.is_array(thing) else contents.values_in(thing):
                    if type(part) in ATOMS or id(part) in self._watched:
                        continue
                    if id(part) not in owners:
                        waiting.append(part)
                    if owners.setdefault(id(part), number) != number or _is_large(part):
                        self._apart[id(part)] = part

    def _marshalled(self, record: Any) -> bytes | None:
        if not self._tries_marshal:
            return None
        try:
            return marshal.dumps(_fields(record), contents.MARSHAL_VERSION)
        except ValueError:
            return None

    def _enters(self, part: Any) -> bool:
        return id(part) not in self._apart and id(part) not in self._watched

    def _sum(self, start: int) -> int:
        record = self._rows[start]
        packed = self._marshalled(record)
        return zlib.crc32(packed) if packed else contents.sum_within(record, self._enters)

    def _sum_apart(self) -> list[int]:
        return [contents.sum_within(part, self._enters) for part in self._apart.values()]

    def differ(self, indices: Iterable[object] | None = None) -> bool:
        if indices is None:
            return super().differ() or self._sum_apart() != self._apart_sums
        length = min(self._length, len(self._rows))
        numbers = [n for n in indices if type(n) is int and -length <= n < length]
        return super().differ(n for n in numbers if not _is_large(self._rows[n]))


class WholeSum:
    """For an image, and a large tensor or array whose rows we cannot check one by one."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing
        self._seen = contents.sum_of_array(thing)

    @staticmethod
    def suits(thing: Any) -> bool:
        """Whether the summary of it leaves some of its bytes out."""
        if isinstance(thing, np.ndarray):
            return thing.flags.writeable and thing.nbytes > summaries.MOST_HASHED
        if summaries.is_image(thing):
            return True
        is_tensor = isinstance(thing, imported("torch", "Tensor"))
        return is_tensor and not 0 < len(summaries.memory_of(thing)) <= summaries.SMALL_TENSOR

    def differ(self, indices: Iterable[object] | None = None) -> bool:
        return indices is None and contents.sum_of_array(self._thing) not in (self._seen, None)

    def accept(self, indices: Iterable[object]) -> None:
        """It knows no rows, so it has none to take as they are."""


def _is_large(thing: Any) -> bool:
    if isinstance(thing, np.ndarray):
        return thing.nbytes > _LONGEST_ROW or contents.is_mapped(thing)
    return contents.is_array(thing) and not 0 < len(summaries.memory_of(thing)) <= _LONGEST_ROW


def _fields(record: Any) -> Any:
    """The attributes of an object that has nothing else, and otherwise the record itself."""
    kind: type = type(record)
    return vars(record) if _has_only_a_dict(kind) else record


@functools.lru_cache(1024)
def _has_only_a_dict(kind: type) -> bool:
    is_native = not objects.has_only_attributes(kind)
    return bool(kind.__dictoffset__) and not is_native and not objects.slots_of(kind)


def _suits_marshal(records: Any) -> bool:
    """Whether to sum them with marshal, which is many times faster than a walk.

    It would read all of a mapped array, and a shared table once for each record that has it.
    """
    first, *others = [_fields(records[n]) for n in (0, 1 % len(records), -1)]
    if not _is_plain([first, *others]):
        return False
    of_others = set(map(id, _containers_in(others)))
    shared = [each for each in _containers_in(first) if id(each) in of_others]
    return sum(map(len, shared)) <= _MOST_REPEATED


def _containers_in(value: Any) -> Iterator[Any]:
    if type(value) not in ATOMS:
        yield value
        for each in contents.values_in(value):
            yield from _containers_in(each)


def _is_plain(value: Any, depth: int = 6) -> bool:
    if type(value) not in (list, tuple, dict, set) or not depth:
        return type(value) in ATOMS
    return all(_is_plain(each, depth - 1) for each in contents.values_in(value))
