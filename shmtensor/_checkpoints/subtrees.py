"""The options that pick part of a checkpoint's tree, and rename its keys."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from shmtensor._checkpoints.contents import children, is_state_dict, rebuilt
from shmtensor._checkpoints.files import some, unreadable
from shmtensor._frameworks.trees import Key

# torch.compile, activation checkpointing and FSDP can wrap inner modules as well as the whole
# model, so these prefixes also occur in the middle of keys. No model gives such a name to a part of
# its own, so it is safe to remove them wherever they occur.
_INNER_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")


def subtree(source: str, tree: Any, steps: Sequence[Key]) -> Any:
    """The part of the tree that the steps lead to. `source` is what errors call the file."""
    for step in steps:
        tree = _descend(source, tree, str(step))
    return tree


def _descend(source: str, node: Any, step: str) -> Any:
    """Take one step down. A dot in it may separate levels of the tree, or the parts of a key."""
    inside = {str(key): child for key, child in children(node) or ()}
    if step in inside:
        return inside[step]
    prefix = step.removesuffix(".") + "."
    if any(key.startswith(prefix) for key in inside):
        state = node if is_state_dict(node) else inside
        return _renamed(state, lambda key: key[len(prefix) :] if key.startswith(prefix) else None)
    for key in sorted(inside, key=len, reverse=True):
        if step.startswith(f"{key}."):
            return _descend(source, inside[key], step.removeprefix(f"{key}."))
    choices = some(dict.fromkeys(key.partition(".")[0] for key in inside), limit=12)
    cure = f"choose from {choices}" if choices else "that part of it has no keys"
    raise unreadable(source, f"it has no subtree {step!r}", cure)


def strip_prefixes(source: str, node: Any, prefixes: Sequence[str]) -> Any:
    """Take the prefixes off the keys of every dict in the tree. It raises if two keys collide."""
    if isinstance(node, list | tuple):
        return rebuilt(node, [(None, strip_prefixes(source, item, prefixes)) for item in node])
    if not is_state_dict(node):
        return node
    origins: dict[Any, Any] = {}
    for key in node:
        new = _stripped(key, prefixes) if isinstance(key, str) else key
        other = origins.setdefault(new, key)
        if other != key:
            cause = f"stripping prefixes would turn both {other!r} and {key!r} into {new!r}"
            raise unreadable(source, cause, "pick one of them with subtree")
    inner = rebuilt(node, [(key, strip_prefixes(source, node[key], prefixes)) for key in node])
    return _renamed(inner, lambda key: _stripped(key, prefixes), other_keys=True)


def _renamed(node: Any, rename: Callable[[str], str | None], other_keys: bool = False) -> Any:
    """A dict with each key renamed, or dropped if `rename` gives None.

    Keys that are not text stay only with `other_keys`. A state dict's `_metadata`, which has each
    module's version under the module's name, is renamed to match.
    """
    keys = {key: rename(key) if isinstance(key, str) else key for key in node}
    kept = [key for key, new in keys.items() if new is not None and (other_keys or new is not key)]
    result = rebuilt(node, [(keys[key], node[key]) for key in kept])
    versions = getattr(node, "_metadata", None)
    if isinstance(versions, dict):
        names = {name: rename(f"{name}.") for name in versions}
        result._metadata = OrderedDict(
            (new[:-1], versions[name]) for name, new in names.items() if new is not None
        )
    return result


def _stripped(key: str, prefixes: Sequence[str]) -> str:
    """Take the prefixes off the front of a key, in whatever order they occur.

    Each is removed only once. In 'model.model.norm', the first 'model.' comes from a wrapper, and
    the second is part of the model's own key.
    """
    # 'module' means 'module.', so that it does not bite into 'modules.0'.
    unused = [f"{prefix}." if prefix[-1].isalnum() else prefix for prefix in prefixes if prefix]
    for wrapper in _INNER_WRAPPERS:
        while wrapper in unused and f".{wrapper}" in f".{key}":
            key = f".{key}".replace(f".{wrapper}", ".")[1:]
    while True:
        found = next((prefix for prefix in unused if key.startswith(prefix)), None)
        if found is None:
            return key
        key = key.removeprefix(found)
        unused.remove(found)
