"""torch.save files: zip archives, and the legacy run of pickles followed by raw storages."""

import contextlib
import pickle
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from shmtensor.checkpoints import files
from shmtensor.checkpoints.contents import Checkpoint, Storage
from shmtensor.checkpoints.files import DiskFile, File, truncated, unreadable
from shmtensor.checkpoints.formats import pickles, torch_pickles
from shmtensor.checkpoints.formats.archives import Archive
from shmtensor.checkpoints.formats.torch_pickles import TorchPickle

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

# What every state dict names, and torch allows by itself.
_ORDINARY = re.compile(r"collections\.OrderedDict|_codecs\.encode|torch\.(_utils\.|storage\.)?\w+")
_allow_list_lock = threading.Lock()


def read_zip(archive: Archive, root: str, loading: bool) -> Checkpoint:
    described = torch_pickles.in_archive(archive, root, "data")
    tree = described.tree
    if loading:
        # With mmap, torch returns a compressed member's raw bytes as the tensor, with no error.
        mappable = not any(archive.is_compressed(f"{root}/data/{k}") for k in described.storages)
        swapped = any(storage.big_endian for storage in described.storages.values())
        tree = _load(archive.file, described, mmap=mappable and not swapped)
    return Checkpoint(archive.file.name, "torch.save", tree, archive=archive.members())


def read_legacy(file: File, loading: bool) -> Checkpoint:
    stream = files.stream(file)

    def next_pickle() -> TorchPickle:
        return TorchPickle(stream, lambda _, nbytes, at: Storage(file.name, nbytes, device=at))

    _magic, _version, _system, described, _keys = (next_pickle() for _ in range(5))
    needed = stream.tell() + sum(8 + storage.nbytes for storage in described.storages.values())
    if needed > file.size:
        raise truncated(file, needed)
    tree = _load(file, described, mmap=False) if loading else described.tree
    return Checkpoint(file.name, "torch.save (legacy)", tree)


def _load(file: File, described: TorchPickle, *, mmap: bool) -> Any:
    import torch

    unusual = {
        name: stand_in
        for name, stand_in in described.stand_ins.items()
        if not _ORDINARY.fullmatch(name)
    }
    with contextlib.ExitStack() as stack:
        source: Any = files.stream(file)
        if isinstance(file, DiskFile):
            # By its own path, torch would choose the format from the suffix.
            source = f"/proc/self/fd/{stack.enter_context(file.opened())}"
        if unusual:
            stack.enter_context(_standing_in(unusual))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            mmap = mmap and isinstance(source, str)
            root = torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
        except (pickle.UnpicklingError, TypeError, AttributeError) as error:
            raise _refused(file, error, list(unusual)) from None
    constants = (torch.dtype, torch.device, torch.layout, torch.qscheme)
    return pickles.plain(root, lambda value: str(value) if isinstance(value, constants) else value)


@contextlib.contextmanager
def _standing_in(stand_ins: dict[str, type[pickles.StandIn]]) -> Iterator[None]:
    """Have torch build inert stand-ins, so that one Namespace does not fail the whole file.

    Its allow-list is global. The caller's own entries are set aside, since they would run code.
    """
    from torch import serialization

    with _allow_list_lock:
        before = serialization.get_safe_globals()
        serialization.clear_safe_globals()
        serialization.add_safe_globals([(kind, name) for name, kind in stand_ins.items()])
        try:
            yield
        finally:
            serialization.clear_safe_globals()
            serialization.add_safe_globals(before)


def _refused(file: File, error: Exception, names: list[str]) -> Exception:
    cure = "if you trust the file, load it yourself and save its state_dict()"
    if "Unsupported operand" in str(error):
        cause = "it was saved with a pickle_protocol that weights_only=True cannot read"
        return unreadable(file.name, cause, f"{cure} with the default protocol")
    if not names:
        return error
    cause = f"it is an unsafe pickle, which weights_only=True refuses: it uses {files.some(names)}"
    return unreadable(file.name, cause, cure)
