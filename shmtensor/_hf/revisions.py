"""Which weights a source holds now: a commit on the hub, or the contents of a folder."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shmtensor.errors import InvalidRequestError

_SUFFIXES = (".json", ".safetensors", ".bin", ".py")


def digest(value: object) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def commit_of(cached_file: str | None, model_id: str) -> str:
    """The commit that a file in the hub's cache belongs to."""
    for folder in Path(cached_file or "").parents:
        if folder.parent.name == "snapshots":
            return folder.name
    raise InvalidRequestError(f"{model_id!r} is neither a folder nor a model with a config.json")


def files_of(folder: Path) -> list[Path]:
    """All that a model in this folder may load."""
    folders = {folder}
    for listing in [*folder.glob("config.json"), *folder.glob("*.index*.json")]:
        # If the file is broken, the library will say so when it loads it.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            fields = json.loads(listing.read_bytes())
            named = {*fields.get("weight_map", {}).values(), fields.get("transformers_weights")}
            folders |= {(folder / name).parent for name in named if name}
    found = (file for each in folders for file in each.glob("*"))
    return sorted(file for file in found if file.suffix in _SUFFIXES and file.is_file())


def stamp(files: Sequence[Path]) -> str:
    """A hash of the files' identities, sizes and times.

    This is quick, and changes whenever the contents do. A `chmod` changes it too.
    """
    states = ((file.name, file.stat()) for file in files)
    return digest(
        [(n, s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in states]
    )


def contents(files: Sequence[Path]) -> str:
    """A hash of the files' names and bytes, which takes reading them all."""
    with ThreadPoolExecutor() as pool:
        return digest(list(pool.map(_contents, files)))


def _contents(file: Path) -> tuple[str, str]:
    with file.open("rb") as opened:
        return file.name, hashlib.file_digest(opened, "sha256").hexdigest()
