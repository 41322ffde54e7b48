"""torch.save files: zip archives, and the legacy run of pickles followed by raw storages.

torch loads what `weights_only=True` allows. That refuses a whole file for one Namespace or NumPy
scalar, so such a file is loaded from its description, for which nothing in it is imported or run.
"""

import contextlib
import pickle
from typing import Any

from shmtensor.checkpoints import files
from shmtensor.checkpoints.contents import Checkpoint, Storage
from shmtensor.checkpoints.files import Cursor, DiskFile, File, truncated
from shmtensor.checkpoints.formats import pickles, torch_pickles
from shmtensor.checkpoints.formats.archives import Archive
from shmtensor.checkpoints.formats.torch_pickles import TorchPickle

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_PROTOCOL_2 = b"\x80\x02"  # the only one that weights_only=True reads
_ALLOWED = ("torch.", "collections.OrderedDict", "collections.Counter", "_codecs.", "builtins.set")


def read_zip(archive: Archive, root: str, loading: bool) -> Checkpoint:
    described = torch_pickles.in_archive(archive, root, "data")
    tree = described.tree
    if loading and archive.read(f"{root}/data.pkl", 2) == _PROTOCOL_2:
        # With mmap, torch returns a compressed member's raw bytes as the tensor, with no error.
        mappable = not any(archive.is_compressed(f"{root}/data/{k}") for k in described.storages)
        swapped = any(storage.big_endian for storage in described.storages.values())
        tree = _load(archive.file, described, mmap=mappable and not swapped)
    return Checkpoint(archive.file.name, "torch.save", tree, archive=archive.members())


def read_legacy(file: File, loading: bool) -> Checkpoint:
    stream = files.stream(file)
    starts: dict[str, int] = {}

    def storage(key: str, nbytes: int, device: str) -> Storage:
        return Storage(file.name, nbytes, lambda at: Cursor(file, starts[key] + at), device=device)

    _magic, _version, _system, described, keys = (TorchPickle(stream, storage) for _ in range(5))
    end = stream.tell()
    for key in keys.tree:
        starts[key] = end + 8  # after its number of elements
        end = starts[key] + described.storages[key].nbytes
    if end > file.size:
        raise truncated(file, end)
    tree = described.tree
    if loading and files.read_range(file, 0, 2) == _PROTOCOL_2:
        tree = _load(file, described, mmap=False)
    return Checkpoint(file.name, "torch.save (legacy)", tree)


def _load(file: File, described: TorchPickle, *, mmap: bool) -> Any:
    if not all(name.startswith(_ALLOWED) for name in described.names):
        return described.tree
    import torch

    with contextlib.ExitStack() as stack:
        source: Any = files.stream(file)
        if isinstance(file, DiskFile):
            # By its own path, torch would choose the format from the suffix.
            source = f"/proc/self/fd/{stack.enter_context(file.opened())}"
        try:
            mmap = mmap and isinstance(source, str)
            root = torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError:
            return described.tree
    constants = (torch.dtype, torch.device, torch.layout, torch.qscheme)
    return pickles.plain(root, lambda value: str(value) if isinstance(value, constants) else value)
