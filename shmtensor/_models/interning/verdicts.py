"""Decide which storages may move, and why each of the others stays.

Every tensor follows its storage. What does not follow is anything that has kept the address of the
memory: a NumPy array, a DLPack capsule, a slice of the storage, or the buffer that it borrows from.
"""

import bisect
import contextlib
import functools
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from shmtensor._frameworks.torch import private, storage_fields, storages
from shmtensor._models.interning import gpu_regions, pause, regions, report
from shmtensor._models.interning.finding import Found, Used, instances_of
from shmtensor._models.interning.moves import Move
from shmtensor._models.interning.report import ByteTally
from shmtensor._models.torch import write_barrier
from shmtensor._os import memory
from shmtensor._segments import cuda_graphs, mapping

_PATIENCE = 1.0  # seconds to wait for the views that operations under way have made


@contextlib.contextmanager
def judging(found: Found, on_gpus: bool) -> Iterator[tuple[list[Move], ByteTally]]:
    """The moves that may be made inside, and a tally of all else."""
    tally = ByteTally()
    tally.private.update(found.others)
    for array in found.arrays:
        _count_array(array, tally)
    files = functools.cache(memory.mapped_files)
    moves = [Move(used) for used in found.storages.values()]
    moves = [move for move in moves if _is_own(move, files, tally)]
    with contextlib.ExitStack() as stack:
        if found.on_gpus:
            stack.enter_context(cuda_graphs.between_captures())
        for used in found.on_gpus.values():
            if _may_move_on_its_gpu(used, on_gpus, tally):
                moves.append(Move(used))
        for move in moves:  # before the search for arrays, so that none can come in between
            stack.enter_context(move.noticing_arrays())
        yield _without_viewed(moves, tally), tally


def _without_viewed(moves: list[Move], tally: ByteTally) -> list[Move]:
    strays = _Strays([move for move in moves if _is_in_doubt(move)])
    movable = []
    for move in moves:
        if move.used.has_array or strays.may_keep_address(move):
            tally.private[report.VIEWED] += move.nbytes
        elif private.can_swap_memory() or _can_move_each_user(move):
            movable.append(move)
            if move.storage.device.type == "cuda":  # each of its tensors is to be guarded
                move.used.tensors.update(strays.users_of(move))
        else:
            tally.private[report.UNSEEN_USERS] += move.nbytes
    return movable


def _count_array(array: object, tally: ByteTally) -> None:
    values = np.asarray(array)
    found = mapping.find(values.ctypes.data)
    if found and found.hold:
        tally.already_shared[report.IN_AN_ENTRY] += values.nbytes
    else:
        tally.private[report.NOT_TORCH] += values.nbytes


def _is_own(move: Move, files: Callable[[], list[memory.MappedFile]], tally: ByteTally) -> bool:
    """Whether the storage alone owns private memory. If not, this counts its bytes."""
    storage = move.storage
    is_interned = regions.is_lent_to(move.address, private.identity(storage))
    place = storages.locate(storage)
    if place and place.mode != "shared":
        return _is_rewritten(move, is_interned, report.IN_AN_ENTRY, tally)
    if place or storage.is_shared():
        reason = report.SHARED_FOR_WRITING
    elif torch.cuda.is_initialized() and storage.is_pinned():
        reason = report.PINNED
    elif is_interned or move.is_resizable or storage_fields.owns_its_memory(storage):
        return True
    else:
        index = bisect.bisect_right(files(), move.address, key=lambda file: file.start) - 1
        if index < 0 or move.address >= files()[index].stop:
            reason = report.BORROWED
        elif files()[index].is_written_through:
            reason = report.SHARED_FOR_WRITING
        else:
            move.is_in_a_file = True
            may_move = not storage_fields.is_borrowed(storage)
            return _is_rewritten(move, may_move, report.IN_A_FILE, tally)
    tally.private[reason] += move.nbytes
    return False


def _may_move_on_its_gpu(used: Used, is_allowed: bool, tally: ByteTally) -> bool:
    """If not, this counts its bytes."""
    storage = used.storage
    if storages.locate(storage):
        tally.already_shared[report.IN_AN_ENTRY] += storage.nbytes()
        return False
    if not is_allowed:
        reason = report.ON_A_GPU
    elif not used.may_be_read_only:
        reason = report.NOT_A_PARAMETER
    elif not (private.can_swap_memory() and write_barrier.is_possible()):
        reason = report.OLD_TORCH
    elif gpu_regions.any_graph_exists():
        reason = report.IN_A_GRAPH
    elif not storage.resizable():
        reason = report.BORROWED
    elif storage_fields.is_exported(storage):
        reason = report.SHARED_FOR_WRITING
    else:
        return True
    tally.private[reason] += storage.nbytes()
    return False


def _is_rewritten(move: Move, may_move: bool, where: str, tally: ByteTally) -> bool:
    """As `_is_own`, in a copy-on-write mapping. Merging an adapter, for one, rewrites a weight."""
    written = memory.private_bytes(move.address, move.nbytes)
    if may_move and written > move.nbytes // 2:
        return True
    tally.private[report.WRITTEN] += written
    tally.already_shared[where] += move.nbytes - written
    return False


def _unseen_users(move: Move) -> int:
    return move.users - 1 - len(move.used.tensors)


def _can_move_each_user(move: Move) -> bool:
    tensors = move.used.tensors.values()
    is_odd = any(t.is_quantized or t.is_nested or t.is_conj() or t.is_neg() for t in tensors)
    return not (is_odd or _unseen_users(move))


def _exportable(used: Used) -> list[Tensor]:
    """The tensors whose native references we can account for, unless DLPack has one."""
    if used.is_scripted:
        return []
    plain = [each for each in used.tensors.values() if not isinstance(each, nn.Parameter)]
    return [each for each in plain if not each.requires_grad]


def _is_in_doubt(move: Move) -> bool:
    is_referred_to = any(map(private.native_references, _exportable(move.used)))
    return bool(_unseen_users(move)) or is_referred_to or move.is_in_a_file


class _Strays:
    """The users that some storages have outside the model, found by searching all objects.

    torch ends a storage's being resizable when NumPy views it, but a loaded one never was, and
    DLPack leaves no such mark. Both keep a tensor of their own, though, which no Python container
    refers to. A tensor that only a local variable has looks the same, and so its storage stays.
    """

    def __init__(self, moves: list[Move]) -> None:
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
        users = [*move.used.tensors.values(), *self._tensors[private.identity(move.storage)]]
        views = sum(private.base_of(each) is tensor for each in users)
        return self._stays_above(functools.partial(private.native_references, tensor), views)

    def _may_have_frozen_array(self, move: Move) -> bool:
        """The search misses what `gc.freeze` has set aside, so then every user must be known."""
        if not self._is_frozen:
            return False
        known = 1 + len(move.used.tensors) + len(self._tensors[private.identity(move.storage)])
        known += move.used.is_sparse_part
        return self._stays_above(private.user_counter(move.storage), known)

    def _stays_above(self, count: Callable[[], int], known: int) -> bool:
        """An operation's own references come and go, but an array's stay."""
        while count() > known:
            if time.monotonic() > self._deadline or not pause.computing_threads():
                return True
            time.sleep(0.001)
        return False

    def users_of(self, move: Move) -> dict[int, Tensor]:
        return {id(each): each for each in self._tensors[private.identity(move.storage)]}

    def may_keep_address(self, move: Move) -> bool:
        key = private.identity(move.storage)
        if key not in self._doubted:
            return False
        return (
            self._may_have_frozen_array(move)
            or any(id(each) not in self._contained for each in self._suspects(move))
            or any(self._is_held_natively(each, move) for each in _exportable(move.used))
            or self._overlaps_another(move)
        )
