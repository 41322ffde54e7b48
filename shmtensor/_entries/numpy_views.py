"""Finding the storages that an array or a DLPack capsule views, which would not follow a move."""

import contextlib
import gc
import sys
import traceback
from collections import Counter
from collections.abc import Collection, Sequence

from torch import Tensor
from torch.nn import Parameter

from shmtensor._frameworks.torch import private
from shmtensor._os import variables


def viewed(tensors: Sequence[Tensor]) -> set[int]:
    """The identities of those of their storages that an array from `.numpy()` views."""
    doubted = {key for key, known in _by_storage(tensors).items() if _may_be_viewed(known)}
    if not (doubted and _search(doubted)):
        return set()
    gc.collect()  # the array may be garbage
    return _search(doubted)


def perhaps_viewed(tensors: Sequence[Tensor]) -> set[int]:
    """The identities of those of their storages that have a user which we cannot identify.

    It may be a DLPack capsule, or an array that `gc.freeze` hides from the search. It may as well
    be something that follows a move, such as a tensor that autograd has saved.
    """
    doubted = {key for key, known in _by_storage(tensors).items() if _has_other_users(known)}
    if not doubted:
        return set()
    users = _by_storage([*tensors, *_tensors_over(doubted, Tensor, Parameter)])
    return {key for key in doubted if _has_other_users(users[key])}


def _by_storage(tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    users: dict[int, list[Tensor]] = {}
    for tensor in {id(each): each for each in tensors}.values():
        users.setdefault(_storage_of(tensor), []).append(tensor)
    return users


def _has_other_users(known: Collection[Tensor]) -> bool:
    """A capsule refers to a tensor from outside Python, as each view does to its base."""
    if private.user_counter(next(iter(known)).untyped_storage())() > len(known) + 1:
        return True
    views = Counter(id(private.base_of(each)) for each in known)
    exportable = [each for each in known if not each.requires_grad]
    return any(private.native_references(each) > views[id(each)] for each in exportable)


def _tensors_over(storages: set[int], *kinds: type) -> list[Tensor]:
    found = []
    for each in gc.get_referrers(*kinds):
        with contextlib.suppress(RuntimeError):  # it has no storage of its own
            if type(each) in kinds and _storage_of(each) in storages:
                found.append(each)
    return found


def _storage_of(tensor: Tensor) -> int:
    return private.identity(tensor.untyped_storage())


def _may_be_viewed(known: Collection[Tensor]) -> bool:
    """An array ends its storage's being resizable, and has a tensor of its own as its base."""
    storage = next(iter(known)).untyped_storage()
    return not storage.resizable() and private.user_counter(storage)() > len(known) + 1


def _search(doubted: set[int]) -> set[int]:
    """The collector does not know of arrays, so it sees nothing that refers to their bases."""
    users = _tensors_over(doubted, Tensor)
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
