"""A state dict spread over several files, each holding whole tensors, and the index of them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from shmtensor._checkpoints.contents import Checkpoint, Member
from shmtensor._checkpoints.files import DiskFile, File, blaming, read_range, some, unreadable
from shmtensor._checkpoints.formats import safetensors, signatures

FETCH_ALL = "download or copy the whole checkpoint again"


def is_json(file: File) -> bool:
    """Whether to read the file as an index, which may have any name.

    A file in a known format, or one larger than any index, is ruled out without reading it whole.
    """
    with blaming(file.name):
        if not 0 < file.size <= safetensors.MAX_HEADER_BYTES or signatures.is_known(file):
            return False
        try:
            return isinstance(json.loads(read_range(file, 0, file.size)), dict)
        except ValueError:  # a damaged index counts too, so that `weight_map` can say what is wrong
            return file.name.lower().endswith(".json")


def weight_map(index: File) -> dict[str, str]:
    """The file that holds each key."""
    with blaming(index.name):
        text = read_range(index, 0, safetensors.MAX_HEADER_BYTES)
        try:
            found = json.loads(text, object_pairs_hook=safetensors.unique_keys).get("weight_map")
        except ValueError as error:
            raise unreadable(index.name, f"it is not valid JSON ({error})") from None
    if not (found and isinstance(found, dict)):
        cause = "it is JSON, but not an index with a 'weight_map'"
        raise unreadable(index.name, cause, "give the weights' file or their folder")
    for name in found.values():
        # Check the name as written, without resolving links. In Hugging Face's cache every file is
        # a link to somewhere outside its folder, and those must load.
        if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
            cause = f"it names {name!r}, which is not a file in its folder"
            raise unreadable(index.name, cause, "correct its 'weight_map'")
    return found


def read_index(path: Path, loading: bool) -> Checkpoint:
    index = DiskFile(path)
    homes = weight_map(index)
    shards = _read_all(path, path.parent, sorted(set(homes.values())), loading)
    for key, name in homes.items():
        if key not in shards[name].tree:
            cause = f"it lacks {key!r}, which {path.name} says is there"
            raise unreadable(shards[name].source, cause, FETCH_ALL)
    # If two shards hold the same key, keep the copy in the shard that the index names.
    for name, shard in shards.items():
        shard.tree = {key: leaf for key, leaf in shard.tree.items() if homes.get(key, name) == name}
    whole = _merge(path, list(shards.values()))
    whole.files.insert(0, Member(index.name, index.size, index.size))
    return whole


def read_numbered(folder: Path, names: Sequence[str], loading: bool) -> Checkpoint:
    """Shards with no index, whose names say how many there are."""
    return _merge(folder, list(_read_all(folder, folder, names, loading).values()))


def _read_all(
    source: Path, folder: Path, names: Sequence[str], loading: bool
) -> dict[str, Checkpoint]:
    if missing := [name for name in names if not (folder / name).exists()]:
        cause = f"{len(missing)} of its {len(names)} shards missing: {some(missing)}"
        raise unreadable(source, f"it has {cause}", FETCH_ALL)
    # A DiskFile notes its file's identity when it is made, and refuses to read one that has changed
    # since. Making them all first means that an export which replaces the shards meanwhile causes
    # an error, and not a mix of two versions.
    opened = {name: DiskFile(folder / name) for name in names}
    shards = {name: signatures.read(file, loading) for name, file in opened.items()}
    for shard in shards.values():
        if type(shard.tree) is not dict:
            raise unreadable(shard.source, "it is a shard, but holds no state dict", FETCH_ALL)
    return shards


def _merge(source: Path, shards: Sequence[Checkpoint]) -> Checkpoint:
    whole = combined(source, f"{shards[0].format}, {len(shards)} shards", shards)
    for shard in shards:
        if repeated := whole.tree.keys() & shard.tree.keys():
            raise unreadable(shard.source, f"another shard has {some(repeated)} too", FETCH_ALL)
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
