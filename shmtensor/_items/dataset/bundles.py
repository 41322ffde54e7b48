"""The rows of a Hugging Face dataset, stored a whole batch at a time.

Reading such a row takes less time than putting one key in a cache's index. So the rows that a batch
missed become one value, a *bundle*, whose key is the next unused number:

    the packed rows | the index of each | where each ends | how many there are

A process reads the ends of the bundles that are new to it, and keeps a table of where each row is.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from shmtensor._items import items
from shmtensor._items.cache.cache_file import CacheFile, digest_of
from shmtensor._items.cache.open_cache import OpenCache, encode_key
from shmtensor._os import locks
from shmtensor._tree.node_types import imported

FEWEST_ROWS = 8
_SIZE_BITS = 20  # of a word of the table. The others say where the row is in the log.
_TRIES = 64  # for a number, which others may take first
_ARRAY, _TENSOR, _SCALAR = range(3)
_PLAIN_COLUMN = re.compile(
    r"(\w*list<\w+: )*(bool|u?int\d+|float|double|(large_)?(string|binary))(>(\[\d+\])?)*"
)
_SCALARS = frozenset([bool, int, float, str, bytes])


def is_only_a_table(dataset: Any) -> bool:
    """Whether it has only numbers, texts and lists of them, and runs none of the user's code."""
    if type(dataset) not in imported("datasets", "Dataset") or not suits(dataset):
        return False
    return all(_PLAIN_COLUMN.fullmatch(str(kind)) for kind in dataset.data.schema.types)


def suits(dataset: Any) -> bool:
    """With a transform of its own it may be slow, and then concurrent jobs should take turns."""
    is_arrow = isinstance(dataset, imported("datasets", "Dataset"))
    return is_arrow and dataset.format["type"] in (None, "torch", "numpy")


class Bundles:
    """One process's view of the bundles of one source, in one cache."""

    def __init__(self, cache: OpenCache, start: int, length: int) -> None:
        """`start` tells this source from the cache's others."""
        self.cache = cache
        self.count = 0
        self.takes_rows = True  # until some have turned out not to be plain
        self._start = start
        self._table = np.zeros(length, np.int64)
        self._base = -1  # where the log began when we filled the table. A clear moves that.

    def _key(self, number: int) -> bytes:
        return b"bundle %d of %d" % (number, self._start)

    def catch_up(self) -> CacheFile:
        file = self.cache.file()
        base = file.log.shape().base
        if base != self._base:
            self._table = np.zeros(len(self._table), np.int64)
            self._base = base
            self.count = 0
        while self._note_bundle(file, encode_key(self._key(self.count))):
            self.count += 1
        return file

    def _note_bundle(self, file: CacheFile, key: bytes) -> bool:
        offset = file.index.position(digest_of(key)) - self._base
        if offset < 0:
            return False
        view = file.log.view()
        if offset + items.HEAD.size > len(view):
            return False
        end = offset + items.HEAD.unpack_from(view, offset)[1]
        count = int.from_bytes(view[end - 8 : end], "little")
        rows_end = end - 8 - 16 * count
        words = bytes(view[rows_end : end - 8]) if rows_end >= offset else b""
        if not words or view[end : end + len(key)] != key or not self._is_current(file):
            return False
        indices, ends = np.frombuffer(words, "<i8").reshape(2, count)
        if indices.view(np.uint64).max() >= len(self._table):  # it is damaged
            return False
        sizes = ends.copy()
        sizes[1:] -= ends[:-1]
        self._table[indices] = (ends - sizes + (rows_end - ends[-1])) << _SIZE_BITS | sizes
        return True

    def _is_current(self, file: CacheFile) -> bool:
        """Whether what we have just copied from the log is still what the table says."""
        locks.fence()
        return file.log.shape().base == self._base

    def holds(self, index: int) -> bool:
        self.catch_up()
        return 0 <= index < len(self._table) and bool(self._table[index])

    def count_rows(self) -> int:
        self.catch_up()
        return int(np.count_nonzero(self._table))

    def get(self, indices: Sequence[int]) -> list[Any]:
        """Each row, or None where it is in no bundle."""
        file = self.catch_up()
        view = file.log.view()
        words = self._table[list(indices)].tolist()
        if not any(words):
            return [None] * len(indices)
        packed: list[bytes | None] = []
        for word in words:
            start = word >> _SIZE_BITS
            packed.append(bytes(view[start : start + word % (1 << _SIZE_BITS)]) if word else None)
        if not self._is_current(file):
            return [None] * len(indices)
        try:
            rows = [row and _decode(row) for row in packed]
        except (msgspec.DecodeError, ValueError, TypeError, SyntaxError, RecursionError):
            return [None] * len(indices)  # they are damaged, and the dataset still has them
        file.tally(len(rows) - packed.count(None), 0)
        return rows

    def put(self, indices: Sequence[int], rows: Sequence[Any], are_plain: bool) -> bool:
        """Returns False if they are not plain enough. A full cache just drops them."""
        try:
            packed = list(map(_pack, rows)) if are_plain or all(map(_is_plain, rows)) else []
        except (TypeError, ValueError, OverflowError, RuntimeError):
            packed = []
        sizes = list(map(len, packed))
        if not packed or max(sizes) >> _SIZE_BITS:
            self.takes_rows = False
            return False
        words = np.array([*indices, *itertools.accumulate(sizes), len(sizes)], "<i8")
        bundle = b"".join([*packed, words.tobytes()])
        del packed  # so that the copies which follow reuse its memory, and fault in no new pages
        for _ in range(_TRIES):
            if self._offer(bundle, len(rows)):
                break
            self.catch_up()
            if self._table[list(indices)].all():  # a job that reads in our order was first
                self.cache.file().tally(0, len(rows))
                break
        return True

    def _offer(self, bundle: bytes, num_rows: int) -> bool:
        """Returns False if another writer has taken the next number."""
        is_ours = False

        def build(_: object) -> list[bytes]:
            nonlocal is_ours
            is_ours = True
            return [bundle]

        self.cache.get_or_create_many([self._key(self.count)], build)
        # The statistics count rows, and that call has counted a bundle.
        self.cache.file().tally(0 if is_ours else -1, num_rows - 1 if is_ours else 0)
        return is_ours


def _is_plain(row: Any) -> bool:
    """msgspec would turn a date or a tuple into something else. A column's items are all alike."""
    if type(row) is not dict:
        return False
    for value in row.values():
        kind = type(value)
        if kind is list:
            while type(value) is list and value:
                value = value[0]
            if type(value) not in _SCALARS and value != []:
                return False
        elif kind not in _SCALARS and value is not None and not hasattr(kind, "dtype"):
            return False
    return True


@functools.cache
def _code_of(kind: type) -> int:
    if kind is np.ndarray:
        return _ARRAY
    if kind in imported("torch", "Tensor"):
        return _TENSOR
    if issubclass(kind, np.generic):
        return _SCALAR
    raise TypeError(kind)


def _pack_array(value: Any) -> msgspec.msgpack.Ext:
    code = _code_of(type(value))  # type: ignore[arg-type]
    if code == _TENSOR:
        value = value.numpy()
    return msgspec.msgpack.Ext(code, _head(value.dtype, value.shape) + value.tobytes())


@functools.lru_cache(4096)
def _head(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise TypeError(dtype)
    return " ".join([dtype.str, *map(str, shape)]).encode() + b"\n"


def _unpack_array(code: int, payload: memoryview) -> Any:
    head, _, data = bytes(payload).partition(b"\n")
    dtype, *shape = head.decode().split()
    array = np.frombuffer(data, dtype).reshape([*map(int, shape)]).copy()
    if code == _TENSOR:
        import torch

        return torch.from_numpy(array)
    return array if code == _ARRAY else array[()]


_pack = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode
_decode = msgspec.msgpack.Decoder(ext_hook=_unpack_array).decode
