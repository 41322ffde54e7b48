"""Our calls to private parts of torch. Its tests fail if torch changes one.

Those that concern modules are in `_models/torch/private_nn.py`. The other exceptions are the calls
for GPU memory, in `_segments/cuda.py`, and the method of torch's DataLoader that ours overrides.
"""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

from shmtensor._os.finalizer import Step
from shmtensor._os.handles import Handle

_NAMED_FILE_HEADER = 64  # torch's `file_system` strategy keeps its refcount before the data

neg_view: Callable[[Tensor], Tensor] = torch._neg_view
empty_per_tensor_quantized: Callable[..., Tensor] = torch._empty_affine_quantized
empty_per_channel_quantized: Callable[..., Tensor] = torch._empty_per_channel_affine_quantized


def identity(storage: UntypedStorage) -> int:
    """A number that is the same for all Python objects of one storage."""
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
    """Whether this torch is new enough for `swap_memory`."""
    return hasattr(UntypedStorage, "_swap_data_ptr_")


def swap_memory(storage: UntypedStorage, other: UntypedStorage) -> None:
    """Every tensor over `storage`, wherever it is, now uses the memory of `other`."""
    cast(Any, storage)._swap_data_ptr_(other)


def swap_step(storage: UntypedStorage, other: UntypedStorage) -> Step:
    """`swap_memory`, as a call that runs no Python."""
    return partial(cast(Any, storage)._swap_data_ptr_, other)


def set_data_step(tensor: Tensor, other: Tensor) -> Step:
    """`tensor.data = other`, as a call that runs no Python."""
    return partial(vars(torch._C.TensorBase)["data"].__set__, tensor, other)


def user_counter(storage: UntypedStorage) -> Callable[[], int]:
    """A call that counts the tensors over a storage, plus one for its Python object."""
    return partial(torch._C._storage_Use_Count, identity(storage))


def native_references(tensor: Tensor) -> int:
    """How many things refer to the tensor from outside Python: views, operations, DLPack."""
    return cast(int, cast(Any, tensor)._use_count()) - 1


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def as_plain_tensor(tensor: Tensor) -> Tensor:
    """A view without the tensor's subclass, unless that class handles the operations itself."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or type(tensor) in (Tensor, torch.nn.Parameter):
        return tensor
    with plain_calls():
        return Tensor.detach(tensor)


def constants_of(script: object) -> Iterator[object]:
    """The tensors, and the containers of them, in the code of a TorchScript module or function."""
    graphs = [script.graph] if isinstance(script, torch.jit.ScriptFunction) else []
    if isinstance(script, torch.jit.ScriptModule):
        compiled: Any = script._c
        graphs = [compiled._get_method(name).graph for name in compiled._method_names()]
    for graph in graphs:
        for node in cast(Any, graph).findAllNodes("prim::Constant"):
            if "Tensor" in node.output().type().annotation_str and node.hasAttribute("value"):
                yield node.output().toIValue()


@contextlib.contextmanager
def plain_calls() -> Iterator[None]:
    """Inside, no subclass and no mode intercepts this thread's calls to torch."""
    with torch._C.DisableTorchFunction(), cast(Any, torch._C)._DisableTorchDispatch():
        yield


def move_to_unnamed_file(storage: UntypedStorage) -> None:
    """As `share_memory_()` under torch's `file_descriptor` strategy, whichever one is set."""
    storage._share_fd_cpu_()


def replace_tensor_collation(stack: Callable[..., Any]) -> Callable[..., Any]:
    """Make `default_collate` use `stack`, unless the user has a step there. Returns torch's."""
    from torch.utils.data._utils import collate

    if collate.default_collate_fn_map[Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[Tensor] = stack
    return collate.collate_tensor_fn


def borrow(storage: UntypedStorage, offset: int, nbytes: int) -> UntypedStorage:
    """A part of a storage. Unlike a slice, it does not keep `storage` alive."""
    construct = cast(Any, torch._C)._construct_storage_from_data_pointer
    return cast(UntypedStorage, construct(storage.data_ptr() + offset, storage.device, nbytes))


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange all that two tensor objects are, even their devices and their classes.

    `torch.utils.swap_tensors` does the same, but refuses a tensor that has a view or a weak
    reference. Raises RuntimeError, and changes nothing, if torch still cannot do it.
    """
    cast(Any, torch._C)._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = type(second), type(first)
    first.__dict__, second.__dict__ = vars(second), vars(first)


def wrap_coalesced_broadcast(wrap: Callable[[Any], Any]) -> None:
    """Wrap the call with which DistributedDataParallel gives every rank the weights of rank 0."""
    distributed: Any = torch.distributed
    if distributed.is_available():
        distributed._broadcast_coalesced = wrap(distributed._broadcast_coalesced)


def running_collectives() -> int:
    """How many of gloo's have not ended, by torch's flight recorder. An old torch has none."""
    dump = getattr(cast(Any, torch._C)._distributed_c10d, "_dump_fr_trace", None)
    record = pickle.loads(dump(includeStackTraces=False)) if dump else {}
    return sum(not each["retired"] for each in record.get("entries", ()))


def wrap_cuda_export(wrap: Callable[[Any], Any]) -> None:
    """Wrap the call with which torch makes a CUDA IPC handle for a storage."""
    kind: Any = UntypedStorage
    kind._share_cuda_ = wrap(kind._share_cuda_)


def broadcast_buckets(tensors: list[Tensor], nbytes: int) -> Iterator[list[Tensor]]:
    """The groups of tensors that this call sends in one message each."""
    buckets, _ = cast(Any, torch.distributed)._compute_bucket_assignment_by_size(tensors, [nbytes])
    return ([tensors[index] for index in bucket] for bucket in buckets)


def has_amx() -> bool:
    """Whether the CPU has Intel's matrix instructions, which change how weights are packed."""
    return torch.cpu._is_amx_tile_supported()
