"""Calls of torch's that would otherwise copy our tensors in silence, or fail obscurely on them."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import private, storages
from shmtensor.errors import DeviceError


def _warning_of_the_copy(share_memory: Callable[..., Any]) -> Callable[..., Any]:
    """The copy cannot be skipped, as the caller may count on its workers seeing its writes."""

    @functools.wraps(share_memory)
    def share_memory_(storage: UntypedStorage, *arguments: Any, **options: Any) -> Any:
        place = storages.locate(storage) if storage.device.type == "cpu" else None
        strategy = torch.multiprocessing.get_sharing_strategy()
        stays = storage.is_shared() and strategy == "file_descriptor"
        # A DataLoader's batch is only lent, so moving it out of its slot costs no second copy.
        # And an interned model is to behave as it did before.
        mapping = place and place.mapping
        is_expected = mapping and (mapping.reused or mapping in storages.interned)
        if place and not stays and not is_expected:
            warnings.warn(
                "share_memory() copies these tensors out of shmtensor's shared memory. Drop the "
                "call, since they reach other processes without it; if those must see each "
                "other's writes, use Client.share()",
                RuntimeWarning,
                stacklevel=1,
            )
        return share_memory(storage, *arguments, **options)

    return share_memory_


def _refusing_ours(export: Callable[..., Any]) -> Callable[..., Any]:
    """torch can make an IPC handle only for memory that its own allocator gave."""

    @functools.wraps(export)
    def share_cuda(storage: UntypedStorage, *arguments: Any, **options: Any) -> Any:
        place = storages.locate(storage)
        if place and place.gpu_memory:
            raise DeviceError(
                "torch cannot make its own handle to a tensor in shmtensor's memory; send the "
                "tensor itself through torch.multiprocessing, or a clone() of it"
            )
        return export(storage, *arguments, **options)

    return share_cuda


def _sparing_equal_tensors(broadcast: Callable[..., None]) -> Callable[..., None]:
    """DistributedDataParallel overwrites every weight with rank 0's, which copies every page.

    So our tensors are received beside themselves, and written only if they differ. The messages
    are those that torch would send, so the other ranks need not do the same.
    """

    def sparing(group: Any, tensors: list[Tensor], bucket_size: int, src: int = 0) -> None:
        if not any(map(_is_copied_by_a_write, tensors)):
            return broadcast(group, tensors, bucket_size, src)
        for bucket in private.broadcast_buckets(tensors, bucket_size):
            targets = [t.detach().clone() if _is_copied_by_a_write(t) else t for t in bucket]
            broadcast(group, targets, bucket_size, src)
            for tensor, target in zip(bucket, targets, strict=True):
                if target is not tensor and not torch.equal(_bits(tensor), _bits(target)):
                    if storages.try_to_make_writable([tensor]):
                        raise DeviceError(
                            f"rank {src} has other weights than this one, whose own are read-only "
                            "on the GPU; bind every rank to the same version"
                        )
                    tensor.detach().copy_(target)
        return None

    return sparing


def _is_copied_by_a_write(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    place = storages.locate(tensor.untyped_storage())
    return place is not None and place.mode != "shared"


def _bits(tensor: Tensor) -> Tensor:
    """As numbers, a NaN would differ from itself."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def register() -> None:
    """Put our wrappers in place of those calls, for the whole process."""
    UntypedStorage.share_memory_ = _warning_of_the_copy(UntypedStorage.share_memory_)  # type: ignore[method-assign]
    private.wrap_cuda_export(_refusing_ours)
    private.wrap_coalesced_broadcast(_sparing_equal_tensors)
