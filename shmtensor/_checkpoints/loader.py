"""Publish a checkpoint: describe it, pick and rename, then `put` leaves that read themselves."""

import json
import logging
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from shmtensor._checkpoints import sources, subtrees
from shmtensor._checkpoints.contents import (
    Checkpoint,
    Marked,
    Opaque,
    ReadRequest,
    Stored,
    Tiled,
    children,
    leaves,
    rebuilt,
)
from shmtensor._checkpoints.files import unreadable
from shmtensor._checkpoints.filler import Filler
from shmtensor._checkpoints.options import LoadOptions, Location
from shmtensor._checkpoints.progress import Meter
from shmtensor._entries import publish
from shmtensor._frameworks.trees import flatten
from shmtensor._session.connection import Connection
from shmtensor._tree import labels
from shmtensor._tree.labels import Labelled
from shmtensor._tree.leaves import Buffer, Deferred
from shmtensor._tree.nodes import Flat, Path, format_path, is_text
from shmtensor._wire import metadata
from shmtensor._wire.commands import Begin
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import MAX_METADATA_BYTES
from shmtensor.errors import InvalidRequestError


def put_checkpoint(
    connection: Connection, terms: Begin, source: Location, options: LoadOptions
) -> Entry:
    """As `load`, with the warnings sent to the log."""
    entry, checkpoint = load(connection, terms, source, options)
    for warning in checkpoint.warnings:
        logging.getLogger("shmtensor.checkpoints").warning(warning)
    return entry


def load(
    connection: Connection, terms: Begin, source: Location, options: LoadOptions
) -> tuple[Entry, Checkpoint]:
    """Publish the source on these terms. Its description comes back too, with any warnings."""
    dtype = _dtype_name(options.dtype)
    steps = _several(options.subtree)
    request = ReadRequest(
        loading=True,
        variant=options.variant,
        revision=options.revision,
        num_ranks=options.num_ranks,
        component=steps[0] if steps else None,
    )
    checkpoint = sources.read(source, request)
    tree = subtrees.subtree(checkpoint.source, checkpoint.tree, steps)
    prefixes = _several(options.strip_prefix)
    if prefixes:
        tree = subtrees.strip_prefixes(checkpoint.source, tree, prefixes)

    terms.metadata = terms.metadata or metadata.pack(_what_fits(checkpoint.metadata))
    with Meter(str(terms.name), options.progress) as meter:
        scaled = _scaled_tensors(checkpoint.tree) if dtype else set()
        tree = _Preparer(checkpoint.source, dtype, scaled, meter).prepare(tree, ())
        flat = _flatten(checkpoint.source, tree)
        if "tensor_names" in checkpoint.metadata:  # torchao's account of its tensors, for `bind`
            flat.notes["torchao"] = json.dumps(checkpoint.metadata)
        if dtype:  # for the tensors inside the objects that torch has rebuilt
            from shmtensor._frameworks.torch import casting

            casting.cast_floats(flat, casting.floating_dtype(dtype))
        return publish.put(connection, terms, flat), checkpoint


def _several(value: Any) -> Sequence[Any]:
    """An option that takes one value or a sequence of them, as a sequence."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str | int) else tuple(value)


def _dtype_name(dtype: object) -> str | None:
    if dtype is None:
        return None
    from shmtensor._frameworks.torch import casting, tensors

    return tensors.dtype_name(casting.floating_dtype(dtype))


def _scaled_tensors(tree: Any) -> set[Hashable]:
    """The identities of the scaled FP8 codes and their scales, which `dtype` does not cast.

    It takes the file's whole tree, since `subtree` may pick the codes without their scales.
    """
    from shmtensor._frameworks.torch.scales import scaled_paths

    found = dict(leaves(tree))
    dtypes = {path: _dtype_of(leaf) for path, leaf in found.items()}
    return {_identity(found[path]) for path in scaled_paths(dtypes)}


def _what_fits(found: dict[str, Any]) -> dict[str, str]:
    """A file's metadata, without its largest values if it would be over the limit.

    Some trainers store whole images there, which is no reason to refuse the file.
    """
    sizes = {
        key: len(ascii(key)) + len(ascii(text)) + 8
        for key, text in found.items()
        if isinstance(text, str) and is_text(key + text)
    }
    excess = sum(sizes.values()) - MAX_METADATA_BYTES // 2
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0:
            excess -= sizes.pop(key)
    return {key: found[key] for key in sizes}


def _flatten(source: str, tree: Any) -> Flat:
    """Flatten the tree to publish it. What cannot be shared is blamed on the file."""
    try:
        return flatten(tree)
    except InvalidRequestError as error:
        raise unreadable(source, str(error), "or pick the weights with subtree=") from None


class _Preparer:
    """Turns tensors into leaves that cast themselves and report progress. Tied ones stay tied."""

    def __init__(self, source: str, dtype: str | None, scaled: set[Hashable], meter: Meter) -> None:
        self._source = source
        self._dtype = dtype
        self._scaled = scaled
        self._meter = meter
        self._made: dict[Hashable, Deferred] = {}

    def prepare(self, node: Any, path: Path) -> Any:
        """The tree under `node`, ready to publish. It raises at anything that has no data."""
        if isinstance(node, Opaque):
            raise unreadable(self._source, f"{format_path(path)} is a {node.kind}", node.cure)
        if isinstance(node, Stored) and node.storage.open is None:
            cause = f"{format_path(path)} is a meta tensor, which has no data"
            raise unreadable(self._source, cause, "save the model once its weights are loaded")
        if isinstance(node, Marked):
            return Labelled(self.prepare(labels.row_of(node.label).plain(node), path), node.label)
        pairs = children(node)
        if pairs is not None:
            return rebuilt(node, [(key, self.prepare(item, (*path, key))) for key, item in pairs])
        identity = _identity(node)
        if identity is None:
            return node
        if identity not in self._made:
            leaf = self._deferred(node)
            if leaf is None:
                return node
            self._made[identity] = leaf
            self._meter.total += leaf.layout.extent
        return self._made[identity]

    def _deferred(self, tensor: Any) -> Deferred | None:
        """The leaf for a tensor, or None for one that torch has loaded and that needs no cast."""
        old = _dtype_of(tensor)
        is_scaled = _identity(tensor) in self._scaled
        new = self._dtype if self._dtype and _floats(old) and not is_scaled else old
        if isinstance(tensor, Stored | Tiled):
            return Filler(new, self._meter.advance).deferred(tensor)
        from shmtensor._frameworks.torch import casting, tensors

        # An ordinary copy keeps overlapping views overlapping. But `cast_floats` might cast it.
        if new == old and not is_scaled:
            return None
        leaf = casting.cast(tensor.detach(), tensors.DTYPES[new])

        def fill(buffer: Buffer) -> None:
            leaf.fill(buffer)
            self._meter.advance(len(buffer))

        return Deferred(leaf.layout, fill)


def _floats(dtype: str) -> bool:
    """Whether the option `dtype` casts tensors of this dtype."""
    return "float" in dtype and "float4" not in dtype  # which packs two to a byte


def _identity(value: Any) -> Hashable:
    """A key that only the tensors tied to this one share. None unless it is a dense tensor."""
    return value if isinstance(value, Stored | Tiled) else _torch_view(value)


def _dtype_of(value: Any) -> str:
    """The name of a tensor's dtype, or '' for a value that has none."""
    if isinstance(value, Stored | Tiled):
        return value.layout.dtype
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _torch_view(value: Any) -> tuple[Hashable, ...] | None:
    """For a dense tensor that torch has loaded, a key that only tensors tied to it share."""
    torch = sys.modules.get("torch")
    if not (torch and type(value) in (torch.Tensor, torch.nn.Parameter)):
        return None
    if not value.is_cpu or value.layout != torch.strided or value.is_quantized or value.is_nested:
        return None
    from shmtensor._frameworks.torch.tensors import layout_of

    place = value.storage_offset() if value.numel() else id(value)
    return value.untyped_storage().data_ptr(), place, layout_of(value)
