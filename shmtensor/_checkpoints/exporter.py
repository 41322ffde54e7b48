"""Write an entry as bytes, as one file, or as safetensors shards with an index."""

import contextlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np
import torch

from shmtensor._checkpoints import destinations, ties
from shmtensor._checkpoints.contents import children, dotted, is_state_dict, leaves
from shmtensor._checkpoints.formats import safetensors
from shmtensor._checkpoints.options import ExportFormat, FilePath
from shmtensor._checkpoints.staging import Writers, install
from shmtensor._checkpoints.torch_export import TorchFile
from shmtensor._entries import read
from shmtensor._frameworks.trees import Viewing
from shmtensor._session.connection import Connection
from shmtensor._tree import labels
from shmtensor._tree.manifest import Layout
from shmtensor._units import parse_size
from shmtensor._wire.commands import Get
from shmtensor.errors import CheckpointError, InvalidRequestError

_SUFFIX = ".safetensors"
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".torch", ".pth.tar", ".pt.tar")
_FOREIGN_SUFFIXES = (".npy", ".npz", ".gguf", ".onnx", ".h5", ".pkl", ".json", ".gz")
_WHOLE = 'write a .pt file, or use format="torch" (--format torch)'
_FLAT = 'format="safetensors" (--format safetensors)'

Tensors = dict[str, torch.Tensor]


def export(
    connection: Connection,
    command: Get,
    path: FilePath | None,
    format: ExportFormat | None,
    max_shard_size: int | str | None,
    given: Mapping[str, str],
) -> bytes | None:
    """Write the version that `command` gets to `path`, or return its bytes if that is None.

    `given` is the caller's own metadata, which overrides the entry's.
    """
    name = command.name
    limit = _shard_limit(max_shard_size)
    if format not in (None, *get_args(ExportFormat)):
        raise InvalidRequestError(f"format is 'safetensors' or 'torch', not {format!r:.80}")
    if not all(isinstance(text, str) for pair in given.items() for text in pair):
        raise InvalidRequestError(f"safetensors metadata maps str to str, unlike {given!r:.80}")
    if path is None and limit:
        raise InvalidRequestError("max_shard_size needs a path: shards cannot be returned as bytes")
    with _writing(path):
        target = None if path is None else Path(os.path.expanduser(path))
        to_folder = path is not None and _is_folder(path, limit)
    required = _required_format(target.name if target and not to_folder else "", format, limit)
    with read.lease(connection, command, 0, Viewing()) as lease, _writing(path):
        tree = lease.tensors
        chosen = format or _lossless_format(name, tree, required)
        if target and to_folder:
            target /= destinations.name_in(target, chosen, _shape_fault(tree) is None)
        whole = target or Path("bytes")
        metadata = {str(key): _text(value) for key, value in lease.entry.metadata.items()}
        writers: Writers
        if chosen == "torch":
            writers = {whole.name: TorchFile(name, tree, metadata | dict(given)).write}
        else:
            tensors, values = _flatten(name, tree)
            metadata |= values | ties.note(tensors) | {"format": "pt"} | dict(given)
            writers = _writers(whole, _split(tensors, limit) if limit else [tensors], metadata)
        if target is None:
            stream = io.BytesIO()
            writers[whole.name](stream)
            return stream.getvalue()
        install(destinations.plan(target, list(writers), name, to_folder), writers, name)
    return None


def _is_folder(path: FilePath, limit: int | None) -> bool:
    """Whether the path means a folder. With shards it does, unless it has a format's suffix."""
    if os.path.isdir(os.path.expanduser(path)) or os.fspath(path).endswith("/"):
        return True
    return bool(limit) and _promised_format(os.fspath(path)) is None


def _promised_format(file_name: str) -> ExportFormat | None:
    if file_name.lower().endswith(_SUFFIX):
        return "safetensors"
    return "torch" if file_name.lower().endswith(_TORCH_SUFFIXES) else None


def _required_format(
    file_name: str, format: ExportFormat | None, limit: int | None
) -> ExportFormat | None:
    """The format that the options and the file's name call for, if any. They must agree."""
    promised = _promised_format(file_name)
    if limit and "torch" in (format, promised):
        raise InvalidRequestError("torch's format is written as one file; omit max_shard_size")
    if format is None and file_name.lower().endswith(_FOREIGN_SUFFIXES):
        raise InvalidRequestError(
            f"export cannot write the format that {file_name!r} promises; end the name in "
            ".safetensors or .pt, or give format="
        )
    # These are the names for which torch.load and transformers go by the suffix.
    is_binding = promised == "safetensors" or destinations.is_standard(file_name)
    if format and format != promised and is_binding:
        raise InvalidRequestError(
            f"{file_name!r} would be read as {promised}, and not as {format}; change its suffix"
        )
    return "safetensors" if limit else format or promised


def _lossless_format(name: str, tree: Any, required: ExportFormat | None) -> ExportFormat:
    """A format that gives the tree back: the required one, or else safetensors if that does."""
    fault = _shape_fault(tree)
    if fault and required == "safetensors":
        raise CheckpointError(
            f"cannot export {name!r} as safetensors, which holds only a flat dict of tensors: "
            f"{fault}; write one .pt file to keep the tree, or flatten it with {_FLAT}"
        )
    if required:
        return required
    fits = not fault and not any(_fault(key, tensor) for key, tensor in tree.items())
    return "safetensors" if fits and safetensors.METADATA not in tree else "torch"


def _shape_fault(tree: Any) -> str | None:
    """Why the tree is not a flat dict of tensors, or None if it is one."""
    if not is_state_dict(tree):
        return f"it is a {type(tree).__name__}"
    for key, value in tree.items():
        if not isinstance(key, str):
            return f"its key {key!r} is not text"
        if not isinstance(value, torch.Tensor):
            return f"{key!r} is of type {type(value).__name__}"
    return None


@contextlib.contextmanager
def _writing(path: FilePath | None) -> Iterator[None]:
    """Turn a failure to write into a `CheckpointError` that names the path."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # which torch wraps
        if not isinstance(cause, OSError):
            raise
        raise CheckpointError(
            f"cannot write {path}: {cause.strerror.lower() if cause.strerror else cause}; "
            "check the folder, its permissions and its free space"
        ) from error


def _shard_limit(size: int | str | None) -> int | None:
    """The option `max_shard_size` in bytes."""
    try:
        limit = parse_size(size) if isinstance(size, str) else size
    except ValueError as error:
        raise InvalidRequestError(f"max_shard_size: {error}") from None
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise InvalidRequestError(f"max_shard_size is a positive number of bytes, not {size!r}")
    return limit


def _text(value: Any) -> str:
    """A value as text, which is all that safetensors' metadata can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        return value
    return json.dumps(value, default=lambda odd: odd.hex() if type(odd) is bytes else str(odd))


def _plain(tree: Any) -> Any:
    """A tree of only dicts, so that no tensor stays hidden in a value of another type."""
    if not isinstance(tree, dict | list | tuple):
        split = labels.split(tree)
        if split:
            tree = split.plain
    pairs = children(tree)
    return tree if pairs is None else {key: _plain(child) for key, child in pairs}


def _flatten(name: str, tree: Any) -> tuple[Tensors, dict[str, str]]:
    """The tensors under dotted keys, and the other leaves as text."""
    tensors: Tensors = {}
    values: dict[str, str] = {}
    for path, leaf in leaves(_plain(tree)):
        key = dotted(path) if path else "tensor"
        if key in tensors or key in values or key == safetensors.METADATA:
            fault = f"two things would have the key {key!r}; rename one"
        elif not isinstance(leaf, torch.Tensor):
            values[key] = _text(leaf)
            fault = None
        else:
            tensors[key] = leaf
            fault = _fault(key, leaf)
        if fault:
            raise CheckpointError(f"cannot export {name!r} as safetensors: {fault}")
    return tensors, values


def _fault(key: str, tensor: torch.Tensor) -> str | None:
    """Why safetensors cannot hold this tensor, or None if it can."""
    if type(tensor) is not torch.Tensor:
        return f"{key!r} is a {type(tensor).__name__}, which the format lacks; {_WHOLE}"
    if tensor.is_quantized:
        return f"{key!r} is quantized; publish its dequantize(), or {_WHOLE}"
    if tensor.layout != torch.strided:
        return f"{key!r} is sparse; publish its to_dense(), or {_WHOLE}"
    code = safetensors.CODES.get(_layout(tensor).dtype)
    if code is None or (code == "F4" and not tensor.ndim):
        return f"{key!r} is {tensor.dtype}, which the format lacks; convert it, or {_WHOLE}"
    return None


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout.contiguous(str(tensor.dtype).removeprefix("torch."), tensor.shape)


def _write(tensors: Tensors, metadata: Mapping[str, str], stream: BinaryIO) -> None:
    """Write one safetensors file, a tensor at a time."""
    # Widest first, so that every tensor is aligned for those who map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header = safetensors.header([(key, _layout(each)) for key, each in ordered], metadata)
    if len(header) > safetensors.MAX_HEADER_BYTES:
        raise CheckpointError(
            f"cannot export as safetensors: the keys and metadata take {len(header):,} bytes, "
            f"and the format allows {safetensors.MAX_HEADER_BYTES:,}; {_WHOLE}"
        )
    stream.write(header)
    for _, tensor in ordered:
        if tensor.numel():
            dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            stream.write(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data)


def _split(tensors: Tensors, limit: int) -> list[Tensors]:
    """Group the tensors, in order, into shards of `limit` bytes. A larger tensor gets its own."""
    groups: list[Tensors] = [{}]
    used = 0
    for key, tensor in tensors.items():
        if groups[-1] and used + tensor.nbytes > limit:
            groups.append({})
            used = 0
        groups[-1][key] = tensor
        used += tensor.nbytes
    return groups


def _writers(whole: Path, groups: list[Tensors], metadata: dict[str, str]) -> Writers:
    """A writer for the whole file, or else one for each shard and, last, for their index."""
    if len(groups) == 1:
        return {whole.name: partial(_write, groups[0], metadata)}
    names = destinations.shard_names(whole, len(groups))
    shards = dict(zip(names, groups, strict=True))
    index = {
        "metadata": {"total_size": sum(each.nbytes for at in groups for each in at.values())},
        "weight_map": {key: name for name, group in shards.items() for key in group},
    }
    text = json.dumps(index, indent=2).encode() + b"\n"
    writers: Writers = {name: partial(_write, group, metadata) for name, group in shards.items()}
    return writers | {destinations.index_name(whole): lambda stream: stream.write(text)}
