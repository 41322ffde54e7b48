"""Tensors of each framework, to and from plain bytes. Whole models are in `_models`.

The layers below know only layouts and addresses. An *adapter* translates for one framework. It is a
module with the functions of `Adapter`, and is imported when its tensors are first met, so a
program pays for no framework that it does not use.

On the way in, `trees.flatten` calls `describe` on each tensor, which copies nothing, and gives:

    a Source       the layout and the address of bytes that can be copied as they are
    a Deferred     a layout, and a function that will write the bytes into the segment
    a Composite    the plain parts of a sparse, quantized or subclassed tensor

On the way out, `trees.prepare` decodes the manifest into a `Blueprint`. It calls `check` on each
layout, and `prepare` to work out all that does not depend on where the memory is. Each time that
the blueprint is built, it lays new tensors over the mapped segments, and calls `compose` to join
the parts of composites. Any framework can read what another has published, if it has the dtype and
the layout.

Every adapter obeys three rules:

- Building never copies. If the framework would, the adapter raises with the cause and the cure.
- Each tensor refers to its mapping, and through that to the lease. So the lease ends when the last
  tensor dies, and never before.
- The tensors are the framework's ordinary ones, so a file that they are saved to loads without us.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, cast

from shmtensor._segments.attachment import Attachment
from shmtensor._tree.leaves import Composite, Leaf
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor.errors import InvalidRequestError

Framework = Literal["torch", "numpy", "paddle", "jax"]

# Makes new zero-copy tensors at each call, or raises `ViewError`. It keeps nothing of a call.
Builder = Callable[[Attachment], list[Any]]

_TENSOR_CLASSES = {"torch": "Tensor", "numpy": "ndarray", "paddle": "Tensor", "jax": "Array"}
_EXTRAS = ("paddle", "jax")


class ViewError(InvalidRequestError):
    """An adapter cannot rebuild this one view. The caller adds the view's place in the tree."""

    def __init__(self, view: int, message: str) -> None:
        super().__init__(message)
        self.view = view


class Adapter(Protocol):
    """What each adapter module offers. Errors say "it"; the caller adds the tensor's name."""

    def describe(self, tensor: Any) -> Leaf | Composite:
        """Where a tensor's bytes are. Raises with the cause and the cure if it cannot be shared."""

    def check(self, layout: Layout) -> None:
        """Raise with the cause and the cure if the framework cannot view this without a copy."""

    def prepare(self, manifest: Manifest, views: Sequence[int]) -> Builder:
        """What builds a tensor for each of `views`, whose layouts have passed `check`."""

    def compose(self, kind: str, params: dict[str, Any], parts: list[Any]) -> Any:
        """Join the parts of a composite."""


@functools.cache
def adapter(framework: str) -> Adapter:
    """The adapter for a framework's name. The first call imports the framework."""
    if framework not in _TENSOR_CLASSES:
        raise InvalidRequestError(
            f"unknown framework {framework!r}; choose from {', '.join(_TENSOR_CLASSES)}"
        )
    try:
        return cast(Adapter, importlib.import_module(f"{__name__}.{framework}"))
    except ModuleNotFoundError as error:
        if framework not in _EXTRAS:
            raise
        raise InvalidRequestError(
            f"framework={framework!r} needs \"pip install 'shmtensor[{framework}]'\": {error}"
        ) from error


def adapter_of(value: object) -> Adapter | None:
    """The adapter for a tensor, or None for any other value."""
    for framework, name in _TENSOR_CLASSES.items():
        # A framework that is not imported can have made no tensor.
        if isinstance(value, getattr(sys.modules.get(framework), name, ())):
            return adapter(framework)
    return None


def describe(value: object) -> object:
    """Where a tensor's bytes are. Any other value is returned as it is."""
    found = adapter_of(value)
    return found.describe(value) if found else value
