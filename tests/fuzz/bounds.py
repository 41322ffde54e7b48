"""Check that a tree's tensors lie inside the memory that they were given."""

import contextlib
import math
import queue

import numpy as np
import torch

from shmtensor._checkpoints.contents import children
from shmtensor._segments.mapping import find
from tests.fuzz.runner import may_refuse
from tests.harness import MIB

_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_SMALL = 1 << 16


def _leaves(tree):
    pending = [tree]
    while pending:  # it may be too deep for recursion
        yield (node := pending.pop())
        pending += [child for _, child in children(node) or ()]


def spans(tree):
    """The first address of each view that has elements, and the one after its last."""
    for leaf in _leaves(tree):
        if isinstance(leaf, np.ndarray):
            assert not leaf.dtype.hasobject
            if leaf.size:
                last = sum((n - 1) * step for n, step in zip(leaf.shape, leaf.strides, strict=True))
                yield leaf.ctypes.data, leaf.ctypes.data + last + leaf.itemsize
        elif isinstance(leaf, torch.Tensor):
            yield from (_span(part) for part in _parts(leaf) if 0 not in part.shape)


def _parts(tensor):
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner for part in _parts(each)]
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _span(tensor):
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    nbytes = (last // _PER_BYTE.get(tensor.dtype, 1) + 1) * tensor.element_size()
    storage = tensor.untyped_storage()
    assert 0 <= tensor.data_ptr() - storage.data_ptr() <= storage.nbytes() - nbytes
    return tensor.data_ptr(), tensor.data_ptr() + nbytes


def check_mapped(tree):
    for start, stop in spans(tree):
        mapping = find(start)
        assert mapping, "a tensor lies outside every segment"
        assert stop <= mapping.address + mapping.size, "a tensor runs past its segment"


def count_items(source, tries):
    """How many gets from a queue or a subscriber give an item, which must be no larger than put."""
    got = 0
    for _ in range(tries):
        with may_refuse(), contextlib.suppress(queue.Empty):
            assert all(stop - start <= MIB for start, stop in spans(source.get_nowait()))
            got += 1
    return got


def expand_composites(tree):
    """torch's kernels trust a tensor's parts to agree, and crash or read elsewhere if not."""
    for leaf in _leaves(tree):
        if not (isinstance(leaf, torch.Tensor) and 0 < math.prod(leaf.shape) < _SMALL):
            continue
        if leaf.is_quantized and leaf.qscheme() != torch.per_tensor_affine:
            channels = (leaf.shape[leaf.q_per_channel_axis()],)
            assert leaf.q_per_channel_scales().shape == channels
            assert leaf.q_per_channel_zero_points().shape == channels
        try:
            leaf.dequantize() if leaf.is_quantized else leaf.to_dense()
        except (RuntimeError, IndexError):  # no kernel for that dtype, or a check of torch's own
            continue
