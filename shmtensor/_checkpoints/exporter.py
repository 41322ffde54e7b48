"""Write an entry as bytes, as one file, or as safetensors shards with an index."""

import contextlib
import io
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np
import torch

from shmtensor._checkpoints.contents import children, dotted, leaves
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
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_WHOLE = 'use format="torch" (--format torch)'

Tensors = dict[str, torch.Tensor]


def export(
    connection: Connection,
    command: Get,
    path: FilePath | None,
    format: ExportFormat,
    max_shard_size: int | str | None,
    given: Mapping[str, str],
) -> bytes | None:
    """Write the version that `command` gets to `path`, or return its bytes if that is None.

    `given` is the caller's own metadata, which overrides the entry's.
    """
    name = command.name
    limit = _shard_limit(max_shard_size)
    if format not in get_args(ExportFormat):
        raise InvalidRequestError(f"format is 'safetensors' or 'torch', not {format!r:.80}")
    if not all(isinstance(text, str) for pair in given.items() for text in pair):
        raise InvalidRequestError(f"safetensors metadata maps str to str, unlike {given!r:.80}")
    if limit and format == "torch":
        raise InvalidRequestError("format='torch' writes one file; omit max_shard_size")
    if path is None and limit:
        raise InvalidRequestError("max_shard_size needs a path: shards cannot be returned as bytes")
    with read.lease(connection, command, 0, Viewing()) as lease, _writing(path):
        metadata = {str(key): _text(value) for key, value in lease.entry.metadata.items()}
        if format == "torch":
            file = TorchFile(name, lease.tensors, metadata | dict(given))
            return _export_one(path, "model.pt", file.write)
        tensors, values = _flatten(name, lease.tensors)
        _warn_of_surprises(name, lease.tensors, path)
        metadata |= values | {"format": "pt"} | dict(given)
        if path is None or not (limit or _is_folder(path)):
            return _export_one(path, f"model{_SUFFIX}", partial(_write, tensors, metadata))
        _export_shards(path, tensors, metadata, limit)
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


def _warn_of_surprises(name: str, tree: Any, path: FilePath | None) -> None:
    """Warn if safetensors loses the tree's shape, or the file's name promises another format."""
    surprises = []
    is_flat = hasattr(tree, "items") and all(torch.is_tensor(each) for each in tree.values())
    if not (is_flat or torch.is_tensor(tree)):
        surprises.append("which flattens its tree into dotted keys, and other values into text")
    if path is not None and str(path).lower().endswith(_TORCH_SUFFIXES):
        surprises.append(f"though {Path(path).name!r} looks like a file from torch.save")
    if surprises:
        warnings.warn(
            f"{name!r} is exported as safetensors, {', '.join(surprises)}; "
            f"{_WHOLE} for a file that gives the whole tree back",
            stacklevel=4,
        )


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
    stream.write(safetensors.header([(key, _layout(each)) for key, each in ordered], metadata))
    for _, tensor in ordered:
        if tensor.numel():
            dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            stream.write(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data)


def _is_folder(path: FilePath) -> bool:
    return Path(path).expanduser().is_dir() or str(path).endswith("/")


def _export_one(
    path: FilePath | None, usual_name: str, write: Callable[[BinaryIO], object]
) -> bytes | None:
    """Write a single file, or return its bytes. In a folder, it is called `usual_name`."""
    if path is None:
        stream = io.BytesIO()
        write(stream)
        return stream.getvalue()
    target = Path(path, usual_name if _is_folder(path) else "").expanduser()
    if target.exists() and not target.is_file():
        raise CheckpointError(f"cannot write {target}: it is not a regular file; name one")
    install(target.parent, {target.name: write}, stale=None)
    return None


def _export_shards(
    path: FilePath, tensors: Tensors, metadata: dict[str, str], limit: int | None
) -> None:
    """Write as many files as `limit` calls for, and remove those of an earlier export."""
    target = Path(path).expanduser()
    if _is_folder(path) or target.suffix != _SUFFIX:
        target /= f"model{_SUFFIX}"
    groups = _split(tensors, limit) if limit else [tensors]
    writers: Writers = {target.name: partial(_write, tensors, metadata)}
    if len(groups) > 1:
        writers = _sharded(target.stem, groups, metadata)
    earlier = rf"{re.escape(target.stem)}(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    install(target.parent, writers, stale=re.compile(earlier))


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


def _sharded(stem: str, groups: list[Tensors], metadata: dict[str, str]) -> Writers:
    """A writer for each shard and, last, for their index, named as transformers names them."""
    names = [f"{stem}-{n + 1:05}-of-{len(groups):05}{_SUFFIX}" for n in range(len(groups))]
    shards = dict(zip(names, groups, strict=True))
    index = {
        "metadata": {"total_size": sum(each.nbytes for at in groups for each in at.values())},
        "weight_map": {key: name for name, group in shards.items() for key in group},
    }
    text = json.dumps(index, indent=2).encode() + b"\n"
    writers: Writers = {name: partial(_write, group, metadata) for name, group in shards.items()}
    return writers | {f"{stem}{_SUFFIX}.index.json": lambda stream: stream.write(text)}
