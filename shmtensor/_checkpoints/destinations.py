"""What an export's files are called, and what must go so that their folder then loads them.

An export replaces the file of its name, and that file's safetensors shards and index. If other
files would be loaded in its place, it is refused, unless an export of the same entry wrote those.
"""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, NoReturn

from shmtensor._checkpoints import folders
from shmtensor._checkpoints.contents import ReadRequest
from shmtensor._checkpoints.files import some
from shmtensor._checkpoints.options import ExportFormat
from shmtensor.errors import CheckpointError

_SIGNATURE = "user.shmtensor.export"
# The names that transformers, diffusers and PEFT look for, with a variant such as 'fp16' or none.
_STANDARD = re.compile(
    r"(?P<stem>model(?=.*\.safetensors$)|pytorch_model(?=.*\.bin$)|diffusion_pytorch_model"
    r"|adapter_model)(?:\.(?P<variant>.+))?\.(?:safetensors|bin)"
)
# A folder's model in torch's format. It stays when safetensors take over from it.
_PICKLED_MODEL = re.compile(r"(diffusion_)?pytorch_model(-\d+-of-\d+)?\.bin|model\.pt")


class ExportTarget(NamedTuple):
    """Where an export goes. The lists are of names in `folder`."""

    folder: Path
    stale: list[str]  # removed once the new files are there
    predecessors: list[str]  # the new files are no more open than these


def is_standard(name: str) -> bool:
    """Whether a library loads a file of this name from its folder, going by the suffix."""
    return bool(_STANDARD.fullmatch(name))


def name_in(folder: Path, format: ExportFormat, is_state_dict: bool) -> str:
    """The name under which the folder's own library looks for a whole file of this format."""
    names = _listing(folder)
    config = folders.config_of("", names, folder.joinpath)
    if config.is_diffusers or (not config.is_transformers and _has(names, "diffusion_pytorch_")):
        weights = "diffusion_pytorch_model.safetensors"
        pickled = "diffusion_pytorch_model.bin"
    else:
        weights = "model.safetensors"
        pickled = "pytorch_model.bin"
    if format == "safetensors":
        return weights
    is_model = config.is_diffusers or config.is_transformers or pickled in names
    return pickled if is_model and is_state_dict else "model.pt"


def shard_names(whole: Path, count: int) -> list[str]:
    return [f"{whole.stem}-{n + 1:05}-of-{count:05}{whole.suffix}" for n in range(count)]


def index_name(whole: Path) -> str:
    match = _STANDARD.fullmatch(whole.name)
    if match and match["variant"]:
        return f"{match['stem']}{whole.suffix}.index.{match['variant']}.json"
    return f"{whole.name}.index.json"


def plan(whole: Path, written: list[str], entry: str, to_folder: bool) -> ExportTarget:
    """Check that the files `written` can stand for the file `whole`. The last is it or its index.

    `to_folder` says that the user named the folder, and not the file.
    """
    folder = whole.parent
    for path in map(folder.joinpath, written):
        if path.exists() and not path.is_file():
            raise CheckpointError(f"cannot write {path}: it is not a regular file; name one")
    before = _listing(folder)
    replaced = _family(whole, before)
    while to_folder or is_standard(whole.name):
        others = {*before}.difference(replaced)
        rival = _rival(whole, others.union(written), written[-1], to_folder)
        if rival is None:
            break
        its_whole = folder / rival.removesuffix(".index.json")
        files = _family(its_whole, others)
        if not (to_folder and files and all(_is_signed(folder / at, entry) for at in files)):
            cure = "move that away, export over it, or choose another name or folder"
            _refuse(whole, f"its folder would still load {rival!r}", cure)
        replaced += files
    predecessors = replaced
    if to_folder and not replaced:
        predecessors = list(filter(_PICKLED_MODEL.fullmatch, before))
    # A whole file and an index go before any shard, so that the folder never loads part of a save.
    stale = sorted({*replaced}.difference(written), key=lambda name: ("-of-" in name, name))
    return ExportTarget(folder, stale, [at for at in predecessors if not at.endswith(".json")])


def _listing(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def _has(names: Collection[str], prefix: str) -> bool:
    return any(name.startswith(prefix) for name in names)


def _family(whole: Path, names: Collection[str]) -> list[str]:
    """Those of the names that are this file or, for safetensors, its shards and index."""
    patterns = [re.escape(whole.name)]
    if whole.suffix.lower() == ".safetensors":
        patterns.append(rf"{re.escape(whole.stem)}-\d+-of-\d+{re.escape(whole.suffix)}")
        patterns += map(re.escape, (index_name(whole), f"{whole.name}.index.json"))
    found = filter(re.compile("|".join(patterns)).fullmatch, names)
    return [name for name in found if not (whole.parent / name).is_dir()]


def _rival(whole: Path, names: Collection[str], own: str, to_folder: bool) -> str | None:
    """The file that a folder with these names would load in place of `own`, if any."""
    folder = whole.parent
    match = _STANDARD.fullmatch(whole.name)
    request = ReadRequest(variant=match["variant"] if match else None)
    if to_folder:
        _refuse_other_layouts(whole, names)
    elif whole.name.startswith("adapter_model"):  # which is loaded on top of a model
        names = [name for name in names if name.startswith("adapter_model")]
    try:
        first = folders.choose(folder, names, request, folder.joinpath).files[""][0]
    except CheckpointError as error:
        _refuse(whole, f"its folder would not load it ({error})", "or name a file, or a new folder")
    return None if first == own else first


def _refuse_other_layouts(whole: Path, names: Collection[str]) -> None:
    """Raise if the folder is of a kind that loads something else than one model's files."""
    folder = whole.parent
    names = [*names, *(f"sharded/{name}" for name in _listing(folder / "sharded"))]
    if folders.PIPELINE_INDEX in names:
        _refuse(whole, "its folder is a diffusers pipeline", "export to a component's subfolder")
    if "adapter_config.json" in names:
        cure = "name the file, which is adapter_model.safetensors for an adapter"
        _refuse(whole, "its folder loads an adapter", cure)
    pieces = folders.rank_files(names, ReadRequest(), folder.joinpath)
    if not folders.has_model(names, None, folder.joinpath):
        pieces += [name for name in names if name.endswith(".distcp") and "/" not in name]
    if pieces:
        cause = f"its folder would still load the distributed checkpoint {some(pieces, 1)}"
        _refuse(whole, cause, "export to another folder")


def _refuse(whole: Path, cause: str, cure: str) -> NoReturn:
    raise CheckpointError(f"cannot write {whole}: {cause}; {cure}") from None


def sign(fd: int, entry: str) -> None:
    """Note on a finished file whose export it is, if the file system has extended attributes."""
    with contextlib.suppress(OSError):
        os.setxattr(fd, _SIGNATURE, _signature(os.fstat(fd), entry))


def _is_signed(path: Path, entry: str) -> bool:
    try:
        return os.getxattr(path, _SIGNATURE) == _signature(path.stat(), entry)
    except OSError:
        return False


def _signature(status: os.stat_result, entry: str) -> bytes:
    """It no longer fits once another program has written over the file."""
    return f"{status.st_size} {status.st_mtime_ns} {entry}".encode()
