"""What a model's own code computes from its weights and keeps, as far as `formulas` can tell.

A value that a module makes on demand is dropped when its weights change, and it then makes a new
one. A value that only its constructor makes cannot follow, so the change is refused.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from shmtensor._models.torch import comparing, hooks, loose_tensors, modules, private_nn, views
from shmtensor._models.torch.formulas import formulas_of
from shmtensor._models.torch.loose_tensors import HeldTensor


class Caches:
    """Those of a model that has the weights `old`. Making one changes nothing."""

    def __init__(
        self, parts: Mapping[str, nn.Module], old: Mapping[str, Tensor], held: list[HeldTensor]
    ) -> None:
        self._parts = parts
        self._old = old
        self._formulas = formulas_of(parts)
        self._kept: dict[str, set[str]] = defaultdict(set)  # attributes, by their module's prefix
        index = views.WeightIndex(old if held else {})
        for attribute, tensor, _, _ in held:
            if not index.overlapping(tensor):
                self._kept[attribute.prefix].add(attribute.key)
        self.keys: dict[str, set[str]] = {}  # those that are made on demand
        for prefix, formulas in self._formulas.items():
            module = parts[prefix]
            self._kept[prefix] |= {key for key, each in vars(module).items() if type(each) is float}
            buffers = (name for name, _ in module.named_buffers(recurse=False))
            unsaved = {name for name in buffers if not private_nn.is_persistent(module, name)}
            keys = set(filter(formulas.is_cache, self._kept[prefix] | unsaved))
            if keys or formulas.memoized():
                self.keys[prefix] = keys

    def stuck(self, new: Mapping[str, Tensor]) -> Iterator[str]:
        """The attributes that would keep a value from a weight that `new` changes."""
        for prefix, formulas in self._formulas.items():
            for key in sorted(self._kept[prefix]):
                names = {prefix + name for name in formulas.fixed_sources(key)} & new.keys()
                is_stale = any(_has_other_values(self._old[name], new[name]) for name in names)
                around = (part for outer, part in self._parts.items() if prefix.startswith(outer))
                # Loading code runs at each binding, and may compute it again.
                if is_stale and not any(map(hooks.has_own_code, around)):
                    yield prefix + key

    def outdated(self, new: Mapping[str, Tensor]) -> list[str]:
        """The prefixes of the modules with caches, to which `new` makes any difference."""
        return [
            prefix
            for prefix in self.keys
            if not all(_is_same(self._old[n], new[n]) for n in self._old if n.startswith(prefix))
        ]

    def empty(self, prefix: str) -> None:
        module = self._parts[prefix]
        formulas = self._formulas[prefix]
        for method in formulas.memoized():
            method.cache_clear()
        present: dict[str, Any] = vars(module) | dict(module.named_buffers(recurse=False))
        for key in self.keys[prefix] & present.keys():  # a module may have two prefixes
            if formulas.has_items_assigned(key):
                emptied = copy.copy(present[key])  # a twin may share the first with its model
                emptied.clear()
                setattr(module, key, emptied)
            elif formulas.is_tested_for_absence(key):
                delattr(module, key)
            else:
                setattr(module, key, None)


def _has_other_values(old: Tensor, new: Tensor) -> bool:
    """By more than a cast or a move. False if that cannot be told."""
    return _are_comparable(old, new) and bool(comparing.Comparer().differs(old, new))


def _is_same(old: Tensor, new: Tensor) -> bool:
    is_alike = (old.dtype, old.device) == (new.dtype, new.device)
    return is_alike and _are_comparable(old, new) and not _has_other_values(old, new)


def _are_comparable(old: Tensor, new: Tensor) -> bool:
    return all(comparing.is_plain(each) and not each.is_meta for each in (old, new))


def empty_all(model: modules.Model) -> None:
    parts = modules.submodules(model)
    caches = Caches(parts, modules.named_tensors(model), loose_tensors.find(parts))
    for prefix in caches.keys:
        caches.empty(prefix)
