"""Write an entry as safetensors: bytes, one file, or shards with an index."""

import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from shmtensor._checkpoints.contents import dotted, leaves
from shmtensor._checkpoints.formats import safetensors
from shmtensor._checkpoints.options import FilePath
from shmtensor._entries import read
from shmtensor._frameworks.trees import Viewing
from shmtensor._session.connection import Connection
from shmtensor._tree.manifest import Layout
from shmtensor._wire.commands import Get
from shmtensor.errors import CheckpointError, InvalidRequestError
from shmtensor.sizes import parse_size

_SUFFIX = ".safetensors"

Tensors = dict[str, torch.Tensor]
Writers = dict[str, Callable[[BinaryIO], object]]  # by file name, the one that readers open last


def export(
    connection: Connection,
    command: Get,
    path: FilePath | None,
    max_shard_size: int | str | None,
    given: Mapping[str, str],
) -> bytes | None:
    """`given` is the caller's own metadata, which goes over the entry's."""
    name, limit = command.name, _shard_limit(max_shard_size)
    if not all(isinstance(text, str) for pair in given.items() for text in pair):
        raise InvalidRequestError(f"safetensors metadata maps str to str, unlike {given!r:.80}")
    if path is None and limit:
        raise InvalidRequestError("max_shard_size needs a path: shards cannot be returned as bytes")
    with read.lease(connection, command, 0, Viewing()) as lease:
        tensors, values = _flatten(name, lease.tensors)
        inherited = {str(key): _text(value) for key, value in lease.entry.metadata.items()}
        metadata = inherited | values | {"format": "pt"} | dict(given)
        if path is None:
            stream = io.BytesIO()
            _write(tensors, metadata, stream)
            return stream.getvalue()
        try:
            _export_to(path, tensors, metadata, limit)
        except OSError as error:
            raise CheckpointError(
                f"cannot write {path}: {error.strerror.lower() if error.strerror else error}; "
                "check the folder, its permissions and its free space"
            ) from error
    return None


def _shard_limit(size: int | str | None) -> int | None:
    try:
        limit = parse_size(size) if isinstance(size, str) else size
    except ValueError as error:
        raise InvalidRequestError(f"max_shard_size: {error}") from None
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise InvalidRequestError(f"max_shard_size is a positive number of bytes, not {size!r}")
    return limit


def _text(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        return value
    return json.dumps(value, default=lambda odd: odd.hex() if type(odd) is bytes else str(odd))


def _flatten(name: str, tree: Any) -> tuple[Tensors, dict[str, str]]:
    """The tensors under dotted keys, and the other leaves as text."""
    tensors: Tensors = {}
    values: dict[str, str] = {}
    for path, leaf in leaves(tree):
        key = dotted(path) if path else "tensor"
        if key in tensors or key in values or key == safetensors.METADATA:
            fault = f"two things would have the key {key!r}; rename one"
        elif not isinstance(leaf, torch.Tensor):
            values[key], fault = _text(leaf), None
        else:
            tensors[key], fault = leaf, _fault(key, leaf)
        if fault:
            raise CheckpointError(f"cannot export {name!r} as safetensors: {fault}")
    return tensors, values


def _fault(key: str, tensor: torch.Tensor) -> str | None:
    if tensor.layout != torch.strided:
        return f"{key!r} is sparse; publish its to_dense(), or use torch.save"
    code = safetensors.CODES.get(_layout(tensor).dtype)
    if code is None or (code == "F4" and not tensor.ndim):
        return f"{key!r} is {tensor.dtype}, which the format lacks; convert it, or use torch.save"
    return None


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout.contiguous(str(tensor.dtype).removeprefix("torch."), tensor.shape)


def _write(tensors: Tensors, metadata: Mapping[str, str], stream: BinaryIO) -> None:
    # Widest first, so that every tensor is aligned for those who map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    stream.write(safetensors.header([(key, _layout(each)) for key, each in ordered], metadata))
    for _, tensor in ordered:
        if tensor.numel():
            dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            stream.write(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data)


def _export_to(
    path: FilePath, tensors: Tensors, metadata: dict[str, str], limit: int | None
) -> None:
    target = Path(path).expanduser()
    if target.is_dir() or str(path).endswith("/") or (limit and target.suffix != _SUFFIX):
        target /= f"model{_SUFFIX}"
    elif not limit:
        if target.exists() and not target.is_file():
            raise CheckpointError(f"cannot write {target}: it is not a regular file; name one")
        _install(target.parent, {target.name: partial(_write, tensors, metadata)}, stale=None)
        return
    groups = _split(tensors, limit) if limit else [tensors]
    writers: Writers = {target.name: partial(_write, tensors, metadata)}
    if len(groups) > 1:
        writers = _sharded(target.stem, groups, metadata)
    earlier = rf"{re.escape(target.stem)}(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    _install(target.parent, writers, stale=re.compile(earlier))


def _split(tensors: Tensors, limit: int) -> list[Tensors]:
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
    names = [f"{stem}-{n + 1:05}-of-{len(groups):05}{_SUFFIX}" for n in range(len(groups))]
    shards = dict(zip(names, groups, strict=True))
    index = {
        "metadata": {"total_size": sum(each.nbytes for at in groups for each in at.values())},
        "weight_map": {key: name for name, group in shards.items() for key in group},
    }
    text = json.dumps(index, indent=2).encode() + b"\n"
    writers: Writers = {name: partial(_write, group, metadata) for name, group in shards.items()}
    return writers | {f"{stem}{_SUFFIX}.index.json": lambda stream: stream.write(text)}


def _install(folder: Path, writers: Writers, stale: re.Pattern[str] | None) -> None:
    """Write every file out of sight, and only then give them their names.

    A new folder appears whole. In an old one, the `stale` files go before the new ones come, so a
    crash in between leaves a checkpoint that is plainly incomplete, and never a mix of two.
    """
    home = folder.parent if stale and not folder.exists() else folder
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".shmtensor-export-", dir=home) as hidden:
        staging = Path(hidden, "new")
        staging.mkdir()  # with the usual mode, which `hidden` has not
        for name, write in writers.items():
            with open(staging / name, "wb") as stream:
                write(stream)
            if (folder / name).is_file():
                shutil.copymode(folder / name, staging / name)
            _sync(staging / name)
        if home != folder:
            _sync(staging)
            staging.rename(folder)
        else:
            for name in os.listdir(folder):
                if stale and stale.fullmatch(name) and [name] != list(writers):
                    (folder / name).unlink()
            for name in writers:
                (staging / name).replace(folder / name)
    _sync(home)


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
