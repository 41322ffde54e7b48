"""torch.save files: zip archives, and the legacy format of pickles followed by raw storages.

Most files are loaded without torch: we read from the pickle where each tensor's bytes are, and
import or run nothing that it names. A file that holds something only torch can rebuild, such as a
sparse tensor, is loaded by `torch.load` with `weights_only=True`.
"""

import itertools
import json
import math
import pickle
from typing import Any

from shmtensor._checkpoints import files
from shmtensor._checkpoints.contents import (
    Checkpoint,
    Opaque,
    SavedStorage,
    Stored,
    children,
    marked,
    rebuilt,
)
from shmtensor._checkpoints.files import Cursor, File, truncated
from shmtensor._checkpoints.formats import pickles, torch_pickles
from shmtensor._checkpoints.formats.archives import Archive
from shmtensor._checkpoints.formats.pickles import StandIn
from shmtensor._checkpoints.formats.torch_pickles import TorchPickle
from shmtensor._tree import allowed, labels
from shmtensor._tree.labels import Label, Path

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# A member that `export` adds to the zip file, and that torch ignores. It has the entry's metadata,
# and the labels of the values that had to be saved as plain ones.
NOTES = "shmtensor.json"

_PROTOCOL_2 = b"\x80\x02"  # the start of a protocol 2 pickle, the only kind weights_only=True reads
# torch is given a file only if every name in it begins with one of these, or is an allowed class.
_ALLOWED = (
    "torch.",
    "collections.OrderedDict",
    "collections.Counter",
    "_codecs.",
    "builtins.set",
    "builtins.complex",
    "builtins.bytearray",
)
# The calls that it may make: those that rebuild a tensor, and those that make small values.
_REBUILDERS = (
    "_rebuild_tensor",
    "_rebuild_qtensor",
    "_rebuild_sparse_",
    "_rebuild_parameter",
    "_rebuild_meta_",
    "_rebuild_wrapper_subclass",
)
_HARMLESS = ("Size", "device", "_get_layout", "TorchVersion", "Counter", "set", "complex")


def read_zip(archive: Archive, root: str, loading: bool) -> Checkpoint:
    """Describe a zip file from `torch.save`, whose members are in the folder `root`."""
    described = torch_pickles.in_archive(archive, root, "data")
    tree = described.tree
    if loading and archive.head(f"{root}/data.pkl", 2) == _PROTOCOL_2:
        tree = _load(archive.file, described)
    member = f"{root}/{NOTES}"
    notes = json.loads(archive.read(member)) if member in archive.infos else {}
    found = labels.in_notes(notes)
    if found:
        tree = _with_marks(tree, (), found)
    metadata = dict(notes.get("metadata", {}))
    return Checkpoint(archive.file.name, "torch.save", tree, [], metadata, archive.members())


def _with_marks(node: Any, path: Path, found: dict[Path, Label]) -> Any:
    """The tree with each label that `export` noted put back on its value."""
    pairs = children(node)
    if pairs is not None and not isinstance(node, Opaque):
        node = rebuilt(node, [(key, _with_marks(item, (*path, key), found)) for key, item in pairs])
    return marked(node, found[path]) if path in found else node


def read_legacy(file: File, loading: bool) -> Checkpoint:
    """Describe a file in the format that `torch.save` wrote before torch 1.6.

    It is five pickles in a row. The fourth is the tree, and the fifth lists the storages' keys in
    the order in which their data follows.
    """
    stream = files.stream(file)
    starts: dict[str, int] = {}

    def storage(key: str, nbytes: int, device: str) -> SavedStorage:
        return SavedStorage(
            file.name, nbytes, lambda at: Cursor(file, starts[key] + at), device=device
        )

    _magic, _version, _system, described, keys = (TorchPickle(stream, storage) for _ in range(5))
    end = stream.tell()
    missing = described.storages.keys() - set(keys.tree)
    if missing:
        raise files.unreadable(file.name, f"it has no data for the storage {files.some(missing)}")
    for key in keys.tree:
        starts[key] = end + 8  # the data follows an 8-byte count of its elements
        end = starts[key] + described.storages[key].nbytes
    if end > file.size:
        raise truncated(file, end)
    tree = described.tree
    if loading and files.read_range(file, 0, 2) == _PROTOCOL_2:
        tree = _load(file, described)
    return Checkpoint(file.name, "torch.save (legacy)", tree)


def _needs_torch(tree: Any) -> bool:
    """Whether the tree holds something that only torch can rebuild faithfully.

    That means a sparse or quantized tensor, an object of an allowed class, or views of a storage
    that overlap or have gaps.
    """
    spans: dict[SavedStorage, list[tuple[int, int]]] = {}
    seen: set[Stored] = set()
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, Opaque):
            return True
        pending += [child for _, child in children(node) or ()]
        if isinstance(node, Stored) and node not in seen and node.layout.extent:
            extent = node.layout.extent
            if extent > math.prod(node.layout.shape) * node.layout.itemsize:
                return True
            seen.add(node)
            spans.setdefault(node.storage, []).append((node.offset, node.offset + extent))
    pairs = (pair for found in spans.values() for pair in itertools.pairwise(sorted(found)))
    return any(start < stop for (_, stop), (start, _) in pairs)


def _only_rebuilds(call: StandIn) -> bool:
    """Whether a call in the pickle only rebuilds a value from data that the file holds.

    `weights_only=True` is not enough of a check, because it also allows calls that allocate any
    amount of memory, such as `bytearray(2**40)` and `torch.Tensor(2**40)`.
    """
    kind = allowed.find(call.name)
    if kind:
        return not hasattr(kind, "__tensor_unflatten__")  # whose constructor may allocate
    # torch would pass this state to a tensor's `set_`, which can resize its storage.
    if call.state is not None:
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
    """The tree to publish: loaded by torch if that is both needed and safe, or as described."""
    found = {name: allowed.find(name) for name in described.names}
    classes = {name: kind for name, kind in found.items() if kind}
    is_safe = all(name.startswith(_ALLOWED) or name in classes for name in described.names)
    if not (is_safe and all(map(_only_rebuilds, described.calls)) and _needs_torch(described.tree)):
        return described.tree
    import torch

    # Leaving the block takes its classes off torch's list, even those that were on it before.
    known = torch.serialization.get_safe_globals()
    new: list[Any] = [kind for kind in classes.values() if kind not in known]
    try:
        # The file is read and not mapped. If it were mapped, a trainer that saved over it would
        # change the values under us, or kill this process with SIGBUS.
        with torch.serialization.safe_globals(new):
            root = torch.load(files.stream(file), map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError:
        return described.tree
    return pickles.plain(root, _checked, described.nbytes)


def _checked(value: Any) -> Any:
    """A value that torch has loaded. It raises for a sparse tensor with an index out of range."""
    import torch

    from shmtensor._frameworks.torch import composites

    if isinstance(value, torch.Tensor) and str(value.layout).startswith("torch.sparse"):
        # Check the indices now. Readers of the entry use them without checking, and an index that
        # is out of range would make torch write outside a tensor's memory.
        taken = composites.decompose(value)
        composites.compose_sparse(taken.kind, taken.params, taken.parts, scan=True)
    return value
