"""The two ways to publish that run the caller's own code: `create` and `get_or_create`."""

import contextlib
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shmtensor import _frameworks as frameworks
from shmtensor._entries import options
from shmtensor._entries.draft import Draft
from shmtensor._frameworks import Framework
from shmtensor._frameworks import numpy as numpy_adapter
from shmtensor._segments.attachment import Attachment
from shmtensor._session.channel import Call
from shmtensor._session.connection import Connection, Hold
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Source
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import DeviceError, InvalidRequestError


@contextlib.contextmanager
def create(
    connection: Connection,
    terms: Message,
    shape: int | Sequence[int],
    dtype: Any,
    framework: Framework | None,
) -> Iterator[Any]:
    if framework == "jax":
        raise InvalidRequestError("a JAX array cannot be filled in place; use framework='numpy'")
    name, usual_framework = _dtype_name(dtype)
    adapter = frameworks.adapter(framework or usual_framework)
    layout = Layout.contiguous(name, _shape(shape))
    adapter.check(layout)
    manifest = Manifest.of_views(0, [layout])
    with Draft(connection, terms).begin() as draft:
        attachment = Attachment(draft.hold, "copy_on_write")
        if terms["device"] not in (None, "cpu"):
            if (framework or usual_framework) != "torch":
                raise DeviceError("only a torch tensor can be created on a GPU; pass a torch dtype")
            yield from _create_on_gpu(draft, terms["device"], manifest)
            return
        if not layout.extent:
            yield adapter.rebuild(manifest, [0], attachment)[0]
            draft.commit(manifest)
            return
        manifest.place(0, manifest.add_storage(0, 0, layout.extent), 0)
        (segment,) = draft.allocate([layout.extent])
        segment.fill()
        segment.exposed = True
        attachment.buffers[0] = np.asarray(segment.mapping)
        (tensor,) = adapter.rebuild(manifest, [0], attachment)
        yield tensor
        now = adapter.describe(tensor)
        if not (
            isinstance(now, Source)
            and (now.address, now.layout) == (segment.mapping.address, layout)
            and segment.mapping.mode == "shared"
        ):
            raise InvalidRequestError(
                f"cannot publish {terms['name']!r}: its tensor was reshaped, or left the shared "
                "memory, while it was being filled; set_(), .data =, share_memory_() and passing "
                "it to another process all do that. Fill it in place, as with copy_()"
            )
        segment.seal()
        draft.commit(manifest, keep=True)
        segment.mapping.keep_leased(draft.hold, 0)


def _create_on_gpu(draft: Draft, device: str, manifest: Manifest) -> Iterator[Any]:
    from shmtensor._frameworks.torch import storages, tensors

    (layout,) = manifest.layouts
    size = layout.extent or 1
    manifest.place(0, manifest.add_storage(0, 0, size), 0)
    opened = draft.allocate_on(device, size)
    tensor = tensors.over_storage(storages.over_gpu(opened, draft.hold, 0, 0, size), 0, layout)
    address = tensor.data_ptr()
    yield tensor
    if (tensor.data_ptr(), tensors.layout_of(tensor)) != (address, layout):
        raise InvalidRequestError("the tensor was reshaped or replaced; fill it in place")
    opened.synchronize()
    draft.commit(manifest, keep=True)


def _shape(shape: Any) -> list[int]:
    with contextlib.suppress(TypeError):
        lengths = [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]
        if min(lengths, default=0) >= 0 and math.prod(filter(None, lengths)) < 1 << 58:
            return lengths
    raise InvalidRequestError(
        f"a shape is a sequence of non-negative ints of a size that can exist, not {shape!r}"
    )


def _dtype_name(dtype: Any) -> tuple[str, Framework]:
    """A torch dtype or a torch dtype's name asks for a tensor, and a NumPy one for an array."""
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in dtypes.ITEMSIZES:
        return dtype, "torch"
    try:
        return numpy_adapter.dtype_name(np.dtype("object" if dtype is None else dtype)), "numpy"
    except (TypeError, InvalidRequestError):
        raise InvalidRequestError(f"cannot create a tensor of dtype {dtype!r}") from None


_building: set[object] = set()


@contextlib.contextmanager
def not_reentered(connection: Connection, name: str) -> Iterator[None]:
    key = (os.getpid(), threading.get_ident(), connection.settings.path, name)
    if key in _building:
        raise InvalidRequestError(
            f"build() for {name!r} asked for that same name, and would wait for itself"
        )
    try:
        _building.add(key)
        yield
    finally:
        _building.discard(key)


def get_or_build(
    connection: Connection,
    name: str,
    publish: Callable[[Draft], object],
    fingerprint: object,
    given: options.PutAndGetOptions,
) -> tuple[Hold, Call]:
    """Lease the name's current version, unless this caller is to `publish` it, with `keep`."""
    if given.get("version") is not None:
        raise InvalidRequestError(
            "a given version= cannot be built; ask for it with get() or bind()"
        )
    draft = Draft(connection, options.terms(protocol.check_name(name), given, fingerprint))
    fields = options.selection(name, given) | {"describe": True}
    with not_reentered(connection, name):
        if call := draft.begin_unless_current(fields, options.waiting(given, default=None)):
            return draft.hold, call
        with draft:
            publish(draft)
    return draft.lease()


@contextlib.contextmanager
def one_at_a_time(connection: Connection, name: str, wait: float | None) -> Iterator[None]:
    """A lock for the whole machine, which a death releases: a build that never commits."""
    name = f"{protocol.check_name(name)[:240]} (loading)"
    with (
        not_reentered(connection, name),
        Draft(connection, options.terms(name, {}, fingerprint=protocol.new_id())) as draft,
    ):
        draft.begin_unless_current({}, wait)
        yield
