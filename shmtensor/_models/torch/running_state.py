"""The tensors that a model may change as it runs, and private copies of them.

On the host, the kernel copies a page when it is written. Read-only memory on a GPU has nothing like
that, so the copies are made beforehand. Nothing marks a buffer as constant, and a wrong guess is
fatal. So every buffer is copied unless it is known to be a weight, and a parameter only if its
layer is known to write to it.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch.storages import is_read_only
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import modules, views
from shmtensor._segments import cuda

# transformers' layers that rescale or clip parameters in `forward`, by the name of their class.
_WRITTEN_IN_FORWARD = {
    "RwkvBlock": ("attention.output.weight", "feed_forward.value.weight"),
    "Gemma3nTextAltUp": ("prediction_coefs.weight", "correction_coefs.weight"),
}
_WIDEST_ELEMENT = 16  # bytes


def names(parts: dict[str, nn.Module], tensors: Mapping[str, Tensor]) -> set[str]:
    """Those of the slots that the model may write to, if each has its tensor in `tensors`."""
    slots = modules.slots_of(parts)
    weights = {
        name: tensors[name]
        for name, slot in slots.items()
        if slot.is_parameter or _is_quantized_weight(slot.attribute, tensors[name])
    }
    index = views.WeightIndex(weights)
    weight_ids = set(map(id, weights.values()))
    found = {
        name
        for name in slots
        if id(tensors[name]) not in weight_ids and not index.overlapping(tensors[name])
    }
    # Whatever is tied to a written parameter, or is a view of it, must see the writes.
    everything = views.WeightIndex(tensors)
    for name in slots.keys() & _written_parameters(parts):
        found.update([name, *everything.overlapping(tensors[name])])
    return found


def private_copies(parts: dict[str, nn.Module], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By name, a copy of each read-only tensor that the model may write to."""
    if not any(map(is_read_only, tensors.values())):
        return {}
    chosen = [name for name in names(parts, tensors) if is_read_only(tensors[name])]
    copies = _copies([tensors[name] for name in chosen])
    # Other streams may use the copies at once, and may still be using those that they replace.
    for index in {each.device.index for each in copies.values()}:
        cuda.synchronize(index)
    return {name: copies[id(tensors[name])] for name in chosen}


def _is_quantized_weight(attribute: str, tensor: Tensor) -> bool:
    """The dtype alone does not tell, as a cache may be quantized too.

    Nor does the name alone, which spectral norm and running averages use as well.
    """
    is_narrow = not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize == 1
    return attribute.endswith(("weight", "weight_packed")) and (is_narrow or is_subclass(tensor))


def _written_parameters(parts: dict[str, nn.Module]) -> Iterator[str]:
    for prefix, module in parts.items():
        if getattr(module, "max_norm", None) is not None:  # an Embedding or an EmbeddingBag
            yield f"{prefix}weight"
        for name in _WRITTEN_IN_FORWARD.get(type(module).__name__, ()):
            yield prefix + name


def _copies(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """By each tensor's id. Tensors that overlap get copies that overlap in the same way."""
    copies = {}
    plain = []
    for tensor in tensors:
        extent = views.extent_of(tensor)
        if extent is None:
            copies[id(tensor)] = tensor.clone()
        else:
            plain.append((extent, tensor))
    runs: list[tuple[views.Extent, list[Tensor]]] = []
    for extent, tensor in sorted(plain, key=lambda pair: pair[0]):
        if runs and runs[-1][0].storage == extent.storage and extent.start < runs[-1][0].stop:
            span, members = runs[-1]
            runs[-1] = span._replace(stop=max(span.stop, extent.stop)), [*members, tensor]
        else:
            runs.append((extent, [tensor]))
    for span, members in runs:
        start = span.start - span.start % _WIDEST_ELEMENT
        memory = members[0].new_empty(0, dtype=torch.uint8).set_(members[0].untyped_storage())
        storage = memory[start : span.stop].clone().untyped_storage()
        for tensor in members:
            offset = tensor.storage_offset() - start // tensor.itemsize
            copy = tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
            copies[id(tensor)] = copy.conj() if tensor.is_conj() else copy
    return copies
