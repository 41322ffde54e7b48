"""The names of GPUs, and torch's private calls for memory on them.

On the wire a GPU is `cuda:GPU-<uuid>`, since its index differs from process to process.
"""

import os
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shmtensor.errors import DeviceError

_HANDLE_BYTES = 64  # of CUDA's own handle

# torch frees exported memory only once a count, in a shared file, says that its holder is done.
# This is the exported storage, the name of that file, and the count's place in it.
Counter = tuple[UntypedStorage, bytes, int]


def visible() -> list[str]:
    """The GPUs of this process, in the order of their indexes."""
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
            "torch is a CUDA build, or keep the entry on the host, without pin="
        ) from None
    count = torch.cuda.device_count()
    return [f"cuda:GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(count)]


def synchronize(index: int) -> None:
    torch.cuda.synchronize(index)


def storage_at(address: int, nbytes: int, index: int) -> UntypedStorage:
    """A storage that does not own its memory."""
    device = torch.device("cuda", index)
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def export(storage: UntypedStorage) -> tuple[dict[str, Any], Counter]:
    """A handle for one holder, and the counter that keeps the memory for it."""
    # Each export wraps the exported storage in one more layer, which lasts as long as that
    # storage. Exporting a throwaway slice keeps the layers from piling up on the real one.
    part = storage[0 : storage.nbytes()]
    _, memory, size, offset, file, slot, _, _ = part._share_cuda_()
    # torch puts its own version before CUDA's handle, and an older torch refuses a newer one.
    # Every torch takes the bare handle.
    return {"memory": memory[-_HANDLE_BYTES:], "size": size, "offset": offset}, (part, file, slot)


def return_counter(counter: Counter) -> None:
    """Tell torch that the holder of one exported handle is done with the memory."""
    _, file, slot = counter
    UntypedStorage._release_ipc_counter_cuda(file, slot)


def open_handle(handle: dict[str, Any], index: int) -> UntypedStorage:
    """Open an exported handle without touching its counter.

    Only the keeper returns a counter. That way it is returned exactly once, even if the holder is
    killed.
    """
    # Given the name of a counter file that does not exist, torch leaves all counters alone.
    # There is no CUDA event to wait for either, since the keeper has synchronised.
    memory = (handle["memory"], handle["size"], handle["offset"])
    return UntypedStorage._new_shared_cuda(index, *memory, b"/shmtensor-none", 0, b"", False)


def name_of(device: object) -> str:
    """The wire name of `cuda`, `cuda:N`, an index or a torch.device."""
    kind, _, number = (f"cuda:{device}" if type(device) is int else str(device)).partition(":")
    if kind != "cuda" or not (number.isdecimal() or not number):
        raise DeviceError(f"cannot publish to {device!r}; a device is 'cpu', 'cuda' or 'cuda:N'")
    names = visible()
    index = int(number) if number else torch.cuda.current_device()
    if index >= len(names):
        raise DeviceError(
            f"there is no {device}: this process sees {len(names)} GPUs; check CUDA_VISIBLE_DEVICES"
        )
    return names[index]


def index_of(name: str) -> int:
    """This process's index for the GPU that has this name on the wire."""
    names = visible()
    if name not in names:
        raise DeviceError(
            f"the entry is on a GPU that this process cannot see; add {name.removeprefix('cuda:')} "
            f"to CUDA_VISIBLE_DEVICES, which is {os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')!r}"
        )
    return names.index(name)
