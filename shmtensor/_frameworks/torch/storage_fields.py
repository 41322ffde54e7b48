"""Facts about a storage that torch keeps in its C++ object, and has no Python call for.

The fields are found by comparing storages whose state we know, and are trusted only if torch's own
calls then agree. Its tests fail if a release of torch lays them out in a way that this misses.
"""

import ctypes
import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import UntypedStorage

from shmtensor._frameworks.torch import private

# The object's first words, by index. Releases differ in which of the last two is the allocator.
_DATA = 2
_DELETER = 3
_CONTEXT = 4  # what the deleter is called with
_FLAGS = 7
_WORDS = 10
_Words = ctypes.c_size_t * _WORDS


class _Fields(NamedTuple):
    deleter: int  # the function that frees what torch's CPU allocator gave
    slice_deleter: int  # that of a slice, whose context is the whole storage
    borrowed_deleter: int  # that of memory which an array or a buffer owns
    resizable_bit: int
    allocator_index: int
    allocator: int


def owns_its_memory(storage: UntypedStorage) -> bool:
    """Whether torch allocated the memory, and did not borrow it from an array, a buffer or a file.

    `resizable()` cannot tell, since it is false for all that `torch.load` and `jit.load` read.
    """
    fields = _fields()
    if fields is None:
        return storage.resizable()
    words = _words(storage)
    return bool(words[_DELETER] == fields.deleter and words[_CONTEXT] == words[_DATA])


def is_borrowed(storage: UntypedStorage) -> bool:
    """Whether an array or a buffer owns the memory. If we cannot tell, it counts as so."""
    fields = _fields()
    if fields is None:
        return True
    words = _words(storage)
    while words[_DELETER] == fields.slice_deleter:
        words = _Words.from_address(words[_CONTEXT])
    return bool(words[_DELETER] == fields.borrowed_deleter)


def is_exported(storage: UntypedStorage) -> bool:
    """To send a GPU's storage to another process, torch puts its own record around the memory."""
    return bool(_words(storage)[_CONTEXT] != storage.data_ptr())


def make_resizable(storage: UntypedStorage) -> None:
    """Let any storage on the CPU grow, by copying itself into torch's own memory."""
    fields = _fields()
    if fields:
        words = _words(storage)
        words[fields.allocator_index] = fields.allocator
        words[_FLAGS] |= fields.resizable_bit


def make_fixed(storage: UntypedStorage) -> None:
    """Undo `make_resizable`."""
    fields = _fields()
    if fields:
        _words(storage)[_FLAGS] &= ~fields.resizable_bit


def _words(storage: UntypedStorage) -> "ctypes.Array[ctypes.c_size_t]":
    return _Words.from_address(private.identity(storage))


@functools.cache
def _fields() -> _Fields | None:
    tensor = torch.empty(64, dtype=torch.uint8, device="cpu")
    own = tensor.untyped_storage()
    borrowed = torch.from_numpy(np.empty(64, np.uint8)).untyped_storage()
    before = list(_words(own))
    tensor.numpy()  # which ends its being resizable
    bit = before[_FLAGS] ^ _words(own)[_FLAGS]
    later = range(_FLAGS + 1, _WORDS)
    allocators = [index for index in later if before[index] and not _words(borrowed)[index]]
    part = own[8:16]
    has_data = before[_DATA] == before[_CONTEXT] == own.data_ptr()
    has_whole = _words(part)[_CONTEXT] == private.identity(own)
    if not (has_data and has_whole and bit.bit_count() == 1 and allocators):
        return None
    deleters = [_words(each)[_DELETER] for each in (own, part, borrowed)]
    return _Fields._make([*deleters, bit, allocators[0], before[allocators[0]]])
