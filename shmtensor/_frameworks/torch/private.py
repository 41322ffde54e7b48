"""Our calls to private parts of torch. Its tests fail if torch changes one.

The exceptions are the calls for CUDA IPC, in `_segments/cuda.py`, and the method of torch's
DataLoader that `data/loader.py` overrides.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage, nn

from shmtensor._os.handles import Handle

_NAMED_FILE_HEADER = 64  # torch's `file_system` strategy keeps its refcount before the data
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_INERT = {bool, int, float, str, set, OrderedDict, type(None)}  # most of a module's attributes

neg_view: Callable[[Tensor], Tensor] = torch._neg_view
empty_per_tensor_quantized: Callable[..., Tensor] = torch._empty_affine_quantized
empty_per_channel_quantized: Callable[..., Tensor] = torch._empty_per_channel_affine_quantized


def identity(storage: UntypedStorage) -> int:
    return cast(int, storage._cdata)


def coo_parts(tensor: Tensor) -> list[Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def shared_storage(fd: int, size: int) -> UntypedStorage:
    """A storage that torch itself counts as shared. It keeps its own copy of the fd."""
    storage = cast(Any, UntypedStorage)._new_shared_fd_cpu(fd, size)
    # torch 2.6 lets that Python object die while tensors still use the storage, and the lease that
    # we attach to it would end early. The object that we get back through a tensor is kept alive.
    holder = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    del storage
    return holder.untyped_storage()


def shared_file(storage: UntypedStorage) -> tuple[Handle, int] | None:
    """The file behind a storage that `share_memory_()` moved, and the offset of its data.

    None if it is shared some other way. Raises FileNotFoundError if the file has lost its name.
    """
    try:
        fd = cast(Any, storage)._get_shared_fd()
    except RuntimeError:
        _, name, _ = cast(Any, storage)._share_filename_cpu_()
        return Handle(os.open(b"/dev/shm" + name, os.O_RDWR)), _NAMED_FILE_HEADER
    return (Handle(os.dup(fd)), 0) if fd >= 0 else None


def can_swap_memory() -> bool:
    return hasattr(UntypedStorage, "_swap_data_ptr_")


def swap_memory(storage: UntypedStorage, other: UntypedStorage) -> None:
    """Every tensor over `storage`, wherever it is, now uses the memory of `other`."""
    cast(Any, storage)._swap_data_ptr_(other)


def move_to_unnamed_file(storage: UntypedStorage) -> None:
    """As `share_memory_()` under torch's `file_descriptor` strategy, whichever one is set."""
    storage._share_fd_cpu_()


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children` would give a module that has two names only once."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What DistributedDataParallel, DataParallel or torch.compile wraps."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return cast(nn.Module, module.module)
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def packed_attributes(module: nn.Module) -> list[str]:
    """Where quantized layers keep their weights. A ScriptModule's attributes cannot be listed."""
    names = dict.fromkeys([*vars(module), "_packed_params", "_packed_weight", "param"])
    return [name for name in names if type(getattr(module, name, None)) is torch.ScriptObject]


def replace_tensor_collation(stack: Callable[..., Any]) -> Callable[..., Any]:
    """Make `default_collate` use `stack`, unless the user has a step there. Returns torch's."""
    from torch.utils.data._utils import collate

    if collate.default_collate_fn_map[Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[Tensor] = stack
    return collate.collate_tensor_fn


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that may hold a tensor or a module, outside the module's registries of them."""
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) not in _INERT
        and name not in _REGISTRIES
        and isinstance(value, (list, tuple, dict, Tensor, nn.Module))
    }


def remove_pre_hooks(module: nn.Module, kind: type) -> None:
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, kind):
            del module._forward_pre_hooks[key]


def borrow(storage: UntypedStorage, offset: int, nbytes: int) -> UntypedStorage:
    """A part of a storage. Unlike a slice, it does not keep `storage` alive."""
    construct = cast(Any, torch._C)._construct_storage_from_data_pointer
    return cast(UntypedStorage, construct(storage.data_ptr() + offset, storage.device, nbytes))


def accept_rnn_weights(module: nn.Module) -> None:
    """Tell an RNN that its new weights are the ones that it had.

    Otherwise its next forward notices the change, and cuDNN flattens them into a private copy.
    """
    if isinstance(module, nn.RNNBase):
        weights = module._flat_weights
        module._flat_weight_refs = [None if each is None else weakref.ref(each) for each in weights]


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()
