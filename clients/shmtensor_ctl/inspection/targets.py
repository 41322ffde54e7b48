"""What `inspect` was asked about: a file, a live entry, or a model in Hugging Face's cache."""

import os
from dataclasses import replace
from typing import Any

from shmtensor import DaemonUnavailableError, InvalidRequestError, NotFoundError
from shmtensor._checkpoints import hub, sources
from shmtensor._checkpoints.contents import Checkpoint, Opaque, ReadRequest, SavedStorage, Stored
from shmtensor._entries import read
from shmtensor._session.connection import Connection
from shmtensor._tree import nodes
from shmtensor._tree.leaves import SUBCLASS
from shmtensor._tree.manifest import NO_STORAGE, Manifest
from shmtensor._wire.commands import Get
from shmtensor_ctl.arguments import Daemon


def find(daemon: Daemon, target: str, request: ReadRequest) -> Checkpoint:
    """Look for `target` as a file, then as a live entry, then as a model in the hub's cache.

    A model is downloaded only if the target begins with 'hf://', so that a mistyped name never
    starts a download.
    """
    if os.path.lexists(os.path.expanduser(target)) or target.startswith(hub.SCHEME):
        return sources.read(target, request)
    try:
        return entry(daemon.with_entries().connection(), target, None)
    except (NotFoundError, DaemonUnavailableError, InvalidRequestError) as error:
        folder = hub.cached(target, request.revision) if hub.may_be_id(target) else None
        if folder:
            return replace(sources.read_folder(folder, request), source=target)
        raise NotFoundError(f"there is no file or folder {target!r}, and {error}") from None


def entry(connection: Connection, name: str, version: int | None) -> Checkpoint:
    """Describe a live entry from its manifest alone, without mapping any of its segments."""
    grant = read.acquire(connection, Get(name, version=version, describe=True))
    grant.hold.end()
    found = grant.entry()
    manifest = Manifest.decode(grant.reply.manifest)
    storages = {
        index: SavedStorage(
            name, nbytes, device=grant.reply.devices[manifest.storage_segments[index]]
        )
        for index, nbytes in enumerate(manifest.storage_sizes)
    }
    views = [
        Stored(
            manifest.layouts[layout],
            SavedStorage(name, 0) if storage == NO_STORAGE else storages[storage],
            offset,
        )
        for layout, storage, offset in zip(
            manifest.view_layouts, manifest.view_storages, manifest.view_offsets, strict=True
        )
    ]
    contents = nodes.unflatten(manifest.tree, views, _composite)
    format = f"live entry, version {found.version}, {found.strategy}"
    return Checkpoint(name, format, contents, metadata=found.metadata)


def _composite(kind: str, params: dict[str, Any], parts: list[Any]) -> Opaque:
    """Show a tensor that is made of others, such as a sparse one, as its parts."""
    if kind == SUBCLASS:
        shown = {key: value for key, value in params.items() if key not in ("class", "recipe")}
        return Opaque(str(params.get("class")), parts=dict(enumerate(parts)) | shown)
    return Opaque(f"{kind} tensor", parts=dict(enumerate(parts)) | params)
