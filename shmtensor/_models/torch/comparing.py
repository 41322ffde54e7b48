"""Whether a trainer's tensors have the same bytes as an entry's."""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from shmtensor._frameworks.torch import storages, tensors
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._os.memory import private_pages
from shmtensor._tree.leaves import Composite

Verdict = bool | Tensor  # one from a GPU stays there, so that we wait once for all of them

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FIRST_PIECE = 1 << 12  # elements; a tensor that has changed nearly always differs within them
_PIECE = 1 << 22
_MAPPING = rb"(?m)^([0-9a-f]+)-\S+ \S+ ([0-9a-f]+) (\S+ \d+)"  # start, offset, device and inode


def is_plain(tensor: Tensor) -> bool:
    return not (is_subclass(tensor) or tensor.is_quantized) and tensor.layout == torch.strided


def pieces(*alike: Tensor) -> Iterator[list[Tensor]]:
    """Tensors of one shape, a few rows at a time, so that a comparison can end early."""
    alike = tuple(torch.atleast_1d(each.detach()) for each in alike)
    rows = len(alike[0])
    row = max(alike[0].numel() // max(rows, 1), 1)
    start = 0
    while start < rows:
        stop = start + max((_PIECE if start else _FIRST_PIECE) // row, 1)
        yield [each[start:stop] for each in alike]
        start = stop


def settled(verdicts: Mapping[str, Verdict]) -> dict[str, bool]:
    """The same verdicts, with those on GPUs fetched."""
    found = {}
    on_gpus: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for key, verdict in verdicts.items():
        if isinstance(verdict, Tensor):
            on_gpus[verdict.device][key] = verdict
        else:
            found[key] = verdict
    for flags in on_gpus.values():
        found.update(zip(flags, torch.stack([*flags.values()]).tolist(), strict=True))
    return found


class Comparer:
    """Compares tensors with those of one version, which must be mapped already."""

    def differs(self, tensor: Tensor, old: Tensor) -> Verdict:
        """Whether `tensor`, in the dtype of `old`, has other bytes. So a NaN equals itself."""
        if tensor.shape != old.shape:
            return True
        if not (is_plain(tensor) and is_plain(old)):
            return is_plain(tensor) or is_plain(old) or self._parts_differ(tensor, old)
        if self._is_clean_view(tensor, old):
            return False
        if old.is_cuda:
            return (_bits(tensor, old) != _bits(old, old)).any()
        return not all(
            torch.equal(_bits(ours, old), _bits(theirs, old))
            for ours, theirs in pieces(tensor, old)
        )

    def _parts_differ(self, tensor: Tensor, old: Tensor) -> bool:
        """For sparse, quantized and subclassed tensors."""
        ours = tensors.describe(tensor)
        theirs = tensors.describe(old)
        assert isinstance(ours, Composite)
        assert isinstance(theirs, Composite)
        if (ours.kind, ours.params) != (theirs.kind, theirs.params):
            return True
        return any(
            first.dtype != second.dtype or self.differs(first, second)
            for first, second in zip(ours.parts, theirs.parts, strict=True)
        )

    def _is_clean_view(self, tensor: Tensor, old: Tensor) -> bool:
        """Whether both map the same bytes of a segment, and nothing was written over them.

        The tensor may be from an earlier version, or another name, that shares this segment.
        """
        if not (tensor.is_cpu and old.is_cpu) or old.numel() <= _FIRST_PIECE:
            return False
        layout = tensors.layout_of(old)
        place = storages.locate(tensor.untyped_storage())
        return (
            place is not None
            and place.mapping is not None
            and tensors.layout_of(tensor) == layout
            and self._place_in_file(tensor.data_ptr()) == self._place_in_file(old.data_ptr())
            and not private_pages(tensor.data_ptr(), layout.extent)
        )

    def _place_in_file(self, address: int) -> tuple[bytes, int]:
        index = bisect.bisect_right(self._mappings, address, key=lambda each: each[0]) - 1
        start, offset, file = self._mappings[index]
        return file, offset + address - start

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, int, bytes]]:
        listed = re.findall(_MAPPING, Path("/proc/self/maps").read_bytes())
        return [(int(start, 16), int(offset, 16), file) for start, offset, file in listed]


def _bits(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor in the dtype and on the device of `like`, read as integers."""
    tensor = tensor.detach().to(like.dtype).to(like.device).resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.element_size()])
