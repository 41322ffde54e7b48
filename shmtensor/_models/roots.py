"""A followed model's outermost modules, through which a request calls it."""

import contextlib
from collections.abc import Callable

from shmtensor._models.weights import framework_of


def root_ids(model: object) -> tuple[int, ...]:
    """The ids of a torch model's outermost modules."""
    if framework_of(model) != "torch":
        return ()
    from shmtensor._models.torch import modules

    return tuple(id(root) for _, root in modules.roots("", model))


def before_each_call(model: object, hook: Callable[[object, object], None]) -> contextlib.ExitStack:
    """Give a torch model's outermost modules a hook, until the result is closed."""
    from shmtensor._models.torch import modules

    hooks = contextlib.ExitStack()
    for _, root in modules.roots("", model):
        hooks.callback(root.register_forward_pre_hook(hook).remove)
    return hooks
