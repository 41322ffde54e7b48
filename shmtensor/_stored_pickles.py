"""Reads the names of ours that are in models which earlier releases saved with `torch.save`.

A pickle names each class in it by its module. shmtensor 0.1 put a hook of the class `_LossCheck`
on a model that it had bound on a GPU, so a file with such a model names that class, in a module
that no longer exists. pickle imports the package before it looks for the module. So importing the
package puts a stand-in for each of those modules into `sys.modules`, where pickle then finds it.

Two more names of 0.1 are in such files: the reports, such as an `Entry` saved beside the weights,
and `_tree.node_types._like_named_tuple`, which is still there. Nothing needs to be added here, as
long as what we hand out is saved under public names or none.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_HOMES_OF_THE_HOOK = (
    "shmtensor.models",  # in the release of format 1
    "shmtensor._frameworks.torch.losses",  # in that of format 2
)


def idle_hook() -> Callable[..., object]:
    """A forward pre-hook that does nothing, and whose pickle names only Python's built-ins.

    torch calls `hook(module, args)` and takes the result as the arguments. An empty dict's `get`
    finds no such key as `module`, and so returns `args`.
    """
    nothing: dict[object, object] = {}
    return nothing.get


class UnsavedHook:
    """The base of our forward pre-hooks, which do nothing in a copied or saved model.

    Such a model has weights of its own. And its file may outlast this release, so it must name
    nothing of ours.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple(idle_hook().__reduce__())


def install() -> None:
    """Add the stand-ins. A model that is loaded through one is free of us when saved again."""
    for name in _HOMES_OF_THE_HOOK:
        stand_in = ModuleType(name, "Only for loading models that an earlier release saved.")
        vars(stand_in)["_LossCheck"] = idle_hook
        sys.modules[name] = stand_in
    reports = ModuleType("shmtensor.entry", "Only for loading what an earlier release saved.")
    vars(reports)["__getattr__"] = _report_class
    sys.modules[reports.__name__] = reports


def _report_class(name: str) -> object:
    if name not in ("Entry", "Holder", "FollowerStatus", "Stats"):
        raise AttributeError(name)
    return getattr(sys.modules["shmtensor"], name)
