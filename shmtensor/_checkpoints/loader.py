"""Publish a checkpoint: describe it, pick and rename, then `put` leaves that read themselves."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, cast

from shmtensor._checkpoints import sources, subtrees
from shmtensor._checkpoints.contents import Checkpoint, Opaque, ReadRequest, Stored, Tiled
from shmtensor._checkpoints.files import unreadable
from shmtensor._checkpoints.filler import Filler
from shmtensor._checkpoints.options import LoadOptions, Location
from shmtensor._checkpoints.progress import Meter
from shmtensor._entries import options as opts
from shmtensor._entries.options import PutOptions
from shmtensor._tree.leaves import Buffer, Deferred
from shmtensor._tree.nodes import Path, flatten, format_path
from shmtensor._wire import protocol
from shmtensor.client import Client
from shmtensor.entry import Entry
from shmtensor.errors import InvalidRequestError


def load(
    client: Client, name: str, source: Location, options: LoadOptions
) -> tuple[Entry, Checkpoint]:
    opts.check(options, LoadOptions)
    protocol.check_name(name)
    dtype, steps = _dtype_name(options.get("dtype")), _several(options.get("subtree"))
    request = ReadRequest(
        loading=True,
        variant=options.get("variant"),
        revision=options.get("revision"),
        num_ranks=options.get("num_ranks"),
        component=steps[0] if steps else None,
    )
    checkpoint = sources.read(source, request)
    tree = subtrees.subtree(checkpoint.source, checkpoint.tree, steps)
    if prefixes := _several(options.get("strip_prefix")):
        tree = subtrees.strip_prefixes(checkpoint.source, tree, prefixes)

    put_options = {key: at for key, at in options.items() if key in PutOptions.__annotations__}
    if put_options.get("metadata") is None:
        put_options["metadata"] = _what_fits(checkpoint.metadata)
    with Meter(name, options.get("progress")) as meter:
        tree = _Preparer(checkpoint.source, dtype, meter).prepare(tree, ())
        try:
            return client.put(name, tree, **cast(PutOptions, put_options)), checkpoint
        except InvalidRequestError:
            _check_tree(checkpoint.source, tree)
            raise


def _several(value: Any) -> Sequence[Any]:
    return () if value is None else (value,) if isinstance(value, str | int) else tuple(value)


def _dtype_name(dtype: object) -> str | None:
    if dtype is None:
        return None
    from shmtensor._frameworks.torch import casting, tensors

    return tensors.dtype_name(casting.floating_dtype(dtype))


def _what_fits(metadata: dict[str, Any]) -> dict[str, str]:
    """Trainers leave whole images in a file's metadata, which is no reason to refuse it."""
    sizes = {
        key: len(ascii(key)) + len(ascii(text)) + 8
        for key, text in metadata.items()
        if isinstance(text, str) and (key + text).encode(errors="replace").decode() == key + text
    }
    excess = sum(sizes.values()) - protocol.MAX_METADATA_BYTES // 2
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0:
            excess -= sizes.pop(key)
    return {key: metadata[key] for key in sizes}


def _check_tree(source: str, tree: Any) -> None:
    """Tell a fault in the file from one in the caller's options."""
    try:
        flatten(tree)
    except InvalidRequestError as error:
        raise unreadable(source, str(error), "or pick the weights with subtree=") from None


class _Preparer:
    """Turns tensors into leaves that cast themselves and report progress. Ties hold."""

    def __init__(self, source: str, dtype: str | None, meter: Meter) -> None:
        self._source, self._dtype, self._meter = source, dtype, meter
        self._made: dict[Hashable, Deferred] = {}

    def prepare(self, node: Any, path: Path) -> Any:
        if isinstance(node, Opaque):
            raise unreadable(self._source, f"{format_path(path)} is a {node.kind}", node.cure)
        if isinstance(node, Stored) and node.storage.open is None:
            cause = f"{format_path(path)} is a meta tensor, which has no data"
            raise unreadable(self._source, cause, "save the model once its weights are loaded")
        if isinstance(node, dict):
            return {key: self.prepare(child, (*path, key)) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(self.prepare(child, (*path, n)) for n, child in enumerate(node))
        identity = node if isinstance(node, Stored | Tiled) else _torch_view(node)
        if identity is None:
            return node
        if identity not in self._made:
            if (leaf := self._deferred(node)) is None:
                return node
            self._made[identity] = leaf
            self._meter.total += leaf.layout.extent
        return self._made[identity]

    def _deferred(self, tensor: Any) -> Deferred | None:
        if isinstance(tensor, Stored | Tiled):
            return Filler(self._cast(tensor.layout.dtype), self._meter.advance).deferred(tensor)
        from shmtensor._frameworks.torch import casting, tensors

        old = tensors.dtype_name(tensor.dtype)
        if self._cast(old) == old:  # left to the packer, which keeps overlapping views so
            return None
        leaf = casting.cast(tensor.detach(), tensors.DTYPES[self._cast(old)])

        def fill(buffer: Buffer) -> None:
            leaf.fill(buffer)
            self._meter.advance(len(buffer))

        return Deferred(leaf.layout, fill)

    def _cast(self, dtype: str) -> str:
        return self._dtype if self._dtype and _floats(dtype) else dtype


def _floats(dtype: str) -> bool:
    return "float" in dtype and "float4" not in dtype  # which packs two to a byte


def _torch_view(value: Any) -> tuple[Hashable, ...] | None:
    """What tied tensors have in common. None unless it is a dense tensor."""
    torch = sys.modules.get("torch")
    if not (torch and type(value) in (torch.Tensor, torch.nn.Parameter)):
        return None
    if not value.is_cpu or value.layout != torch.strided or value.is_quantized or value.is_nested:
        return None
    from shmtensor._frameworks.torch.tensors import layout_of

    place = value.storage_offset() if value.numel() else id(value)
    return value.untyped_storage().data_ptr(), place, layout_of(value)
