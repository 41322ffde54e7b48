"""A torch model's `Needs`, and the `TensorForm` of a tensor."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from shmtensor._models.torch import extra_state, modules, private_nn
from shmtensor._models.torch.modules import Model, TensorSlot
from shmtensor._tree.needs import Need, Needs, TensorForm

# transformers once saved these buffers. A model that computes them itself ignores them in a file.
_ONCE_SAVED = ("position_ids", "rotary_emb.inv_freq")


def needs_of(model: Model, parts: dict[str, nn.Module], slots: Mapping[str, TensorSlot]) -> Needs:
    ties: dict[int, int] = {}
    places: dict[tuple[int, str], int] = {}
    tensors = {}
    for name, (owner, attribute, tensor, is_parameter) in slots.items():
        is_saved = is_parameter or private_nn.is_persistent(owner, attribute)
        tensors[name] = Need(
            _dtype(tensor),
            () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape),
            ties.setdefault(id(tensor), len(ties)),
            places.setdefault((id(owner), attribute), len(places)),
            is_optional=not (is_saved or tensor.is_meta),
        )
    roots = {prefix: parts[prefix] for prefix, _ in modules.roots("", model)}
    prefixes = tuple(_base_prefixes(roots))
    ignored = {pattern for root in roots.values() for pattern in private_nn.dropped_keys(root)}
    if prefixes:
        ignored |= {rf"(^|\.){end}$" for end in _ONCE_SAVED if any(n.endswith(end) for n in slots)}
    return Needs(tensors, tuple(extra_state.takers(parts)), prefixes, tuple(sorted(ignored)))


def _base_prefixes(roots: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """transformers loads a base model's file into a model with a head, and the other way round."""
    for prefix, root in roots.items():
        base = getattr(type(root), "base_model_prefix", None)
        if isinstance(base, str) and base:
            inner = f"{prefix}{base}."
            yield (prefix, inner) if base in dict(private_nn.children(root)) else (inner, prefix)


def form_of(tensor: Tensor) -> TensorForm:
    return TensorForm(_dtype(tensor), tuple(tensor.shape), id(tensor))


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
