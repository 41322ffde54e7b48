"""What the preloading child does with one `[[preload]]` table."""

import contextlib
import hashlib
import sys
from pathlib import Path
from typing import Any

import shmtensor
from shmtensor import _identity
from shmtensor._checkpoints import loader
from shmtensor._checkpoints.options import LoadOptions
from shmtensor._entries.terms import terms_of
from shmtensor._units import format_size
from shmtensord.service.config import Preload

_LOADING_KEYS = ("dtype", "subtree", "strip_prefix", "variant", "revision", "num_ranks")


def load(client: shmtensor.Client, preload: Preload) -> None:
    """Publish one checkpoint, unless its name was deployed to or has just this one already."""

    entry = None
    with contextlib.suppress(shmtensor.NotFoundError):
        entry = client.info(preload.name, owner=preload.options.get("owner"))
    if entry and entry.origin == "deployed":
        return
    source = Path(preload.source)
    # The three parts stay apart, so that a table can be recognized when its files are gone.
    options = hashlib.sha256(ascii(sorted(preload.options.items())).encode()).hexdigest()[:32]
    fingerprint = f"preload:{options}:{_identity.of(_files_of(source))}:{source}"
    if entry and entry.fingerprint == fingerprint:
        return
    is_same_table = bool(entry and _is_of_table(entry.fingerprint or "", options, source))
    if is_same_table and not source.exists():
        return
    try:
        _publish(client, preload, fingerprint, entry.version if entry else 0)
    except shmtensor.VersionConflictError:  # a client has just published it
        pass
    except shmtensor.CheckpointError as error:
        if not is_same_table:
            raise
        say(f"{preload.name!r} stays as it was loaded before: {error}")


def _files_of(source: Path) -> list[str]:
    """All that loading a source may read: a folder's files, or an index and its shards."""
    folder = source.parent if source.suffix.lower() == ".json" else source
    paths = [source, *folder.glob("*"), *folder.glob("*/*")]
    return sorted(str(path) for path in paths if path.is_file())


def _is_of_table(fingerprint: str, options: str, source: Path) -> bool:
    """A relative source is made absolute only while it exists, since it may be a model id."""
    is_same_source = fingerprint.endswith(f":{source}") or (
        not source.is_absolute() and fingerprint.endswith(f"/{source}")
    )
    return fingerprint.startswith(f"preload:{options}:") and is_same_source


def _publish(client: shmtensor.Client, preload: Preload, fingerprint: str, replaces: int) -> None:
    """As `put_checkpoint`, but the version counts as built."""

    # With no `keep`, a version would go by the one that it replaces, and so by the old table.
    put: dict[str, Any] = {"keep": 0} | preload.options
    loading = {key: put.pop(key, None) for key in _LOADING_KEYS}
    terms = terms_of(preload.name, if_version=replaces, **put)
    terms.origin = "built"
    terms.fingerprint = fingerprint
    terms.is_derived = True
    options = LoadOptions(**loading, progress=False)
    entry = loader.put_checkpoint(client.connection, terms, preload.source, options)
    say(f"preloaded {preload.name!r} ({format_size(entry.nbytes)}) from {preload.source}")


def say(text: str) -> None:
    print(f"shmtensord: {text}", file=sys.stderr)
