"""Finding the storages that a NumPy array views. Such an array would not follow a move."""

import contextlib
import gc
import sys
import traceback
from collections.abc import Collection, Sequence

from torch import Tensor

from shmtensor._frameworks.torch import private
from shmtensor._os import variables


def viewed(tensors: Sequence[Tensor]) -> set[int]:
    """The identities of those of their storages that an array from `.numpy()` views."""
    users: dict[int, dict[int, Tensor]] = {}  # by storage, and then by id
    for tensor in tensors:
        users.setdefault(_storage_of(tensor), {})[id(tensor)] = tensor
    doubted = {key for key, known in users.items() if _may_be_viewed(known.values())}
    if not (doubted and _search(doubted)):
        return set()
    gc.collect()  # the array may be garbage
    return _search(doubted)


def _storage_of(tensor: Tensor) -> int:
    return private.identity(tensor.untyped_storage())


def _may_be_viewed(known: Collection[Tensor]) -> bool:
    """An array ends its storage's being resizable, and has a tensor of its own as its base."""
    storage = next(iter(known)).untyped_storage()
    return not storage.resizable() and private.user_counter(storage)() > len(known) + 1


def _search(doubted: set[int]) -> set[int]:
    """The collector does not know of arrays, so it sees nothing that refers to their bases."""
    users = []
    for each in gc.get_referrers(Tensor):
        with contextlib.suppress(RuntimeError):  # it has no storage of its own
            if type(each) is Tensor and _storage_of(each) in doubted:
                users.append(each)
    bases = set(map(id, [*map(private.base_of, users)]))
    strays = tuple([t for t in users if not (id(t) in bases or private.native_references(t))])
    users.clear()
    containers = [found for found in gc.get_referrers(*strays) if found is not strays]
    explained = set(map(id, gc.get_referents(*containers)))
    if not explained.issuperset(map(id, strays)):
        explained |= _variables()
    return {_storage_of(stray) for stray in strays if id(stray) not in explained}


def _variables() -> set[int]:
    """The id of every value that a running function has, outside this module."""
    return {
        identity
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_globals is not globals()
        for identity in variables.ids_in(frame)
    }
