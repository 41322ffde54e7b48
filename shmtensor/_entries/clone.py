"""`clone` and `rollback`: a new version that lies in the segments of an existing one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from shmtensor._entries import gate, read
from shmtensor._entries.draft import Draft
from shmtensor._os.late_imports import np
from shmtensor._segments.attachment import Attachment
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._tree.devices import HOST
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import NO_STORAGE, Layout, Manifest
from shmtensor._wire.commands import Account, Begin, Get, Info
from shmtensor._wire.entry import Entry
from shmtensor._wire.limits import GpuStrategy
from shmtensor._wire.metadata import pack
from shmtensor.errors import InvalidRequestError, NotFoundError

_View = tuple[int, Layout]  # a view's offset in its segment, and its layout
_GPU_STRATEGIES = get_args(GpuStrategy)
_CURE = "deploy it under another name, or stop that follower first"


def rollback(
    connection: Connection, name: str, version: int | None, owner: Account, if_version: int | None
) -> Entry:
    """Publish an earlier version's contents as the next version, for the name's present readers."""
    now = connection.call(Info(name, owner)).reply.entry
    wanted = now.version - 1 if version is None else version
    if version is None and wanted == 0:
        raise NotFoundError(f"cannot roll back: {name!r} has had no version before this one")
    # If a deploy comes in between, this must fail rather than undo that one too.
    terms = Begin(name, if_version=now.version if if_version is None else if_version, owner=owner)
    terms.readers = now.readers
    if now.origin == "deployed":  # a builder's lifetime is for what can be built again
        terms.idle_ttl = now.idle_ttl
    if now.strategy == "disk":  # the name stays there, even if that version is in memory
        terms.strategy = now.strategy
    try:
        return clone(connection, terms, Get(name, owner, wanted, describe=True))
    except NotFoundError as error:
        cure = "" if now.keep else "; publish with keep=N, and the N previous versions stay"
        raise NotFoundError(f"cannot roll back: {error}{cure}") from None


def clone(connection: Connection, terms: Begin, source: Get) -> Entry:
    """Publish the version that `source` asks for once more, on these terms."""
    grant = read.acquire(connection, source)
    try:
        return _publish(Draft(connection, terms), grant, source.owner)
    finally:
        grant.hold.end()


def _publish(draft: Draft, grant: Grant, source_owner: Account) -> Entry:
    """Reuse each segment of the source, unless it must be copied.

    It must if the clone is to have another strategy, or if the clone's new readers would find bytes
    in it that are no part of this version.
    """
    terms = draft.terms
    source = grant.entry()
    reply = grant.reply
    if reply.writable:
        raise InvalidRequestError(
            f"{source.name!r} was made by share(), so it has no snapshot to clone; "
            "copy it with put(name, get(source))"
        )
    if any(terms.device not in (None, device) for device in reply.devices):
        raise InvalidRequestError(
            f"a clone stays where its source is, on {source.device}; omit device=, "
            "or copy the entry with put(name, get(source), device=...)"
        )
    on_host = source.device == HOST
    if not on_host and terms.strategy in _GPU_STRATEGIES and terms.strategy != source.strategy:
        raise InvalidRequestError(
            f"a clone shares its source's memory, which is {source.strategy}; omit strategy=, "
            "or copy the entry with put(name, get(source), strategy=...)"
        )
    if terms.strategy in (None, *_GPU_STRATEGIES):
        terms.strategy = source.strategy
    terms.fingerprint = source.fingerprint
    terms.metadata = terms.metadata or pack(source.metadata)
    manifest = Manifest.decode(reply.manifest)
    segments = range(len(reply.sizes))
    has_new_readers = source.readers != "everyone" and (
        terms.readers not in (None, source.readers) or terms.owner not in (None, source_owner)
    )
    buffers = Attachment.of(grant, "read_only").buffers
    try:
        copied: dict[int, list[_View]] = {}
        if on_host and terms.strategy != source.strategy:
            copied = _views_by_segment(manifest, segments)
        elif on_host and has_new_readers:  # a reader sees all of a segment, not only its tensors
            views = _views_by_segment(manifest, segments)
            for segment in list(buffers.unmapped):  # a lookup in `buffers` takes it off that dict
                if _hides(buffers[segment], views[segment]):
                    copied[segment] = views[segment]
        with draft.begin():
            gate.require_bindable(draft, manifest, _CURE)
            writers = draft.allocate([reply.sizes[n] for n in copied])
            for segment, writer in zip(copied, writers, strict=True):
                writer.fill()
                for view in copied[segment]:
                    target = _array(np.asarray(writer.mapping), view)
                    target[...] = _array(buffers[segment], view)
                writer.seal()
            reused = [segment for segment in segments if segment not in copied]
            places = {segment: index for index, segment in enumerate([*copied, *reused])}
            manifest.storage_segments = [places[each] for each in manifest.storage_segments]
            return draft.commit(manifest, base=reply.version_id, reused=reused)
    finally:
        buffers.unmapped.clear()


def _views_by_segment(manifest: Manifest, segments: Sequence[int]) -> dict[int, list[_View]]:
    found: dict[int, list[_View]] = {segment: [] for segment in segments}
    columns = (manifest.view_storages, manifest.view_offsets, manifest.view_layouts)
    for storage, offset, layout in zip(*columns, strict=True):
        if storage != NO_STORAGE and manifest.layouts[layout].extent:
            view = (manifest.storage_offsets[storage] + offset, manifest.layouts[layout])
            found[manifest.storage_segments[storage]].append(view)
    return found


def _hides(buffer: Buffer, views: Sequence[_View]) -> bool:
    """Whether a segment may hold more than these views, such as a tensor that was replaced."""
    return any(buffer[start:stop].any() for start, stop in _gaps(views, len(buffer)))


def _gaps(views: Sequence[_View], size: int) -> Iterator[tuple[int, int]]:
    """The ranges of a segment that no gapless view covers.

    A view with gaps counts as covering nothing, since another tensor may lie between its elements.
    """
    end = 0
    for start, layout in sorted(views):
        if layout.is_gapless:
            if start > end:
                yield end, start
            end = max(end, start + layout.extent)
    yield end, size


def _array(buffer: Buffer, view: _View) -> Any:
    """A view's own bytes, without those in its gaps, as an array that can be copied."""
    offset, layout = view
    if layout.is_gapless:
        return buffer[offset : offset + layout.extent]
    return np.ndarray(layout.shape, f"V{layout.itemsize}", buffer, offset, layout.byte_strides)
