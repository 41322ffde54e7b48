"""Decide which storages may move, and why each of the others stays.

A storage must own its memory, and nothing else may have kept that memory's address.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from shmtensor._frameworks.torch import private, storage_fields, storages
from shmtensor._models.interning import gpu_regions, regions, report
from shmtensor._models.interning.finding import Found, Used
from shmtensor._models.interning.moves import Move
from shmtensor._models.interning.report import ByteTally
from shmtensor._models.interning.strays import Strays
from shmtensor._models.torch import write_barrier
from shmtensor._os import memory
from shmtensor._segments import cuda_graphs, mapping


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
        yield _without_viewed(moves, Strays(moves, found.modules), tally), tally


def _without_viewed(moves: list[Move], strays: Strays, tally: ByteTally) -> list[Move]:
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


def file_at(address: int, files: list[memory.MappedFile]) -> memory.MappedFile | None:
    index = bisect.bisect_right(files, address, key=lambda file: file.start) - 1
    return files[index] if index >= 0 and address < files[index].stop else None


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
        file = file_at(move.address, files())
        if file is None:
            reason = report.BORROWED
        elif file.is_written_through:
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


def _can_move_each_user(move: Move) -> bool:
    tensors = move.used.tensors.values()
    is_odd = any(t.is_quantized or t.is_nested or t.is_conj() or t.is_neg() for t in tensors)
    return not (is_odd or move.has_unseen_users)
