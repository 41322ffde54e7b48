"""A holder's side of a segment on a GPU: opening it, and copying to and from it."""

import os
import sys
from functools import partial

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shmtensor._segments import cuda as cuda_ipc
from shmtensor._segments.mapping import bytes_at
from shmtensor._session.connection import Hold
from shmtensor._tree.leaves import Buffer, Source
from shmtensor._tree.manifest import Layout
from shmtensor._tree.plan import Plan
from shmtensor.errors import DeviceError, OutOfSpaceError

_KEEPER_START_SECONDS = 120  # it imports torch and starts CUDA


_inherited: list[UntypedStorage] = []


class Opened:
    """A segment's memory, open in this process. Every storage over it keeps this alive.

    The lease must end last: the keeper frees the memory then, whoever still has it open.
    """

    def __init__(self, storage: UntypedStorage, hold: Hold, gpu: int) -> None:
        self.storage, self._hold, self._pid = storage, hold, os.getpid()
        self.synchronize = partial(cuda_ipc.backend().synchronize, gpu)
        hold.watch_for_loss(before_transfer=self.synchronize)

    def __del__(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(self.storage)  # closing it would call CUDA after a fork
        elif not sys.is_finalizing():
            self.synchronize()
            del self.storage


def open_segment(hold: Hold, segment: int, device: str) -> Opened:
    index = cuda_ipc.index_of(device)
    fields = {"lease": hold.id, "segment": segment}
    handle = hold.connection.call("export", fields, wait=_KEEPER_START_SECONDS).reply["handle"]
    try:
        return Opened(cuda_ipc.backend().open(handle, index), hold, index)
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise OutOfSpaceError(
                f"cuda:{index} has no room for this process's CUDA context; free some of its memory"
            ) from error
        raise DeviceError(
            f"cannot open the entry's memory on cuda:{index}: {error}; in a container, share the "
            "daemon's IPC and PID namespaces"
        ) from error


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def as_source(opened: Opened, device: str) -> Source:
    """All of a segment's bytes, for `raw`. Keep `opened` alive while it is in use."""
    layout = Layout.contiguous("uint8", [opened.storage.nbytes()])
    return Source(layout, opened.storage.data_ptr(), _as_bytes(opened.storage), device=device)


def wait_for(source: Source) -> None:
    """Its values may still be on their way, on any stream."""
    if source.device != "cpu":
        cuda_ipc.backend().synchronize(cuda_ipc.index_of(source.device))


def raw(source: Source, address: int, nbytes: int) -> Tensor:
    """Some of the bytes of a source's storage, wherever they are."""
    if source.device == "cpu":
        return torch.from_numpy(bytes_at(address, nbytes))
    storage = source.owner.untyped_storage()
    wait_for(source)
    return _as_bytes(storage)[address - storage.data_ptr() :][:nbytes]


def copy_from_device(plan: Plan, buffer: Buffer) -> None:
    for (offset, address, nbytes), source in plan.device_copies:
        torch.from_numpy(buffer[offset : offset + nbytes]).copy_(raw(source, address, nbytes))


def fill(plan: Plan, opened: Opened) -> None:
    """Bytes go straight to their place, so the device never holds a second copy."""
    target = _as_bytes(opened.storage)
    for offset, address, nbytes in plan.copies:
        target[offset : offset + nbytes].copy_(torch.from_numpy(bytes_at(address, nbytes)))
    for (offset, address, nbytes), source in plan.device_copies:
        target[offset : offset + nbytes].copy_(raw(source, address, nbytes))
    for offset, leaf in plan.deferred:
        staged = np.zeros(leaf.layout.extent, np.uint8)
        leaf.fill(staged)
        target[offset : offset + staged.size].copy_(torch.from_numpy(staged))
    opened.synchronize()
