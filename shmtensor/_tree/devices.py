"""Where a segment can be: in host memory, or on a GPU, whose name is `cuda:GPU-<uuid>`."""

from shmtensor._units import MIB

HOST = "cpu"

ALIGNMENT = 64  # of each storage in a host segment
_GPU_ALIGNMENT = 512  # as torch aligns there; cuBLAS picks its kernels by alignment


def is_gpu(device: str | None) -> bool:
    return device not in (None, HOST)


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def alignment_on(device: str) -> int:
    return _GPU_ALIGNMENT if is_gpu(device) else ALIGNMENT


def segment_size(nbytes: int, device: str, kind: str = "cuda_ipc") -> int:
    """How large a segment must be to hold `nbytes`. A GPU gives out memory in steps of 2 MiB.

    An IPC handle exposes a whole block of torch's allocator, and torch packs small storages into
    shared blocks. So a `cuda_ipc` segment is made large enough to get a block to itself.
    """
    if not is_gpu(device):
        return nbytes
    return max(nbytes + -nbytes % (2 * MIB), 10 * MIB if kind == "cuda_ipc" else 0)
