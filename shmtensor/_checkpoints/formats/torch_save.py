"""torch.save files: zip archives, and the legacy run of pickles followed by raw storages.

Most are loaded from their description, for which nothing in them is imported or run. torch, with
`weights_only=True`, loads those that hold what only it can rebuild.
"""

import itertools
import math
import pickle
from typing import Any

from shmtensor._checkpoints import files
from shmtensor._checkpoints.contents import Checkpoint, Opaque, SavedStorage, Stored, children
from shmtensor._checkpoints.files import Cursor, File, truncated
from shmtensor._checkpoints.formats import pickles, torch_pickles
from shmtensor._checkpoints.formats.archives import Archive
from shmtensor._checkpoints.formats.pickles import StandIn
from shmtensor._checkpoints.formats.torch_pickles import TorchPickle

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_PROTOCOL_2 = b"\x80\x02"  # the only one that weights_only=True reads
_ALLOWED = (
    "torch.",
    "collections.OrderedDict",
    "collections.Counter",
    "_codecs.",
    "builtins.set",
    "builtins.complex",
    "builtins.bytearray",
)
_REBUILDERS = (
    "_rebuild_tensor",
    "_rebuild_qtensor",
    "_rebuild_sparse_",
    "_rebuild_parameter",
    "_rebuild_meta_",
)
_HARMLESS = ("Size", "device", "_get_layout", "TorchVersion", "Counter", "set", "complex")


def read_zip(archive: Archive, root: str, loading: bool) -> Checkpoint:
    described = torch_pickles.in_archive(archive, root, "data")
    tree = described.tree
    if loading and archive.head(f"{root}/data.pkl", 2) == _PROTOCOL_2:
        tree = _load(archive.file, described)
    return Checkpoint(archive.file.name, "torch.save", tree, archive=archive.members())


def read_legacy(file: File, loading: bool) -> Checkpoint:
    stream = files.stream(file)
    starts: dict[str, int] = {}

    def storage(key: str, nbytes: int, device: str) -> SavedStorage:
        return SavedStorage(
            file.name, nbytes, lambda at: Cursor(file, starts[key] + at), device=device
        )

    _magic, _version, _system, described, keys = (TorchPickle(stream, storage) for _ in range(5))
    end = stream.tell()
    if missing := described.storages.keys() - set(keys.tree):
        raise files.unreadable(file.name, f"it has no data for the storage {files.some(missing)}")
    for key in keys.tree:
        starts[key] = end + 8  # after its number of elements
        end = starts[key] + described.storages[key].nbytes
    if end > file.size:
        raise truncated(file, end)
    tree = described.tree
    if loading and files.read_range(file, 0, 2) == _PROTOCOL_2:
        tree = _load(file, described)
    return Checkpoint(file.name, "torch.save (legacy)", tree)


def _needs_torch(tree: Any) -> bool:
    """For sparse and quantized tensors, and for views that overlap or have gaps."""
    spans: dict[SavedStorage, list[tuple[int, int]]] = {}
    seen: set[Stored] = set()
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), Opaque):
            return True
        pending += [child for _, child in children(node) or ()]
        if isinstance(node, Stored) and node not in seen and (extent := node.layout.extent):
            if extent > math.prod(node.layout.shape) * node.layout.itemsize:
                return True
            seen.add(node)
            spans.setdefault(node.storage, []).append((node.offset, node.offset + extent))
    pairs = (pair for found in spans.values() for pair in itertools.pairwise(sorted(found)))
    return any(start < stop for (_, stop), (start, _) in pairs)


def _only_rebuilds(call: StandIn) -> bool:
    """weights_only=True also allows such calls as `bytearray(2**40)` and `torch.Tensor(2**40)`."""
    if call.state is not None:  # which torch would hand to a tensor's `set_`
        return False
    match call.name.rpartition(".")[2], call.arguments:
        case "_rebuild_from_type_v2", (rebuild, *_):
            return getattr(rebuild, "name", "").rpartition(".")[2].startswith(_REBUILDERS)
        case "bytearray", (inner,):
            return isinstance(inner, StandIn) and inner.name == "_codecs.encode"
        case ("encode", (str(), "latin1")) | ("bytearray", ()):
            return True
        case name, _:
            return name.startswith(_REBUILDERS) or name in _HARMLESS
    return False


def _load(file: File, described: TorchPickle) -> Any:
    allowed = all(name.startswith(_ALLOWED) for name in described.names)
    if not (allowed and all(map(_only_rebuilds, described.calls)) and _needs_torch(described.tree)):
        return described.tree
    import torch

    try:
        # Never mapped: a trainer that saves over the file would change the values, or cause SIGBUS.
        root = torch.load(files.stream(file), map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError:
        return described.tree
    return pickles.plain(root, _checked, described.nbytes)


def _checked(value: Any) -> Any:
    import torch

    from shmtensor._frameworks.torch import composites

    if isinstance(value, torch.Tensor) and str(value.layout).startswith("torch.sparse"):
        # A reader would take it on trust, and an index out of range writes outside a tensor.
        taken = composites.decompose(value)
        composites.compose_sparse(taken.kind, taken.params, taken.parts, scan=True)
    constants = (torch.dtype, torch.device, torch.layout, torch.qscheme)
    return str(value) if isinstance(value, constants) else value
