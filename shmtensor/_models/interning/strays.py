"""Find what may have kept the address of a storage's memory, and so would not follow a move.

That is a NumPy array, a DLPack capsule, a slice of the storage, a transfer between ranks that is
under way, or a bare address among the model's attributes.
"""

import contextlib
import ctypes
import functools
import gc
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from shmtensor._frameworks.torch import private
from shmtensor._models.interning import pause
from shmtensor._models.interning.finding import Used, instances_of
from shmtensor._models.interning.moves import Move

_PATIENCE = 1.0  # seconds to wait for the references that operations under way have made
_POINTERS = (ctypes.c_void_p, ctypes._Pointer)


def _addresses_in(modules: list[nn.Module]) -> set[int | None]:
    """The numbers and pointers that the modules have, alone or in a list, a tuple or a dict."""
    values = [value for module in modules for value in list(vars(module).values())]
    values += gc.get_referents(*(each for each in values if type(each) in (list, tuple, dict)))
    pointers = [each for each in values if issubclass(type(each), _POINTERS)]
    numbers = {each for each in values if type(each) is int}
    return numbers | {ctypes.cast(each, ctypes.c_void_p).value for each in pointers}


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _exportable(used: Used) -> list[Tensor]:
    """The tensors whose native references we can account for, unless DLPack has one."""
    if used.is_scripted:
        return []
    plain = [each for each in used.tensors.values() if not isinstance(each, nn.Parameter)]
    return [each for each in plain if not each.requires_grad]


def _is_in_doubt(move: Move) -> bool:
    tensors = move.used.tensors.values() if _has_ranks() else _exportable(move.used)
    is_referred_to = any(map(private.native_references, tensors))
    return move.has_unseen_users or is_referred_to or move.is_in_a_file


class Strays:
    """The users that some storages have outside the model, found by searching all objects.

    torch ends a storage's being resizable when NumPy views it, but a loaded one never was, and
    DLPack leaves no such mark. Both keep a tensor of their own, though, which no Python container
    refers to. A tensor that only a local variable has looks the same, and so its storage stays.
    """

    def __init__(self, moves: list[Move], modules: list[nn.Module]) -> None:
        self._modules = modules
        self._addresses = _addresses_in(modules)
        moves = list(filter(_is_in_doubt, moves))
        self._doubted = {private.identity(move.storage) for move in moves}
        self._tensors: dict[int, list[Tensor]] = defaultdict(list)  # by storage
        # The start, the end and the identity of each storage that may lie in another's memory.
        self._borrowers = np.empty((0, 3), np.int64)
        self._contained: set[int] = set()
        if not moves:
            return
        self._search({key for move in moves for key in move.used.tensors})
        self._is_frozen = gc.get_freeze_count() > 0
        self._deadline = time.monotonic() + _PATIENCE
        suspects = tuple(each for move in moves for each in self._suspects(move))
        if suspects:
            ours = {id(suspects), *map(id, self._tensors.values())}
            containers = [each for each in gc.get_referrers(*suspects) if id(each) not in ours]
            self._contained = set(map(id, gc.get_referents(*containers)))

    def _search(self, seen: set[int]) -> None:
        borrowers = []
        for each in instances_of(Tensor, UntypedStorage):
            with contextlib.suppress(RuntimeError):  # it has no memory of its own
                is_tensor = isinstance(each, Tensor)
                storage = each.untyped_storage() if is_tensor else each
                key = private.identity(storage)
                if is_tensor and key in self._doubted and id(each) not in seen:
                    self._tensors[key].append(each)
                if storage.device.type == "cpu" and not storage.resizable():
                    # A bare storage that surrounds ours is only the file that ours was cut from.
                    start = storage.data_ptr()
                    borrowers.append((start, start + (storage.nbytes() if is_tensor else 1), key))
        self._borrowers = np.array(borrowers, np.int64).reshape(-1, 3)

    def _overlaps_another(self, move: Move) -> bool:
        starts, stops, keys = self._borrowers.T
        overlaps = (starts < move.address + move.nbytes) & (stops > move.address)
        return bool((overlaps & (keys != private.identity(move.storage))).any())

    def _suspects(self, move: Move) -> list[Tensor]:
        """The strays that an array or a capsule could have made."""
        return [
            each
            for each in self._tensors[private.identity(move.storage)]
            if not (each.requires_grad or isinstance(each, nn.Parameter))
            and (
                self._is_held_natively(each, move)
                or (private.base_of(each) is None and not move.is_resizable)
            )
        ]

    def _is_held_natively(self, tensor: Tensor, move: Move) -> bool:
        """Whether it has more references than its views and operations under way explain."""
        if not private.native_references(tensor):
            return False
        views = sum(private.base_of(each) is tensor for each in self.users_of(move).values())
        return self._stays_above(functools.partial(private.native_references, tensor), views)

    def _may_have_frozen_array(self, move: Move) -> bool:
        """The search misses what `gc.freeze` has set aside, so then every user must be known."""
        if not self._is_frozen:
            return False
        known = 1 + len(self.users_of(move)) + move.used.is_sparse_part
        return self._stays_above(private.user_counter(move.storage), known)

    def _may_be_in_a_transfer(self, move: Move) -> bool:
        """A transfer refers to its tensors. So do DDP and TorchScript, which hides that."""
        if not _has_ranks():
            return False
        users = self.users_of(move)
        if move.used.is_scripted or not self._under_ddp.isdisjoint(users):
            return self._has_running_collective
        return any(self._is_held_natively(each, move) for each in users.values())

    @functools.cached_property
    def _under_ddp(self) -> set[int]:
        wrappers = [each for each in self._modules if isinstance(each, DistributedDataParallel)]
        wrappers += instances_of(DistributedDataParallel)  # which misses those that are frozen
        return {id(each) for wrapper in wrappers for each in wrapper.parameters()}

    @functools.cached_property
    def _has_running_collective(self) -> bool:
        return self._stays_above(private.running_collectives, 0)

    def _stays_above(self, count: Callable[[], int], known: int) -> bool:
        """An operation's own references come and go, but an array's stay."""
        while count() > known:
            if time.monotonic() > self._deadline or not (_has_ranks() or pause.computing_threads()):
                return True
            time.sleep(0.001)
        return False

    def users_of(self, move: Move) -> dict[int, Tensor]:
        """The storage's tensors, in the model and outside, by id."""
        strays = self._tensors[private.identity(move.storage)]
        return move.used.tensors | {id(each): each for each in strays}

    def may_keep_address(self, move: Move) -> bool:
        starts = [each.data_ptr() for each in move.used.tensors.values()]
        if not self._addresses.isdisjoint(filter(None, [move.address, *starts])):
            return True
        if private.identity(move.storage) not in self._doubted:
            return False
        return (
            self._may_have_frozen_array(move)
            or any(id(each) not in self._contained for each in self._suspects(move))
            or any(self._is_held_natively(each, move) for each in _exportable(move.used))
            or self._overlaps_another(move)
            or self._may_be_in_a_transfer(move)
        )
