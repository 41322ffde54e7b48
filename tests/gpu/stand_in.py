"""Two small GPUs made of torch's CPU handles, for running the real keeper with no hardware.

Like CUDA's, an export pins the memory with a counter. Returning one twice is an error.
"""

import os
import weakref
from pathlib import Path

import torch
from torch import UntypedStorage

from shmtensor import DeviceError

GPUS = [f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "ab"]
CAPACITY = 64 << 20


class StandIn:
    def __init__(self):
        self._pid = None
        self._ranges = weakref.WeakKeyDictionary()
        self._pinned = {}

    def visible(self):
        if self._pid not in (None, os.getpid()):
            raise DeviceError("CUDA cannot be used after a fork; use the spawn method")
        self._pid = os.getpid()
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        names = [GPUS[int(each)] if each.isdigit() else each for each in chosen]
        return [f"cuda:{name}" for name in names if name in GPUS]

    def current(self):
        return 0

    def index_of(self, tensor):
        if tensor.layout != torch.strided:
            return None
        address = tensor.untyped_storage().data_ptr()
        for storage, index in list(self._ranges.items()):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return index
        return None

    def free_bytes(self, index):
        """For the whole machine, as on a GPU: every keeper's files count."""
        folder = Path(os.environ["STAND_IN_FOLDER"])
        name = self.visible()[index]
        return CAPACITY - sum(
            each.stat().st_size // 4096 * 4096 for each in folder.glob(f"{name}*") if each.exists()
        )

    def synchronize(self, index):
        pass

    def allocate(self, nbytes):
        if nbytes > self.free_bytes(0):
            raise torch.OutOfMemoryError
        storage = UntypedStorage._new_using_filename_cpu(nbytes)
        name = storage._share_filename_cpu_()[1].decode()
        link = Path(os.environ["STAND_IN_FOLDER"], self.visible()[0] + name[1:])
        link.symlink_to(f"/dev/shm{name}")
        return storage

    def export(self, storage):
        _, name, size = storage._share_filename_cpu_()
        counter = object()
        self._pinned[counter] = storage
        return {"memory": name, "size": size}, counter

    def return_counter(self, counter):
        del self._pinned[counter]

    def collect(self):
        pass

    def open(self, handle, index):
        # Past torch's 64-byte header, and without taking a count in it.
        size = handle["size"] + 64
        whole = UntypedStorage.from_file("/dev/shm" + handle["memory"].decode(), True, size)
        whole = torch.empty(0, dtype=torch.uint8).set_(whole)  # see private.shared_storage
        whole = whole.untyped_storage()
        self._ranges[whole] = index
        return whole[64:size]

    def to_device(self, tensor):
        copy = tensor.clone()
        self._ranges[copy.untyped_storage()] = 0
        return copy


BACKEND = StandIn()
