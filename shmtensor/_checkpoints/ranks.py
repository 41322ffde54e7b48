"""torch.distributed.checkpoint's safetensors layout, where each rank writes pieces of tensors."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from shmtensor._checkpoints import shards
from shmtensor._checkpoints.contents import (
    Checkpoint,
    Opaque,
    RankPiece,
    ReadRequest,
    Stored,
    Tiled,
    require_possible,
)
from shmtensor._checkpoints.files import DiskFile, blaming, some, unreadable
from shmtensor._checkpoints.formats import signatures
from shmtensor._tree.manifest import Layout

SHARDING = "DCP_SHARDING_INFO"
# The numbers are the rank, which of that rank's files this is, and how many each rank has.
_NAME = re.compile(r"(?:sharded/)?shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors")
INDEX = "model.safetensors.index.json"  # torch writes it when it consolidates the ranks' files
# What torch calls its files when one process saves everything.
_UNDISTRIBUTED = re.compile(r"model-\d+-of-\d+\.safetensors")
_GATHER = "gather every rank's files, from one save, in one folder"


def files_among(names: Iterable[str]) -> list[str]:
    """The names that are ranks' files, preferring those at the top to those under 'sharded/'.

    They are used even if the folder also has the consolidated file that torch makes from them,
    because in that file torch has turned 0-d tensors into zeros.
    """
    found = sorted(filter(_NAME.fullmatch, names))
    return [name for name in found if "/" not in name] or found


def read(folder: Path, names: Sequence[str], request: ReadRequest) -> Checkpoint:
    """Describe the whole tensors that the ranks' files make up."""
    count = _count_ranks(folder, names, request.num_ranks)
    parts = [signatures.read(DiskFile(folder / name), loading=False) for name in names]
    ranks = f"{count} ranks" if count > 1 else f"{count} rank"
    whole = shards.combined(folder, f"torch.distributed.checkpoint, {ranks}", parts)
    whole.metadata = {key: text for key, text in whole.metadata.items() if "DCP_" not in key}
    pieces: dict[str, list[RankPiece]] = {}
    for part in parts:
        for key, piece in pieces_of(part).items():
            pieces.setdefault(key, []).append(piece)
    with blaming(folder):
        whole.tree = {key: _join(folder, key, found) for key, found in pieces.items()}
    if request.num_ranks is None and not _matches_index(folder, whole):
        cause = f"it has the files of {ranks}, which cannot show whether later ranks are missing"
        cure = "give num_ranks (--num-ranks), the world size of the job that saved it"
        if request.loading:
            raise unreadable(folder, cause, cure)
        whole.warnings.append(f"{cause}; to load it, {cure}")
    return whole


def _matches_index(folder: Path, whole: Checkpoint) -> bool:
    """Whether an index of the whole save has just these keys and bytes, so that none is missing."""
    if not (folder / INDEX).is_file():
        return False
    nbytes = sum(tensor.layout.extent for tensor in whole.tree.values())
    match shards.index_fields(DiskFile(folder / INDEX)):
        case {"metadata": {"total_size": size}, "weight_map": dict(homes)}:
            return bool(size == nbytes and homes.keys() == whole.tree.keys())
    return False


def require_whole(file: Checkpoint, expected: int | None, has_siblings: bool) -> None:
    """Refuse one rank's file, which would pass for a checkpoint of smaller or fewer tensors."""
    name = Path(file.source).name
    match = _NAME.fullmatch(name)
    is_part = has_siblings or (match and (int(match[1]), int(match[3])) != (1, 1))
    is_part = is_part or any(any(piece.corner) for piece in pieces_of(file).values())
    cure = "give the folder with every rank's files"
    if is_part or expected not in (None, 1):
        raise unreadable(file.source, "it is one rank's piece of a distributed checkpoint", cure)
    if expected is None and not _UNDISTRIBUTED.fullmatch(name):
        cause = "it may be only the first rank's piece of a distributed checkpoint"
        raise unreadable(file.source, cause, f"{cure}, or num_ranks=1 if one rank saved it all")


def _count_ranks(folder: Path, names: Sequence[str], expected: int | None) -> int:
    """How many ranks saved, going by the files' names. It raises if a file is missing."""
    numbers = [tuple(map(int, match.groups())) for match in map(_NAME.fullmatch, names) if match]
    count = max(rank for rank, _, _ in numbers)
    totals = {total for _, _, total in numbers}
    if len(totals) > 1:
        raise unreadable(folder, "its files come from different saves", _GATHER)
    if expected is not None and count != expected:
        raise unreadable(folder, f"found {count} ranks, not the {expected} expected", _GATHER)
    (total,) = totals
    present = set(numbers)
    for rank in range(1, count + 1):
        for part in range(1, total + 1):
            if (rank, part, total) not in present:
                name = f"shard-{rank:05}-model-{part:05}-of-{total:05}.safetensors"
                # torch writes no file for a rank that has nothing to save. That cannot be told
                # apart from a lost file, so the error says what to do in either case.
                idle = "if that rank wrote none, add one with safetensors.torch.save_file({}, path)"
                raise unreadable(folder, f"the shard {name} is missing", f"{_GATHER}; {idle}")
    return count


def pieces_of(part: Checkpoint) -> dict[str, RankPiece]:
    """Each tensor of one rank's file, with its place in the whole, which the metadata gives."""
    if part.tree and SHARDING not in part.metadata:
        raise unreadable(part.source, f"it has no {SHARDING} to place its pieces", _GATHER)
    pieces = {}
    with blaming(part.source):
        sharding = json.loads(part.metadata.get(SHARDING, "{}"))
        for key, tensor in part.tree.items():
            if isinstance(tensor, Opaque):
                raise unreadable(part.source, f"{key!r} is a {tensor.kind}", tensor.cure)
            shape = tensor.layout.shape
            corner = tuple(sharding[key]["saved_offsets"] or [0] * len(shape))
            if len(corner) != len(shape) or not all(type(n) is int and n >= 0 for n in corner):
                raise ValueError(f"{key!r} of shape {shape} has the offsets {corner}")
            pieces[key] = RankPiece(corner, tensor)
    return pieces


def _join(folder: Path, key: str, pieces: list[RankPiece]) -> Stored | Tiled:
    """The tensor that these pieces make up. It raises if they overlap or leave a gap."""
    kinds = {(piece.tensor.layout.dtype, len(piece.corner)) for piece in pieces}
    if len(kinds) > 1:
        cause = f"the pieces of {key!r} differ in dtype or dimensions: {some(sorted(kinds))}"
        raise unreadable(folder, cause, _GATHER)
    boxes = [
        [(low, low + length) for low, length in zip(corner, tensor.layout.shape, strict=True)]
        for corner, tensor in pieces
    ]
    # The pieces must cover the tensor exactly once. To check that without visiting every element,
    # cut each axis wherever a piece begins or ends. That gives a small grid of cells, and we count
    # how many pieces cover each cell.
    cuts = [sorted({0}.union(*spans)) for spans in zip(*boxes, strict=True)]
    layout = Layout.contiguous(pieces[0].tensor.layout.dtype, [axis[-1] for axis in cuts])
    require_possible(layout)
    # Compare the sizes before making the grid, because a bad file could make it huge: two pieces
    # that lie apart in 30 dimensions would give 2**30 cells.
    if layout.extent > sum(piece.tensor.layout.extent for piece in pieces):
        cause = f"the pieces of {key!r} leave a gap, so a shard is missing"
        raise unreadable(folder, cause, _GATHER)
    covers = np.zeros([len(axis) - 1 for axis in cuts], np.int32)
    for box in boxes:
        spans = zip(cuts, box, strict=True)
        cells = tuple(slice(axis.index(low), axis.index(high)) for axis, (low, high) in spans)
        covers[cells] += 1
    # The pieces have enough elements to fill the tensor, as checked above. So even a cell that none
    # covers means that two of them overlap somewhere else.
    if (covers != 1).any():
        raise unreadable(folder, f"the pieces of {key!r} overlap", _GATHER)
    if len(pieces) == 1 and not any(pieces[0].corner):
        return pieces[0].tensor
    return Tiled(layout, [piece for piece in pieces if piece.tensor.layout.extent])
