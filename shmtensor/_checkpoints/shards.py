"""A state dict spread over several files, each holding whole tensors, and the index of them."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard

from shmtensor._checkpoints.contents import Checkpoint, Member, is_state_dict
from shmtensor._checkpoints.files import DiskFile, File, blaming, read_range, some, unreadable
from shmtensor._checkpoints.formats import safetensors, signatures
from shmtensor.errors import CheckpointError

FETCH_ALL = "download or copy the whole checkpoint again"


def is_json(file: File) -> bool:
    """Whether to read the file as an index, which may have any name.

    A file in a known format, or one larger than any index, is ruled out without reading it whole.
    """
    if re.search(r"\.index\.([^/]+\.)?json$", file.name, re.IGNORECASE):
        return True
    with blaming(file.name):
        if not 0 < file.size <= safetensors.MAX_HEADER_BYTES or signatures.is_known(file):
            return False
        try:
            return isinstance(json.loads(read_range(file, 0, file.size)), dict)
        except ValueError:  # a damaged index counts too, so that `weight_map` can say what is wrong
            return file.name.lower().endswith(".json")


def broken_index(name: object, cause: str) -> CheckpointError:
    return unreadable(name, f"it is a broken index: {cause}", f"correct it, or {FETCH_ALL}")


def index_fields(index: File) -> dict[str, Any]:
    """The JSON object in an index, of shards or of a diffusers pipeline."""
    with blaming(index.name):
        text = read_range(index, 0, safetensors.MAX_HEADER_BYTES)
    try:
        fields = json.loads(text, object_pairs_hook=safetensors.unique_keys)
    except (ValueError, RecursionError) as error:
        if signatures.is_known(index):  # such as a Git LFS pointer, which this refuses by name
            signatures.read(index, loading=False)
        raise broken_index(index.name, f"it is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise broken_index(index.name, "it is not a JSON object")
    return fields


def weight_map(index: File) -> dict[str, str]:
    """The file that holds each key."""
    found = index_fields(index).get("weight_map")
    if not (isinstance(found, dict) and found):
        if "index" in Path(index.name).name.lower():
            raise broken_index(index.name, "it has no 'weight_map' of keys and their files")
        cause = "it is JSON, but not an index with a 'weight_map'"
        raise unreadable(index.name, cause, "give the weights' file or their folder")
    for name in found.values():
        if not stays_inside(name):
            raise broken_index(index.name, f"it names {name!r}, which is not a file in its folder")
    return found


def stays_inside(name: object) -> TypeGuard[str]:
    """Whether it is a path below a folder.

    Links are not resolved. In Hugging Face's cache every file is a link to somewhere outside its
    folder, and those must load.
    """
    parts = PurePosixPath(name).parts if isinstance(name, str) else ()
    return bool(parts) and not parts[0].startswith("/") and ".." not in parts


def read_index(path: Path, loading: bool, folder: Path | None = None) -> Checkpoint:
    """Describe the shards that an index names, which are in `folder` or else beside it.

    As in transformers, the index says only which files to read. All their tensors are taken, even
    those that it does not list.
    """
    index = DiskFile(path)
    homes = weight_map(index)
    shards = _read_all(path, folder or path.parent, sorted(set(homes.values())), loading)
    whole = _merge(path, list(shards.values()), last_wins=True)
    for key, name in homes.items():
        if key not in whole.tree:
            raise broken_index(path, f"{name} lacks {key!r}, which the index says is there")
    whole.files.insert(0, Member(index.name, index.size, index.size))
    return whole


def read_numbered(folder: Path, names: Sequence[str], loading: bool) -> Checkpoint:
    """Shards with no index, whose names say how many there are."""
    return _merge(folder, list(_read_all(folder, folder, names, loading).values()))


def _read_all(
    source: Path, folder: Path, names: Sequence[str], loading: bool
) -> dict[str, Checkpoint]:
    """Describe each shard, by its name. `source` is what errors call the checkpoint."""
    missing = [name for name in names if not (folder / name).exists()]
    if missing:
        cause = f"{len(missing)} of its {len(names)} shards missing: {some(missing)}"
        present = {file.name.lower(): file.name for file in folder.iterdir()}
        others = [present[name.lower()] for name in missing if name.lower() in present]
        cure = f"match the letter case of {some(others)}" if others else FETCH_ALL
        raise unreadable(source, f"it has {cause}", cure)
    # A DiskFile notes its file's identity when it is made, and refuses to read one that has changed
    # since. Making them all first means that an export which replaces the shards meanwhile causes
    # an error, and not a mix of two versions.
    opened = {name: DiskFile(folder / name) for name in names}
    shards = {name: signatures.read(file, loading) for name, file in opened.items()}
    for shard in shards.values():
        if not is_state_dict(shard.tree):
            raise unreadable(shard.source, "it is a shard, but holds no state dict", FETCH_ALL)
    return shards


def _merge(source: Path, shards: Sequence[Checkpoint], last_wins: bool = False) -> Checkpoint:
    """One state dict of all the shards'. A repeated key is an error, unless `last_wins`."""
    whole = combined(source, f"{shards[0].format}, {len(shards)} shards", shards)
    for shard in shards:
        repeated = sorted(whole.tree.keys() & shard.tree.keys(), key=str)
        if repeated:
            cause = f"{Path(shard.source).name} repeats {some(repeated)} of another shard"
            if not last_wins:
                raise unreadable(source, cause, FETCH_ALL)
            whole.warnings.append(f"in {source}, {cause}; as in transformers, its copy is used")
        whole.tree |= shard.tree
    return whole


def combined(source: Path, format: str, parts: Iterable[Checkpoint]) -> Checkpoint:
    """The files and metadata of all the parts, with an empty tree."""
    whole = Checkpoint(str(source), format, {})
    for part in parts:
        whole.files += part.files
        whole.metadata |= part.metadata
        whole.warnings += part.warnings
    return whole
