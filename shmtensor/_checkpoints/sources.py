"""Turn what the user names (a file, a folder, a model id or bytes) into a `Checkpoint`."""

import os
import re
from pathlib import Path

from shmtensor._checkpoints import folders, hub, ranks, shards, ties
from shmtensor._checkpoints.contents import Checkpoint, ReadRequest
from shmtensor._checkpoints.files import DiskFile, MemoryFile, blaming, some, unreadable
from shmtensor._checkpoints.formats import signatures
from shmtensor._checkpoints.formats.archives import DISTCP_CURE
from shmtensor._checkpoints.options import Location
from shmtensor.errors import InvalidRequestError


def read(source: Location, request: ReadRequest) -> Checkpoint:
    """Describe a source. Text is a model id only if no file or folder has that name."""
    if isinstance(source, bytes | bytearray | memoryview):
        _refuse_options("bytes", request, "variant", "revision")
        return _whole(signatures.read(MemoryFile(source), request.loading), request)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InvalidRequestError(
            f"a checkpoint is a path, a model id or a file's bytes, not {source!r:.80}"
        )
    path = Path(os.path.expanduser(source))
    if os.path.lexists(path):
        _refuse_options(path, request, "revision")
        with blaming(path):
            return read_folder(path, request) if path.is_dir() else _read_file(path, request)
    if not (isinstance(source, str) and (source.startswith(hub.SCHEME) or hub.may_be_id(source))):
        cure = f"check the path, or write a model id as {hub.SCHEME}owner/name"
        raise unreadable(path, "there is no such file or folder", cure)
    folder, names, warnings = hub.download(source.removeprefix(hub.SCHEME), request)
    checkpoint = read_folder(folder, request, names)
    checkpoint.source = source
    checkpoint.warnings += warnings
    return checkpoint


def _refuse_options(source: object, request: ReadRequest, *names: str) -> None:
    """Raise if one of these options was given, since it means nothing for this source."""
    for name in names:
        if getattr(request, name) is not None:
            raise unreadable(source, f"{name} does not apply to it", "leave that option out")


def _read_file(path: Path, request: ReadRequest) -> Checkpoint:
    """Describe a file that the user named."""
    _refuse_options(path, request, "variant")
    checkpoint = _read_weights(path, request)
    siblings = ranks.files_among(os.listdir(path.parent)) if ranks.files_among([path.name]) else []
    return _whole(checkpoint, request, has_siblings=len(siblings) > 1)


def _whole(
    checkpoint: Checkpoint, request: ReadRequest, *, has_siblings: bool = False
) -> Checkpoint:
    """Finish a source that was not read as a folder of ranks' files, but may be one of those."""
    is_one_ranks = ranks.SHARDING in checkpoint.metadata and len(checkpoint.files) == 1
    if not is_one_ranks:
        _refuse_options(checkpoint.source, request, "num_ranks")
    if request.loading:
        if is_one_ranks:
            ranks.require_whole(checkpoint, request.num_ranks, has_siblings)
        checkpoint.metadata.pop(ranks.SHARDING, None)
        ties.restore(checkpoint)
    return checkpoint


def _read_weights(path: Path, request: ReadRequest, folder: Path | None = None) -> Checkpoint:
    """Describe one file or, if it is an index, the shards that it names."""
    file = DiskFile(path)
    if shards.is_json(file):
        return shards.read_index(path, request.loading, folder)
    return signatures.read(file, request.loading)


def read_folder(folder: Path, request: ReadRequest, names: list[str] | None = None) -> Checkpoint:
    """Read the checkpoint in a folder.

    For a downloaded model, `names` lists all its files on the hub. The folder holds only those that
    `request` chose, so the same choice has to be made from the full list.
    """
    if names is None:
        with blaming(folder):  # unlike glob, listdir reports a folder that cannot be read
            names = os.listdir(folder)
            names += [f"{path.parent.name}/{path.name}" for path in folder.glob("*/*")]
    pieces = folders.rank_files(names, request, folder.joinpath)
    if pieces:
        _refuse_options(folder, request, "variant")
        return ranks.read(folder, pieces, request)
    is_distcp = any(name.endswith(".distcp") for name in names if "/" not in name)
    if is_distcp and not folders.has_model(names, request.variant, folder.joinpath):
        cause = "it is in torch.distributed.checkpoint's .distcp format"
        raise unreadable(folder, cause, DISTCP_CURE)

    parts = {}
    choice = folders.choose(folder, names, request, folder.joinpath)
    for component, files in choice.files.items():
        if len(files) == 1:
            part = _read_weights(folder / component / files[0], request, folder / component)
        else:
            part = shards.read_numbered(folder / component, files, request.loading)
        parts[component] = _whole(part, request)
    next(iter(parts.values())).warnings += choice.warnings
    if "" in parts:  # one model, and not a pipeline
        extra = folders.extra_modules(names)
        if extra:
            parts[""].warnings.append(f"{folder} has more weights in {some(extra)}; load each too")
        return parts[""]
    pipeline = shards.combined(folder, "diffusers pipeline", parts.values())
    pipeline.tree = {component: part.tree for component, part in parts.items()}
    if request.component not in parts:
        absent = _models_of(folder) - parts.keys()
        if absent:
            pipeline.warnings.append(f"{folder} has no weights for {some(sorted(absent))}")
    return pipeline


def _models_of(pipeline: Path) -> set[str]:
    """The components that should have weights, going by their classes' names."""
    classes = shards.index_fields(DiskFile(pipeline / folders.PIPELINE_INDEX)).items()
    weightless = re.compile("None|Tokenizer|Scheduler|Processor|Extractor")
    return {key for key, kind in classes if type(kind) is list and not weightless.search(str(kind))}
