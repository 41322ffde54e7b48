"""Keep account of a bound model's use of its entry, as if the model had been interned there.

A program may convert or train a model that was bound without its knowing. The few tensors that it
leaves alone must not then keep the whole entry.
"""

import itertools
from collections import defaultdict

import numpy as np
import torch
from torch import UntypedStorage

from shmtensor._frameworks.torch import private, storages
from shmtensor._models.interning import gpu_regions
from shmtensor._models.interning.finding import Found
from shmtensor._models.interning.regions import EntryRegion, RegionPart
from shmtensor._segments.mapping import MappedSegment

# It is low, since every process of the program does the same, and they can then share the result.
_TOLERANCE = 0.1


def watch(found: Found) -> None:
    gpu_regions.watch(found.on_gpus.values())
    by_mapping: dict[MappedSegment, list[UntypedStorage]] = defaultdict(list)
    for used in found.storages.values():
        place = storages.locate(used.storage)
        # A part of a segment that several entries lie in has a class of its own.
        if place and type(place.mapping) is MappedSegment and place.mode == "copy_on_write":
            by_mapping[place.mapping].append(used.storage)
    for mapping, own in by_mapping.items():
        if mapping not in storages.interned:
            _watch(mapping, own)


def _watch(mapping: MappedSegment, own: list[UntypedStorage]) -> None:
    ranges = sorted((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in own)
    edges = [mapping.address, *itertools.chain(*ranges), mapping.address + mapping.size]
    if edges != sorted(edges):  # of two storages that overlap, neither may give its pages back
        return
    region = EntryRegion(mapping, _TOLERANCE)
    region.gaps = list(zip(edges[::2], edges[1::2], strict=True))
    storages.interned.add(mapping)
    for storage in own:
        part = RegionPart(region, storage.data_ptr() - mapping.address, storage.nbytes())
        part.lend_to(private.identity(storage))
        if private.can_swap_memory():  # the address stays, so no thread needs to pause
            private.swap_memory(storage, torch.from_numpy(np.asarray(part)).untyped_storage())
        else:  # there a storage never leaves its memory, and so the part may die with it
            vars(storage)["_shmtensor_part"] = part
