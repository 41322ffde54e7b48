"""Find the tensors of a model or a tree that this process has a copy of its own of."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from typing import Any

from shmtensor import _frameworks as frameworks
from shmtensor._models.weights import binder_of, framework_of
from shmtensor._os.late_imports import np
from shmtensor._os.memory import private_pages
from shmtensor._segments import mapping
from shmtensor._tree.leaves import Composite, Source
from shmtensor.errors import InvalidRequestError, ShmTensorError


def unshared(value: Any, prefix: str = "") -> list[str]:
    """The dotted names of the private tensors in `value`, whose own name is `prefix`."""
    if not prefix and isinstance(value, Iterator | ValuesView):
        value = list(value)
    items = _items(value)
    if items is not None:
        return [name for key, item in items for name in unshared(item, f"{prefix}{key}.")]
    if framework_of(value) == "paddle":
        return unshared(binder_of(value).named_tensors(value), prefix)
    if _is_module(value):
        from shmtensor._models.torch import modules

        packed = [prefix + name for name in modules.repacked(value)]
        return unshared(modules.named_tensors(value), prefix) + packed
    if not prefix and frameworks.adapter_of(value) is None:
        raise InvalidRequestError(
            f"cannot look inside a {type(value).__name__}; pass its modules, such as a "
            "pipeline's .model or .components"
        )
    return [] if _is_shared(value) else [prefix.removesuffix(".")]


def _items(value: Any) -> Iterable[tuple[object, Any]] | None:
    """A container's keys and items. None for any other value."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(type(value)) and not _is_module(value):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return None


def _is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_shared(value: Any) -> bool:
    """Anything that is not a tensor, or has no bytes, is no private copy either."""
    adapter = frameworks.adapter_of(value)
    if adapter is None:
        return True
    if hasattr(value, "__tensor_flatten__"):
        return all(_is_shared(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    if hasattr(value, "untyped_storage"):
        from shmtensor._frameworks.torch import private

        value = private.as_plain_tensor(value)  # `intern` moves subclasses that no entry can hold
    try:
        leaf = adapter.describe(value)
    except ShmTensorError:
        return False
    if isinstance(leaf, Composite):
        return all(map(_is_shared, leaf.parts))
    if not leaf.layout.extent:
        return True
    if hasattr(value, "untyped_storage"):
        from shmtensor._frameworks.torch import storages

        place = storages.locate(value.untyped_storage())
        if not (place and place.mapping):  # on a GPU or from `share`, a write copies nothing
            return place is not None
    address = leaf.address if isinstance(leaf, Source) else np.asarray(value).ctypes.data
    found = mapping.find(address)
    if found is None:
        return False
    return found.mode != "copy_on_write" or not private_pages(address, leaf.layout.extent)
