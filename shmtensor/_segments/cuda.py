"""Every call that needs a GPU is here, in `Cuda`. That includes torch's private calls for IPC.

On the wire a GPU is `cuda:GPU-<uuid>`, since its index differs from process to process.
"""

import functools
import importlib
import os
from typing import Any, Protocol, cast

import torch
from torch import Tensor, UntypedStorage

from shmtensor.errors import DeviceError

# Names a module whose `BACKEND` takes the place of `Cuda`, so that tests can run with no GPU.
VARIABLE = "SHMTENSOR_DEVICE_BACKEND"


class GpuRuntime(Protocol):
    def visible(self) -> list[str]:
        """The GPUs of this process, in the order of their indexes."""

    def current(self) -> int: ...
    def index_of(self, tensor: Tensor) -> int | None: ...
    def free_bytes(self, index: int) -> int: ...
    def synchronize(self, index: int) -> None: ...

    def allocate(self, nbytes: int) -> UntypedStorage:
        """Zeroed memory on the keeper's one GPU. Raises torch.OutOfMemoryError."""

    def export(self, storage: UntypedStorage) -> tuple[dict[str, Any], object]:
        """A handle for one holder, and the counter that keeps the memory for it."""

    def return_counter(self, counter: Any) -> None: ...
    def collect(self) -> None: ...

    def open(self, handle: dict[str, Any], index: int) -> UntypedStorage:
        """Open an exported handle without touching its counter.

        Only the keeper returns a counter. That way it is returned exactly once, even if the holder
        is killed.
        """


class Cuda:
    def visible(self) -> list[str]:
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            if "forked subprocess" in str(error):
                raise DeviceError(
                    "CUDA cannot be used after a fork of a process that had used it; "
                    "start workers with the spawn or forkserver method"
                ) from None
            raise DeviceError(
                f"no GPU can be used ({error}); check the driver, CUDA_VISIBLE_DEVICES and that "
                "torch is a CUDA build, or keep the entry on the host"
            ) from None
        count = torch.cuda.device_count()
        return [f"cuda:GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(count)]

    def current(self) -> int:
        return torch.cuda.current_device()

    def index_of(self, tensor: Tensor) -> int | None:
        return tensor.device.index if tensor.is_cuda else None

    def free_bytes(self, index: int) -> int:
        return torch.cuda.mem_get_info(index)[0]

    def synchronize(self, index: int) -> None:
        torch.cuda.synchronize(index)

    def allocate(self, nbytes: int) -> UntypedStorage:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cuda:0").untyped_storage()

    def export(self, storage: UntypedStorage) -> tuple[dict[str, Any], object]:
        # Each export wraps the exported storage in one more layer, which lasts as long as that
        # storage. Exporting a throwaway slice keeps the layers from piling up on the real one.
        part = storage[0 : storage.nbytes()]
        _, memory, size, offset, file, slot, _, _ = part._share_cuda_()
        return {"memory": memory, "size": size, "offset": offset}, (part, file, slot)

    def return_counter(self, counter: Any) -> None:
        _, file, slot = counter
        UntypedStorage._release_ipc_counter_cuda(file, slot)

    def collect(self) -> None:
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()

    def open(self, handle: dict[str, Any], index: int) -> UntypedStorage:
        # Given the name of a counter file that does not exist, torch leaves all counters alone.
        # There is no CUDA event to wait for either, since the keeper has synchronised.
        memory = (handle["memory"], handle["size"], handle["offset"])
        return UntypedStorage._new_shared_cuda(index, *memory, b"/shmtensor-none", 0, b"", False)


@functools.cache
def runtime() -> GpuRuntime:
    if module := os.environ.get(VARIABLE):
        return cast(GpuRuntime, importlib.import_module(module).BACKEND)
    return Cuda()


def name_of(device: object) -> str:
    """The wire name of `cuda`, `cuda:N`, an index or a torch.device."""
    kind, _, number = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    if kind != "cuda" or not (number.isdecimal() or not number):
        raise DeviceError(f"cannot publish to {device!r}; a device is 'cpu', 'cuda' or 'cuda:N'")
    visible = runtime().visible()
    if (index := int(number) if number else runtime().current()) >= len(visible):
        raise DeviceError(
            f"there is no {device}: this process sees {len(visible)} GPUs; "
            "check CUDA_VISIBLE_DEVICES"
        )
    return visible[index]


def index_of(name: str) -> int:
    if name not in (visible := runtime().visible()):
        raise DeviceError(
            f"the entry is on a GPU that this process cannot see; add {name.removeprefix('cuda:')} "
            f"to CUDA_VISIBLE_DEVICES, which is {os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')!r}"
        )
    return visible.index(name)
