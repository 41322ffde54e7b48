"""Moving storages that are on a GPU, which `entries` does batch by batch as on the host.

Kernels run long after the call that launched them, so a pause cannot keep memory still. Instead the
tensors are marked first, which makes each later write wait for us, and then we wait for the GPU.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import torch
from torch import UntypedStorage

from shmtensor._entries.draft import Draft
from shmtensor._frameworks import trees
from shmtensor._frameworks.torch import private, storages
from shmtensor._models.interning import finding, gpu_regions, pause
from shmtensor._models.interning.gpu_regions import GpuRegion
from shmtensor._models.interning.moves import SAMPLE, Move, places_by_size
from shmtensor._models.torch import write_barrier
from shmtensor._segments import cuda
from shmtensor._segments.attachment import Attachment
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._tree.devices import alignment_on
from shmtensor._tree.manifest import Manifest
from shmtensor._units import MIB
from shmtensor._wire.commands import Begin

_CHUNK = 16 * MIB  # comparing takes as much memory again
_SEARCHES = 4  # for the users of a storage, since another thread's operation makes passing views


@contextlib.contextmanager
def keeping_still(moves: list[Move]) -> Iterator[list[Move]]:
    """Inside, every earlier write to the yielded storages has ended, and each later one waits.

    A storage is left out if it has a tensor that we cannot mark, whose write would be fatal.
    """
    device = moves[0].storage.device
    with write_barrier.writing:
        gpu_regions.guard(move.used for move in moves)
        unsure = moves
        for _ in range(_SEARCHES):
            # A thread may be asleep in a launch, until the GPU has room for more work.
            torch.cuda.synchronize(device)
            if pause.computing_threads():
                pause.wait_for_sleepers()
            for move in unsure:
                move.count_users()
            unsure = [move for move in unsure if move.has_unseen_users]
            if not unsure:
                break
            finding.add_aliases([move.used for move in unsure])
            gpu_regions.guard(move.used for move in unsure)
        torch.cuda.synchronize(device)
        left_out = set(unsure)
        yield [move for move in moves if move not in left_out]


def take_samples(moves: list[Move]) -> None:
    """The same bytes as `Move.take_sample` takes, with one copy to the host for all."""
    parts = []
    for move in moves:
        whole = cuda.as_bytes(move.storage)
        size = min(SAMPLE, move.nbytes)
        last = move.nbytes - size
        parts.append(torch.cat([whole[start : start + size] for start in (0, last // 2, last)]))
    samples = torch.cat(parts).cpu().split([len(part) for part in parts])
    for move, sample in zip(moves, samples, strict=True):
        ctypes.memmove(move.sample, sample.data_ptr(), len(sample))


def join(moves: list[Move], grant: Grant) -> bool:
    """Move onto the entry if every byte is equal. Returns whether so."""
    device = cuda.name_of(moves[0].storage.device)
    reply = grant.reply
    is_ours = list(reply.devices) == [device] and list(reply.kinds) == ["cuda_vmm"]
    if not is_ours or grant.entry().kind != "tree":
        return False
    places = places_by_size(Manifest.decode(reply.manifest), alignment_on(device))
    attachment = Attachment.of(grant, "read_only")
    shared = []
    for move in moves:
        if not places[move.nbytes]:
            return False
        shared.append(storages.over_gpu(attachment, 0, places[move.nbytes].popleft(), move.nbytes))
        if not _are_equal(move.storage, shared[-1]):
            return False
    _exchange(moves, shared)
    torch.cuda.empty_cache()  # or torch would keep the old blocks from other processes
    return True


def publish(connection: Connection, moves: list[Move], terms: Begin) -> None:
    """Publish a copy of the storages, and move onto it. Raises if the name is taken."""
    terms.strategy = "cuda_vmm"
    terms.device = cuda.name_of(moves[0].storage.device)
    with Draft(connection, terms).begin() as draft:
        tree = trees.flatten([cuda.as_bytes(move.storage) for move in moves])
        draft.write(tree, stay_leased=True)
        grant = draft.lease()
    join(moves, grant)


def _exchange(moves: list[Move], shared: list[UntypedStorage]) -> None:
    """Afterwards `shared` is empty, and the old memory is free."""
    place = storages.locate(shared[0])
    assert place
    assert place.gpu_memory
    region = GpuRegion(place.gpu_memory)
    for move, other in zip(moves, shared, strict=True):
        region.add(move.storage)  # first, so that an interrupt leaves no storage unguarded
        private.swap_memory(move.storage, other)
        move.is_done = True
    gpu_regions.outlast_operations(shared.copy(), moves[0].storage.device)
    shared.clear()


def _are_equal(first: UntypedStorage, second: UntypedStorage) -> bool:
    """As bytes, since a NaN differs from itself, and -0.0 equals 0.0."""
    chunks = [cuda.as_bytes(each).split(_CHUNK) for each in (first, second)]
    return all(map(torch.equal, *chunks))
