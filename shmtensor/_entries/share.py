"""`share`: put the caller's own storages under the daemon's ownership, a segment each."""

import contextlib
import itertools
import mmap
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from shmtensor._entries import numpy_views
from shmtensor._entries.draft import Draft
from shmtensor._frameworks.torch import private, storages
from shmtensor._frameworks.trees import flatten
from shmtensor._os import handles, openings
from shmtensor._os.handles import Handle
from shmtensor._segments.mapping import MappedSegment
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Hold
from shmtensor._tree.devices import is_gpu
from shmtensor._tree.leaves import Leaf, Source
from shmtensor._tree.nodes import Path, format_path
from shmtensor._tree.plan import Copy
from shmtensor._wire import permits
from shmtensor._wire.commands import Begin
from shmtensor._wire.entry import Entry
from shmtensor.errors import DeviceError, InvalidRequestError, ShmTensorError


@dataclass
class _UserStorage:
    """One of the caller's storages, and the path of the first tensor that was found in it."""

    storage: UntypedStorage
    path: Path
    file: Handle | None  # if it is in shared memory already, the file behind that
    offset: int = 0  # in that file
    index: int = 0  # of its storage in the manifest, and of its segment


def share(connection: Connection, terms: Begin, value: Any) -> Entry:
    with Draft(connection, terms).begin(writable=True) as draft:
        return _share(draft, value)


def _share(draft: Draft, value: Any) -> Entry:
    """Copy each private storage into a new segment, and hand over those that are shared already."""
    draft.require_host("share()")
    flat = flatten(value)
    sources = [_torch_source(*pair) for pair in zip(flat.leaves, flat.paths, strict=True)]
    found: dict[object, _UserStorage] = {}
    for source, path in zip(sources, flat.paths, strict=True):
        if source.layout.extent and source.storage not in found:
            found[source.storage] = _UserStorage(source.owner.untyped_storage(), path, None)
    unshared = [item for item in found.values() if not item.storage.is_shared()]
    _refuse_overlaps(unshared)
    moving = {private.identity(item.storage) for item in unshared}
    tensors = [source.owner for source in sources if source.layout.extent]
    tensors = [each for each in tensors if private.identity(each.untyped_storage()) in moving]
    _refuse_viewed(unshared, tensors)
    perhaps_viewed = numpy_views.perhaps_viewed(tensors)
    found = {key: _examine(item.storage, item.path) for key, item in found.items()}
    to_move = [item for item in found.values() if item.file is None]
    to_adopt = [item for item in found.values() if item.file is not None]

    manifest = flat.manifest([source.layout for source in sources])
    for index, item in enumerate(to_move + to_adopt):
        item.index = manifest.add_storage(index, item.offset, item.storage.nbytes())
    for view, source in enumerate(sources):
        if source.layout.extent:
            item = found[source.storage]
            offset = source.owner.storage_offset() * source.layout.itemsize
            manifest.place(view, item.index, offset)

    replacements = []
    writers = draft.allocate([item.storage.nbytes() for item in to_move])
    for item, writer in zip(to_move, writers, strict=True):
        writer.fill([Copy(0, item.storage.data_ptr(), writer.size)])
        writer.seal(writable=True)
        replacements.append(storages.over_file(writer.handle.fd, writer.size))
        writer.close()
    draft.adopt([item.file for item in to_adopt if item.file])
    entry = draft.commit(manifest, stay_leased=bool(found))

    # The caller's tensors change only after the commit, so a failure leaves them as they were.
    for item, replacement in zip(to_move, replacements, strict=True):
        if private.identity(item.storage) in perhaps_viewed:
            # The swap leaves the old memory with `replacement`. A view must not find it freed.
            vars(item.storage)["_shmtensor_old_memory"] = replacement
        private.swap_memory(item.storage, replacement)
    for item in found.values():
        storages.tag(item.storage, storages.Place(draft.hold, item.index, item.offset))
    draft.hold.marked_pages = tuple(_marked_page(each, draft.hold) for each in found.values())
    return entry


def _marked_page(item: _UserStorage, hold: Hold) -> MappedSegment | None:
    """A page of the storage's file, by which the daemon sees a forked child that inherits it.

    torch's own opening cannot have the mark, since the daemon shares that opening.
    """
    with contextlib.suppress(OSError, ShmTensorError):  # the commit cannot be taken back
        found = private.shared_file(item.storage)
        if found:
            try:
                own = openings.marked(found[0].fd, permits.mark_of(hold.id))
                return MappedSegment.of(own.fd, mmap.PAGESIZE, "read_only")
            except PermissionError:  # only the daemon's user can open a named file
                grant = hold.ticket().claim(item.index)
                page = MappedSegment.of(grant.handles[0].fd, mmap.PAGESIZE, "read_only")
                page.set_hold(grant.hold, item.index)
                return page
    return None


def _refuse_overlaps(items: list[_UserStorage]) -> None:
    """Each storage moves to a segment of its own, which would part two that overlap."""
    ordered = sorted(items, key=lambda item: item.storage.data_ptr())
    for first, second in itertools.pairwise(ordered):
        if first.storage.data_ptr() + first.storage.nbytes() > second.storage.data_ptr():
            raise InvalidRequestError(
                f"cannot share {format_path(first.path)} and {format_path(second.path)}: they are "
                "separate storages over the same memory; make them views of one tensor"
            )


def _refuse_viewed(items: list[_UserStorage], tensors: list[torch.Tensor]) -> None:
    viewed = numpy_views.viewed(tensors)
    for item in items:
        if private.identity(item.storage) in viewed:
            raise InvalidRequestError(
                f"cannot share {format_path(item.path)}: a NumPy array views it, and would be left "
                "with freed memory; delete the array, and call .numpy() again after share()"
            )


def _torch_source(leaf: Leaf, path: Path) -> Source:
    if isinstance(leaf, Source) and isinstance(leaf.owner, torch.Tensor):
        if is_gpu(leaf.device):
            raise DeviceError(
                f"cannot share {format_path(path)}: memory on a GPU cannot change owner; "
                "publish it with put(), and use the tensors that get() gives"
            )
        return leaf
    raise InvalidRequestError(
        f"cannot share {format_path(path)}: only a torch tensor can be moved in place; "
        "publish it with put(), or share torch.from_numpy(array) and use its .numpy()"
    )


def _examine(storage: UntypedStorage, path: Path) -> _UserStorage:
    """Find the file behind a storage that is in shared memory. One with no file must be moved."""
    if not storage.is_shared():
        if private.can_swap_memory():
            return _UserStorage(storage, path, None)
        private.move_to_unnamed_file(storage)  # an older torch moves a storage only to /dev/shm
    try:
        file = private.shared_file(storage)
    except FileNotFoundError:
        file = None
    except OSError:
        raise handles.out_of_fds("this process") from None
    if file is None:
        raise InvalidRequestError(
            f"cannot share {format_path(path)}: it maps a file that cannot be handed over; "
            "share a clone() of it"
        )
    return _UserStorage(storage, path, *file)
