"""Whether anything outside a model refers to a part of it, as a pipeline or a variable may.

Python counts the references to each object. We count those that come from the model itself, and any
beyond these come from outside. A reference that we fail to find thus only costs the model its twin.
"""

import operator
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from shmtensor._models.torch import twins

_DICTS = (dict, OrderedDict)


class Holders:
    """Watches a model to which its follower has one reference."""

    def __init__(self, model: object) -> None:
        found: dict[int, object] = {}
        inside = Counter([id(model)])
        _visit(model, found, {}, inside)
        # The first object has no reference but this list's, so its count shows what counting adds.
        self._parts = [object(), *found.values()]
        added = next(map(sys.getrefcount, self._parts))
        self._expected = [added + inside[id(part)] for part in self._parts]

    def exist(self) -> bool:
        return any(map(operator.ne, map(sys.getrefcount, self._parts), self._expected))


def _visit(
    value: object, found: dict[int, object], leads: dict[int, bool], inside: Counter[int]
) -> bool:
    """Whether `value` leads to a tensor. If so it is `found`, and its references are counted."""
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter):  # binding replaces any other tensor by a new object
            found[id(value)] = value
        return True
    if id(value) not in leads:
        leads[id(value)] = True  # for a way back to it
        found[id(value)] = value
        leading = [id(item) for item in _items(value) if _visit(item, found, leads, inside)]
        inside.update(leading)
        if not leading:
            leads[id(value)] = False
            del found[id(value)]
    return leads[id(value)]


def _items(value: Any) -> Iterable[object]:
    """What an object refers to, if it is of a kind that a twin has its own copy of."""
    if twins.is_copied_whole(value):
        return [vars(value)]
    if type(value) is MethodType:
        return [value.__self__, value.__func__]
    if type(value) is partial:
        return [value.func, value.args, value.keywords]
    if type(value) in _DICTS:
        # Most of a module's attributes are empty tables of hooks, which lead nowhere.
        return [item for item in list(value.values()) if type(item) not in _DICTS or item]
    return list(value) if type(value) in (list, tuple, set) else ()
